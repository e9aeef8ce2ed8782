// The pipeline prepares a batch on its own threads and stream while the network runs the one before on the caller's. As
// the pipeline's last stage the network would share a queue with the decoder, and the two would take turns.
module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/BadAllocGuard.h"
#include "Common/Format.h"
#include "Common/Require.h"
#include "Pipeline/Operators/Reader/Folder.h"
#include "Vision/Preprocessing.h"

module Keel.Vision;

import Keel.Formats;
import Keel.Graph;
import :ImageQueue;
import :Preparer;

namespace keel {
namespace {

using vision::Image;
using vision::ImageQueue;
using vision::ImageSource;
using vision::Outcome;

using Claim = detail::ExclusiveUse::Claim;
using OutcomeCallback = std::function<void(Outcome)>;

enum class Task : std::uint8_t { Classify, Embed };

/// What the network gave for some images.
struct Rows {
    std::vector<std::size_t> indices;
    std::vector<float> values;
};

vision::PreparerOptions preparerOptionsOf(DeviceId device, const DeviceSpec& target, const ModelConfig& config,
                                          const ImageClassifierOptions& options) {
    const ImageEncoderOptions resolved = ImageEncoder::resolve(target, config, options.model);
    const ImageEncoderSpec& spec = config.spec().imageEncoder.value();
    const ImageShape& shape = spec.image;
    const auto boundOf = [&](std::optional<std::size_t> cap, const char* option) {
        return vision::MemoryBound{cap.value_or(options.imageMemory), cap ? option : "imageMemory"};
    };
    const vision::MemoryBound onHost = boundOf(options.hostBytesCap, "hostBytesCap");
    return {.device = device,
            .input = {shape.channels, shape.height, shape.width, resolved.type.value_or(DType::F32), spec.processor},
            .batch = resolved.batch.value_or(1),
            .threads = options.threads,
            .onDevice = target.type == DeviceType::Cpu ? onHost : boundOf(options.deviceBytesCap, "deviceBytesCap"),
            .onHost = onHost};
}

Footprint withImages(Footprint bytes, const DeviceSpec& target, const ImageClassifierOptions& options) {
    const std::size_t onHost = options.hostBytesCap.value_or(options.imageMemory);
    const bool isCpu = target.type == DeviceType::Cpu;
    bytes.images = isCpu ? onHost : options.deviceBytesCap.value_or(options.imageMemory);
    bytes.hostImages = isCpu ? 0 : onHost;
    return bytes;
}

ImageSource sourceOf(std::span<const std::filesystem::path> files) {
    return [files, next = std::size_t{0}]() mutable -> std::optional<Image> {
        if (next == files.size()) return std::nullopt;
        return Image{files[next++].string()};
    };
}

ImageSource sourceOf(std::span<const vision::Bytes> encoded) {
    return [encoded, next = std::size_t{0}]() mutable -> std::optional<Image> {
        if (next == encoded.size()) return std::nullopt;
        const std::size_t index = next++;
        return Image{formatted("image {}", index), encoded[index]};
    };
}

ImageSource sourceOf(const FileSource& nextFile) {
    require(nextFile != nullptr, "expected a source of files, found none");
    return [&nextFile]() -> std::optional<Image> {
        const std::optional<std::filesystem::path> file = nextFile();
        return file ? std::optional{Image{file->string()}} : std::nullopt;
    };
}

std::vector<float> checkedEmbedding(std::span<const float> row) {
    if (!std::ranges::all_of(row, [](float value) { return std::isfinite(value); }))
        throw std::runtime_error(
            "the model's embeddings are not finite: its weights are damaged, or it overflows fp16");
    return {row.begin(), row.end()};
}

ImageResult resultOf(Outcome outcome) {
    ImageResult result{outcome.index, std::move(outcome.image.name), std::move(outcome.classification)};
    result.embedding = std::move(outcome.embedding);
    try {
        if (outcome.failure) std::rethrow_exception(outcome.failure);
    } catch (const std::runtime_error& error) {
        result.error = error.what();
        result.isTooLarge = dynamic_cast<const OutOfMemory*>(&error) != nullptr;
    }
    return result;
}

/// Enqueues the smallest of the network's graphs that holds the batch, and returns its index.
std::size_t enqueue(Network& network, PipelineOutputs& prepared) {
    IExecutionContext& context = network.context();
    const TensorListView& pixels = prepared[0];
    std::size_t graph = 0;
    while (std::cmp_less(network.view("pixels", graph).shape[0], pixels.size())) ++graph;
    const TensorView input = network.view("pixels", graph);
    if (prepared.isOnGpu(0)) {
        context.copy(input.data, pixels[0].data, pixels.bytes());
    } else {
        context.upload(input.data, {pixels[0].as<std::byte>(), pixels.bytes()});
    }
    // Spare rows are zeroed, so that no batch depends on the one before.
    context.fillBytes(input.as<std::byte>() + pixels.bytes(), 0, input.bytes() - pixels.bytes());
    // The queue has only the copy, so a short wait frees the pipeline's buffer for all the time that the network takes.
    context.synchronize();
    prepared.release();
    network.run(graph);
    return graph;
}

}  // namespace

struct ImageClassifier::State {
    State(IExecutionContext& context, const ModelFiles& files, const ImageClassifierOptions& options,
          const std::vector<ModelFamily>& families)
        : config(ModelConfig::read(files, families)),
          preparer(files.preprocessor(), preparerOptionsOf(context.getDeviceId(), context.getSpec(), config, options)),
          encoder(context, config, SafeTensors{files.base()}, options.model),
          footprint(withImages(encoder.footprint(), context.getSpec(), options)) {}

