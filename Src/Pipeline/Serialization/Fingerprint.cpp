// Stored checkpoints rely on what is digested here, and on its order, never changing.
#include <bit>
#include <cmath>
#include <variant>

#include "Pipeline/Schema.h"
#include "Pipeline/Serialization/Checkpoint.h"
#include "Pipeline/Serialization/Digest.h"

namespace keel::pipeline {
namespace {

enum Tag : std::uint8_t { End, Values, PerSample, Whole, Fraction, Text };

bool affectsBatches(const OperatorSpec& spec, std::string_view argument) {
    if (argument == drawsOfArgument) return true;
    // The reader's own state tells whether the files are the same.
    if (spec.type == "readers__File" && (argument == "file_root" || argument == "file_list")) return false;
    return !argument.starts_with('_') && argument != "preserve" && argument != "preserve_name" &&
           argument != "bytes_per_sample_hint";
}

/// True, 1 and 1.0 are alike, so that a later release may give a parameter a wider kind.
void addScalar(Digest& digest, const Argument::Scalar& scalar) {
    const auto addTagged = [&](Tag tag, std::uint64_t number) {
        digest.addNumber(tag);
        digest.addNumber(number);
    };
    if (const auto* const flag = std::get_if<bool>(&scalar)) return addTagged(Whole, *flag ? 1 : 0);
    if (const auto* const whole = std::get_if<std::int64_t>(&scalar)) return addTagged(Whole, *whole);
    if (const auto* const real = std::get_if<float>(&scalar)) {
        if (*real == std::trunc(*real) && std::abs(*real) < 0x1p62F) {
            return addTagged(Whole, static_cast<std::int64_t>(*real));
        }
        return addTagged(Fraction, std::isnan(*real) ? 0 : std::bit_cast<std::uint32_t>(*real));
    }
    digest.addNumber(Text);
    digest.addText(std::get<std::string>(scalar));
}

void addArgument(Digest& digest, std::string_view name, const Argument& argument) {
    const auto* const edge = std::get_if<Edge>(&argument.value);
    digest.addNumber(edge != nullptr ? PerSample : Values);
    digest.addText(name);
    if (edge != nullptr) return digest.addText(edge->name);
    if (const auto* const list = std::get_if<Argument::List>(&argument.value)) {
        for (const Argument::Scalar& element : *list) addScalar(digest, element);
    } else {
        addScalar(digest, std::get<Argument::Scalar>(argument.value));
    }
    digest.addNumber(End);
}

void addOperator(Digest& digest, const OperatorSpec& spec) {
    digest.addText(spec.type);
    digest.addText(spec.name);  // States are stored under it.
    for (const std::vector<Edge>* const edges : {&spec.inputs, &spec.outputs}) {
        digest.addNumber(edges->size());
        for (const Edge& edge : *edges) digest.addText(edge.name);
    }
    for (const auto& [name, argument] : spec.arguments) {
        if (affectsBatches(spec, name)) addArgument(digest, name, argument);
    }
    digest.addNumber(End);
}

}  // namespace

std::uint64_t fingerprintOf(const PipelineGraph& graph, int maxBatchSize) {
    Digest digest;
    digest.addNumber(maxBatchSize);
    digest.addNumber(graph.operators.size());
    for (const OperatorSpec& spec : graph.operators) {
        const OperatorType* const type = findType(graph, spec.type);
        addOperator(digest, type != nullptr ? conform(spec, *type) : spec);
    }
    for (const PipelineOutput& output : graph.outputs) digest.addText(output.edge.name);
    return digest.value();
}

}  // namespace keel::pipeline
