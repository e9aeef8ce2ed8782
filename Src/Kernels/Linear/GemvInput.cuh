#pragma once

#include "Kernels/Linear/WeightFormats.cuh"
#include "Kernels/Norm/NormalizeRow.cuh"

// The side of Gemv.cuh that shares the columns out among a block's threads, and brings x to their registers.
namespace keel::kernels {

inline constexpr int mostGemvThreads = 512;
inline constexpr int mostGemvWarps = mostGemvThreads / warpLanes;
/// The most packs of x that a thread holds, and the most beside a norm's gain.
inline constexpr int mostInputPacks = 4;
inline constexpr int mostNormalizedPacks = 2;

/// A block may span several matrices side by side, each with a row of x of its own, and add up their products.
struct GemvColumns {
    int inputPacks;  ///< In a row of x.
    int matrices;
    int lanes;  ///< Threads to a matrix. They take whole cache lines.

    int threads() const { return roundUp(matrices * lanes, warpLanes); }
};

/// Calls `body.template operator()<Packs>(columns)` with the fewest packs of a weight row to a thread that fit a block.
template <class Format, int MostInputPacks, int Packs = 1, class Body>
void withGemvColumns(std::int64_t inputs, int rowBytes, int matrices, const Body& body) {
    const GemvColumns columns{static_cast<int>(inputs / 8), matrices, roundUp(ceilDiv(rowBytes, 16 * Packs), 8)};
    if constexpr (2 * Packs * Format::runs <= MostInputPacks) {
        if (columns.threads() > mostGemvThreads)
            return withGemvColumns<Format, MostInputPacks, 2 * Packs>(inputs, rowBytes, matrices, body);
    }
    body.template operator()<Packs>(columns);
}

/// A thread's columns.
struct GemvPlace {
    int inputPacks;
    int matrix = 0;
    int firstPack = static_cast<int>(threadIdx.x);
    int step = static_cast<int>(blockDim.x);

    /// In a block that has one matrix.
    __device__ explicit GemvPlace(const GemvColumns& columns) : inputPacks(columns.inputPacks) {}

    /// The spare threads of the last warp have the last matrix, and no x.
    __device__ static GemvPlace amongMatrices(const GemvColumns& columns) {
        GemvPlace place{columns};
        const int matrix = threadIdx.x / columns.lanes;
        place.matrix = min(matrix, columns.matrices - 1);
        place.firstPack = threadIdx.x % columns.lanes;
        place.step = columns.lanes;
        if (matrix >= columns.matrices) place.inputPacks = 0;
        return place;
    }

    __device__ int packOf(int i) const { return firstPack + i * step; }
};

/// The columns of a row that meet a thread's packs of weights.
template <class Format, int Packs>
class GemvInput {
    using T = typename Format::Element;
    static constexpr int count = Packs * Format::runs;

public:
    static constexpr bool mayNormalize = count <= mostNormalizedPacks;

    /// A null row reads as zeros.
    __device__ GemvInput(const void* row, const GemvPlace& place) : place_(place) {
#pragma unroll
        for (int i = 0; i < count; ++i) packs_[i] = row != nullptr ? load(row, i) : uint4{};
    }

    /// For the whole block to call.
    __device__ void normalize(const RowNorm& norm, const GemvInput& gain) {
        const float perElement = __fdividef(0.125F, static_cast<float>(place_.inputPacks));
        const float mean = norm.kind == NormKind::Layer ? sumOf([](float x) { return x; }) * perElement : 0;
        const float variance = sumOf([&](float x) { return (x - mean) * (x - mean); }) * perElement;
        const float scale = rsqrtf(variance + norm.epsilon);
#pragma unroll
        for (int i = 0; i < count; ++i) {
            if (!exists(i)) continue;
            Floats<8> values = valuesOf(i);
            const Floats<8> gains = unpack<T>(gain[i]);
#pragma unroll
            for (int e = 0; e < 8; ++e) values[e] = (values[e] - mean) * scale * (gains[e] + norm.gainOffset);
            if (norm.bias != nullptr) [[unlikely]] {
                const Floats<8> biases = unpack<T>(load(norm.bias, i));
#pragma unroll
                for (int e = 0; e < 8; ++e) values[e] += biases[e];
            }
            packs_[i] = {packPair<T>(values[0], values[1]), packPair<T>(values[2], values[3]),
                         packPair<T>(values[4], values[5]), packPair<T>(values[6], values[7])};
        }
    }

    __device__ const uint4& operator[](int run) const { return packs_[run]; }

private:
    __device__ int indexOf(int i) const { return place_.packOf(i / Format::runs) * Format::runs + i % Format::runs; }
    __device__ bool exists(int i) const { return indexOf(i) < place_.inputPacks; }
    __device__ uint4 load(const void* row, int i) const {
        return exists(i) ? static_cast<const uint4*>(row)[indexOf(i)] : uint4{};
    }

    __device__ Floats<8> valuesOf(int i) const {
        uint4 pack = packs_[i];
        // Otherwise each pass would keep its floats for the next, in registers that the weights need.
        if constexpr (count > 1) asm volatile("" : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w));
        return unpack<T>(pack);
    }

    /// Over the whole row. Unlike reduceBlock it takes one barrier, because each kind of term has an array of its own.
    template <class Term>
    __device__ float sumOf(Term term) const {
        __shared__ __align__(16) float ofWarps[mostGemvWarps];
        float sum = 0;
#pragma unroll
        for (int i = 0; i < count; ++i) {
            const Floats<8> values = valuesOf(i);
            float ofPack = 0;
#pragma unroll
            for (int e = 0; e < 8; ++e) ofPack += term(values[e]);
            sum += exists(i) ? ofPack : 0;
        }
        sum = reduceLanes(sum, Sum{});
        if (laneIndex() == 0) ofWarps[warpIndex()] = sum;
        if (threadIdx.x < mostGemvWarps && threadIdx.x * warpLanes >= blockDim.x) ofWarps[threadIdx.x] = 0;
        __syncthreads();
        sum = 0;
#pragma unroll
        for (int i = 0; i < mostGemvWarps; i += 4)
            sum += (ofWarps[i] + ofWarps[i + 1]) + (ofWarps[i + 2] + ofWarps[i + 3]);
        return sum;
    }

    const GemvPlace& place_;
    uint4 packs_[count];
};

}  // namespace keel::kernels
