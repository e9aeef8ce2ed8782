// Replays what Scripts/Fixtures/make_augmentations.py recorded from DALI, and checks sizes that are too large to store.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "Compute/Tensor.h"
#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

using nlohmann::json;

std::filesystem::path fixture(const std::string& name) {
    return sourcePath("Tests/Data/Pipeline/Augment") / name;
}

/// By way of Keel's own serialization, which must lose nothing.
SerializedPipeline load(const std::string& name, DeviceId device) {
    contextOn(device);
    const auto [graph, options] =
        parsePipeline(readFile(fixture(name + (device.type == DeviceType::Cuda ? "_gpu.pb" : ".pb"))));
    SerializedPipeline stored = parsePipeline(serializePipeline(graph, options));
    stored.options.device = device;
    return stored;
}

HostBatch batchOf(const json& stored) {
    HostBatch batch{.layout = stored["layout"]};
    batch.type =
        *std::ranges::find(everyDType, stored["type"].get<std::string>(), [](DType each) { return toString(each); });
    std::vector<TensorShape> shapes;
    for (const json& extents : stored["shapes"]) shapes.emplace_back(extents.get<std::vector<std::int64_t>>());
    batch.shape = shapes;
    const std::string hex = stored["hex"];
    for (std::size_t i = 0; i < hex.size(); i += 2) {
        batch.bytes.push_back(static_cast<std::byte>(std::stoi(hex.substr(i, 2), nullptr, 16)));
    }
    return batch;
}

/// How far a result may be from DALI's.
struct Bounds {
    double levels = 0;
    double relative = 0;  ///< To the largest of the output's values.
};

void checkNear(const HostBatch& found, const HostBatch& wanted, Bounds bounds) {
    CHECK(found.layout == wanted.layout);
    REQUIRE(found.type == wanted.type);
    REQUIRE(found.shape == wanted.shape);
    const std::vector<double> ours = found.values();
    const std::vector<double> theirs = wanted.values();
    double largest = 0;
    for (const double value : theirs) largest = std::max(largest, std::abs(value));
    const double bound = isFloating(wanted.type) ? bounds.relative * largest : bounds.levels;
    std::size_t unequal = 0;
    for (std::size_t i = 0; i < ours.size(); ++i) {
        if (ours[i] == theirs[i]) continue;
        CAPTURE(i, ours[i], theirs[i]);
        REQUIRE(std::abs(ours[i] - theirs[i]) <= bound);
        ++unequal;
    }
    if (!isFloating(wanted.type)) CHECK(unequal <= 1 + ours.size() / 100);
}

void replay(const std::string& name, DeviceId device, Bounds bounds) {
    const auto [graph, options] = load(name, device);
    const json recording = json::parse(readFile(fixture(name + ".json")));
    Pipeline pipeline{graph, options};
    // The first batch sizes the branches' memory, and the second uses it.
    for (int batch = 0; batch < 2; ++batch) {
        for (const PipelineInput& input : pipeline.inputs()) {
            pipeline.feed(input.name, batchOf(recording["inputs"][input.name]).view());
        }
        pipeline.run();
        const std::vector<HostBatch> outputs = fetch(pipeline);
        REQUIRE(outputs.size() == recording["outputs"].size());
        for (std::size_t i = 0; i < outputs.size(); ++i) {
            CAPTURE(name, i, graph.outputs[i].edge.name);
            checkNear(outputs[i], batchOf(recording["outputs"][i]), bounds);
        }
    }
}

/// Those of the script's `measures`, for a CHW image.
std::array<double, 6> measuresOf(const std::vector<double>& image, std::size_t side) {
    const auto area = static_cast<double>(side * side);
    std::array<double, 6> measures{};
    for (std::size_t i = 0; i < image.size(); ++i) {
        measures[i / (side * side)] += image[i] / area;
        measures[3] += image[i] * image[i] / (3 * area);
        if (i % side > 0) measures[4] += std::abs(image[i] - image[i - 1]) / static_cast<double>(3 * side * (side - 1));
        if (i / side % side == 0) measures[5] += image[i] / static_cast<double>(3 * side);
    }
    return measures;
}

