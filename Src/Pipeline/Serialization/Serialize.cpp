module;

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Failures.h"
#include "Pipeline/Limits.h"
#include "Pipeline/Schema.h"
#include "Pipeline/Serialization/Messages.h"

module Keel.Pipeline;

namespace keel::pipeline {
namespace {

/// The place in wire::scalarTypes of a list's elements. DALI checks it even if there are none.
std::size_t elementTypeOf(const Argument::List& list, std::string_view name, const OperatorType* type) {
    if (!list.empty()) {
        const auto differs = [&](const Argument::Scalar& element) { return element.index() != list.front().index(); };
        if (std::ranges::any_of(list, differs)) OperatorSetup::refuse(name, "has elements of several types");
        return list.front().index();
    }
    Argument::Scalar example = std::int64_t{};
    if (type == nullptr) return example.index();
    for (const Parameter& parameter : type->parameters) {
        if (parameter.name == name && parameter.kind == Parameter::Reals) example = float{};
        if (parameter.name == name && parameter.kind == Parameter::Texts) example = std::string{};
    }
    return example.index();
}

std::int32_t logicalIdOf(const OperatorSpec& spec, std::int32_t index) {
    const auto found = spec.arguments.find(drawsOfArgument);
    if (found == spec.arguments.end()) return index;
    const auto* const first = std::get_if<std::int64_t>(std::get_if<Argument::Scalar>(&found->second.value));
    if (first != nullptr && *first >= 0 && *first < index) return static_cast<std::int32_t>(*first);
    OperatorSetup::refuse(drawsOfArgument, "needs the index of an earlier operator");
}

std::int32_t executorOf(const PipelineOptions& options) {
    // DALI's dynamic executor is the only one that copies back from the GPU, but it has no other mode.
    if (options.hostDepth) return wire::Pipelined | wire::Separated | (options.async ? wire::Async : 0);
    return wire::Pipelined | (options.async ? wire::Async | wire::Dynamic : 0);
}

class Writer {
public:
    std::string write(const PipelineGraph& graph, const PipelineOptions& options) {
        auto& message = *arena_.make<wire::Pipeline>(keel_wire__pipeline__descriptor);
        std::int32_t index = 0;
        arena_.repeat(message.n_operators, message.operators, graph.operators, [&](const OperatorSpec& spec) {
            const OperatorType* const type = findType(graph, spec.type);
            return operatorOf(type != nullptr ? conform(spec, *type) : spec, type, index++);
        });
        arena_.repeat(message.n_outputs, message.outputs, graph.outputs,
                      [&](const PipelineOutput& output) { return outputOf(output); });

        message.batch_size = options.batchSize;
        set(message.has_threads, message.threads, options.threads != 0 ? options.threads : message.threads);
        if (options.threads == 0) set(message.has_thread_for_each_core, message.thread_for_each_core, true);
        set(message.has_device_id, message.device_id,
            options.device.type == DeviceType::Cpu ? wire::noGpu : options.device.index);
        if (options.seed) set(message.has_seed, message.seed, static_cast<std::int64_t>(*options.seed));
        if (options.seed && message.seed == wire::noSeed) {
            throw std::invalid_argument(formatted("the seed {} would be read back as none", *options.seed));
        }
        set(message.has_checkpoints, message.checkpoints, options.checkpoints);
        set(message.has_executor, message.executor, executorOf(options));
        set(message.has_host_depth, message.host_depth, options.hostDepth.value_or(options.depth));
        set(message.has_device_depth, message.device_depth, options.depth);
        return wire::pack(message.base, limits::serializedBytes);
    }

private:
    static void set(protobuf_c_boolean& isPresent, auto& field, const auto& value) {
        isPresent = 1;
        field = value;
    }

    template <class T>
    void setOnly(std::size_t& count, T*& field, const std::type_identity_t<T>& value) {
        count = 1;
        *(field = arena_.array<T>(1)) = value;
    }

