// The pipeline that DALI trains ResNet-50 with, from the bytes that it serialized in make_resnet_pipeline.py.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "Photographs.h"
#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

namespace fs = std::filesystem;

constexpr int batchSize = 16;
constexpr std::int64_t side = 224;
constexpr std::array<double, 2> means{0.485 * 255, 0.456 * 255};
constexpr std::array<double, 2> deviations{0.229 * 255, 0.224 * 255};

fs::path fixture(const fs::path& name) {
    return sourcePath("Tests/Data/Pipeline/ResNet") / name;
}

Pipeline trainingPipeline(DeviceId device, const fs::path& images) {
    contextOn(device);
    const bool onGpu = device.type == DeviceType::Cuda;
    auto [graph, options] = parsePipeline(readFile(fixture(onGpu ? "training_gpu.pb" : "training.pb")));
    std::ranges::find(graph.operators, "Reader", &OperatorSpec::name)->arguments["file_root"] = images.string();
    options.device = device;
    Pipeline pipeline{graph, options};
    pipeline.prefetch();
    return pipeline;
}

/// Two classes: photographs of different sizes, and pictures without any blue.
void writeClasses(const TemporaryFolder& folder) {
    fs::copy(fixture("images"), folder.path(), fs::copy_options::recursive);
    fs::create_directory(folder / "photographs");
    for (int i = 0; i < 2; ++i) {
        writeFile(folder / "photographs" / (std::to_string(i) + ".jpg"),
                  bench::makePhotograph(i, {160 + 170 * i, 200}));
    }
}

/// The source of a sample's first and last rows and columns.
struct Draw {
    double top;
    double bottom;
    double first;
    double last;

    double height() const { return bottom - top + 1; }
    double width() const { return std::abs(last - first) + 1; }
};

Draw drawOf(const float* image) {
    const auto level = [&](int channel, std::int64_t pixel) {
        return std::round(image[channel * side * side + pixel] * deviations[channel] + means[channel]);
    };
    return {level(0, 0), level(0, side * side - 1), level(1, 0), level(1, side * side - 1)};
}

/// Kolmogorov and Smirnov's statistic, scaled so that samples of one distribution pass 1.95 once in a thousand times.
double distanceBetween(const std::vector<Draw>& left, const std::vector<Draw>& right,
                       const std::function<double(const Draw&)>& feature) {
    const auto leftCount = static_cast<double>(left.size());
    const auto rightCount = static_cast<double>(right.size());
    std::map<double, double> surplus;
    for (const Draw& draw : left) surplus[feature(draw)] += 1 / leftCount;
    for (const Draw& draw : right) surplus[feature(draw)] -= 1 / rightCount;
    double sum = 0;
    double largest = 0;
    for (const auto& [value, share] : surplus) largest = std::max(largest, std::abs(sum += share));
    return largest / std::sqrt(1 / leftCount + 1 / rightCount);
}

}  // namespace

TEST_CASE("DALI's ResNet-50 pipeline draws crops and mirrors as it does in DALI", "[pipeline][resnet]") {
    const std::vector<double> stored = HostBatch::read({fixture("draws.npy")}).values();
    std::vector<Draw> dali;
    for (std::size_t i = 0; i < stored.size(); i += 4) {
        dali.push_back({stored[i], stored[i + 1], stored[i + 2], stored[i + 3]});
    }

    Pipeline pipeline = trainingPipeline(Cpu::id, fixture("images"));
    std::vector<Draw> keel;
    while (keel.size() < dali.size() / 2) {
        const PipelineOutputs batch = pipeline.next();
        pipeline.run();
        REQUIRE(batch[0].shape() == TensorListShape::uniform(batchSize, {3, side, side}));
        for (int i = 0; i < batchSize; ++i) keel.push_back(drawOf(batch[0][i].as<float>()));
    }

    const std::map<std::string, std::function<double(const Draw&)>> features{
        {"top", &Draw::top},
        {"bottom", &Draw::bottom},
        {"first column", &Draw::first},
        {"last column", &Draw::last},
        {"height", &Draw::height},
        {"signed width", [](const Draw& draw) { return draw.last - draw.first; }},
        {"area", [](const Draw& draw) { return draw.height() * draw.width(); }},
        {"aspect ratio", [](const Draw& draw) { return draw.width() / draw.height(); }},
        {"diagonal", [](const Draw& draw) { return draw.top + draw.first; }}};
    for (const auto& [name, feature] : features) {
        CAPTURE(name);
        CHECK(distanceBetween(keel, dali, feature) < 1.95);
    }
}

TEST_CASE("DALI's ResNet-50 pipeline gives the CPU's batches on a GPU", "[pipeline][resnet]") {
    const TemporaryFolder folder;
    writeClasses(folder);
    Pipeline onGpu = trainingPipeline(Cuda::id, folder.path());
    Pipeline onCpu = trainingPipeline(Cpu::id, folder.path());
    const std::vector<HostBatch> found = fetch(onGpu);
    const std::vector<HostBatch> expected = fetch(onCpu);
    CHECK((found[1] == expected[1]));
    const double greyLevel = 1.001 / deviations[1];
    CHECK(std::ranges::equal(found[0].values(), expected[0].values(),
                             [&](double a, double b) { return std::abs(a - b) <= greyLevel; }));
}

TEMPLATE_TEST_CASE("DALI's ResNet-50 pipeline feeds a trainer, in flat memory", "[pipeline][resnet]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const bool onGpu = TestType::id.type == DeviceType::Cuda;
    const TemporaryFolder folder;
    writeClasses(folder);
    Pipeline pipeline = trainingPipeline(TestType::id, folder.path());

    const auto loss = [](Graph& graph) {
        const Value pixels = graph.input("pixels", DType::F32, {batchSize, 3, side, side});
        const Value logits = linear(reduce(pixels, Reduction::Mean, {.axes = {2, 3}}), "head", {.features = 2});
        return crossEntropy(logits, graph.input("labels", DType::I32, {batchSize}));
    };
    Trainer trainer{*context, loss, RandomWeights{}, {.optimizer = {.learningRate = 0.2}}};
    const auto meanLossOver = [&](int steps) {
        double sum = 0;
        for (int step = 0; step < steps; ++step) {
            const PipelineOutputs batch = pipeline.next();
            pipeline.run();
            batch.copy(0, trainer.view("pixels").data, {.onGpu = onGpu});
            batch.copy(1, trainer.view("labels").data, {.onGpu = onGpu});
            sum += trainer.result(trainer.step()).loss;
        }
        return sum / steps;
    };

    const double first = meanLossOver(1);
    meanLossOver(20);
    const PipelineMemory settled = pipeline.memory();
    CHECK(meanLossOver(40) < first / 10);
    // A batch of unusually large crops can still raise the high-water mark a little.
    CHECK(pipeline.memory().deviceBytes <= settled.deviceBytes + settled.deviceBytes / 20);
    CHECK(pipeline.memory().hostBytes <= settled.hostBytes + settled.hostBytes / 20);
}