HostBatch noise(const TensorListShape& shape, const std::string& layout, unsigned seed = 3) {
    std::mt19937 random{seed};
    std::vector<double> values(shape.elements());
    for (double& value : values) value = static_cast<double>(20 + random() % 100 + random() % 100);
    return HostBatch::of(DType::U8, shape, values, layout);
}

}  // namespace

TEMPLATE_TEST_CASE("Subscripts, reshapes, joins, tables and conditionals give DALI's bits",
                   "[pipeline][augment][small]", Cpu, Cuda) {
    replay(GENERATE("shapes", "conditionals"), TestType::id, {});
}

TEMPLATE_TEST_CASE("Tones, filters, transforms and each augmentation give DALI's values", "[pipeline][augment][small]",
                   Cpu, Cuda) {
    replay(GENERATE("tones", "augmentations"), TestType::id, {.levels = 1, .relative = 1e-6});
}

TEMPLATE_TEST_CASE("EfficientNet's training pipeline draws as DALI's does", "[pipeline][augment]", Cpu, Cuda) {
    constexpr std::size_t samples = 4000;
    const std::string policy = GENERATE("auto", "trivial", "rand");
    auto [graph, options] = load("efficientnet_" + policy, TestType::id);
    std::ranges::find(graph.operators, "Reader", &OperatorSpec::name)->arguments["file_root"] =
        fixture("images").string();
    Pipeline pipeline{graph, options};
    std::vector<std::array<double, 6>> measures;
    while (measures.size() < samples) {
        pipeline.run();
        const HostBatch images = fetch(pipeline)[0];
        for (std::size_t i = 0; i < images.shape.size(); ++i) measures.push_back(measuresOf(images.values(i), 16));
    }
    // A Kolmogorov-Smirnov test, which 4,000 samples fail once in 100,000 times. The margin allows for ties.
    const auto quantiles =
        json::parse(readFile(fixture("efficientnet.json")))[policy].template get<std::vector<std::vector<double>>>();
    for (std::size_t measure = 0; measure < quantiles.size(); ++measure) {
        const auto shareBelow = [&](double bound) {
            return static_cast<double>(
                       std::ranges::count_if(measures, [&](const auto& own) { return own[measure] < bound; })) /
                   samples;
        };
        for (std::size_t i = 0; i < quantiles[measure].size(); ++i) {
            CAPTURE(policy, measure, i);
            const double share = static_cast<double>(i + 1) / 20;
            CHECK(shareBelow(quantiles[measure][i] - 1e-4) < share + 0.04);
            CHECK(shareBelow(quantiles[measure][i] + 1e-4) > share - 0.04);
        }
    }
}

TEMPLATE_TEST_CASE("Reductions, joins, filters and histograms cover samples of many tiles",
                   "[pipeline][augment][small]", Cpu, Cuda) {
    const HostBatch images = noise({{90, 131, 3}, {0, 4, 3}, {3, 700, 3}}, "HWC");
    const auto run = [&](const std::string& type, const std::vector<HostBatch>& inputs,
                         const OperatorArguments& arguments = {}) {
        return runOperator(TestType::id, type, inputs, arguments).front();
    };
    const HostBatch sums = run("reductions__Sum", {images}, {{"axis_names", "HW"}});
    const HostBatch rowSums = run("reductions__Sum", {images}, {{"axes", {1, 2}}});
    const HostBatch joined = run("Cat", {images, images}, {{"axis", -1}});
    const HostBatch equalized = run("experimental__Equalize", {images});
    // Each takes the pixel on its right, round the edge.
    const HostBatch taps = HostBatch::of(DType::F32, TensorListShape::uniform(3, {1, 3}), {0, 0, 1, 0, 0, 1, 0, 0, 1});
    const HostBatch shifted = run("experimental__Filter", {images, taps}, {{"border", "wrap"}});

    for (std::size_t sample = 0; sample < images.shape.size(); ++sample) {
        const std::vector<double> given = images.values(sample);
        const std::size_t row = images.shape[sample][1] * 3;
        std::vector<double> wantedSums(3);
        std::vector<double> wantedRows(images.shape[sample][0]);
        std::vector<double> wantedJoined(2 * given.size());
        std::vector<double> wantedShifted(given.size());
        std::array<std::map<double, int>, 3> counts;
        for (std::size_t i = 0; i < given.size(); ++i) {
            wantedSums[i % 3] += given[i];
            wantedRows[i / row] += given[i];
            wantedJoined[i / 3 * 6 + i % 3] = wantedJoined[i / 3 * 6 + i % 3 + 3] = given[i];
            wantedShifted[i] = given[i / row * row + (i + 3) % row];
            ++counts[i % 3][given[i]];
        }
        CHECK(sums.values(sample) == wantedSums);
        CHECK(rowSums.values(sample) == wantedRows);
        CHECK((joined.values(sample) == wantedJoined));
        CHECK((shifted.values(sample) == wantedShifted));

        for (std::map<double, int>& channel : counts) {
            int brighterThanDarkest = 0;
            for (auto& [level, count] : channel)
                count = brighterThanDarkest += level == channel.begin()->first ? 0 : count;
        }
        const std::vector<double> found = equalized.values(sample);
        double furthest = 0;
        for (std::size_t i = 0; i < given.size(); ++i) {
            const double wanted = 255.0 * counts[i % 3][given[i]] / counts[i % 3].rbegin()->second;
            furthest = std::max(furthest, std::abs(found[i] - wanted));
        }
        CHECK(furthest < 0.501);
    }
}

