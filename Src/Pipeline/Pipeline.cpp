module;

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "Pipeline/Execution/Program.h"
#include "Pipeline/Execution/Streams.h"

module Keel.Pipeline;

import :Executor;
import :Iteration;

namespace keel {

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
        if (done) done->wait();  // Borrowed inputs are the caller's again.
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
