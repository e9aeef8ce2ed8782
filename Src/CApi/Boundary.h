/// The rules that keel.h states for every function. Include it after every standard header.
#pragma once

#include <keel.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include "CApi/Marshal.h"

/// A parsed graph keeps the options that it was stored with.
struct KeelGraph : keel::SerializedPipeline {
    keel::PipelineOptions optionsWith(const KeelPipelineOptions* overrides) const;
};

namespace keel::capi {

/// Records the exception that is being handled as this thread's last error.
KeelStatus reportFailure() noexcept;

template <class Work>
KeelStatus guarded(const Work& work) noexcept {
    try {
        work();
        return KEEL_OK;
    } catch (...) {
        return reportFailure();
    }
}

/// Throws unless a struct's size could be that of some release.
std::size_t checkedSize(std::size_t size, std::string_view what);

/// The fields that an older caller lacks are zero. A newer caller may not set those that this release lacks.
template <class Struct>
Struct readStruct(const Struct* given, std::string_view what) {
    Struct known{};
    if (given == nullptr) return known;
    const std::string_view bytes = bytesOf(given, checkedSize(given->size, what), what);
    if (bytes.find_first_not_of('\0', sizeof known) != std::string_view::npos) {
        throw std::invalid_argument(formatted("'{}' sets a field that Keel {} lacks", what, keelVersion()));
    }
    std::memcpy(&known, given, std::min(bytes.size(), sizeof known));
    return known;
}

/// Writes only the fields that the caller has, and zeroes those that this release lacks.
template <class Struct>
void writeStruct(Struct* to, std::string_view what, std::type_identity_t<Struct> value) {
    value.size = checkedSize(required(to, what)->size, what);
    std::memset(to, 0, value.size);
    std::memcpy(to, &value, std::min(value.size, sizeof value));
}

/// Where a new handle goes. It is null until the work has succeeded.
template <class Handle>
Handle*& handleSlot(Handle** slot, std::string_view what) {
    return *required(slot, what) = nullptr;
}

/// Where a new array goes. It is null and empty until the work has succeeded.
template <class T>
class ArraySlot {
public:
    ArraySlot(T** values, std::size_t* count, std::string_view what)
        : values_(handleSlot(values, what)), count_(*required(count, formatted("the size of {}", what)) = 0) {}

    template <class List>
    void fill(const List& list) const {
        values_ = resultOf(list).release();
        count_ = list.size();
    }

private:
    T*& values_;
    std::size_t& count_;
};

/// Checks a value of an enumeration that starts at zero.
std::int32_t choiceOf(std::int32_t value, std::int32_t last, std::string_view what);

inline bool isGpu(KeelPlace place) {
    return choiceOf(place, KEEL_GPU, "place") == KEEL_GPU;
}

}  // namespace keel::capi