    template <class Message>
    void setScalar(Message& message, const Argument::Scalar& scalar) {
        set(message.has_type, message.type, arena_.copy(wire::scalarTypes[scalar.index()]));
        if (const auto* const flag = std::get_if<bool>(&scalar)) {
            setOnly(message.n_flags, message.flags, *flag);
        } else if (const auto* const whole = std::get_if<std::int64_t>(&scalar)) {
            setOnly(message.n_integers, message.integers, *whole);
        } else if (const auto* const real = std::get_if<float>(&scalar)) {
            setOnly(message.n_reals, message.reals, *real);
        } else {
            setOnly(message.n_texts, message.texts, arena_.copy(std::get<std::string>(scalar)));
        }
    }

    wire::Argument* argumentOf(std::string_view name, const Argument& argument, const OperatorType* type) {
        auto* const message = arena_.make<wire::Argument>(keel_wire__argument__descriptor);
        message->name = arena_.copy(name);
        if (const auto* const scalar = std::get_if<Argument::Scalar>(&argument.value)) {
            setScalar(*message, *scalar);
            return message;
        }
        const auto& list = std::get<Argument::List>(argument.value);
        message->is_list = 1;
        set(message->has_type, message->type, arena_.copy(wire::scalarTypes[elementTypeOf(list, name, type)]));
        arena_.repeat(message->n_elements, message->elements, list, [&](const Argument::Scalar& scalar) {
            auto* const element = arena_.make<wire::Element>(keel_wire__element__descriptor);
            element->name = arena_.copy(formatted("element {}", &scalar - list.data()));
            setScalar(*element, scalar);
            return element;
        });
        return message;
    }

    wire::Edge* edgeOf(const Edge& edge) {
        auto* const message = arena_.make<wire::Edge>(keel_wire__edge__descriptor);
        message->name = arena_.copy(edge.name);
        message->device = arena_.copy(edge.onGpu ? "gpu" : "cpu");
        return message;
    }

    wire::Edge* outputOf(const PipelineOutput& output) {
        wire::Edge* const message = edgeOf(output.edge);
        const auto& [type, rank, layout] = output.declared;
        if (type) set(message->has_type, message->type, static_cast<std::int32_t>(detail::codeOfType(*type)));
        if (rank) set(message->has_rank, message->rank, *rank);
        if (!layout.empty()) set(message->has_layout, message->layout, arena_.copy(layout));
        return message;
    }

    wire::Operator* operatorOf(const OperatorSpec& spec, const OperatorType* type, std::int32_t index) try {
        auto* const message = arena_.make<wire::Operator>(keel_wire__operator__descriptor);
        message->type = arena_.copy(spec.type);
        set(message->has_name, message->name, arena_.copy(spec.name));
        set(message->has_logical_id, message->logical_id, logicalIdOf(spec, index));
        arena_.repeat(message->n_outputs, message->outputs, spec.outputs,
                      [&](const Edge& edge) { return edgeOf({edge.name, spec.backend != Backend::Cpu}); });

        message->inputs = arena_.array<wire::Edge*>(spec.inputs.size() + spec.arguments.size());
        message->arguments = arena_.array<wire::Argument*>(spec.arguments.size() + 1);
        for (const Edge& input : spec.inputs) message->inputs[message->n_inputs++] = edgeOf(input);
        message->arguments[message->n_arguments++] = argumentOf("device", std::string{toString(spec.backend)}, type);
        for (const auto& [name, argument] : spec.arguments) {
            if (const auto* const edge = std::get_if<Edge>(&argument.value)) {
                wire::Edge& input = *(message->inputs[message->n_inputs++] = edgeOf(edge->cpu()));
                input.is_argument = 1;
                set(input.has_argument, input.argument, arena_.copy(name));
            } else if (name != drawsOfArgument) {
                message->arguments[message->n_arguments++] = argumentOf(name, argument, type);
            }
        }
        return message;
    } catch (...) {
        rethrowAt(describe(spec));
    }

    wire::Arena arena_;
};

}  // namespace
}  // namespace keel::pipeline

std::string keel::serializePipeline(const PipelineGraph& graph, const PipelineOptions& options) {
    pipeline::checkLimits(graph);
    return pipeline::Writer{}.write(graph, options);
}
