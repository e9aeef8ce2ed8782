module;

#include <algorithm>
#include <atomic>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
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
#include "Pipeline/Failures.h"
#include "Pipeline/Operators/Draws.h"
#include "Pipeline/Operators/ViewOperator.h"
#include "Pipeline/Schema.h"

module Keel.Pipeline;

import :Stage;

namespace keel::pipeline {
namespace {

std::vector<TensorListView> viewsOf(const std::vector<std::size_t>& values, const Iteration& iteration) {
    std::vector<TensorListView> views;
    views.reserve(values.size());
    for (const std::size_t value : values) views.push_back(iteration.batches[value].view);
    return views;
}

/// Throws the present exception again, with the operator and the sample named.
[[noreturn]] void blame(const Program::Node& node, const Iteration& iteration) try {
    throw;
} catch (const SampleError& error) {
    const Batch samples = samplesFor(node, iteration.batches, iteration.places);
    const std::size_t place =
        error.sample() < samples.places->size() ? (*samples.places)[error.sample()] : error.sample();
    const std::string origin{samples.originOf(place)};
    throw BatchError(formatted("{}, sample {}{}: {}", describe(node.spec), place,
                               origin.empty() ? "" : " from '" + origin + "'", error.what()),
                     place);
} catch (const std::bad_alloc&) {
    throw;
} catch (const std::exception& error) {
    if (isDeviceFailure(error)) rethrowAt(describe(node.spec));
    throw BatchError(formatted("{}: {}", describe(node.spec), error.what()), std::nullopt);
}

std::size_t lentBytes(const ScratchPool& pool) {
    std::size_t bytes = 0;
    for (const MemoryKind kind : {MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Host, MemoryKind::Managed}) {
        bytes += pool.getUse(kind).lentBytes;
    }
    return bytes;
}

}  // namespace

Stage::Stage(const Program& program, StageKind kind, StageContexts contexts, std::deque<Storage>& storages,
             RingSizes rings, const PipelineOptions& options)
    : contexts_(contexts), storages_(storages), savesStates_(options.checkpoints) {
    if (contexts.gpu != nullptr) {
        branchMemory_.emplace(*contexts.gpu, MemoryKind::Device, options.deviceBytesCap.has_value());
    } else if (contexts.cpu != nullptr) {
        branchMemory_.emplace(*contexts.cpu, MemoryKind::Host, options.hostBytesCap.has_value());
    }
    for (const Program::Node& node : program.nodes) {
        if (node.stage != kind) continue;
        Step& step = steps_.emplace_back();
        step.node = &node;
        if (node.isInput()) continue;
        makeOperator(step, options.batchSize);
        step.viewer = dynamic_cast<const ViewOperator*>(step.batchOperator.get());
        if (step.viewer != nullptr && !step.viewer->keepsAlignment()) step.viewer = nullptr;
        for (const std::size_t output : node.outputs) {
            const Program::Value& value = program.values[output];
            if (!value.staysInStage()) step.viewer = nullptr;
            const bool isShared = value.nesting > 0 && value.staysInStage() && value.memory == branchMemory_->kind();
            step.rings.emplace_back(isShared              ? 0
                                    : value.isOutput      ? rings.outputs
                                    : value.crossesStages ? rings.crossing
                                                          : 1);
        }
    }
    findLastReaders(program.values.size());
}

void Stage::findLastReaders(std::size_t values) {
    std::vector<std::size_t> lastReaders(values);
    for (std::size_t index = steps_.size(); index-- > 0;) {
        const Step& step = steps_[index];
        std::size_t lastOfInputs = index;
        for (std::size_t i = 0; i < step.rings.size(); ++i) {
            const std::size_t value = step.node->outputs[i];
            const std::size_t last = std::max(index, lastReaders[value]);
            if (step.viewer != nullptr) {
                lastOfInputs = std::max(lastOfInputs, last);  // Whatever reads a view reads what it shows.
            } else if (step.rings[i].empty()) {
                steps_[last].lastToRead.push_back(value);
            }
        }
        for (const std::size_t value : step.node->inputs)
            lastReaders[value] = std::max(lastReaders[value], lastOfInputs);
        for (const std::size_t value : step.node->argumentInputs)
            lastReaders[value] = std::max(lastReaders[value], index);
    }
}

IExecutionContext& Stage::contextOf(const Program::Node& node) const {
    return node.spec.backend == Backend::Cpu ? *contexts_.cpu : *contexts_.gpu;
}

void Stage::makeOperator(Step& step, std::size_t maxBatchSize) try {
    IExecutionContext& context = contextOf(*step.node);
    const auto allocate = [&context, &step](MemoryKind kind, std::size_t bytes) {
        const auto buffer = std::shared_ptr<Buffer>{new Buffer{context.allocate(bytes, kind)}, [&step](Buffer* ended) {
                                                        step.lastingBytes -= ended->size();
                                                        delete ended;
                                                    }};
        step.lastingBytes += bytes;
        return std::shared_ptr<void>{buffer, buffer->data()};
    };
    const OperatorSetup setup{step.node->spec, maxBatchSize, allocate};
    if (const std::int64_t seed = setup.integer("seed", -1); seed >= 0) step.ownSeed = seed;
    step.drawsOf = setup.integer(drawsOfArgument, static_cast<std::int64_t>(step.node->index));
    context.enqueue("making an operator", [&] { step.batchOperator = step.node->type.make(setup); });
    if (!step.batchOperator) throw std::invalid_argument("its type made no operator");
} catch (...) {
    // Work that operators have enqueued must end before they do. If the GPU is lost, this reports that instead.
    contextOf(*step.node).synchronize();
    rethrowAt(describe(step.node->spec));
}

void Stage::run(Iteration& iteration, std::span<const StreamMark> readers) noexcept {
    iteration.attempt([&] {
        for (const StreamMark& reader : readers) follow(reader);
        if (!iteration.places) iteration.places = everyPlace(iteration.batchSize);
        if (branchMemory_) branchMemory_->beginBatch();
        for (Step& step : steps_) {
            if (!iteration.failure) runStep(step, iteration);
        }
    });
    if (contexts_.gpu != nullptr) {
        iteration.attempt([&] { contexts_.gpu->enqueue("mark", [&] { iteration.done.emplace(contexts_.stream); }); });
    }
    if (savesStates_) iteration.attempt([&] { saveStates(iteration.states); });
}

void Stage::follow(const StreamMark& mark) const {
    if (contexts_.gpu == nullptr) return mark.wait();
    contexts_.gpu->enqueue("wait", [&] { mark.holdUp(contexts_.stream); });
}

void Stage::runStep(Step& step, Iteration& iteration) try {
    const Program::Node& node = *step.node;
    if (node.isInput()) {
        const FedBatch& fed = *iteration.feeds.at(node.outputs.front());
        if (fed.arrived) follow(*fed.arrived);
        iteration.batches[node.outputs.front()] = {fed.batch.view, fed.batch.origins, iteration.places};
        return;
    }
    const Batch samples = samplesFor(node, iteration.batches, iteration.places);
    routeSamples(node, samples, iteration.batches);
    if (!samples.places->empty()) {
        IExecutionContext& context = contextOf(node);
        DynamicScratchpad scratchpad{context};
        context.enqueue(node.spec.name.c_str(), [&] { runOperator(step, iteration, samples.places, scratchpad); });
        raiseTo(step.scratchBytes, lentBytes(*context.getScratchPool()));
    }
    for (const std::size_t value : step.lastToRead) branchMemory_->takeBack(value);
} catch (const OutOfMemory&) {
    giveBackMemory(iteration);
    blame(*step.node, iteration);
} catch (...) {
    if (std::ranges::any_of(storages_, &Storage::isCapped)) giveBackMemory(iteration);
    blame(*step.node, iteration);
}

void Stage::giveBackMemory(Iteration& iteration) {
    for (IExecutionContext* const context : {contexts_.gpu, contexts_.cpu}) {
        if (context == nullptr) continue;
        context->synchronize();
        context->getScratchPool()->trim();
    }
    if (branchMemory_) branchMemory_->free();
    for (Step& step : steps_) {
        for (std::size_t i = 0; i < step.rings.size(); ++i) {
            if (step.rings[i].empty()) continue;
            storages_[step.node->outputs[i]].free(step.rings[i][iteration.number % step.rings[i].size()]);
        }
    }
    for (const auto& [value, fed] : iteration.feeds) {
        if (fed->isRepeated) continue;
        if (fed->arrived) fed->arrived->wait();
        storages_[value].free(fed->buffer);
    }
}

void Stage::handOverOutputs(Iteration& iteration, const Program& program) {
    iteration.ownBuffers.reserve(iteration.ownBuffers.size() + program.outputs.size());
    for (Step& step : steps_) {
        for (std::size_t i = 0; i < step.rings.size(); ++i) {
            const std::size_t value = step.node->outputs[i];
            if (!program.values[value].isOutput) continue;
            iteration.ownBuffers.push_back(
                storages_[value].take(step.rings[i][iteration.number % step.rings[i].size()]));
        }
    }
}

void Stage::runOperator(Step& step, Iteration& iteration, const Places& places, Scratchpad& scratchpad) {
    const Program::Node& node = *step.node;
    const std::vector<TensorListView> inputs = viewsOf(node.inputs, iteration);
    const std::vector<TensorListView> argumentInputs = viewsOf(node.argumentInputs, iteration);
    Workspace workspace{.inputs = inputs,
                        .kernel = contextOf(node).getKernelContext(scratchpad),
                        .argumentInputs = argumentInputs,
                        .batchSize = places->size(),
                        .firstSample = iteration.firstSample,
                        .seed = step.ownSeed ? *step.ownSeed : Draws{iteration.seed, step.drawsOf}.next(),
                        .places = *places};
    if (node.spec.backend == Backend::Mixed && contexts_.cpu != nullptr) {
        workspace.kernel.cpu = contexts_.cpu->getKernelContext(scratchpad).cpu;
    }

    if (step.viewer != nullptr) {
        std::vector<TensorListView> views = step.viewer->views(workspace);
        for (std::size_t i = 0; i < views.size(); ++i) iteration.batches[node.outputs[i]].view = std::move(views[i]);
        return;
    }

    std::vector<OutputDescription> described = step.batchOperator->setup(workspace);
    if (described.size() != node.outputs.size()) {
        throw std::logic_error(formatted("it described {} outputs, and has {}", described.size(), node.outputs.size()));
    }
    std::vector<std::string> ownOrigins = step.batchOperator->origins(workspace);
    const Origins origins = ownOrigins.empty() ? nullptr : originsAt(places, std::move(ownOrigins));
    for (std::size_t i = 0; i < described.size(); ++i) {
        Batch& output = iteration.batches[node.outputs[i]];
        if (described[i].shape.size() != output.places->size()) {
            throw std::logic_error(formatted("it described {} samples for a batch of {}", described[i].shape.size(),
                                             output.places->size()));
        }
        if (origins) output.origins = origins;
        output.view = placeOutput(step, i, iteration, std::move(described[i]));
    }
    const std::vector<TensorListView> outputs = viewsOf(node.outputs, iteration);
    workspace.outputs = outputs;
    step.batchOperator->run(workspace);
}

TensorListView Stage::placeOutput(Step& step, std::size_t output, const Iteration& iteration,
                                  OutputDescription described) {
    const std::size_t value = step.node->outputs[output];
    const std::size_t bytes = bytesOf(described);
    std::vector<Buffer>& ring = step.rings[output];
    if (ring.empty()) return storages_[value].place(branchMemory_->lend(value, bytes), std::move(described));
    Buffer& buffer = ring[iteration.number % ring.size()];
    if (contexts_.gpu != nullptr && buffer.size() > 0 && bytes > buffer.size()) contexts_.gpu->synchronize();
    return storages_[value].fit(buffer, std::move(described));
}

void Stage::saveStates(std::map<std::string, std::string>& states) const {
    const auto gpu =
        selectGpu(contexts_.gpu != nullptr ? std::optional{contexts_.gpu->getDeviceId().index} : std::nullopt);
    for (const Step& step : steps_) {
        if (!step.batchOperator) continue;
        if (std::string state = step.batchOperator->saveState(); !state.empty())
            states[step.node->spec.name] = std::move(state);
    }
}

const Stage::Step& Stage::stepOf(const Program::Node& node) const {
    return *std::ranges::lower_bound(steps_, &node, {}, &Step::node);
}

BatchOperator* Stage::operatorOf(const Program::Node& node) const {
    return stepOf(node).batchOperator.get();
}

OperatorMemory Stage::memoryOf(const Program::Node& node) const {
    const Step& step = stepOf(node);
    OperatorMemory memory{.name = node.spec.name, .lastingBytes = step.lastingBytes, .scratchBytes = step.scratchBytes};
    for (const std::size_t value : node.outputs) memory.outputs.push_back(storages_[value].use());
    return memory;
}

}  // namespace keel::pipeline
