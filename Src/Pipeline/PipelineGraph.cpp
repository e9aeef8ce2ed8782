#include "Pipeline/PipelineGraph.h"
#include "Common/Format.h"

#include "Pipeline/Limits.h"
#include "Pipeline/Schema.h"

namespace keel {
namespace {

std::optional<std::string> takeText(OperatorArguments& arguments, const std::string& name) {
    const auto taken = arguments.extract(name);
    if (taken.empty()) return std::nullopt;
    const auto* const scalar = std::get_if<Argument::Scalar>(&taken.mapped().value);
    if (const auto* const text = std::get_if<std::string>(scalar)) return *text;
    OperatorSetup::refuse(name, "needs a text");
}

}  // namespace

std::vector<Edge> PipelineGraph::addWithOutputs(std::size_t count, std::string type, std::vector<Edge> inputs,
                                                OperatorArguments arguments) {
    pipeline::limits::operators.check(operators.size() + 1);
    pipeline::limits::operatorOutputs.check(count);
    OperatorSpec spec{.type = std::move(type), .inputs = std::move(inputs)};
    spec.name = takeText(arguments, "name").value_or(formatted("__{}_{}", spec.type, operators.size()));
    pipeline::limits::nameBytes.check(spec.name.size());
    if (const std::optional<std::string> device = takeText(arguments, "device")) {
        spec.backend = pipeline::parseBackend(*device);
    } else if (std::ranges::any_of(spec.inputs, &Edge::onGpu)) {
        spec.backend = Backend::Gpu;
    }
    const OperatorType* const known = pipeline::findType(*this, spec.type);
    for (std::size_t i = 0; i < spec.inputs.size(); ++i) {
        const InputPlace place = known != nullptr ? known->placeOf(i) : InputPlace::WithOperator;
        if (place != InputPlace::Anywhere)
            spec.inputs[i].onGpu = place != InputPlace::Host && spec.backend == Backend::Gpu;
    }
    spec.arguments = std::move(arguments);
    for (std::size_t i = 0; i < count; ++i) {
        spec.outputs.push_back(
            {count == 1 ? spec.name : formatted("{}[{}]", spec.name, i), spec.backend != Backend::Cpu});
    }
    return operators.emplace_back(std::move(spec)).outputs;
}

Edge PipelineGraph::input(const std::string& name, const BatchDeclaration& declared, OperatorArguments arguments) {
    arguments["name"] = name;
    if (declared.type) arguments["dtype"] = *declared.type;
    if (declared.rank) arguments["ndim"] = *declared.rank;
    if (!declared.layout.empty()) arguments["layout"] = declared.layout;
    return add(std::string{pipeline::externalSource}, {}, std::move(arguments));
}

void PipelineGraph::output(Edge edge, BatchDeclaration declared) {
    outputs.push_back({std::move(edge), std::move(declared)});
}

}  // namespace keel
