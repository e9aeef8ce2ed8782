module;

#include <format>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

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
    throw std::out_of_range(iteration_ ? std::format("there is no output {}: the pipeline has {}", output, size())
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
        throw std::out_of_range(std::format("there is no sample {}: the batch has {}", sample, samples));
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
    if (iteration_) executor_->release(*iteration_, stream_);
    iteration_.reset();
    executor_.reset();
}

Pipeline::Pipeline(const PipelineGraph& graph, const PipelineOptions& options)
    : executor_(std::make_shared<pipeline::Executor>(graph, options)) {}

Pipeline& Pipeline::operator=(Pipeline&& other) noexcept {
    Pipeline replaced{std::move(other)};
    std::swap(executor_, replaced.executor_);
    return *this;
}

Pipeline::~Pipeline() {
    if (executor_) executor_->stop();
}

const PipelineGraph& Pipeline::graph() const noexcept {
    return executor_->graph();
}

const PipelineOptions& Pipeline::options() const noexcept {
    return executor_->options();
}

const std::vector<PipelineInput>& Pipeline::inputs() const noexcept {
    return executor_->inputs();
}

ReaderInfo Pipeline::readerInfo(std::string_view name) const {
    return executor_->readerInfo(name);
}

void Pipeline::feed(std::string_view input, const TensorListView& batch, const FeedOptions& options) {
    executor_->feed(input, batch, options);
}

std::size_t Pipeline::queuedBatches(std::string_view input) const {
    return executor_->queuedBatches(input);
}

void Pipeline::run() {
    executor_->schedule(1);
}

int Pipeline::prefetchCount() const noexcept {
    return options().depth + options().hostDepth.value_or(0);
}

void Pipeline::prefetch() {
    executor_->schedule(prefetchCount());
}

PipelineOutputs Pipeline::next() {
    return fetch(std::nullopt);
}

PipelineOutputs Pipeline::next(CUstream_st* stream) {
    return fetch(stream);
}

PipelineOutputs Pipeline::fetch(std::optional<CUstream_st*> stream) {
    PipelineOutputs outputs;
    outputs.executor_ = executor_;
    outputs.iteration_ = executor_->takeOldest();
    const std::optional<pipeline::StreamMark>& done = outputs.iteration_->done;
    if (const std::exception_ptr failure = outputs.iteration_->failure) {
        if (done) pipeline::waitQuietly({&*done, 1});  // Borrowed inputs are the caller's again.
        std::rethrow_exception(failure);
    }
    if (done) {
        const auto gpu = executor_->selectGpu();
        stream ? done->holdUp(*stream) : done->wait();
        outputs.stream_ = stream;
    }
    return outputs;
}

std::string Pipeline::checkpoint(std::string_view userData) const {
    return executor_->checkpoint(userData);
}

std::string Pipeline::restore(std::string_view checkpoint) {
    return executor_->restore(checkpoint);
}

PipelineMemory Pipeline::memory() const {
    return executor_->memory();
}

}  // namespace keel
