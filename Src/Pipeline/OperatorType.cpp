#include "Pipeline/OperatorType.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/Elements.h"

namespace keel {
namespace {

template <class T>
const T& elementAs(const Argument::Scalar& scalar, std::string_view name) {
    if (const T* const value = std::get_if<T>(&scalar)) return *value;
    throw std::logic_error(formatted("the argument '{}' is read as another kind than its parameter's", name));
}

Argument::List elementsOf(const OperatorSpec& spec, std::string_view name) {
    const auto found = spec.arguments.find(name);
    if (found == spec.arguments.end()) return {};
    if (const auto* const scalar = std::get_if<Argument::Scalar>(&found->second.value)) return {*scalar};
    if (const auto* const list = std::get_if<Argument::List>(&found->second.value)) return *list;
    OperatorSetup::refuse(name, "cannot differ from sample to sample here");
}

template <class T>
std::vector<T> listOf(const OperatorSpec& spec, std::string_view name) {
    std::vector<T> values;
    for (const Argument::Scalar& element : elementsOf(spec, name)) values.push_back(elementAs<T>(element, name));
    return values;
}

template <class T>
T scalarOf(const OperatorSpec& spec, std::string_view name, T fallback) {
    const std::vector<T> values = listOf<T>(spec, name);
    return values.empty() ? std::move(fallback) : T{values.front()};
}

}  // namespace

std::string_view toString(Backend backend) noexcept {
    return std::array{"cpu", "gpu", "mixed"}[static_cast<int>(backend)];
}

double SampleArgument::scalar(const Workspace& workspace, std::size_t sample) const {
    if (!input_ && constant_.size() == 1) return constant_.front();
    const std::vector<double> all = values(workspace, sample);
    if (all.size() == 1) return all.front();
    throw SampleError(sample, formatted("the argument '{}' needs one value, found {}", name_, all.size()));
}

std::vector<double> SampleArgument::values(const Workspace& workspace, std::size_t sample) const {
    if (!input_) return constant_;
    const TensorView tensor = workspace.argumentInputs[*input_][sample];
    std::vector<double> all(tensor.shape.elements());
    for (std::int64_t i = 0; i < std::ssize(all); ++i) all[i] = kernels::loadAs<double>(tensor.type, tensor.data, i);
    return all;
}

TensorShape SampleArgument::shape(const Workspace& workspace, std::size_t sample) const {
    return input_ ? workspace.argumentInputs[*input_].shape()[sample] : TensorShape{std::ssize(constant_)};
}

bool OperatorSetup::flag(std::string_view name, bool fallback) const {
    return scalarOf(spec_, name, fallback);
}

std::int64_t OperatorSetup::integer(std::string_view name, std::int64_t fallback) const {
    return scalarOf(spec_, name, fallback);
}

float OperatorSetup::real(std::string_view name, float fallback) const {
    return scalarOf(spec_, name, fallback);
}

std::string OperatorSetup::text(std::string_view name, std::string_view fallback) const {
    return scalarOf(spec_, name, std::string{fallback});
}

std::optional<DType> OperatorSetup::type(std::string_view name) const {
    const std::int64_t code = integer(name, -1);
    if (code != -1 && !detail::typeOfCode(code)) refuse(name, formatted("is {}, which is no type of tensor", code));
    return detail::typeOfCode(code);
}

std::vector<std::int64_t> OperatorSetup::integers(std::string_view name) const {
    return listOf<std::int64_t>(spec_, name);
}

std::vector<float> OperatorSetup::reals(std::string_view name) const {
    return listOf<float>(spec_, name);
}

std::vector<std::string> OperatorSetup::texts(std::string_view name) const {
    return listOf<std::string>(spec_, name);
}

SampleArgument OperatorSetup::perSample(std::string_view name, std::vector<double> fallback) const {
    SampleArgument argument;
    argument.name_ = name;
    const auto found = spec_.arguments.find(name);
    argument.isGiven_ = found != spec_.arguments.end();

    // Argument inputs reach a workspace in the order of their names.
    const auto isEdge = [](const auto& entry) { return std::holds_alternative<Edge>(entry.second.value); };
    if (!argument.isGiven_) {
        argument.constant_ = std::move(fallback);
    } else if (isEdge(*found)) {
        argument.input_ = std::count_if(spec_.arguments.begin(), found, isEdge);
    } else {
        for (const Argument::Scalar& element : elementsOf(spec_, name)) {
            const auto* const whole = std::get_if<std::int64_t>(&element);
            const auto* const flag = std::get_if<bool>(&element);
            argument.constant_.push_back(whole != nullptr  ? static_cast<double>(*whole)
                                         : flag != nullptr ? static_cast<double>(*flag)
                                                           : elementAs<float>(element, name));
        }
    }
    return argument;
}

std::size_t OperatorSetup::choice(std::string_view name, std::initializer_list<std::string_view> options) const {
    const std::string given = text(name, *options.begin());
    const auto* const found = std::ranges::find(options, given);
    if (found != options.end()) return found - options.begin();
    std::string known;
    for (const std::string_view option : options) known.append(known.empty() ? "" : ", ").append(option);
    refuse(name, formatted("is '{}'; expected one of {}", given, known));
}

void OperatorSetup::refuse(std::string_view name, const std::string& problem) {
    throw std::invalid_argument(formatted("the argument '{}' {}", name, problem));
}

}  // namespace keel