TEMPLATE_TEST_CASE("A filter of three axes slides through each frame's volume", "[pipeline][augment][small]", Cpu,
                   Cuda) {
    contextOn(TestType::id);
    const HostBatch volumes = noise({{2, 3, 4, 5, 2}}, "FDHWC");
    const HostBatch taps = HostBatch::of(DType::F32, {{2, 1, 2}}, {0, 1, 2, 0});
    const std::vector<double> given = volumes.values();
    std::vector<double> wanted(given.size());
    for (std::size_t i = 0; i < given.size(); ++i) {
        const double right = i / 2 % 5 < 4 ? given[i + 2] : 0;
        const double behind = i / 40 % 3 < 2 ? given[i + 40] : 0;
        wanted[i] = right + 2 * behind;
    }
    const OperatorArguments arguments{{"anchor", 0}, {"border", "constant"}, {"dtype", DType::F32}};
    CHECK(runOperator(TestType::id, "experimental__Filter", {volumes, taps}, arguments)[0].values() == wanted);
}

TEMPLATE_TEST_CASE("Normal draws have their mean, deviation and tails", "[pipeline][augment][small]", Cpu, Cuda) {
    const std::vector<double> draws =
        runOperator(TestType::id, "random__Normal", {}, {{"shape", 20'000}, {"mean", 5}, {"stddev", 2}})[0].values();
    for (const double deviations : {-2.5, -1.0, 0.0, 0.5, 2.0}) {
        const auto below =
            static_cast<double>(std::ranges::count_if(draws, [&](double draw) { return draw < 5 + 2 * deviations; }));
        const double share = std::erfc(-deviations / std::sqrt(2)) / 2;
        CHECK(std::abs(below - 60'000 * share) < 4 * std::sqrt(60'000 * share * (1 - share)));
    }
}

TEST_CASE("A choice draws numbers or rows with their probabilities", "[pipeline][augment]") {
    const auto choose = [](const HostBatch& from, const OperatorArguments& arguments) {
        return runOperator(DeviceId::cpu(), "random__Choice", {from}, arguments)[0];
    };
    const HostBatch three = HostBatch::of(DType::I16, TensorListShape::uniform(1, {}), {3});
    const std::vector<double> numbers = choose(three, {{"shape", 9000}}).values();
    for (const double number : {0, 1, 2}) CHECK(std::abs(std::ranges::count(numbers, number) - 3000) < 180);

    const HostBatch rows =
        choose(HostBatch::of(DType::F32, {{3, 2}}, {1, 2, 3, 4, 5, 6}), {{"shape", 1000}, {"p", {0.2, 0.0, 0.8}}});
    CHECK(rows.shape == TensorListShape{{1000, 2}});
    const std::vector<double> values = rows.values();
    CHECK(std::abs(std::ranges::count(values, 2) - 200) < 50);
    CHECK(std::ranges::count(values, 1) + std::ranges::count(values, 6) == 1000);
    CHECK_REFUSED(choose(three, {{"p", {0.5, 0.5}}}), BatchError, "'p' has 2 values for 3 choices");
    CHECK_REFUSED(choose(three, {{"p", {0.5, 0.5, 0.5}}}), BatchError, "add up to 1");
}

TEST_CASE("Files are read by the paths that are fed", "[pipeline][augment]") {
    const TemporaryFolder folder;
    writeFile(folder / "a", "first");
    writeFile(folder / "b", "");
    const auto read = [](const std::vector<std::string>& paths) {
        return runOperator(DeviceId::cpu(), "io__file__Read", {HostBatch::ofFiles(paths)})[0];
    };
    const std::string a = folder / "a";
    CHECK(read({a, folder / "b", a + std::string(3, '\0')}) == HostBatch::ofFiles({"first", "", "first"}));
    CHECK_REFUSED(read({a, folder / "c"}), BatchError, "sample 1: " + (folder / "c").string());
    CHECK_REFUSED(read({folder.path()}), BatchError, "cannot be read");
    CHECK_REFUSED(read({a + '\0' + "x"}), BatchError, "a zero byte inside");
}

TEST_CASE("What these operators cannot do is refused by name", "[pipeline][augment]") {
    const HostBatch image = noise({{2, 3, 4}}, "HWC");
    const HostBatch taps = HostBatch::of(DType::F32, {{3, 1}}, {1, 2, 3});
    const auto check = [](const std::string& type, const std::vector<HostBatch>& inputs,
                          const OperatorArguments& arguments, const std::string& words) {
        CHECK_THROWS_WITH(runOperator(DeviceId::cpu(), type, inputs, arguments),
                          Catch::Matchers::ContainsSubstring(words));
    };
    check("TensorSubscript", {image}, {{"at_1", -4}},
          "sample 0: the argument 'at_1' is -4, and that axis has 3 elements");
    check("TensorSubscript", {image}, {{"step_0", 0}}, "'step_0' is 0");
    check("TensorSubscript", {image}, {{"hi_3", 1}}, "4 subscripts, and the samples have 3 axes");
    check("TensorSubscript", {image}, {{"at_0", 1}, {"lo_0", 1}}, "cannot be given with a range");
    check("SubscriptDimCheck", {image}, {{"num_subscripts", 4}}, "4 subscripts");
    check("Reshape", {image}, {{"shape", {5, -1}}}, "uint8 [2, 3, 4] cannot become uint8 [5, 4]");
    check("Reshape", {image}, {{"shape", {-1, -1}}}, "only one extent may be negative");
    check("Reshape", {image}, {{"src_dims", {0, 3}}}, "'src_dims' needs axis 3");
    check("Reshape", {image}, {{"layout", "HW"}}, "the layout 'HW' does not suit");
    check("Reinterpret", {image}, {{"dtype", DType::F64}}, "cannot become fp64");
    check("ExpandDims", {image}, {{"axes", 4}}, "'axes' has 4");
    check("Squeeze", {image}, {{"axis_names", "W"}}, "cannot become uint8 [2, 4]");
    check("Stack", {image, noise({{2, 3, 1}}, "")}, {}, "[2, 3, 4] and [2, 3, 1] cannot be joined");
    check("Cat", {image, taps}, {}, "one type, found uint8 and fp32");
    check("Cat", {image, image}, {{"axis_name", "F"}}, "'axis_name' is F");
    check("Shapes", {image}, {{"dtype", DType::U8}}, "'dtype' is uint8");
    check("Saturation", {image}, {}, "three channels, found 4");
    check("Brightness", {noise({{2, 3, 4}}, "CHW")}, {}, "the layout 'CHW'; expected one of HWC");
    check("experimental__Equalize", {taps}, {}, "the input is fp32; expected uint8");
    check("experimental__Filter", {image, taps}, {{"anchor", 1}}, "'anchor' has 1, outside the filter [3, 1]");
    check("experimental__Filter", {image, taps}, {{"mode", "valid"}}, "does not fit");
    check("LookupTable", {image}, {{"keys", 70'000}, {"values", 1}}, "'keys' has 70000");
    check("transforms__Shear", {}, {{"shear", {1, 2, 3}}}, "'shear' needs 6 values, found 3");
    check("transforms__Translation", {taps}, {{"offset", 1}}, "the shape [n, n + 1], found [3, 1]");
}
