#include "Pipeline/Execution/Program.h"

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Execution/Streams.h"
#include "Pipeline/Operators/Conditional/Conditional.h"
#include "Pipeline/Schema.h"

namespace keel::pipeline {
namespace {

class Transfer final : public BatchOperator {
public:
    enum Kind : std::uint8_t {
        ToHost,
        ToGpu,
        /// The device stage wrote the source, and may write the next batch's there before the copy has run.
        ToGpuThroughScratch,
    };

    explicit Transfer(Kind kind) : kind_(kind) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const TensorListView& batch = workspace.inputs[0];
        return {{batch.type(), batch.shape(), batch.layout()}};
    }

    void run(const Workspace& workspace) override {
        const TensorListView& from = workspace.inputs[0];
        copyBatch(workspace.outputs[0], kind_ == ToGpuThroughScratch ? staged(from, workspace) : from,
                  workspace.stream());
        if (kind_ == ToHost) StreamMark{workspace.stream()}.wait();
    }

private:
    static TensorListView staged(const TensorListView& batch, const Workspace& workspace) {
        TensorListView copy = workspace.scratchpad().allocTensorList<MemoryKind::Pinned>(batch.type(), batch.shape());
        copyBatch(copy, batch, std::nullopt);
        return copy;
    }

    Kind kind_;
};

Program::Role roleOf(const OperatorType* type) {
    static const PipelineGraph builtIn;
    if (type == findType(builtIn, splitType)) return Program::Role::Split;
    return type == findType(builtIn, mergeType) ? Program::Role::Merge : Program::Role::Plain;
}

class Resolver {
public:
    explicit Resolver(Program& program) : program_(program) {}

    void add(const OperatorSpec& given, const OperatorType* type, std::size_t index) {
        const std::string who = describe(given);
        if (type == nullptr) throw std::invalid_argument(who + ": Keel has no operator of this type");
        if (!type->make && type->name != externalSource) throw std::invalid_argument(who + ": its type has no make");
        if (!operatorNames_.insert(given.name).second) throw std::invalid_argument(who + ": its name is taken");

        Program::Node node{.spec = conform(given, *type), .type = *type, .index = index, .role = roleOf(type)};
        for (const Edge& input : node.spec.inputs) {
            const InputPlace place = type->placeOf(node.inputs.size());
            const bool onGpu = place == InputPlace::WithOperator && node.spec.backend == Backend::Gpu;
            node.inputs.push_back(place == InputPlace::Anywhere ? originalOf(input, who)
                                                                : valueOf({input.name, onGpu}, who));
        }
        for (const auto& [name, argument] : node.spec.arguments) {
            if (const auto* const edge = std::get_if<Edge>(&argument.value)) {
                node.argumentInputs.push_back(valueOf(edge->cpu(), who));
            }
        }
        for (Edge& output : node.spec.outputs) {
            output.onGpu = node.spec.backend != Backend::Cpu;
            if (find(output.cpu()) || find(output.gpu())) {
                throw std::invalid_argument(formatted("{}: another operator writes '{}' too", who, output.name));
            }
        }
        append(std::move(node));
    }

    /// Adds a copy if the edge is asked for on the other side.
    std::size_t valueOf(const Edge& edge, const std::string& who) {
        if (const auto value = find(edge)) return *value;
        const std::size_t source = originalOf(edge, who);
        const Transfer::Kind kind = !edge.onGpu                                        ? Transfer::ToHost
                                    : program_.values[source].stage == StageKind::Host ? Transfer::ToGpu
                                                                                       : Transfer::ToGpuThroughScratch;
        append({.spec = {.type = "Copy",
                         .name = edge.name + (edge.onGpu ? ".gpu()" : ".cpu()"),
                         .backend = Backend::Mixed,
                         .outputs = {edge}},
                .type = {.make = [kind](const OperatorSetup&) { return std::make_unique<Transfer>(kind); }},
                .isTransfer = true,
                .inputs = {source}});
        if (kind == Transfer::ToHost) program_.values.back().memory = MemoryKind::Pinned;
        if (kind == Transfer::ToGpu) program_.values[source].memory = MemoryKind::Pinned;
        return program_.values.size() - 1;
    }

private:
    std::optional<std::size_t> find(const Edge& edge) const {
        const auto found = values_.find({edge.name, edge.onGpu});
        return found != values_.end() ? std::optional{found->second} : std::nullopt;
    }

