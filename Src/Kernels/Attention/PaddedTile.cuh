#pragma once

#include "Kernels/Attention/AttentionCuda.cuh"
#include "Kernels/Attention/Fp8Cache.cuh"
#include "Kernels/Cuda/Fetch.cuh"

// How a whole block fills a tile of heads in shared memory. Each row has 16 bytes of padding.
namespace keel::kernels {

/// Starts the copies. Rows from `liveRows` on are not read, and arrive as zeros.
template <int Threads, class T, int Rows, int Padded>
__device__ void fetchTile(T (&tile)[Rows][Padded], const T* from, int rowStride, int liveRows) {
    constexpr int rowPacks = Padded / 8 - 1;
#pragma unroll
    for (int step = 0; step < Rows * rowPacks / Threads; ++step) {
        const int row = (step * Threads + threadIdx.x) / rowPacks;
        const int column = (step * Threads + threadIdx.x) % rowPacks * 8;
        copyToShared(&tile[row][column], from + row * rowStride + column, row < liveRows);
    }
}

/// The same from an FP8 cache. The copy is done on return.
template <int Threads, class T, int Rows, int Padded>
__device__ void widenTile(T (&tile)[Rows][Padded], const std::uint8_t* codes, int toScales, int liveRows) {
    constexpr int size = Padded - 8;
#pragma unroll 4
    for (int first = 0; first < Rows * size; first += Threads * 16) {
        const unsigned e = first + threadIdx.x * 16;
        const bool live = static_cast<int>(e / size) < liveRows;
        const uint4 bits = live ? *reinterpret_cast<const uint4*>(codes + e) : uint4{};
        const std::uint32_t multiplier = fp8Multiplier<T>(live ? codes[toScales + e / size] : 0, live);
        auto* const to = reinterpret_cast<uint4*>(&tile[e / size][e % size]);
        to[0] = widenPack<T>({bits.x, bits.y}, multiplier);
        to[1] = widenPack<T>({bits.z, bits.w}, multiplier);
    }
}

/// Either of those, for keys or values that start in a page and do not leave it.
template <int Threads, class T, int Rows, int Padded>
__device__ void fetchCached(T (&tile)[Rows][Padded], const AttentionProblem& p, int sequence, int part, int kvHead,
                            KeySpan keys) {
    if (p.cachesFp8()) {
        const auto* const codes = cached<std::uint8_t>(p, sequence, part, kvHead, keys.begin);
        return widenTile<Threads>(tile, codes, p.codesToScale(part, kvHead, keys.begin % pageTokens),
                                  codes != nullptr ? keys.end - keys.begin : 0);
    }
    const T* const from = cached<T>(p, sequence, part, kvHead, keys.begin);
    fetchTile<Threads>(tile, from, Padded - 8, from != nullptr ? keys.end - keys.begin : 0);
}

}  // namespace keel::kernels
