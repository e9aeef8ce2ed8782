#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <format>
#include <fstream>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Bench.h"

import Keel;

namespace keel::bench {
namespace {

constexpr int largeBatch = 256;
constexpr double operationsPerImage = 8.18e9;

// The family's defaults are ResNet-50.
constexpr const char* config =
    R"({"model_type": "resnet", "architectures": ["ResNetForImageClassification"], "num_labels": 1000})";
constexpr const char* preprocessor = R"({"size": 224, "crop_pct": 0.875, "resample": 3,
    "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]})";

/// With random weights, and pixels that are already on the device.
class ResNet50 {
public:
    ResNet50(IExecutionContext& context, DType type, int batch)
        : encoder_(context, ModelConfig::fromJson(config), RandomWeights{}, {.type = type, .batch = batch}),
          largest_(network().plan().graphCount() - 1) {
        context.fillNormal(network().view("pixels", largest_), 0, 1);
        const std::vector<float> all = logitsOf(largest_);
        const std::vector<float> alone = logitsOf(0);
        checkAlike(alone, all, std::span{all}.subspan(alone.size()));
    }

    Network& network() { return encoder_.network(); }
    double secondsForOne(int repeats) {
        return medianSeconds(repeats, [&] { logitsOf(0); });
    }
    double secondsForBatch() {
        return medianSeconds(21, [&] { logitsOf(largest_); });
    }

private:
    std::vector<float> logitsOf(std::size_t graph) {
        network().run(graph);
        return network().read<float>("logits", graph);
    }

    ImageEncoder encoder_;
    std::size_t largest_;
};

/// The model as a Hugging Face folder, for as long as it lives.
struct Folder : TemporaryFolder {
    explicit Folder(const WeightSource& weights) {
        std::ofstream{path / "config.json"} << config;
        std::ofstream{path / "preprocessor_config.json"} << preprocessor;
        SafeTensors::write(path / "model.safetensors", weights);
    }
};

Result timeOf(std::string name, int images, double seconds) {
    return {
        std::move(name), 1e3 * seconds, "ms",
        std::format("{:.0f} images/s, {:.0f} GFLOP/s", images / seconds, images * operationsPerImage / seconds / 1e9)};
}

/// From the bytes of JPEG files to their probabilities.
Result classifyFiles(IExecutionContext& context, ResNet50& model, const Run& run) {
    const double networkRate = largeBatch / model.secondsForBatch();
    const auto [files, pipelineRate] = measureImagenet(run);
    std::vector<std::span<const std::byte>> images;
    for (std::size_t i = 0; i < std::size_t{40} * largeBatch; ++i)
        images.push_back(std::as_bytes(std::span{files[i % files.size()]}));

    const auto second = makeContext(context.getDeviceId());
    ImageClassifier classifier{
        *second, Folder{*model.network().storedWeights()}.path, {.model = {.type = DType::F16, .batch = largeBatch}}};
    const auto check = [](const ImageResult& result) {
        if (!result.classification) throw std::runtime_error(result.error);
    };
    const double rate =
        static_cast<double>(images.size()) / medianSeconds(3, [&] { classifier.classify(images, check); });
    return {"resnet50.jpeg", rate, "images/s",
            std::format("{:.0f}% of the slower of pipeline.imagenet, {:.0f}, and the network, {:.0f}",
                        100 * rate / std::min(pipelineRate, networkRate), pipelineRate, networkRate)};
}

}  // namespace

void measureResNet(Run& run) {
    if (!run.wantsAnyOf("resnet50.")) return;
    const auto context = makeContext(DeviceId::parse(run.device), run.threads);
    if (context->getDeviceId().type == DeviceType::Cpu) {
        if (run.wants("resnet50.cpu"))
            run.add(timeOf("resnet50.cpu", 1, ResNet50{*context, DType::F32, 2}.secondsForOne(11)));
        return;
    }
    ResNet50 model{*context, DType::F16, largeBatch};
    if (run.wants("resnet50.b1")) run.add(timeOf("resnet50.b1", 1, model.secondsForOne(501)));
    if (run.wants("resnet50.b256")) run.add(timeOf("resnet50.b256", largeBatch, model.secondsForBatch()));
    if (run.wants("resnet50.jpeg")) run.add(classifyFiles(*context, model, run));
}

}  // namespace keel::bench
