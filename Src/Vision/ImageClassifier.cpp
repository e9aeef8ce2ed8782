// The pipeline prepares a batch on its own threads and stream while the network runs the one before on the caller's. As
// the pipeline's last stage the network would share a queue with the decoder, and the two would take turns.
module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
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
#include "Formats/Support/File.h"
#include "Vision/Preprocessing.h"

module Keel.Vision;

import Keel.Formats;
import Keel.Graph;

namespace keel {
namespace {

using Bytes = std::span<const std::byte>;

/// A file is read whole before the decoder sees what it is, and a folder of images may hold a film.
constexpr std::uint64_t mostFileBytes = std::uint64_t{1} << 30;

/// The images of one call.
struct Images {
    std::size_t count = 0;
    std::function<std::string(std::size_t)> nameOf;
    /// May keep the bytes in the buffer.
    std::function<Bytes(std::size_t, std::vector<std::byte>& buffer)> bytesOf;

    [[noreturn]] void fail(std::size_t image, std::string_view problem) const {
        throw BatchError(formatted("{}: {}", nameOf(image), problem), image);
    }
};

Pipeline pipelineFor(DeviceId device, const std::filesystem::path& folder, const ModelConfig& config,
                     const ImageEncoderOptions& resolved, const ImageClassifierOptions& options) {
    const ImageShape& shape = config.spec().imageEncoder.value().image;
    const vision::ModelInput input{shape.channels, shape.height, shape.width, resolved.type.value_or(DType::F32)};
    return {vision::readPreprocessing(folder, input, device.type == DeviceType::Cuda),
            {.batchSize = resolved.batch.value_or(1),
             .threads = options.threads,
             .device = device,
             .deviceBytesCap = options.deviceBytesCap,
             .hostBytesCap = options.hostBytesCap,
             .checkpoints = false}};
}

/// Takes a call's images through the pipeline, batch by batch, and leaves it empty whatever happens.
class Batches {
public:
    Batches(Pipeline& pipeline, const Images& images) noexcept : pipeline_(pipeline), images_(images) {}
    Batches(const Batches&) = delete;
    Batches& operator=(const Batches&) = delete;

    ~Batches() {
        for (; scheduled_ > 0; --scheduled_) {
            try {
                pipeline_.next();
            } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the call has failed already.
            }
        }
    }

    void prefetch() {
        while (fed_ < images_.count && scheduled_ < pipeline_.prefetchCount()) {
            feed(std::min<std::size_t>(pipeline_.options().batchSize, images_.count - fed_));
            pipeline_.run();
            ++scheduled_;
        }
    }

    PipelineOutputs next() try {
        --scheduled_;
        PipelineOutputs outputs = pipeline_.next();
        taken_ += outputs[0].size();
        return outputs;
    } catch (const BatchError& error) {
        const std::optional<std::size_t> sample = error.sample();
        if (!sample) throw;
        // The message begins with an operator and a place in the batch, which mean nothing to the caller.
        const std::string_view message = error.what();
        images_.fail(taken_ + *sample, message.substr(message.find(": ") + 2));
    }

private:
    void feed(std::size_t count) {
        std::vector<void*> addresses(count);
        std::vector<TensorShape> shapes(count);
        buffers_.resize(count);
        for (std::size_t i = 0; i < count; ++i) {
            const Bytes bytes = images_.bytesOf(fed_ + i, buffers_[i]);
            addresses[i] = const_cast<std::byte*>(bytes.data());  // A view has no constant form.
            shapes[i] = {std::ssize(bytes)};
        }
        pipeline_.feed(vision::encodedInput, {std::move(addresses), DType::U8, std::move(shapes)});
        fed_ += count;
    }

    Pipeline& pipeline_;
    const Images& images_;
    std::vector<std::vector<std::byte>> buffers_;
    std::size_t fed_ = 0;
    std::size_t taken_ = 0;
    int scheduled_ = 0;
};

/// Enqueues the smallest of the network's graphs that holds the batch, and returns where the logits will be.
TensorView enqueue(Network& network, const TensorListView& pixels) {
    std::size_t graph = 0;
    while (std::cmp_less(network.view("pixels", graph).shape[0], pixels.size())) ++graph;
    const TensorView input = network.view("pixels", graph);
    network.context().copy(input.data, pixels[0].data, pixels.bytes());
    // Spare rows are zeroed, so that no batch depends on the one before.
    network.context().fillBytes(input.as<std::byte>() + pixels.bytes(), 0, input.bytes() - pixels.bytes());
    network.run(graph);
    return network.view("logits", graph);
}

}  // namespace

