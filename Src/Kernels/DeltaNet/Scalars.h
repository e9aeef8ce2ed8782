#pragma once

#include <hwy/base.h>

#include <cstdint>

#include "Kernels/DeltaNet/DeltaNet.h"

namespace keel::kernels {

/// The CPU's `Elements` for Edges.h. It belongs to no SIMD target, or its callers could not inline it.
template <class T>
struct Scalars {
    static float load(const void* data, std::int64_t index) {
        return hwy::ConvertScalarTo<float>(static_cast<const T*>(data)[index]);
    }
    static void store(void* data, std::int64_t index, float value) {
        static_cast<T*>(data)[index] = hwy::ConvertScalarTo<T>(value);
    }
    static float sigmoid(float x) { return logistic(x); }
};

}  // namespace keel::kernels
