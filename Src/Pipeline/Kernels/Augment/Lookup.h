#pragma once

#include <cstdint>

#include "Pipeline/Kernels/Batch/Elements.h"

namespace keel::kernels {

/// A job that replaces each integer by its entry in a table, or by the fallback if it has none.
struct Lookup {
    static constexpr int itemsPerThread = 8;

    const void* from;
    void* to;
    DType fromType;
    DType toType;
    std::int64_t items;
    const float* table;
    std::int64_t entries;
    float fallback;

    KEEL_HOST_DEVICE void operator()(std::int64_t item) const {
        const auto key = loadAs<std::int64_t>(fromType, from, item);
        storeAs(toType, to, item, key >= 0 && key < entries ? table[key] : fallback);
    }
};

}  // namespace keel::kernels
