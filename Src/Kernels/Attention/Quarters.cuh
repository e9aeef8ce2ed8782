#pragma once

#include "Kernels/Attention/PaddedTile.cuh"

// No warp has the registers for 16 heads of 512, so a team of four shares them. Each warp keeps a quarter of every
// head, and sums a quarter of every result. They add up their parts of a product of whole heads through shared memory.
namespace keel::kernels::wide {

inline constexpr int D = wideHeadSize;
inline constexpr int quarters = 4;
inline constexpr int quarterWidth = D / quarters;
inline constexpr int teamThreads = quarters * warpLanes;
/// The heads that a team meets at a time.
inline constexpr int stepRows = 16;

__device__ inline int team() {
    return warpIndex() / quarters;
}

__device__ inline int quarter() {
    return warpIndex() % quarters;
}

/// The extra 16 bytes avoid bank conflicts among the eight rows of an ldmatrix.
template <class T>
using StepTile = T[stepRows][D + 8];

/// A warp's quarter of some tiles of 16 heads. A lane has a share of two heads of each, and counts them through the
/// tiles.
template <class T, int Tiles>
class OwnHeads {
public:
    /// A null head gives zeros.
    __device__ void load(int i, const T* head) {
        const auto pairAt = [&](int e) {
            return head != nullptr
                       ? reinterpret_cast<const std::uint32_t*>(head + quarter() * quarterWidth + e)[fragmentPair()]
                       : 0;
        };
#pragma unroll
        for (int e = 0; e < quarterWidth; e += 16) {
            uint4& square = squares_[i / 2][e / 16];
            (i % 2 == 0 ? square.x : square.y) = pairAt(e);
            (i % 2 == 0 ? square.z : square.w) = pairAt(e + 8);
        }
    }

    /// A team's parts of its products with a step's heads.
    struct Parts {
        float4 ofLanes[quarters][2 * Tiles][warpLanes];

        /// After a barrier. Element i belongs to the lane's head i / 2 % 2 of the tile.
        __device__ void addUp(int tile, float (&products)[8]) const {
#pragma unroll
            for (int i = 0; i < 2 * quarters; ++i) {
                const float4 part = ofLanes[i / 2][2 * tile + i % 2][laneIndex()];
                const float values[]{part.x, part.y, part.z, part.w};
#pragma unroll
                for (int j = 0; j < 4; ++j)
                    products[i % 2 * 4 + j] = (i < 2 ? -0.0F : products[i % 2 * 4 + j]) + values[j];
            }
        }
    };

    __device__ void multiply(const StepTile<T>& others, Parts& parts) const {
        const int lane = laneIndex();
        const T* const row = &others[lane / 16 * 8 + lane % 8][quarter() * quarterWidth + lane / 8 % 2 * 8];
        float c[2 * Tiles][4]{};
#pragma unroll
        for (int e = 0; e < quarterWidth; e += 16) {
            const uint4 other = loadMatrices(row + e);
#pragma unroll
            for (int tile = 0; tile < Tiles; ++tile) {
                multiplyAdd<T>(c[2 * tile], squares_[tile][e / 16], other.x, other.y);
                multiplyAdd<T>(c[2 * tile + 1], squares_[tile][e / 16], other.z, other.w);
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * Tiles; ++i) parts.ofLanes[quarter()][i][lane] = {c[i][0], c[i][1], c[i][2], c[i][3]};
    }

private:
    uint4 squares_[Tiles][quarterWidth / 16];
};

/// A warp's quarter of the results of those heads.
template <class T, int Tiles>
class OwnSums {
public:
    /// Adds a step's heads, under weights that are laid out as products are.
    __device__ void add(const float (&weights)[Tiles][8], const StepTile<T>& others) {
        uint4 left[Tiles];
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) {
            const float* const c = weights[tile];
            left[tile] = {packPair<T>(c[0], c[1]), packPair<T>(c[2], c[3]), packPair<T>(c[4], c[5]),
                          packPair<T>(c[6], c[7])};
        }
        const T* const row = &others[laneIndex() % 16][quarter() * quarterWidth + laneIndex() / 16 * 8];
#pragma unroll
        for (int e = 0; e < quarterWidth; e += 16) {
            const uint4 other = loadMatrices<true>(row + e);
#pragma unroll
            for (int tile = 0; tile < Tiles; ++tile) {
                multiplyAdd<T>(sums_[tile][e / 8], left[tile], other.x, other.y);
                multiplyAdd<T>(sums_[tile][e / 8 + 1], left[tile], other.z, other.w);
            }
        }
    }

    __device__ void rescale(int tile, const float (&factors)[2]) {
#pragma unroll
        for (int i = 0; i < quarterWidth / 2; ++i) sums_[tile][i / 4][i % 4] *= factors[i / 2 % 2];
    }

    /// Writes the lane's share of its head i, as T or as floats.
    template <class Element>
    __device__ void store(int i, Element* head, float scale = 1) const {
#pragma unroll
        for (int e = 0; e < quarterWidth; e += 8) {
            const float* const pair = sums_[i / 2][e / 8] + i % 2 * 2;
            Element* const to = head + quarter() * quarterWidth + e + 2 * fragmentPair();
            if constexpr (std::is_same_v<Element, float>) {
                *reinterpret_cast<float2*>(to) = {pair[0] * scale, pair[1] * scale};
            } else {
                *reinterpret_cast<std::uint32_t*>(to) = packPair<T>(pair[0] * scale, pair[1] * scale);
            }
        }
    }

private:
    float sums_[Tiles][quarterWidth / 8][4]{};
};

}  // namespace keel::kernels::wide
