#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <format>
#include <fstream>
#include <functional>
#include <future>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Bench.h"
#include "EfficientNet.h"
#include "Photographs.h"

import Keel;

namespace keel::bench {
namespace {

constexpr int batchSize = 256;
constexpr int distinctBatches = 4;
constexpr int batchSizeOnOneCore = 32;

class Files {
public:
    Files() : files_(std::size_t{batchSize} * distinctBatches) {
        std::vector<std::future<void>> makers;
        for (std::uint32_t first = 0; first < files_.size(); first += batchSizeOnOneCore) {
            makers.push_back(std::async(std::launch::async, [this, first] {
                for (std::uint32_t i = first; i < first + batchSizeOnOneCore; ++i) files_[i] = makePhotograph(i);
            }));
        }
        for (std::future<void>& maker : makers) maker.get();
    }

    /// Goes round the files.
    TensorListView batch(std::size_t number, std::size_t size) {
        std::vector<void*> addresses;
        std::vector<TensorShape> shapes;
        for (std::string& file : std::span{files_}.subspan(number * size % files_.size(), size)) {
            addresses.push_back(file.data());
            shapes.push_back({std::ssize(file)});
        }
        return {addresses, DType::U8, shapes};
    }

    const std::vector<std::string>& contents() const { return files_; }
    double meanKilobytes() { return static_cast<double>(batch(0, files_.size()).bytes()) / 1e3 / files_.size(); }

