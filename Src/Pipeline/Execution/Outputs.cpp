// A batch that the caller holds: reading it, copying it and giving it back.
module;

#include <array>
#include <condition_variable>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Execution/Batch.h"
#include "Pipeline/Execution/Program.h"
#include "Pipeline/Execution/Streams.h"

module Keel.Pipeline;

import :Executor;
import :Iteration;

namespace keel {

PipelineOutputs& PipelineOutputs::operator=(PipelineOutputs&& other) noexcept {
    if (this == &other) return *this;
    release();
    executor_ = std::move(other.executor_);
    iteration_ = std::move(other.iteration_);
    stream_ = other.stream_;
    return *this;
}

PipelineOutputs::~PipelineOutputs() {
    release();
}

std::size_t PipelineOutputs::size() const noexcept {
    return iteration_ ? executor_->program().outputs.size() : 0;
}

std::size_t PipelineOutputs::valueOf(std::size_t output) const {
    if (output < size()) return executor_->program().outputs[output];
    throw std::out_of_range(iteration_ ? formatted("there is no output {}: the pipeline has {}", output, size())
                                       : "these outputs have been released");
}

const TensorListView& PipelineOutputs::operator[](std::size_t output) const {
    const std::size_t value = valueOf(output);
    return iteration_->batches[value].view;
}

bool PipelineOutputs::isOnGpu(std::size_t output) const {
    const std::size_t value = valueOf(output);
    return executor_->program().values[value].memory == MemoryKind::Device;
}

std::string_view PipelineOutputs::origin(std::size_t output, std::size_t sample) const {
    if (const std::size_t samples = (*this)[output].size(); sample >= samples) {
        throw std::out_of_range(formatted("there is no sample {}: the batch has {}", sample, samples));
    }
    return iteration_->batches[valueOf(output)].originOf(sample);
}

void PipelineOutputs::copy(std::size_t output, void* to, const CopyOptions& options) const {
    const TensorListView& from = (*this)[output];
    if (to == nullptr && from.bytes() > 0) throw std::invalid_argument("an output cannot be copied to a null address");
    executor_->copyOut(*iteration_, valueOf(output), {to, from.type(), from.shape()}, options);
}

void PipelineOutputs::copySamples(std::size_t output, std::span<void* const> to, const CopyOptions& options) const {
    const TensorListView& from = (*this)[output];
    executor_->copyOut(*iteration_, valueOf(output), {std::vector(to.begin(), to.end()), from.type(), from.shape()},
                       options);
}

void PipelineOutputs::release() noexcept {
    if (iteration_ && executor_->isInherited()) {
        pipeline::abandon(std::move(executor_));
    } else if (iteration_) {
        executor_->release(*iteration_, stream_);
    }
    iteration_.reset();
    executor_.reset();
}

}  // namespace keel

namespace keel::pipeline {

void abandon(std::shared_ptr<Executor> executor) noexcept {
    // An owner whose destructor never runs.
    alignas(std::shared_ptr<Executor>) std::array<std::byte, sizeof executor> forgotten{};
    new (forgotten.data()) std::shared_ptr<Executor>{std::move(executor)};
}

void Executor::copyOut(Iteration& iteration, std::size_t value, const TensorListView& to, const CopyOptions& options) {
    const TensorListView& from = iteration.batches[value].view;
    const bool fromGpu = program_.values[value].memory == MemoryKind::Device;
    if (!fromGpu && !options.onGpu) return copyBatch(to, from, std::nullopt);

    requireNotInherited();
    const auto gpu = selectGpu();
    CUstream_st* const stream = options.stream ? *options.stream : streamOfThisThread();
    if (fromGpu && iteration.done) iteration.done->holdUp(stream);
    copyBatch(to, from, stream);
    const StreamMark copied{stream};
    if (options.wait || !options.stream) return copied.wait();
    const Lock lock{mutex_};
    iteration.readersOf(program_.values[value].stage).push_back(copied);
}

void Executor::release(Iteration& iteration, std::optional<CUstream_st*> stream) noexcept {
    const Lock lock{mutex_};
    iteration.attempt([&] {
        if (stream) {
            const auto gpu = selectGpu();
            const StreamMark mark{*stream};
            for (const std::size_t output : program_.outputs) {
                // A stream cannot still be reading ordinary host memory.
                const Program::Value& value = program_.values[output];
                if (value.memory != MemoryKind::Host) iteration.readersOf(value.stage).push_back(mark);
            }
        }
    });
    iteration.attempt([&] {
        for (const auto& [value, fed] : iteration.feeds) {
            if (iteration.done) fed->addUser(*iteration.done);
            if (!program_.values[value].isOutput) continue;
            for (const StreamMark& reader : iteration.readersOf(program_.values[value].stage)) fed->addUser(reader);
        }
    });
    if (!iteration.ownBuffers.empty()) {
        if (iteration.done) waitQuietly({&*iteration.done, 1});
        for (const std::vector<StreamMark>& readers : iteration.readers) waitQuietly(readers);
        iteration.ownBuffers.clear();
    }
    iteration.feeds.clear();
    iteration.batches.clear();
    iteration.isReleased = true;
    changed_.notify_all();
}

}  // namespace keel::pipeline
