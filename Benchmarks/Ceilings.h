#pragma once

#include <cstddef>
#include <string>

// What the card itself can do, measured without Keel.
namespace keel::bench {

/// Bytes a second.
double streamingReadRate(int device);
/// Bytes a second, from pinned host memory.
double uploadRate(int device);
/// Floating-point operations a second, in a bf16 product of two 8192 x 8192 matrices.
double matrixProductRate(int device);
/// "90% of the card's 3000 GB/s".
std::string shareOfBandwidth(double rate, double ceiling);
/// Starts a CUDA context if there is none.
std::size_t driverFreeBytes(int device);

}  // namespace keel::bench
