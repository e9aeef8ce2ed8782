module;

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "Pipeline/Execution/Program.h"
#include "Pipeline/Execution/Streams.h"
#include "Pipeline/Serialization/Checkpoint.h"

module Keel.Pipeline;

import :Executor;
import :Iteration;

namespace keel {
namespace {

/// Claims a pipeline for one call, and keeps its executor alive even if the pipeline is destroyed meanwhile.
struct Call {
    explicit Call(std::shared_ptr<pipeline::Executor> of) : executor(std::move(of)) {}

    std::shared_ptr<pipeline::Executor> executor;
    detail::ExclusiveUse::Claim claim = executor->claim();
};

void end(const std::shared_ptr<pipeline::Executor>& executor) noexcept {
    if (executor->isInherited()) return pipeline::abandon(executor);
    if (!executor->isOwnThread()) return executor->stop();
    // One of its operators is destroying it, and a thread cannot wait for its own end.
    executor->requestStop();
    try {
        std::thread{[executor] { executor->stop(); }}.detach();
    } catch (const std::exception&) {
        pipeline::abandon(executor);
    }
}

}  // namespace

Pipeline::Pipeline(const PipelineGraph& graph, const PipelineOptions& options)
    : executor_(std::make_shared<pipeline::Executor>(graph, options)) {}

Pipeline& Pipeline::operator=(Pipeline&& other) noexcept {
    Pipeline replaced{std::move(other)};
    std::swap(executor_, replaced.executor_);
    return *this;
}

Pipeline::~Pipeline() {
    if (executor_) end(executor_);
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
    Call{executor_}.executor->schedule(1);
}

int Pipeline::prefetchCount() const noexcept {
    return options().depth + options().hostDepth.value_or(0);
}

void Pipeline::prefetch() {
    Call{executor_}.executor->schedule(prefetchCount());
}

PipelineOutputs Pipeline::next() {
    return fetch(std::nullopt);
}

PipelineOutputs Pipeline::next(CUstream_st* stream) {
    return fetch(stream);
}

PipelineOutputs Pipeline::fetch(std::optional<CUstream_st*> stream) {
    const Call call{executor_};
    PipelineOutputs outputs;
    outputs.executor_ = call.executor;
    outputs.iteration_ = call.executor->takeOldest();
    const std::optional<pipeline::StreamMark>& done = outputs.iteration_->done;
    if (const std::exception_ptr failure = outputs.iteration_->failure) {
        if (done) done->wait();  // Borrowed inputs are the caller's again.
        std::rethrow_exception(failure);
    }
    if (done) {
        const auto gpu = call.executor->selectGpu();
        stream ? done->holdUp(*stream) : done->wait();
        outputs.stream_ = stream;
    }
    return outputs;
}

std::string Pipeline::checkpoint(std::string_view userData) const {
    return executor_->checkpoint(userData);
}

std::string Pipeline::restore(std::string_view checkpoint) {
    return Call{executor_}.executor->restore(checkpoint);
}

std::string Pipeline::userDataOf(std::string_view checkpoint) {
    return pipeline::decodeCheckpoint(checkpoint).userData;
}

PipelineMemory Pipeline::memory() const {
    return executor_->memory();
}

}  // namespace keel
