#pragma once

#include <cstdint>

#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Kernels/Batch/RoundedProduct.h"

namespace keel::kernels {

/// A job that maps pixels of three colours by a matrix and an offset, in fp32. An item is a pixel.
struct Twist {
    static constexpr int itemsPerThread = 4;
    static constexpr int colours = 3;

    const void* from;
    void* to;
    DType fromType;
    DType toType;
    std::int64_t items;
    float matrix[colours][colours];
    float offset;

    KEEL_HOST_DEVICE void operator()(std::int64_t pixel) const {
        float given[colours];
        withElementOf(fromType, [&]<class T>(T) {
            for (int i = 0; i < colours; ++i) {
                given[i] = convertElement<float>(static_cast<const T*>(from)[pixel * colours + i]);
            }
        });
        float twisted[colours];
        for (int i = 0; i < colours; ++i) {
            twisted[i] = roundedProduct(matrix[i][0], given[0]) + roundedProduct(matrix[i][1], given[1]) +
                         roundedProduct(matrix[i][2], given[2]) + offset;
        }
        withElementOf(toType, [&]<class T>(T) {
            for (int i = 0; i < colours; ++i) static_cast<T*>(to)[pixel * colours + i] = convertElement<T>(twisted[i]);
        });
    }
};

}  // namespace keel::kernels
