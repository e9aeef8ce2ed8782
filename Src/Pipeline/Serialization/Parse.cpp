module;

#include <algorithm>
#include <climits>
#include <cstdint>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Formats/Support/File.h"
#include "Pipeline/Failures.h"
#include "Pipeline/Limits.h"
#include "Pipeline/Schema.h"
#include "Pipeline/Serialization/Messages.h"

module Keel.Pipeline;

namespace keel::pipeline {
namespace {

using formats::quote;
using wire::textOf;

/// DALI still writes its operators' former names, if a pipeline was defined with them.
std::string presentNameOf(std::string_view type) {
    if (type == "FileReader") return "readers__File";
    if (type == "ImageDecoder") return "decoders__Image";
    if (type == "ImageDecoderCrop") return "decoders__ImageCrop";
    if (type == "ImageDecoderRandomCrop") return "decoders__ImageRandomCrop";
    if (type == "ImageDecoderSlice") return "decoders__ImageSlice";
    if (type == "CoinFlip") return "random__CoinFlip";
    if (type == "Uniform") return "random__Uniform";
    if (type == "NormalDistribution") return "random__Normal";
    return std::string{type};
}

template <class Message>
Argument::Scalar scalarOf(const Message& message, std::string_view name) {
    const std::string_view type = textOf(message.type);
    const auto only = [&](std::size_t count, const auto* values) {
        if (count != 1) OperatorSetup::refuse(name, formatted("holds {} values of its type; expected 1", count));
        return *values;
    };
    if (type == "bool") return only(message.n_flags, message.flags) != 0;
    if (type == "int64") return only(message.n_integers, message.integers);
    if (type == "float") return only(message.n_reals, message.reals);
    if (type == "string") return std::string{textOf(only(message.n_texts, message.texts))};
    OperatorSetup::refuse(name, formatted("has the type {}; expected bool, int64, float or string", quote(type)));
}

Argument argumentOf(const wire::Argument& message) {
    const std::string_view name = textOf(message.name);
    Argument argument;
    if (message.is_list == 0) {
        argument.value = scalarOf(message, name);
        return argument;
    }
    if (message.n_flags + message.n_integers + message.n_reals + message.n_texts > 0) {
        OperatorSetup::refuse(name, "is a list with values outside its elements");
    }
    auto& list = argument.value.emplace<Argument::List>();
    list.reserve(message.n_elements);
    for (const wire::Element* const element : std::span{message.elements, message.n_elements}) {
        if (element->is_list != 0) OperatorSetup::refuse(name, "is a list of lists");
        list.push_back(scalarOf(*element, name));
    }
    return argument;
}

Edge edgeOf(const wire::Edge& message) {
    const std::string_view name = textOf(message.name);
    const std::string_view device = textOf(message.device);
    if (device != "cpu" && device != "gpu") {
        throw std::invalid_argument(formatted("{} is on {}; expected cpu or gpu", quote(name), quote(device)));
    }
    return {std::string{name}, device == "gpu"};
}

void addDetails(OperatorSpec& spec, const wire::Operator& message) try {
    const auto add = [&](std::string_view name, Argument argument) {
        if (!spec.arguments.emplace(name, std::move(argument)).second) OperatorSetup::refuse(name, "is given twice");
    };
    for (const wire::Argument* const argument : std::span{message.arguments, message.n_arguments}) {
        add(textOf(argument->name), argumentOf(*argument));
    }
    for (const wire::Edge* const input : std::span{message.inputs, message.n_inputs}) {
        if (input->is_argument != 0) {
            add(textOf(input->argument), edgeOf(*input));
        } else {
            spec.inputs.push_back(edgeOf(*input));
        }
    }
    for (const wire::Edge* const output : std::span{message.outputs, message.n_outputs}) {
        spec.outputs.push_back(edgeOf(*output));
    }
    if (const auto device = spec.arguments.extract("device")) {
        const auto* const text = std::get_if<std::string>(std::get_if<Argument::Scalar>(&device.mapped().value));
        if (text == nullptr) OperatorSetup::refuse("device", "needs text");
        spec.backend = parseBackend(*text);
    }
} catch (...) {
    rethrowAt(describe(spec));
}

BatchDeclaration declarationOf(const wire::Edge& message) {
    BatchDeclaration declared{.type = detail::typeOfCode(message.type), .layout = std::string{textOf(message.layout)}};
    if (message.type != -1 && !declared.type) {
        throw std::invalid_argument(formatted("the output {} has the type {}, which is no type of tensor",
                                              quote(textOf(message.name)), message.type));
    }
    if (message.rank >= 0) declared.rank = message.rank;
    return declared;
}

PipelineGraph graphOf(const wire::Pipeline& message) {
    limits::operators.check(message.n_external_inputs + message.n_operators);
    limits::outputs.check(message.n_outputs);
    PipelineGraph graph;
    for (const ProtobufCBinaryData& name : std::span{message.external_inputs, message.n_external_inputs}) {
        graph.input(std::string{textOf(name)});
    }
    std::map<std::int32_t, std::size_t> firstWithId;
    for (const wire::Operator* const stored : std::span{message.operators, message.n_operators}) {
        OperatorSpec spec{.type = presentNameOf(textOf(stored->type)), .name = std::string{textOf(stored->name)}};
        if (spec.name.empty()) spec.name = formatted("__{}_{}", spec.type, graph.operators.size());
        addDetails(spec, *stored);
        const auto [first, isNew] = firstWithId.emplace(stored->logical_id, graph.operators.size());
        if (!isNew && stored->logical_id >= 0) spec.arguments.emplace(drawsOfArgument, first->second);
        graph.operators.push_back(std::move(spec));
    }
    for (const wire::Edge* const output : std::span{message.outputs, message.n_outputs}) {
        graph.output(edgeOf(*output), declarationOf(*output));
    }
    checkLimits(graph);
    return graph;
}

/// Leaves the ranges to the pipeline's constructor, since the caller may override any of these first.
PipelineOptions optionsOf(const wire::Pipeline& message) {
    PipelineOptions options{.batchSize = message.batch_size,
                            .threads = static_cast<int>(std::clamp<std::int64_t>(message.threads, INT_MIN, INT_MAX)),
                            .device = message.device_id < 0 ? DeviceId::cpu() : DeviceId::cuda(message.device_id),
                            .async = message.has_executor == 0 || (message.executor & wire::Async) != 0,
                            .depth = message.device_depth,
                            .checkpoints = message.checkpoints != 0};
    if (message.thread_for_each_core != 0) options.threads = 0;
    if (message.seed != wire::noSeed) options.seed = message.seed;
    if ((message.executor & wire::Separated) != 0) options.hostDepth = message.host_depth;
    return options;
}

}  // namespace
}  // namespace keel::pipeline

keel::SerializedPipeline keel::parsePipeline(std::string_view bytes) {
    using namespace pipeline;
    limits::serializedBytes.check(bytes.size());
    wire::Arena arena;
    const auto* const message = arena.unpack<wire::Pipeline>(keel_wire__pipeline__descriptor, bytes);
    if (message == nullptr) {
        throw std::invalid_argument(
            formatted("these {} bytes are not a serialized pipeline, or are one that is damaged", bytes.size()));
    }
    return {graphOf(*message), optionsOf(*message)};
}
