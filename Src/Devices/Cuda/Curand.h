#pragma once

#include <curand.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "Compute/Tensor.h"
#include "Devices/Cuda/CudaQueue.h"
#include "Devices/Cuda/Runtime.h"

namespace keel {

/// A cuRAND generator bound to a queue. cuRAND writes fp32 only, so fills pass through a workspace in pieces.
class Curand {
public:
    enum class Distribution : std::uint8_t { Uniform, Normal };

    Curand(int device, const CudaQueue& queue, std::span<std::byte> workspace, std::uint64_t seed);

    /// Bound to the stream that the queue has now.
    curandGenerator_t generator();
    /// For an application that holds the generator, once the stream of a capture is gone.
    void returnToQueue() noexcept;
    void restart(std::uint64_t seed);
    /// Writes draw * scale + shift, where a draw is uniform in (0, 1] or standard normal.
    void fill(const TensorView& tensor, Distribution distribution, float scale, float shift);

private:
    static curandStatus_t destroy(curandGenerator_t generator);

    const CudaQueue& queue_;
    std::span<float> draws_;
    Owned<curandGenerator_t, destroy> generator_;
};

}  // namespace keel
