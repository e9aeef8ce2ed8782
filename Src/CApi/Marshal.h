/// Between C's pointers and Keel's values, for both libraries. Include it after every standard header.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"

import Keel;

namespace keel::capi {

template <class T>
T* required(T* pointer, std::string_view what) {
    if (pointer == nullptr) throw std::invalid_argument(formatted("'{}' is null", what));
    return pointer;
}

template <class T>
std::span<T> arrayOf(T* values, std::size_t count, std::string_view what) {
    if (count > PTRDIFF_MAX / sizeof(T)) throw std::invalid_argument(formatted("'{}' cannot hold {}", what, count));
    return {count > 0 ? required(values, what) : values, count};
}

inline std::string_view bytesOf(const void* bytes, std::size_t size, std::string_view what) {
    return {arrayOf(static_cast<const char*>(bytes), size, what).data(), size};
}

/// The index may be of any integer type, and negative.
template <class List>
auto& entryOf(List& list, auto index, std::string_view what) {
    if (static_cast<std::size_t>(index) < list.size()) return list[index];
    throw std::out_of_range(formatted("there is no {} {}: there are {}", what, index, list.size()));
}

template <class List>
auto& entryNamed(List& list, const char* name, std::string_view what) {
    const auto found = std::ranges::find(list, std::string_view{required(name, "name")}, &List::value_type::name);
    if (found == list.end()) throw std::invalid_argument(formatted("there is no {} '{}'", what, name));
    return *found;
}

struct Free {
    void operator()(void* memory) const noexcept { std::free(memory); }
};
/// Memory that a C caller will free.
template <class T>
using Result = std::unique_ptr<T[], Free>;

/// Zeros, with one more than was asked for to end them.
template <class T>
Result<T> allocateResult(std::size_t count) {
    Result<T> result{static_cast<T*>(std::calloc(count + 1, sizeof(T)))};
    if (!result) throw std::bad_alloc{};
    return result;
}

template <class List>
auto resultOf(const List& list) {
    auto result = allocateResult<typename List::value_type>(list.size());
    std::ranges::copy(list, result.get());
    return result;
}

/// A batch as a C caller describes it.
struct ForeignBatch {
    std::int64_t typeCode = 0;
    std::size_t samples = 0;
    std::size_t rank = 0;
    const std::int64_t* shapes = nullptr;
    const char* layout = nullptr;
    const void* data = nullptr;
    const void* const* sampleData = nullptr;  ///< Takes the place of `data`.
};

/// Checks the counts before it reads the arrays that they describe.
void feed(Pipeline& pipeline, const char* input, const ForeignBatch& batch, const FeedOptions& options);

}  // namespace keel::capi
