#include "Pipeline/Schema.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Failures.h"
#include "Pipeline/Operators/BuiltIn.h"

namespace keel::pipeline {
namespace {

const std::vector<OperatorType>& builtInTypes() {
    static const std::vector<OperatorType> types = [] {
        std::vector<OperatorType> all{{.name = std::string{externalSource},
                                       .parameters = {{"dtype", Parameter::Integer},
                                                      {"ndim", Parameter::Integer},
                                                      {"layout", Parameter::Text},
                                                      {"repeat_last", Parameter::Flag},
                                                      {"no_copy", Parameter::Flag},
                                                      {"blocking", Parameter::Flag}},
                                       .inputs = {0, 0}}};
        for (const auto family :
             {readerOperators, decoderOperators, resizeOperators, warpOperators, colourSpaceOperators,
              rearrangeOperators, arithmeticOperators, normalizeOperators, randomOperators, shapeOperators,
              conditionalOperators, reduceOperators, augmentOperators, transformOperators}) {
            for (OperatorType& type : family()) all.push_back(std::move(type));
        }
        return all;
    }();
    return types;
}

const Parameter* findParameter(const OperatorType& type, std::string_view name) {
    static const std::vector<Parameter> common{{"seed", Parameter::Integer},
                                               {std::string{drawsOfArgument}, Parameter::Integer},
                                               {"preserve", Parameter::Flag},
                                               {"preserve_name", Parameter::Flag},
                                               {"bytes_per_sample_hint", Parameter::Integers}};
    for (const std::vector<Parameter>* const parameters : {&type.parameters, &common}) {
        const auto found = std::ranges::find(*parameters, name, &Parameter::name);
        if (found != parameters->end()) return &*found;
    }
    return nullptr;
}

Argument::Scalar conformScalar(const Argument::Scalar& given, const Parameter& parameter) {
    const auto* const flag = std::get_if<bool>(&given);
    const auto* const whole = std::get_if<std::int64_t>(&given);
    const auto* const real = std::get_if<float>(&given);
    switch (parameter.kind) {
        case Parameter::Flag:
            if (flag != nullptr) return given;
            if (whole != nullptr && (*whole == 0 || *whole == 1)) return *whole == 1;
            OperatorSetup::refuse(parameter.name, "needs true or false");
        case Parameter::Integer:
        case Parameter::Integers:
            if (whole != nullptr) return given;
            if (flag != nullptr) return static_cast<std::int64_t>(*flag);
            if (real != nullptr && *real == std::trunc(*real) && std::abs(*real) < 0x1p62F) {
                return static_cast<std::int64_t>(*real);
            }
            OperatorSetup::refuse(parameter.name, "needs whole numbers");
        case Parameter::Real:
        case Parameter::Reals:
            if (real != nullptr) return given;
            if (whole != nullptr) return static_cast<float>(*whole);
            OperatorSetup::refuse(parameter.name, "needs numbers");
        default:
            if (std::holds_alternative<std::string>(given)) return given;
            OperatorSetup::refuse(parameter.name, "needs text");
    }
}

void conformArgument(Argument& argument, const Parameter& parameter) {
    if (std::holds_alternative<Edge>(argument.value)) {
        if (parameter.source == Parameter::PerSample) return;
        OperatorSetup::refuse(parameter.name, "cannot differ from sample to sample");
    }
    const auto* const scalar = std::get_if<Argument::Scalar>(&argument.value);
    Argument::List list = scalar != nullptr ? Argument::List{*scalar} : std::get<Argument::List>(argument.value);
    for (Argument::Scalar& element : list) element = conformScalar(element, parameter);
    if (parameter.kind >= Parameter::Integers) {
        argument.value = std::move(list);
    } else if (list.size() == 1) {
        argument.value = std::move(list.front());
    } else {
        OperatorSetup::refuse(parameter.name, formatted("needs one value, found {}", list.size()));
    }
}

void checkCount(std::string_view what, std::size_t found, OperatorType::Count allowed) {
    if (found >= allowed.least && found <= allowed.most) return;
    const std::string range = allowed.least == allowed.most ? formatted("{}", allowed.most)
                                                            : formatted("{} to {}", allowed.least, allowed.most);
    throw std::invalid_argument(formatted("the number of {} is {}; expected {}", what, found, range));
}

}  // namespace

Backend parseBackend(std::string_view text) {
    for (const Backend backend : {Backend::Cpu, Backend::Gpu, Backend::Mixed}) {
        if (text == toString(backend)) return backend;
    }
    OperatorSetup::refuse("device", formatted("is '{}'; expected cpu, gpu or mixed", text));
}

std::string describe(const OperatorSpec& spec) {
    return formatted("operator '{}' ({})", spec.name, spec.type);
}

const OperatorType* findType(const PipelineGraph& graph, std::string_view name) {
    for (const std::vector<OperatorType>* const types : {&graph.types, &builtInTypes()}) {
        const auto found = std::ranges::find(*types, name, &OperatorType::name);
        if (found != types->end()) return &*found;
    }
    return nullptr;
}

OperatorSpec conform(OperatorSpec spec, const OperatorType& type) try {
    if (std::ranges::find(type.backends, spec.backend) == type.backends.end()) {
        throw std::invalid_argument(formatted("it cannot run as '{}'", toString(spec.backend)));
    }
    checkCount("inputs", spec.inputs.size(), type.inputs);
    checkCount("outputs", spec.outputs.size(), type.outputs);
    for (auto& [name, argument] : spec.arguments) {
        if (const Parameter* const parameter = findParameter(type, name)) {
            conformArgument(argument, *parameter);
        } else if (!name.starts_with('_')) {
            OperatorSetup::refuse(name, "is not supported");
        }
    }
    return spec;
} catch (...) {
    rethrowAt(describe(spec));
}

void checkDeclared(const BatchDeclaration& declared, const TensorListView& batch, std::string_view role,
                   std::string_view name) {
    const auto refuse = [&](std::string_view property, const auto& wanted, const auto& found) {
        throw std::invalid_argument(
            formatted("the {} '{}' needs the {} {}, found {}", role, name, property, wanted, found));
    };
    if (declared.type && batch.type() != *declared.type)
        refuse("type", toString(*declared.type), toString(batch.type()));
    if (declared.rank && batch.shape().rank() != *declared.rank) refuse("rank", *declared.rank, batch.shape().rank());
    if (!declared.layout.empty() && batch.layout() != declared.layout) {
        refuse("layout", declared.layout, batch.layout().empty() ? "none" : batch.layout());
    }
}

}  // namespace keel::pipeline