struct ImageClassifier::State {
    State(IExecutionContext& context, const std::filesystem::path& folder, const ImageClassifierOptions& options,
          const std::vector<ModelFamily>& families)
        : config(ModelConfig::read(folder, families)),
          pipeline(pipelineFor(context.getDeviceId(), folder, config,
                               ImageEncoder::resolve(context.getSpec(), config, options.model), options)),
          encoder(context, config, SafeTensors{folder}, options.model) {}

    std::vector<Classification> classify(const Images& images) {
        return badAllocGuard.run([&] { return run(images); });
    }
    const ImageEncoderSpec& spec() const { return config.spec().imageEncoder.value(); }
    std::vector<Classification> run(const Images& images);
    void checkSizes(const TensorListView& pixels, const Images& images, std::size_t first) const;

    ModelConfig config;
    Pipeline pipeline;
    ImageEncoder encoder;
    BadAllocGuard badAllocGuard{"an image classifier"};
};

std::vector<Classification> ImageClassifier::State::run(const Images& images) {
    IExecutionContext& context = encoder.network().context();
    detail::internalsOf(context).requireNotCapturing("classifying images", "capture an ImageEncoder's network instead");
    const std::size_t labels = spec().labels.names.size();
    std::vector<float> logits(images.count * labels);

    Batches batches{pipeline, images};
    batches.prefetch();
    for (std::size_t done = 0; done < images.count;) {
        const PipelineOutputs outputs = batches.next();
        const TensorListView& pixels = outputs[0];
        checkSizes(pixels, images, done);
        try {
            const TensorView found = enqueue(encoder.network(), pixels);
            batches.prefetch();
            context.download(std::as_writable_bytes(std::span{logits}.subspan(done * labels, pixels.size() * labels)),
                             found.data);
        } catch (...) {
            detail::internalsOf(context).synchronizeQuietly();  // It may still be reading the pipeline's buffer.
            throw;
        }
        done += pixels.size();
    }

    std::vector<Classification> results(images.count);
    for (std::size_t i = 0; i < results.size(); ++i) {
        try {
            results[i] = Classification::fromLogits(spec().labels, std::span{logits}.subspan(i * labels, labels));
        } catch (const std::runtime_error& error) {
            images.fail(i, error.what());
        }
    }
    return results;
}

void ImageClassifier::State::checkSizes(const TensorListView& pixels, const Images& images, std::size_t first) const {
    const ImageShape& wanted = spec().image;
    for (std::size_t i = 0; i < pixels.size(); ++i) {
        const TensorShape& found = pixels.shape()[i];
        if (found[1] == wanted.height && found[2] == wanted.width) continue;
        images.fail(
            first + i,
            formatted(
                "the folder's preprocessing leaves it a height of {} and a width of {}, but the model takes {} and {}",
                found[1], found[2], wanted.height, wanted.width));
    }
}

ImageClassifier::ImageClassifier(IExecutionContext& context, const std::filesystem::path& folder,
                                 const ImageClassifierOptions& options, const std::vector<ModelFamily>& families)
    : state_(std::make_unique<State>(context, folder, options, families)) {}

ImageClassifier::ImageClassifier(ImageClassifier&&) noexcept = default;
ImageClassifier& ImageClassifier::operator=(ImageClassifier&&) noexcept = default;
ImageClassifier::~ImageClassifier() = default;

const ModelConfig& ImageClassifier::config() const noexcept {
    return state_->config;
}

const Footprint& ImageClassifier::footprint() const noexcept {
    return state_->encoder.footprint();
}

PipelineMemory ImageClassifier::pipelineMemory() const {
    return state_->pipeline.memory();
}

std::vector<Classification> ImageClassifier::classify(std::span<const std::filesystem::path> files) {
    const auto read = [files](std::size_t i, std::vector<std::byte>& buffer) -> Bytes {
        try {
            const formats::File file{files[i]};
            const std::uint64_t bytes = file.size();
            if (bytes > mostFileBytes) {
                formats::fail(files[i],
                              formatted("the limit is {} bytes in an image file, found {}", mostFileBytes, bytes));
            }
            buffer.resize(bytes);
            file.readAt(0, buffer);
            return buffer;
        } catch (const std::runtime_error& error) {
            throw BatchError(error.what(), i);
        }
    };
    return state_->classify({files.size(), [files](std::size_t i) { return files[i].string(); }, read});
}

std::vector<Classification> ImageClassifier::classify(std::span<const std::span<const std::byte>> encoded) {
    return state_->classify({encoded.size(), [](std::size_t i) { return formatted("image {}", i); },
                             [encoded](std::size_t i, std::vector<std::byte>&) { return encoded[i]; }});
}

}  // namespace keel