    /// The value as its operator wrote it, which comes before any copy.
    std::size_t originalOf(const Edge& edge, const std::string& who) const {
        const std::size_t value = std::min(find(edge.cpu()).value_or(SIZE_MAX), find(edge.gpu()).value_or(SIZE_MAX));
        if (value != SIZE_MAX) return value;
        throw std::invalid_argument(formatted("{}: no earlier operator writes '{}'", who, edge.name));
    }

    /// That of the node's outputs. Which branch a value is in shows only when its samples are known.
    int nestingOf(const Program::Node& node) const {
        if (node.role != Program::Role::Plain && node.argumentInputs.size() != 1) {
            throw std::invalid_argument(describe(node.spec) + ": it needs one edge as an argument, its 'predicate'");
        }
        std::set<int> found;
        const int ended = node.role == Program::Role::Merge ? 1 : 0;
        for (const std::size_t value : node.inputs) found.insert(program_.values[value].nesting - ended);
        for (const std::size_t value : node.argumentInputs) found.insert(program_.values[value].nesting);
        if (found.size() > 1) {
            throw std::invalid_argument(describe(node.spec) + ": its inputs are not inside the same conditionals");
        }
        return (found.empty() ? 0 : *found.begin()) + (node.role == Program::Role::Split ? 1 : 0);
    }

    void append(Program::Node node) {
        const int nesting = nestingOf(node);
        std::vector<std::size_t> read = node.inputs;
        read.insert(read.end(), node.argumentInputs.begin(), node.argumentInputs.end());
        node.stage = node.spec.backend == Backend::Cpu ? StageKind::Host : StageKind::Device;
        for (const std::size_t value : read) node.stage = std::max(node.stage, program_.values[value].stage);
        for (const std::size_t value : read)
            program_.values[value].crossesStages |= program_.values[value].stage != node.stage;

        for (const Edge& output : node.spec.outputs) {
            node.outputs.push_back(program_.values.size());
            values_[{output.name, output.onGpu}] = program_.values.size();
            program_.values.push_back({.stage = node.stage,
                                       .memory = output.onGpu ? MemoryKind::Device : MemoryKind::Host,
                                       .nesting = nesting});
        }
        program_.nodes.push_back(std::move(node));
    }

    Program& program_;
    std::set<std::string> operatorNames_;
    std::map<std::pair<std::string, bool>, std::size_t> values_;
};

}  // namespace

Program::Program(const PipelineGraph& graph) {
    if (graph.outputs.empty()) throw std::invalid_argument("a pipeline needs an output");
    Resolver resolver{*this};
    for (std::size_t index = 0; index < graph.operators.size(); ++index) {
        resolver.add(graph.operators[index], findType(graph, graph.operators[index].type), index);
    }
    for (const PipelineOutput& output : graph.outputs) {
        outputs.push_back(resolver.valueOf(output.edge, formatted("output {}", outputs.size())));
        values[outputs.back()].isOutput = true;
        if (values[outputs.back()].nesting == 0) continue;
        throw std::invalid_argument(formatted("the output '{}' is inside a branch: merge it first", output.edge.name));
    }
}

const Program::Node* Program::firstOnGpu() const {
    const auto found = std::ranges::find(nodes, StageKind::Device, &Node::stage);
    return found != nodes.end() ? &*found : nullptr;
}

}  // namespace keel::pipeline
