module;

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/StartThread.h"
#include "Pipeline/Execution/Batch.h"
#include "Pipeline/Execution/Program.h"
#include "Pipeline/Execution/Streams.h"
#include "Pipeline/Limits.h"
#include "Pipeline/Schema.h"
#include "Pipeline/Serialization/Checkpoint.h"

module Keel.Pipeline;

import :Executor;

namespace keel::pipeline {
namespace {

thread_local const Executor* ownerOfThisThread = nullptr;

PipelineGraph checked(const PipelineGraph& graph) {
    checkLimits(graph);
    return graph;
}

PipelineOptions checked(const PipelineOptions& options) {
    const auto require = [](std::string_view what, int value, int least, int most) {
        if (value >= least && value <= most) return;
        throw std::invalid_argument(
            formatted("a pipeline's {} must be from {} to {}, not {}", what, least, most, value));
    };
    require("batch size", options.batchSize, 1, limits::batchSize);
    require("number of threads", options.threads, 0, limits::threads);
    require("queue depth", options.depth, 1, limits::depth);
    require("host queue depth", options.hostDepth.value_or(1), 1, limits::depth);
    return options;
}

std::uint64_t freshSeed() {
    std::random_device device;
    return std::uint64_t{device()} << 32 | device();
}

void checkOutput(const PipelineOutput& output, const TensorListView& batch) try {
    checkDeclared(output.declared, batch, "output", output.edge.name);
} catch (const std::invalid_argument& error) {
    throw BatchError(error.what(), std::nullopt);
}

template <class Ring>
auto& slotOf(Ring& ring, const Iteration& iteration) {
    return ring[iteration.number % ring.size()];
}

}  // namespace

Executor::Executor(const PipelineGraph& graph, const PipelineOptions& options)
    : graph_(checked(graph)), options_(checked(options)), program_(graph), resources_(program_, options) {
    std::map<std::string_view, const Program::Node*> inputsByName;
    for (const Program::Node& node : program_.nodes) {
        if (node.isInput()) inputsByName[node.spec.name] = &node;
    }
    for (const auto& [name, node] : inputsByName) {
        const Input& input = inputs_.emplace_back(*node, resources_.storages[node->outputs.front()], options.batchSize);
        descriptions_.push_back(input.description());
    }

    const std::size_t depth = options.depth;
    addLane(StageKind::Host,
            {.crossing = resources_.gpu ? static_cast<std::size_t>(options.hostDepth.value_or(options.depth)) : 0,
             .outputs = depth + options.hostDepth.value_or(0)});
    if (resources_.gpu) addLane(StageKind::Device, {.crossing = 0, .outputs = depth});

    position_ = {.fingerprint = fingerprintOf(graph, options.batchSize),
                 .seed = options.seed ? *options.seed : freshSeed()};
    for (const Lane& lane : lanes_) lane.stage->saveStates(position_.states);
    if (!options.async) return;
    try {
        for (Lane& lane : lanes_) {
            startThread(threads_, [this, &lane] {
                ownerOfThisThread = this;
                for (Lock lock{mutex_};; step(lane, lock)) {
                    changed_.wait(lock, [&] { return stopping_ || readyFor(lane) != nullptr; });
                    if (stopping_) return;
                }
            });
        }
    } catch (...) {
        stop();
        throw;
    }
}

Executor::~Executor() {
    for (const Lane& lane : lanes_) {
        for (const std::shared_ptr<Iteration>& last : lane.ofOutputs) {
            if (last) waitQuietly(last->readers[lane.position]);
        }
    }
}

void Executor::addLane(StageKind kind, RingSizes rings) {
    const auto isOwnOutput = [&](const Program::Value& value) { return value.isOutput && value.stage == kind; };
    lanes_.push_back({.position = lanes_.size(),
                      .stage = std::make_unique<Stage>(program_, kind, resources_.contextsOf(kind), resources_.storages,
                                                       rings, options_),
                      .ofOutputs = Ring(rings.outputs),
                      .ofCrossing = Ring(rings.crossing),
                      .hasOutputs = std::ranges::any_of(program_.values, isOwnOutput)});
}

void Executor::requestStop() noexcept {
    const Lock lock{mutex_};
    stopping_ = true;
    changed_.notify_all();
}

void Executor::stop() noexcept {
    requestStop();
    threads_.clear();
    if (resources_.gpu) detail::internalsOf(*resources_.gpu).synchronizeQuietly();
}

bool Executor::isInherited() const noexcept {
    return getpid() != process_;
}

void Executor::requireNotInherited() const {
    if (isInherited()) throw std::logic_error("a pipeline cannot be used after fork: make one in each process");
}

detail::ExclusiveUse::Claim Executor::claim() {
    requireNotInherited();
    if (isOwnThread()) throw std::logic_error("this pipeline cannot be used from its own operator");
    return use_.claim();
}

bool Executor::isOwnThread() const noexcept {
    return ownerOfThisThread == this;
}

void Executor::requireRunning() const {
    if (stopping_) throw std::logic_error("the pipeline was destroyed during this call");
}

std::shared_ptr<void> Executor::selectGpu() const {
    return pipeline::selectGpu(resources_.gpu ? std::optional{options_.device.index} : std::nullopt);
}

Input& Executor::inputNamed(std::string_view name) {
    std::string known;
    for (Input& input : inputs_) {
        if (input.description().name == name) return input;
        known.append(known.empty() ? "" : ", ").append(input.description().name);
    }
    throw std::invalid_argument(
        formatted("the pipeline has no input '{}'; it has {}", name, known.empty() ? "none" : known));
}

void Executor::feed(std::string_view name, const TensorListView& batch, const FeedOptions& options) {
    requireNotInherited();
    Input& input = inputNamed(name);
    TensorListView settled = input.check(batch);
    const auto gpu = selectGpu();
    Lock lock{mutex_};
    std::shared_ptr<FedBatch> fed = input.claim();
    lock.unlock();
    try {
        input.fill(*fed, std::move(settled), options);
    } catch (...) {
        lock.lock();  // The next claim must see what was written.
        fed.reset();
        throw;
    }
    lock.lock();
    input.push(std::move(fed));
    bindInputs();
    changed_.notify_all();
}

std::size_t Executor::queuedBatches(std::string_view name) {
    requireNotInherited();
    const Lock lock{mutex_};
    return inputNamed(name).queued();
}

void Executor::schedule(std::size_t batches) {
    Lock lock{mutex_};
    for (const Input& input : inputs_) {
        if (input.isBlocking() || input.canServe(unbound_ + batches)) continue;
        throw std::logic_error(formatted("the input '{}' has {} batches queued and needs {}: feed it first",
                                         input.description().name, input.queued(), unbound_ + batches));
    }
    for (std::size_t i = 0; i < batches; ++i) {
        scheduled_.push_back(
            std::make_shared<Iteration>(Iteration{.number = taken_ + scheduled_.size(),
                                                  .seed = position_.seed,
                                                  .batches = std::vector<Batch>(program_.values.size())}));
        ++unbound_;
        bindInputs();
        if (const std::exception_ptr mismatch = scheduled_.back()->failure) {
            boundSamples_ = scheduled_.back()->firstSample;
            scheduled_.pop_back();
            advance(lock);
            std::rethrow_exception(mismatch);
        }
    }
    advance(lock);
}

void Executor::bindInputs() {
    const auto hasBatch = [](const Input& input) { return input.canServe(1); };
    for (; unbound_ > 0 && std::ranges::all_of(inputs_, hasBatch); --unbound_) {
        Iteration& iteration = *scheduled_[scheduled_.size() - unbound_];
        iteration.batchSize = options_.batchSize;
        for (Input& input : inputs_) {
            const std::size_t samples = (iteration.feeds[input.value()] = input.take())->batch.view.size();
            if (&input == &inputs_.front()) iteration.batchSize = samples;
            if (samples == iteration.batchSize) continue;
            iteration.failure = std::make_exception_ptr(std::invalid_argument(
                formatted("the input '{}' was fed {} samples and '{}' {}, so that batch of every input is dropped",
                          descriptions_.front().name, iteration.batchSize, input.description().name, samples)));
        }
        iteration.firstSample = std::exchange(boundSamples_, boundSamples_ + iteration.batchSize);
    }
}

Iteration* Executor::readyFor(const Lane& lane) const {
    if (lane.next - taken_ >= scheduled_.size() - unbound_) return nullptr;
    Iteration& iteration = *scheduled_[lane.next - taken_];
    if (iteration.stagesRun < lane.position) return nullptr;
    if (const auto& last = slotOf(lane.ofOutputs, iteration); lane.hasOutputs && last && !last->isReleased)
        return nullptr;
    if (lane.ofCrossing.empty()) return &iteration;
    const auto& last = slotOf(lane.ofCrossing, iteration);
    return last && last->stagesRun < lanes_.size() ? nullptr : &iteration;
}

void Executor::step(Lane& lane, Lock& lock) {
    const std::shared_ptr<Iteration> iteration = scheduled_[lane.next - taken_];
    const std::shared_ptr<Iteration> lastOfOutputs = std::exchange(slotOf(lane.ofOutputs, *iteration), iteration);
    // The GPU must be done with what crosses to it. Waiting in the device stage keeps the host from racing ahead.
    const std::shared_ptr<Iteration> awaited =
        lane.ofCrossing.empty() ? lastOfOutputs : std::exchange(slotOf(lane.ofCrossing, *iteration), iteration);
    const bool isLast = lane.position + 1 == lanes_.size();
    lock.unlock();

    std::span<const StreamMark> readers;
    if (lane.hasOutputs && lastOfOutputs) readers = lastOfOutputs->readers[lane.position];
    if (awaited && awaited->done) iteration->attempt([&] { awaited->done->wait(); });
    lane.stage->run(*iteration, readers);
    for (std::size_t i = 0; isLast && !iteration->failure && i < program_.outputs.size(); ++i) {
        iteration->attempt([&] { checkOutput(graph_.outputs[i], iteration->batches[program_.outputs[i]].view); });
    }

    lock.lock();
    ++iteration->stagesRun;
    ++lane.next;
    changed_.notify_all();
}

void Executor::advance(Lock& lock) {
    if (options_.async) return changed_.notify_all();
    for (auto lane = lanes_.begin(); lane != lanes_.end();) {
        if (readyFor(*lane) == nullptr) {
            ++lane;
        } else {
            step(*lane, lock);
            requireRunning();
            lane = lanes_.begin();
        }
    }
}

void Executor::findBuffersFor(const Iteration& iteration) {
    for (Lane& lane : lanes_) {
        auto& last = slotOf(lane.ofOutputs, iteration);
        if (!lane.hasOutputs || !last || last->number >= iteration.number || last->isReleased) continue;
        if (!options_.replacesHeldBuffers) {
            throw std::logic_error(
                formatted("batch {} needs the buffers of batch {}, whose outputs are still held: release them first",
                          iteration.number, last->number));
        }
        lane.stage->handOverOutputs(*last, program_);
        last.reset();
    }
}

std::shared_ptr<Iteration> Executor::takeOldest() {
    Lock lock{mutex_};
    if (scheduled_.empty()) throw std::logic_error("no batch is scheduled: run or prefetch first");
    std::shared_ptr<Iteration> iteration = scheduled_.front();
    findBuffersFor(*iteration);
    changed_.wait(lock, [&] { return stopping_ || unbound_ < scheduled_.size(); });
    advance(lock);
    changed_.wait(lock, [&] { return stopping_ || iteration->stagesRun == lanes_.size(); });
    requireRunning();

    scheduled_.pop_front();
    ++taken_;
    position_.samples = iteration->firstSample + iteration->batchSize;
    position_.states = std::move(iteration->states);
    return iteration;
}

}  // namespace keel::pipeline
