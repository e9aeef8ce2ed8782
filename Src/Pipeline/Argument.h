#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "../Compute/Tensor.h"

namespace keel {

/// The batches that flow from one operator's output. Asking for them on the other side adds a copy.
struct Edge {
    std::string name;
    bool onGpu = false;

    Edge gpu() const { return {name, true}; }
    Edge cpu() const { return {name, false}; }

    bool operator==(const Edge&) const = default;
};

namespace detail {
/// The number for a type in an argument such as `dtype`. It is DALI's, or 1001 for bf16, which DALI lacks.
std::int64_t codeOfType(DType type) noexcept;
std::optional<DType> typeOfCode(std::int64_t code) noexcept;
}  // namespace detail

/// An operator's argument: a value, a list of values, or an edge on the host that gives each sample its own.
struct Argument {
    using Scalar = std::variant<bool, std::int64_t, float, std::string>;
    using List = std::vector<Scalar>;

    std::variant<Scalar, List, Edge> value;

    // NOLINTBEGIN(google-explicit-constructor): arguments are written as {"name", value}.
    Argument() = default;
    template <class T>
        requires std::is_arithmetic_v<T> || std::convertible_to<T, std::string>
    Argument(const T& scalar) : value(scalarOf(scalar)) {}
    Argument(DType type) : value(Scalar{detail::codeOfType(type)}) {}
    Argument(Edge edge) : value(std::move(edge)) {}
    template <class T>
    Argument(const std::vector<T>& list) : value(listOf(list)) {}
    template <class T>
        requires std::is_arithmetic_v<T> || std::convertible_to<T, std::string>
    Argument(std::initializer_list<T> list) : value(listOf(list)) {}
    // NOLINTEND(google-explicit-constructor)

    bool operator==(const Argument&) const = default;

private:
    template <class T>
    static Scalar scalarOf(const T& scalar) {
        if constexpr (std::same_as<T, bool> || std::same_as<T, Scalar>) {
            return scalar;
        } else if constexpr (std::integral<T>) {
            return static_cast<std::int64_t>(scalar);
        } else if constexpr (std::floating_point<T>) {
            return static_cast<float>(scalar);
        } else {
            return std::string{scalar};
        }
    }

    template <class Range>
    static List listOf(const Range& range) {
        List list;
        for (const typename Range::value_type& element : range) list.push_back(scalarOf(element));
        return list;
    }
};

using OperatorArguments = std::map<std::string, Argument, std::less<>>;

}  // namespace keel
