#pragma once

#include <cstdint>
#include <type_traits>

#include "Kernels/Cuda/TensorCores.cuh"
#include "Kernels/DeltaNet/Chunks.h"

// Blocks of 16 x 16 in a warp's registers. A uint4 is a block of F, fp16 or bf16, laid out as multiplyAdd's first
// operand.
namespace keel::kernels {

inline constexpr int blockSide = 16;
inline constexpr int tileBlocks = tileRows / blockSide;
inline constexpr int headBlocks = chunkedHeadSize / blockSide;

template <class F>
inline constexpr bool leavesRecords = std::is_same_v<F, __nv_bfloat16>;

/// A magnitude divided by its scale is less than this, which is half of fp16's limit.
inline constexpr float scaledLimit = 0x1p15F;

/// The least power of two that does that, within bounds that keep squares and ratios of scales in fp32. bf16 needs
/// none.
template <class F>
__device__ float scaleFor(float magnitude) {
    constexpr unsigned exponentBits = 0x7f800000;
    const float bounded = fminf(fmaxf(magnitude, 0x1p-60F), 0x1p60F);
    return std::is_same_v<F, __half> ? __uint_as_float(__float_as_uint(bounded) & exponentBits) * (2 / scaledLimit) : 1;
}

__device__ inline float inverseOfScale(float powerOfTwo) {
    return __uint_as_float(2 * __float_as_uint(1.0F) - __float_as_uint(powerOfTwo));
}

/// Of the warp's numbers, which are not negative.
__device__ inline float largestOfWarp(float own) {
    return __uint_as_float(__reduce_max_sync(wholeWarp, __float_as_uint(own)));
}

/// One head's rows of a tile in shared memory. The padding spreads its rows over the banks.
using UnitRows = std::uint16_t[tileRows][chunkedHeadSize + 8];

struct BlockSums {
    float halves[2][4];  ///< Left and right.

    __device__ float& operator[](int i) { return halves[i / 4][i % 4]; }
    __device__ float operator[](int i) const { return halves[i / 4][i % 4]; }
    __device__ static int rowOf(int i) { return fragmentRow() + i / 2 % 2 * 8; }
    __device__ static int columnOf(int i) { return i / 4 * 8 + fragmentPair() * 2 + i % 2; }

    __device__ void scale(const BlockSums& factors) {
#pragma unroll
        for (int i = 0; i < 8; ++i) (*this)[i] *= factors[i];
    }

    /// += a * b^T
    template <class F>
    __device__ void add(const uint4& a, const uint4& b) {
        multiplyAdd<F>(halves[0], a, b.x, b.z);
        multiplyAdd<F>(halves[1], a, b.y, b.w);
    }
};

/// The block whose element i, as BlockSums counts them, is element(i).
template <class F, class Element>
__device__ uint4 blockOf(const Element& element) {
    return {packPair<F>(element(0), element(1)), packPair<F>(element(2), element(3)),
            packPair<F>(element(4), element(5)), packPair<F>(element(6), element(7))};
}

template <class F>
__device__ uint4 rounded(const BlockSums& sums) {
    return blockOf<F>([&](int i) { return sums[i]; });
}

__device__ inline uint4 transposed(const uint4& block) {
    return {transposed(block.x), transposed(block.z), transposed(block.y), transposed(block.w)};
}

/// A second operand's registers must be neighbours in another order, which costs nothing if memory has them so.
__device__ inline uint4 swapMiddle(const uint4& block) {
    return {block.x, block.z, block.y, block.w};
}

/// The block of a tile at this row and column of blocks, as a first operand.
__device__ inline uint4 loadBlock(const UnitRows& tile, int row, int column) {
    return loadMatrices(&tile[row * blockSide + laneIndex() % 16][column * blockSide + laneIndex() / 16 * 8]);
}

/// The same, or its transpose, as a second.
template <bool Transposed = false>
__device__ uint4 loadSecond(const UnitRows& tile, int row, int column) {
    const int down = laneIndex() / (Transposed ? 8 : 16) % 2;
    const int across = laneIndex() / (Transposed ? 16 : 8) % 2;
    return swapMiddle(
        loadMatrices<Transposed>(&tile[row * blockSide + down * 8 + laneIndex() % 8][column * blockSide + across * 8]));
}

/// The lane's share of a block in memory.
__device__ inline uint4& laneOf(std::uint32_t (&block)[warpLanes][4]) {
    return reinterpret_cast<uint4&>(block[laneIndex()]);
}

/// A block whose rows are all the same 16 of these numbers, times a factor.
__device__ inline BlockSums acrossBlock(const float (&numbers)[tileRows], int block, float factor = 1) {
    const float2* const pairs = reinterpret_cast<const float2*>(numbers + block * blockSide) + fragmentPair();
    const float2 left{pairs[0].x * factor, pairs[0].y * factor};
    const float2 right{pairs[4].x * factor, pairs[4].y * factor};
    return {{{left.x, left.y, left.x, left.y}, {right.x, right.y, right.x, right.y}}};
}

}  // namespace keel::kernels
