module;

#include <algorithm>
#include <cstddef>
#include <deque>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Compute/OverCap.h"
#include "Compute/ThreadPool.h"
#include "Vision/Preprocessing.h"

module Keel.Vision;

import Keel.Devices;
import :ImageQueue;
import :Preparer;

namespace keel::vision {
namespace {

constexpr int depth = 2;

/// Decoded pixels get this part of a bound. Turning them upright takes as much again, and so may the decoder.
constexpr std::size_t pixelsShare = 4;
constexpr std::size_t filesShare = 4;
constexpr std::size_t threadsShare = 8;

/// One image is decoded on one thread, and more than these only take memory.
constexpr int threadsForOne = 4;

PreparerOptions withThreads(PreparerOptions options) {
    if (options.threads != 0) return options;
    const std::size_t affordable = options.onHost.bytes / threadsShare / ThreadPool::workspaceBytesPerThread;
    options.threads =
        static_cast<int>(std::clamp<std::size_t>(affordable, 1, describeDevice(DeviceId::cpu()).multiprocessors));
    return options;
}

std::size_t fileBytesOf(const PreparerOptions& options) {
    const std::size_t workspaces = options.threads * ThreadPool::workspaceBytesPerThread;
    return (options.onHost.bytes - std::min(workspaces, options.onHost.bytes)) / filesShare;
}

std::string tooLittle(const MemoryBound& bound, std::string_view job) {
    return formatted("{} takes more memory than the {} that {} allows", job, formatBytes(bound.bytes), bound.option);
}

void schedule(Pipeline& pipeline, const ImageBatch& batch) {
    std::vector<void*> addresses;
    std::vector<TensorShape> shapes;
    for (const Bytes bytes : batch.encoded) {
        addresses.push_back(const_cast<std::byte*>(bytes.data()));  // A view has no constant form.
        shapes.push_back({std::ssize(bytes)});
    }
    pipeline.feed(encodedInput, {std::move(addresses), DType::U8, std::move(shapes)}, {.borrow = true});
    pipeline.run();
}

/// Throws again if no image is at fault.
void blame(ImageQueue& queue, const ImageBatch& batch, const BatchError& error) {
    const std::optional<std::size_t> sample = error.sample();
    if (!sample) throw error;
    // The message begins with an operator and a place in the batch, which mean nothing to the caller.
    const std::string_view message = error.what();
    queue.fail(batch.indices[*sample], message.substr(message.find(": ") + 2));
}

}  // namespace

Preparer::Preparer(const std::filesystem::path& folder, const PreparerOptions& options)
    : options_(withThreads(options)),
      graph_(readPreprocessing(folder, options.input, options.device.type == DeviceType::Cuda)),
      graphOnHost_(readPreprocessing(folder, options.input, false)),
      fileBytes_(fileBytesOf(options_)),
      pipeline_(makePipeline()) {}

Pipeline Preparer::makePipeline() const try {
    return {graph_,
            {.batchSize = options_.batch,
             .threads = options_.threads,
             .device = options_.device,
             .depth = depth,
             .deviceBytesCap = options_.onDevice.bytes,
             .hostBytesCap = options_.onHost.bytes - fileBytes_,
             .checkpoints = false}};
} catch (const OutOfMemory& error) {
    const OverCap* const cap = capBehind(error);
    if (cap == nullptr) throw;
    throw OutOfMemory(tooLittle(cap->isOnGpu ? options_.onDevice : options_.onHost, "starting to decode images"),
                      error.wantedBytes(), error.freeBytes());
}

BatchLimits Preparer::limits() const {
    return {.images = static_cast<std::size_t>(options_.batch),
            .fileBytes = fileBytes_ / depth,
            .pixelBytes = std::min(options_.onDevice.bytes, options_.onHost.bytes) / pixelsShare,
            .channels = static_cast<int>(options_.input.channels)};
}

PipelineMemory Preparer::memory() const {
    const std::scoped_lock lock{replacing_};
    return pipeline_ ? pipeline_->memory() : PipelineMemory{};
}

void Preparer::replacePipeline(std::optional<Pipeline> pipeline) {
    const std::scoped_lock lock{replacing_};
    pipeline_.swap(pipeline);
}

void Preparer::prefetch(ImageQueue& queue) {
    // A pipeline is slow to make on a GPU, so it is not made again between one oversized image and the next.
    while (scheduled_.size() < depth && (pipeline_ || !queue.firstOversized())) {
        ImageBatch batch = queue.takeBatch();
        if (batch.size() == 0) return;
        if (!pipeline_) replacePipeline(makePipeline());
        try {
            schedule(*pipeline_, scheduled_.emplace_back(std::move(batch)));
        } catch (...) {
            replacePipeline({});  // A batch that is half scheduled would never come.
            throw;
        }
    }
}

std::optional<PreparedBatch> Preparer::next(ImageQueue& queue) {
    if (scheduled_.empty() || !pipeline_) {
        const std::optional<std::size_t> oversized = queue.firstOversized();
        return oversized ? prepareAlone(queue, *oversized) : std::nullopt;
    }
    std::optional<PreparedBatch> prepared;
    try {
        PipelineOutputs outputs = pipeline_->next();
        prepared = {std::move(scheduled_.front().indices), std::move(outputs)};
    } catch (const BatchError& error) {
        blame(queue, scheduled_.front(), error);
        queue.retry(scheduled_.front().indices);
    } catch (const OutOfMemory&) {
        queue.retry(scheduled_.front().indices);
    }
    scheduled_.pop_front();
    return prepared;
}

std::optional<PreparedBatch> Preparer::prepareAlone(ImageQueue& queue, std::size_t index) {
    replacePipeline({});
    const MemoryBound& bound = options_.onHost;
    std::optional<ImageBatch> batch = queue.takeOversized(index, bound.bytes);
    if (!batch) queue.failForMemory(index, OutOfMemory{tooLittle(bound, "reading it")});
    if (!batch || batch->size() == 0) return std::nullopt;
    try {
        Pipeline pipeline{graphOnHost_,
                          {.threads = std::min(options_.threads, threadsForOne),
                           .device = DeviceId::cpu(),
                           .async = false,
                           .hostBytesCap = bound.bytes - batch->fileBytes,
                           .checkpoints = false}};
        schedule(pipeline, *batch);
        return PreparedBatch{{index}, pipeline.next(), true};
    } catch (const BatchError& error) {
        blame(queue, *batch, error);
    } catch (const OutOfMemory& error) {
        const OutOfMemory ofBound{tooLittle(bound, "decoding it"), error.wantedBytes(), error.freeBytes()};
        queue.failForMemory(index, capBehind(error) != nullptr ? ofBound : error);
    }
    return std::nullopt;
}

void Preparer::abandon() noexcept {
    for (; pipeline_ && !scheduled_.empty(); scheduled_.pop_front()) {
        try {
            pipeline_->next();
        } catch (const BatchError&) {  // NOLINT(bugprone-empty-catch): the call has failed already.
        } catch (const std::exception&) {
            replacePipeline({});  // It may not be done with the batches' bytes.
        }
    }
    scheduled_.clear();
}

}  // namespace keel::vision
