#include "Pipeline/Limits.h"

#include <algorithm>
#include <stdexcept>

#include "Common/Format.h"
#include "Pipeline/Failures.h"
#include "Pipeline/Schema.h"

namespace keel::pipeline {

void Limit::check(std::size_t found) const {
    if (found > most) throw std::invalid_argument(formatted("the limit is {} {}, found {}", most, what, found));
}

void checkLimits(const PipelineGraph& graph) {
    limits::operators.check(graph.operators.size());
    limits::inputs.check(std::ranges::count(graph.operators, externalSource, &OperatorSpec::type));
    limits::outputs.check(graph.outputs.size());
    for (const OperatorSpec& spec : graph.operators) {
        limits::nameBytes.check(spec.name.size());
        try {
            limits::operatorInputs.check(spec.inputs.size());
            limits::operatorOutputs.check(spec.outputs.size());
        } catch (...) {
            rethrowAt(describe(spec));
        }
    }
    for (const PipelineOutput& output : graph.outputs)
        limits::rank.check(std::max(output.declared.rank.value_or(0), 0));
}

}  // namespace keel::pipeline