    /// Every call comes through here.
    void perform(Task task, const ImageSource& source, const OutcomeCallback& onOutcome) {
        require(task != Task::Classify || !spec().labels.names.empty(),
                "this {} model has no classifier: its architecture does not end in ForImageClassification",
                config.modelType);
        require(task != Task::Embed || spec().embed, "a {} model has no embeddings", config.modelType);
        const Claim claim{exclusiveUse};
        const Claim onContext{detail::internalsOf(encoder.network().context()).use};
        badAllocGuard.run([&] { run(claim, task, source, onOutcome); });
    }
    std::vector<Classification> classify(const ImageSource& source);
    std::vector<std::vector<float>> embed(const ImageSource& source);
    void report(Task task, const ImageSource& source, const ImageCallback& onResult);

    const ImageEncoderSpec& spec() const { return config.spec().imageEncoder.value(); }
    void run(const Claim& claim, Task task, const ImageSource& source, const OutcomeCallback& onOutcome);
    Rows runNetwork(const Claim& claim, Task task, vision::PreparedBatch& batch,
                    const std::function<void()>& meanwhile);
    void record(Task task, const Rows& rows, ImageQueue& queue) const;
    /// Fails the images that are not of the model's size, and has the others of their batch prepared again.
    bool checkSizes(const vision::PreparedBatch& batch, ImageQueue& queue) const;

