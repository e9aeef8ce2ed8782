#pragma once

#include <Keel/Kernel.h>

#include <cstdint>

/// Coefficients go from the highest power down.
KEEL_HOST_DEVICE inline float evaluate(const float* coefficients, int terms, float x) {
    float sum = 0;
    for (int term = 0; term < terms; ++term) sum = sum * x + coefficients[term];
    return sum;
}

/// The coefficients are on the device.
void polynomialOnGpu(const keel::KernelContext& kernel, const float* coefficients, int terms, const float* x, float* y,
                     std::int64_t size);
