#pragma once

#include <cuda_runtime_api.h>

// The application's own kernels, on either side of the network.

inline constexpr int width = 64;

struct Tally {
    int frames;
    int wrong;
};

/// Makes the next frame's input.
void produce(cudaStream_t stream, const Tally* tally, float* x);
/// Counts the elements of y that are not relu(2 * x + 1), and then the frame.
void consume(cudaStream_t stream, Tally* tally, const float* y);
