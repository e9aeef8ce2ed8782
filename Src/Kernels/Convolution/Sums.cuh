#pragma once

#include "Kernels/Convolution/Convolution.h"
#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Cuda/Hopper.cuh"

// What convolution's tensor-core kernels share: the layout of their operands, and their epilogue.
namespace keel::kernels::implicit {

inline constexpr int pack = 8;
inline constexpr int rowPacks = panelWidth / pack;
/// The features of which each lane of a quad ends up with one pack.
inline constexpr int quadFeatures = 4 * pack;
/// The places of one wgmma.
inline constexpr int subtilePlaces = 64;

/// Where the swizzle puts a pack. It suits ldmatrix as well as wgmma.
template <class T, int Rows>
__device__ T* packIn(Panel<T, Rows>& panel, int row, int index) {
    return &panel.rows[row][(index ^ row % rowPacks) * pack];
}

/// The tensor cores give lane l of a quad the columns 8i + 2l and 8i + 2l + 1. The filters are shuffled so that those
/// are the features 8l + 2i and 8l + 2i + 1, which go straight between registers and global memory.
__device__ inline int featureInRow(int row) {
    return (row & ~0b11110) | (row & 0b00110) << 2 | (row & 0b11000) >> 2;
}

/// What a gather reads in the padding. Loads with no condition can all be in flight together, and others cannot.
[[maybe_unused]] static __device__ std::uint16_t paddingElement = 0;

struct Range {
    int begin;
    int end;
};

/// A thread's share of its warp's 16 places in each subtile: in two lines, a pack of every 32 features.
template <class T, int Features, int Subtiles = 1>
class Sums {
public:
    static constexpr int count = Subtiles * Features / 2;

    /// The ranges begin where the warp's share does. Nothing is read or written from their ends on.
    __device__ Sums(const ConvolutionProblem& p, Range places, Range features)
        : p_(p),
          place_(places.begin + fragmentRow()),
          endPlace_(places.end),
          feature_(features.begin + fragmentPair() * pack),
          endFeature_(features.end) {}

    // The sums start as the bias plus the residual, whose loads then need neither time nor registers of their own.

    __device__ void startWithBias() {
#pragma unroll
        for (int i = 0; i < 2 * packs; ++i) {
            const int feature = featureOf(i / 2) + i % 2 * 4;
            const Floats<4> bias = loadPackOrZeros<float, 4>(feature < endFeature_ ? p_.bias : nullptr, feature);
#pragma unroll
            for (int j = 0; j < 4 * lines; ++j) sum(j / 4, i / 2, i % 2 * 4 + j % 4) = bias[j % 4];
        }
    }

    __device__ void addResidual() {
        if (p_.residual == nullptr) return;
        uint4 bits[lines][packs];
        forEachPack([&](int line, int index) {
            const T* const from = static_cast<const T*>(p_.residual) + offsetOf(line, index);
            bits[line][index] = has(line, index) ? *reinterpret_cast<const uint4*>(from) : uint4{};
        });
        forEachPack([&](int line, int index) {
            const Floats<pack> residual = unpack<T>(bits[line][index]);
#pragma unroll
            for (int i = 0; i < pack; ++i) sum(line, index, i) += residual[i];
        });
    }

    /// Puts each thread's sums where other code can index them.
    template <int Threads>
    __device__ void park(float4 (&parked)[count / 4][Threads]) const {
#pragma unroll
        for (int i = 0; i < count; i += 4)
            parked[i / 4][threadIdx.x] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    }

    /// Applies the activation if it is ReLU.
    __device__ void rectify() {
        if (p_.activation != Activation::Relu) return;
#pragma unroll
        for (float& value : values) value = activate(Activation::Relu, value);
    }

    /// Any activation but ReLU is long, so it is compiled once, in a loop over parked sums.
    template <int Threads>
    __device__ void activateAll(float4 (&parked)[count / 4][Threads]) {
        if (isReluOrNone(p_.activation)) return rectify();
        park(parked);
#pragma unroll 1
        for (auto& fours : parked) {
            float4& four = fours[threadIdx.x];
            four = {activate(p_.activation, four.x), activate(p_.activation, four.y), activate(p_.activation, four.z),
                    activate(p_.activation, four.w)};
        }
#pragma unroll
        for (int i = 0; i < count; i += 4) {
            const float4 four = parked[i / 4][threadIdx.x];
            values[i] = four.x;
            values[i + 1] = four.y;
            values[i + 2] = four.z;
            values[i + 3] = four.w;
        }
    }

    __device__ void store() {
        forEachPack([&](int line, int index) {
            Floats<pack> results;
#pragma unroll
            for (int i = 0; i < pack; ++i) results[i] = sum(line, index, i);
            if (has(line, index)) storePack<T, pack>(p_.y, offsetOf(line, index), results);
        });
    }

    float values[count];  ///< In the tensor cores' order.

private:
    static constexpr int lines = 2 * Subtiles;
    static constexpr int packs = Features / quadFeatures;

    template <class Visit>
    __device__ static void forEachPack(Visit visit) {
#pragma unroll
        for (int i = 0; i < lines * packs; ++i) visit(i / packs, i % packs);
    }

    __device__ float& sum(int line, int index, int i) {
        return values[(line / 2 * packs + index) * 2 * pack + i / 2 * 4 + line % 2 * 2 + i % 2];
    }
    __device__ int placeOf(int line) const { return place_ + line / 2 * subtilePlaces + line % 2 * 8; }
    __device__ int featureOf(int index) const { return feature_ + index * quadFeatures; }
    __device__ std::int64_t offsetOf(int line, int index) const {
        return std::int64_t{placeOf(line)} * p_.features() + feature_ + index * quadFeatures;
    }
    __device__ bool has(int line, int index) const {
        return placeOf(line) < endPlace_ && featureOf(index) < endFeature_;
    }

    const ConvolutionProblem& p_;
    int place_;
    int endPlace_;
    int feature_;
    int endFeature_;
};

}  // namespace keel::kernels::implicit