    ModelConfig config;
    vision::Preparer preparer;
    ImageEncoder encoder;
    Footprint footprint;
    BadAllocGuard badAllocGuard{"an image classifier"};
    detail::ExclusiveUse exclusiveUse{"this image classifier"};
};

std::vector<Classification> ImageClassifier::State::classify(const ImageSource& source) {
    std::vector<Classification> results;
    perform(Task::Classify, source, [&](Outcome outcome) {
        if (!outcome.classification) std::rethrow_exception(outcome.failure);
        results.push_back(std::move(*outcome.classification));
    });
    return results;
}

std::vector<std::vector<float>> ImageClassifier::State::embed(const ImageSource& source) {
    std::vector<std::vector<float>> results;
    perform(Task::Embed, source, [&](Outcome outcome) {
        if (outcome.failure) std::rethrow_exception(outcome.failure);
        results.push_back(std::move(outcome.embedding));
    });
    return results;
}

void ImageClassifier::State::report(Task task, const ImageSource& source, const ImageCallback& onResult) {
    require(onResult != nullptr, "expected a callback for the images' results, found none");
    perform(task, source, [&](Outcome outcome) { onResult(resultOf(std::move(outcome))); });
}

void ImageClassifier::State::run(const Claim& claim, Task task, const ImageSource& source,
                                 const OutcomeCallback& onOutcome) {
    detail::internalsOf(encoder.network().context())
        .requireNotCapturing(task == Task::Classify ? "classifying images" : "embedding images",
                             "capture an ImageEncoder's network instead");
    const auto nextImage = [&] {
        std::optional<Image> image = source();
        claim.requireAlive();
        return image;
    };
    ImageQueue queue{nextImage, preparer.limits()};
    // A batch's results are worked out and given while the network runs the next.
    Rows waiting;
    const auto deliver = [&] {
        record(task, std::exchange(waiting, {}), queue);
        while (std::optional<Outcome> outcome = queue.takeOutcome()) {
            onOutcome(std::move(*outcome));
            claim.requireAlive();
        }
    };
    try {
        while (!queue.isDone()) {
            preparer.prefetch(queue);
            if (auto batch = preparer.next(queue); batch && checkSizes(*batch, queue)) {
                waiting = runNetwork(claim, task, *batch, [&] {
                    deliver();
                    if (!batch->isOversized) preparer.prefetch(queue);
                });
            } else {
                deliver();
            }
        }
    } catch (...) {
        claim.requireAlive();
        preparer.abandon();
        throw;
    }
}

Rows ImageClassifier::State::runNetwork(const Claim& claim, Task task, vision::PreparedBatch& batch,
                                        const std::function<void()>& meanwhile) {
    IExecutionContext& context = encoder.network().context();
    const char* const output = task == Task::Classify ? "logits" : "embeddings";
    Rows rows{batch.indices};
    rows.values.resize(rows.indices.size() * encoder.network().view(output).shape.width());
    try {
        const std::size_t graph = enqueue(encoder.network(), batch.outputs);
        meanwhile();
        context.download(std::as_writable_bytes(std::span{rows.values}), encoder.network().view(output, graph).data);
    } catch (...) {
        // It may still be reading the pipeline's buffer.
        if (claim.isAlive()) detail::internalsOf(context).synchronizeQuietly();
        throw;
    }
    return rows;
}

void ImageClassifier::State::record(Task task, const Rows& rows, ImageQueue& queue) const {
    for (std::size_t i = 0; i < rows.indices.size(); ++i) {
        const std::size_t width = rows.values.size() / rows.indices.size();
        const std::span row = std::span{rows.values}.subspan(i * width, width);
        try {
            if (task == Task::Classify) {
                queue.succeed(rows.indices[i], Classification::fromLogits(spec().labels, row));
            } else {
                queue.succeed(rows.indices[i], checkedEmbedding(row));
            }
        } catch (const std::runtime_error& error) {
            queue.fail(rows.indices[i], error.what());
        }
    }
}

bool ImageClassifier::State::checkSizes(const vision::PreparedBatch& batch, ImageQueue& queue) const {
    const ImageShape& wanted = spec().image;
    bool allFit = true;
    for (std::size_t i = 0; i < batch.indices.size(); ++i) {
        const TensorShape& found = batch.outputs[0].shape()[i];
        if (found[1] == wanted.height && found[2] == wanted.width) continue;
        allFit = false;
        queue.fail(
            batch.indices[i],
            formatted(
                "the folder's preprocessing leaves it a height of {} and a width of {}, but the model takes {} and {}",
                found[1], found[2], wanted.height, wanted.width));
    }
    if (!allFit) queue.retry(batch.indices);
    return allFit;
}

ImageClassifier::ImageClassifier(IExecutionContext& context, const ModelFiles& files,
                                 const ImageClassifierOptions& options, const std::vector<ModelFamily>& families)
    : state_(std::make_unique<State>(context, files, options, families)) {}

ImageClassifier::ImageClassifier(ImageClassifier&&) noexcept = default;
ImageClassifier& ImageClassifier::operator=(ImageClassifier&&) noexcept = default;
ImageClassifier::~ImageClassifier() = default;

Footprint ImageClassifier::footprint(const DeviceSpec& target, const ModelConfig& model,
                                     const ImageClassifierOptions& options) {
    return withImages(ImageEncoder::footprint(target, model, options.model), target, options);
}

const ModelConfig& ImageClassifier::config() const noexcept {
    return state_->config;
}

const Footprint& ImageClassifier::footprint() const noexcept {
    return state_->footprint;
}

PipelineMemory ImageClassifier::pipelineMemory() const {
    return state_->preparer.memory();
}

std::size_t ImageClassifier::embeddingSize() const {
    return state_->spec().embed ? state_->encoder.network().view("embeddings").shape.width() : 0;
}

std::vector<Classification> ImageClassifier::classify(std::span<const std::filesystem::path> files) {
    return state_->classify(sourceOf(files));
}

std::vector<Classification> ImageClassifier::classify(std::span<const std::span<const std::byte>> encoded) {
    return state_->classify(sourceOf(encoded));
}

void ImageClassifier::classify(std::span<const std::filesystem::path> files, const ImageCallback& onResult) {
    state_->report(Task::Classify, sourceOf(files), onResult);
}

void ImageClassifier::classify(std::span<const std::span<const std::byte>> encoded, const ImageCallback& onResult) {
    state_->report(Task::Classify, sourceOf(encoded), onResult);
}

void ImageClassifier::classify(const FileSource& nextFile, const ImageCallback& onResult) {
    state_->report(Task::Classify, sourceOf(nextFile), onResult);
}

std::vector<std::vector<float>> ImageClassifier::embed(std::span<const std::filesystem::path> files) {
    return state_->embed(sourceOf(files));
}

std::vector<std::vector<float>> ImageClassifier::embed(std::span<const std::span<const std::byte>> encoded) {
    return state_->embed(sourceOf(encoded));
}

void ImageClassifier::embed(std::span<const std::filesystem::path> files, const ImageCallback& onResult) {
    state_->report(Task::Embed, sourceOf(files), onResult);
}

void ImageClassifier::embed(std::span<const std::span<const std::byte>> encoded, const ImageCallback& onResult) {
    state_->report(Task::Embed, sourceOf(encoded), onResult);
}

void ImageClassifier::embed(const FileSource& nextFile, const ImageCallback& onResult) {
    state_->report(Task::Embed, sourceOf(nextFile), onResult);
}

std::vector<std::filesystem::path> listImages(const std::filesystem::path& folder) {
    std::vector<std::filesystem::path> files;
    listImages(folder, [&](const std::filesystem::path& file) { files.push_back(file); });
    return files;
}

void listImages(const std::filesystem::path& folder, const std::function<void(const std::filesystem::path&)>& onFile) {
    pipeline::forEachImage(folder, onFile);
}

}  // namespace keel