    void save(const std::filesystem::path& folder) const {
        std::filesystem::create_directories(folder);
        for (std::size_t i = 0; i < files_.size(); ++i) {
            const std::filesystem::path path = folder / std::format("{:04}.jpg", i);
            if (!(std::ofstream{path, std::ios::binary} << files_[i] << std::flush)) {
                throw std::runtime_error("cannot write " + path.string());
            }
        }
    }

private:
    std::vector<std::string> files_;
};

PipelineGraph decoding(const char* device) {
    PipelineGraph graph;
    graph.output(graph.add("decoders__Image", {graph.input("files")}, {{"device", device}}));
    return graph;
}

const std::vector<float> imagenetMean{123.675F, 116.28F, 103.53F};
const std::vector<float> imagenetDeviation{58.395F, 57.12F, 57.375F};

PipelineGraph imagenet(const char* device) {
    PipelineGraph graph;
    const Edge decoded = graph.add("decoders__Image", {graph.input("files")}, {{"device", device}});
    const Edge resized = graph.add("Resize", {decoded}, {{"resize_shorter", 256.F}});
    graph.output(graph.add("CropMirrorNormalize", {resized},
                           {{"crop", {224.F, 224.F}}, {"mean", imagenetMean}, {"std", imagenetDeviation}}));
    return graph;
}

/// The operators and arguments that DALI's example trains ResNet-50 with.
PipelineGraph resnetTraining(const char* device, const std::filesystem::path& folder) {
    constexpr int triangular = 4;
    PipelineGraph graph;
    const auto [files, labels] = graph.add<2>(
        "readers__File", {}, {{"file_root", folder.string()}, {"random_shuffle", true}, {"pad_last_batch", true}});
    const Edge cropped = graph.add(
        "decoders__ImageRandomCrop", {files},
        {{"device", device}, {"random_aspect_ratio", {0.8, 1.25}}, {"random_area", {0.1, 1.0}}, {"num_attempts", 100}});
    const Edge resized =
        graph.add("Resize", {cropped}, {{"resize_x", 224}, {"resize_y", 224}, {"interp_type", triangular}});
    const Edge mirror = graph.add("random__CoinFlip");
    graph.output(
        graph.add("CropMirrorNormalize", {resized},
                  {{"crop", {224, 224}}, {"mean", imagenetMean}, {"std", imagenetDeviation}, {"mirror", mirror}}));
    graph.output(cropped.onGpu ? labels.gpu() : labels);
    return graph;
}

/// A pipeline that has no input reads its own files.
void schedule(Pipeline& pipeline, const TensorListView& files) {
    if (!pipeline.inputs().empty()) pipeline.feed("files", files);
    pipeline.run();
}

template <class T>
std::vector<T> firstOutput(const PipelineGraph& graph, DeviceId device, Files& files) {
    Pipeline pipeline{graph, {.batchSize = batchSize, .device = device, .seed = 1}};
    schedule(pipeline, files.batch(0, batchSize));
    const PipelineOutputs outputs = pipeline.next();
    std::vector<T> values(outputs[0].shape().elements());
    outputs.copy(0, values.data());
    return values;
}

/// Throws if the GPU's results are too far from the CPU's, and otherwise says how far they are.
template <class T>
std::string compareWithCpu(const std::function<PipelineGraph(const char*)>& graphOn, DeviceId gpu, Files& files,
                           double greyLevel) {
    constexpr double mostLevels = 5;
    const std::vector<T> expected = firstOutput<T>(graphOn("cpu"), DeviceId::cpu(), files);
    const std::vector<T> found = firstOutput<T>(graphOn("mixed"), gpu, files);
    if (found.size() != expected.size()) throw std::runtime_error("the GPU's images differ in size from the CPU's");
    double largest = 0;
    double sum = 0;
    for (std::size_t i = 0; i < found.size(); ++i) {
        const double levels = std::abs(static_cast<double>(found[i]) - expected[i]) / greyLevel;
        if (!(levels <= mostLevels)) throw std::runtime_error(std::format("a value is {} grey levels off", levels));
        largest = std::max(largest, levels);
        sum += levels;
    }
    return std::format("at most {:.0f} grey levels from the CPU, {:.3f} on average", largest,
                       sum / static_cast<double>(found.size()));
}

/// The steady rate with the queue full. The host waits for each batch, and feeding copies the files.
double imagesPerSecond(const PipelineGraph& graph, const PipelineOptions& options, Files& files, int batches) {
    Pipeline pipeline{graph, options};
    std::size_t fed = 0;
    const auto scheduleNext = [&] { schedule(pipeline, files.batch(fed++, options.batchSize)); };
    for (int i = 0; i < pipeline.prefetchCount(); ++i) scheduleNext();
    return batches * options.batchSize / medianSeconds(5, [&] {
               for (int batch = 0; batch < batches; ++batch) {
                   pipeline.next();
                   scheduleNext();
               }
           });
}

/// DALI's own bytes for training EfficientNet with AutoAugment, whose branches get other shares of every batch.
Result efficientNetTraining(const PipelineOptions& options, Files& files) {
    constexpr int batches = 20;
    const TemporaryFolder folder;
    files.save(folder.path / "class");
    PipelineGraph graph = parsePipeline({efficientNetBytes, sizeof efficientNetBytes - 1}).graph;
    std::ranges::find(graph.operators, "Reader", &OperatorSpec::name)->arguments["file_root"] = folder.path.string();
    Pipeline pipeline{graph, options};
    pipeline.prefetch();
    std::vector<std::size_t> held;
    const double seconds = medianSeconds(15, [&] {
        for (int batch = 0; batch < batches; ++batch) {
            pipeline.next();
            pipeline.run();
        }
        held.push_back(pipeline.memory().deviceBytes);
    });
    return {"pipeline.efficientnet-training", batches * options.batchSize / seconds, "images/s",
            std::format("{} on the GPU after {} batches, and {} after {}", formatBytes(held.front()), batches,
                        formatBytes(held.back()), batches * held.size())};
}

}  // namespace

ImagenetRate measureImagenet(const Run& run) {
    Files files;
    const PipelineOptions onGpu{.batchSize = batchSize, .device = DeviceId::parse(run.device)};
    return {files.contents(), imagesPerSecond(imagenet("mixed"), onGpu, files, 20)};
}

void measurePipeline(Run& run) {
    if (!run.wantsAnyOf("pipeline.")) return;
    Files files;
    if (!run.imageFolder.empty()) files.save(run.imageFolder);

    const DeviceId device = DeviceId::parse(run.device);
    const PipelineOptions onGpu{.batchSize = batchSize, .device = device};
    if (device.type == DeviceType::Cuda && run.wants("pipeline.decode")) {
        const std::string accuracy = compareWithCpu<std::uint8_t>(decoding, device, files, 1);
        run.add({"pipeline.decode", imagesPerSecond(decoding("mixed"), onGpu, files, 20), "images/s", accuracy});
    }
    if (device.type == DeviceType::Cuda && run.wants("pipeline.imagenet")) {
        const std::string accuracy = compareWithCpu<float>(imagenet, device, files, 1 / 57.12);
        run.add({"pipeline.imagenet", imagesPerSecond(imagenet("mixed"), onGpu, files, 20), "images/s", accuracy});
    }
    if (device.type == DeviceType::Cuda && run.wants("pipeline.imagenet.t4")) {
        const PipelineOptions onFourThreads{.batchSize = batchSize, .threads = 4, .device = device};
        run.add({"pipeline.imagenet.t4", imagesPerSecond(imagenet("mixed"), onFourThreads, files, 20), "images/s",
                 "with four threads"});
    }
    if (device.type == DeviceType::Cuda && run.wants("pipeline.resnet50-training")) {
        const TemporaryFolder folder;
        files.save(folder.path / "class");
        const auto training = [&](const char* decoder) { return resnetTraining(decoder, folder.path); };
        const std::string accuracy = compareWithCpu<float>(training, device, files, 1 / 57.12);
        const double rate = imagesPerSecond(training("mixed"), onGpu, files, 20);
        const double evaluating = imagesPerSecond(imagenet("mixed"), onGpu, files, 20);
        run.add({"pipeline.resnet50-training", rate, "images/s",
                 std::format("{:.0f}% of pipeline.imagenet; {}", 100 * rate / evaluating, accuracy)});
    }
    if (device.type == DeviceType::Cuda && run.wants("pipeline.efficientnet-training")) {
        run.add(efficientNetTraining(onGpu, files));
    }
    if (run.wants("pipeline.imagenet.cpu")) {
        const PipelineOptions onOneCore{.batchSize = batchSizeOnOneCore, .threads = 1, .async = false};
        run.add({"pipeline.imagenet.cpu", imagesPerSecond(imagenet("cpu"), onOneCore, files, 4), "images/s",
                 std::format("on one core; the files average {:.1f} kB", files.meanKilobytes())});
    }
}

}  // namespace keel::bench
