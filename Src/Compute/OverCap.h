#pragma once

#include <exception>

namespace keel {

/// A second base of the OutOfMemory that a memory cap throws, as opposed to a device that has no more.
struct OverCap {
    bool isOnGpu = false;
};

/// It is a template because a header cannot name OutOfMemory.
template <class Error>
[[noreturn]] void throwOverCap(const Error& error, OverCap cap) {
    struct Marked : Error, OverCap {
        Marked(const Error& original, OverCap mark) : Error(original), OverCap(mark) {}
    };
    throw Marked{error, cap};
}

/// Null if no cap is the cause.
inline const OverCap* capBehind(const std::exception& error) noexcept {
    return dynamic_cast<const OverCap*>(&error);
}

}  // namespace keel
