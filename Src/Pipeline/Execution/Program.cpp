#include "Pipeline/Execution/Program.h"

#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Execution/Streams.h"
#include "Pipeline/Schema.h"

namespace keel::pipeline {
namespace {

class Transfer final : public BatchOperator {
public:
    explicit Transfer(const OperatorSetup& setup) : toHost_(!setup.spec().outputs.front().onGpu) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const TensorListView& batch = workspace.inputs[0];
        return {{batch.type(), batch.shape(), batch.layout()}};
    }

    void run(const Workspace& workspace) override {
        copyBatch(workspace.outputs[0], workspace.inputs[0], workspace.stream());
        if (toHost_) StreamMark{workspace.stream()}.wait();
    }

private:
    bool toHost_;
};

class Resolver {
public:
    explicit Resolver(Program& program) : program_(program) {}

    void add(const OperatorSpec& given, const OperatorType* type, std::size_t index) {
        const std::string who = describe(given);
        if (type == nullptr) throw std::invalid_argument(who + ": Keel has no operator of this type");
        if (!type->make && type->name != externalSource) throw std::invalid_argument(who + ": its type has no make");
        if (!operatorNames_.insert(given.name).second) throw std::invalid_argument(who + ": its name is taken");

        Program::Node node{.spec = conform(given, *type), .type = *type, .index = index};
        for (const Edge& input : node.spec.inputs) {
            node.inputs.push_back(valueOf({input.name, node.spec.backend == Backend::Gpu}, who));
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
        const auto source = find({edge.name, !edge.onGpu});
        if (!source) throw std::invalid_argument(formatted("{}: no earlier operator writes '{}'", who, edge.name));
        append({.spec = {.type = "Copy",
                         .name = edge.name + (edge.onGpu ? ".gpu()" : ".cpu()"),
                         .backend = Backend::Mixed,
                         .outputs = {edge}},
                .type = {.make = makeOperator<Transfer>},
                .isTransfer = true,
                .inputs = {*source}});
        program_.values[edge.onGpu ? *source : program_.values.size() - 1].memory = MemoryKind::Pinned;
        return program_.values.size() - 1;
    }

private:
    std::optional<std::size_t> find(const Edge& edge) const {
        const auto found = values_.find({edge.name, edge.onGpu});
        return found != values_.end() ? std::optional{found->second} : std::nullopt;
    }

    void append(Program::Node node) {
        std::vector<std::size_t> read = node.inputs;
        read.insert(read.end(), node.argumentInputs.begin(), node.argumentInputs.end());
        node.stage = node.spec.backend == Backend::Cpu ? StageKind::Host : StageKind::Device;
        for (const std::size_t value : read) node.stage = std::max(node.stage, program_.values[value].stage);
        for (const std::size_t value : read)
            program_.values[value].crossesStages |= program_.values[value].stage != node.stage;

        for (const Edge& output : node.spec.outputs) {
            node.outputs.push_back(program_.values.size());
            values_[{output.name, output.onGpu}] = program_.values.size();
            program_.values.push_back({node.stage, output.onGpu ? MemoryKind::Device : MemoryKind::Host});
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
    }
}

const Program::Node* Program::firstOnGpu() const {
    const auto found = std::ranges::find(nodes, StageKind::Device, &Node::stage);
    return found != nodes.end() ? &*found : nullptr;
}

}  // namespace keel::pipeline
