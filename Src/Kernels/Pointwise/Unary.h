#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>

#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"
#include "Kernels/Functions.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// y = function(x) in fp32. Each has a floating type, int32 or uint8, and starts on 16 bytes.
struct UnaryProblem {
    DType type = DType::F32;
    DType outputType = DType::F32;
    std::optional<Unary> function;  ///< Without one it is a cast.
    std::int64_t elements = 0;
    const void* x = nullptr;
    void* y = nullptr;
    float scale = 1;  ///< Makes it y = scale * function(x / scale), as a soft cap needs.
};

void launch(const CudaQueue& queue, const UnaryProblem& problem);
void launch(ThreadPool& threads, const UnaryProblem& problem);

/// To int32 or uint8. It drops the fraction and saturates, and NaN gives zero.
template <class T>
KEEL_HOST_DEVICE T truncatedTo(float value) {
    constexpr T lowest = std::is_signed_v<T> ? INT32_MIN : 0;
    constexpr T highest = std::is_signed_v<T> ? INT32_MAX : UINT8_MAX;
    if (value >= static_cast<float>(highest)) return highest;
    if (value > static_cast<float>(lowest)) return static_cast<T>(value);
    return value < 0 ? lowest : T{0};
}

}  // namespace keel::kernels
