#pragma once

#include "Kernels/Attention/Fp8Cache.cuh"
#include "Kernels/Attention/StreamSchedule.cuh"
#include "Kernels/Cuda/BulkCopy.cuh"

// The side of StreamDecode.cu that brings keys, values and queries through shared memory into mma.sync fragments.
namespace keel::kernels::stream {

inline constexpr int tileKeys = splitTileKeys;
/// The columns of one product.
inline constexpr int columnQueries = 8;

/// Only cards that start kernels early have the instruction, and only they need it.
__device__ inline void prefetchInBulk(const void* from, int bytes) {
    if constexpr (hasBulkCopy) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

/// A warp's 16 keys of a step, and their values.
template <class T, int D, bool Fp8>
class Tile {
public:
    using Stored = std::conditional_t<Fp8, std::uint8_t, T>;
    /// Of the products. The card turns codes into fp16 fastest, and their scales are applied to the scores.
    using Element = std::conditional_t<Fp8, __half, T>;
    using Fragments = uint4[D / 16];

    __device__ static int firstKeyOf(const Step& step) { return step.keys.begin + warpIndex() * tileKeys; }
    /// It may be negative, or more than the tile holds.
    __device__ static int tokensOf(const Step& step) { return step.keys.end - firstKeyOf(step); }

    /// One thread warms L2 with all of a step.
    __device__ static void prefetch(const AttentionProblem& p, const Step& step) {
        if (step.cached == nullptr) return;
#pragma unroll
        for (int part = keyPart; part <= valuePart; ++part) {
            prefetchInBulk(sourceOf(p, step, part), (step.keys.end - step.keys.begin) * D * sizeof(Stored));
            if (Fp8) prefetchInBulk(scalesOf(p, step, part), pageTokens);
        }
    }

    /// Starts the copies. Past the end the cache may hold NaN, which a zero weight would not hide, so zeros arrive.
    __device__ void fetch(const AttentionProblem& p, const Step& step) {
        // A power of two, so that all offsets but the lane's are constants.
        constexpr int rowLanes = D / pack & -(D / pack);
        const int tokens = step.cached != nullptr ? tokensOf(step) : 0;
        const int row = laneIndex() / rowLanes;
        const int column = laneIndex() % rowLanes * pack;
#pragma unroll
        for (int part = keyPart; part <= valuePart; ++part) {
            const Stored* const from = sourceOf(p, step, part) + ((warpIndex() * tileKeys + row) * D + column);
#pragma unroll
            for (int token = 0; token < tileKeys; token += warpLanes / rowLanes) {
#pragma unroll
                for (int e = 0; e < D; e += rowLanes * pack) {
                    copyToShared(&heads_[part][row + token][column + e], from + (token * D + e), token < tokens - row);
                }
            }
        }
        if (const int part = laneIndex(); Fp8 && part <= valuePart) {
            copyToShared(scales_[part], scalesOf(p, step, part) + warpIndex() * tileKeys, tokens > 0);
        }
    }

    /// Of the lane's key in the upper or lower half of the tile. It is bounded, since that key may not be live.
    __device__ Fp8HeadScale scaleOf(int part, int half) const {
        return {min(int{scales_[part][8 * half + fragmentRow()]}, Fp8HeadScale::infinite)};
    }

    /// Keys are the rows. In FP8 a lane gets four adjacent elements of each 16, and Queries orders its own to match.
    __device__ void loadKeys(Fragments& keys) const {
        const Stored* const row = &heads_[keyPart][laneIndex() % 16][laneIndex() / 16 * pack];
        const auto widened = [](std::uint32_t upperCodes, std::uint32_t lowerCodes) {
            const uint2 upper = halvesOfCodes(upperCodes);
            const uint2 lower = halvesOfCodes(lowerCodes);
            return uint4{upper.x, lower.x, upper.y, lower.y};
        };
#pragma unroll
        for (int i = 0; i < D / 16; i += pack / 8) {
            const uint4 m = loadMatrices(row + 16 * i);
            keys[i] = Fp8 ? widened(m.x, m.y) : m;
            if constexpr (Fp8) keys[i + 1] = widened(m.z, m.w);
        }
    }

    /// Elements are the rows, in the order that elementOf gives. Transposing codes gives a lane two elements of two
    /// keys.
    __device__ void loadValues(Fragments& values) const {
        const Stored* const row =
            &heads_[valuePart][laneIndex() / 16 * 8 + laneIndex() % 8][laneIndex() / 8 % 2 * pack];
        const auto widened = [](std::uint32_t leftCodes, std::uint32_t rightCodes) {
            const uint2 left = halvesOfCodes(__byte_perm(leftCodes, 0, 0x3120));
            const uint2 right = halvesOfCodes(__byte_perm(rightCodes, 0, 0x3120));
            return uint4{left.x, left.y, right.x, right.y};
        };
#pragma unroll
        for (int i = 0; i < D / 16; i += pack / 8) {
            const uint4 m = loadMatrices<true>(row + 16 * i);
            values[i] = Fp8 ? widened(m.x, m.z) : m;
            if constexpr (Fp8) values[i + 1] = widened(m.y, m.w);
        }
    }

    /// Which of 16 elements is the lane's row in the upper or lower half of a product with the values.
    __device__ static int elementOf(int half) { return Fp8 ? 2 * fragmentRow() + half : fragmentRow() + 8 * half; }

private:
    static constexpr int pack = widePack<Stored>;

    __device__ static const Stored* sourceOf(const AttentionProblem& p, const Step& step, int part) {
        return reinterpret_cast<const Stored*>(step.cached) + part * p.kvHeads * pageTokens * D;
    }
    __device__ static const Stored* scalesOf(const AttentionProblem& p, const Step& step, int part) {
        return sourceOf(p, step, part) + p.codesToScale(part, step.unit.kvHead, 0);
    }

    // The extra 16 bytes avoid bank conflicts among the eight rows of an ldmatrix.
    alignas(16) Stored heads_[2][tileKeys][D + pack];
    alignas(16) std::uint8_t scales_[2][tileKeys];
};

template <int D>
struct StagedQueries {
    static constexpr int most = mostStreamQueries(D);

    alignas(16) std::uint16_t heads[most][D + 8];
    alignas(8) int positions[most];  ///< -1 for padding, and past the unit's end.
    std::int64_t places[most];       ///< In y.
};

/// A thread's part of a unit's queries, on their way to shared memory.
template <class T, int D, bool Fp8>
class Queries {
public:
    __device__ void load(const AttentionProblem& p, const Unit& unit) {
        if (query() >= unit.queries) return;
        const unsigned row = (unit.firstQuery + query()) / groupOf(p);
        const int head = unit.headOf(p, query());
        const auto* const from = reinterpret_cast<const uint4*>(readyQueries<T>(p, row, head)) + firstPack();
#pragma unroll
        for (int i = 0; i < rounds; ++i) packs_[i] = __ldcg(from + i * queryThreads);
        position_ = p.positions[row];
        place_ = (std::int64_t{row} * p.heads + head) * D;
    }

    /// For the whole block to call.
    __device__ void stage(const AttentionProblem& p, StagedQueries<D>& staged) const {
        auto* const to = reinterpret_cast<uint4*>(staged.heads[query()]);
#pragma unroll
        for (int i = 0; i < rounds; ++i) {
            if constexpr (Fp8) {
                const Floats<8> x = unpack<T>(packs_[i]);
                auto* const quarters =
                    reinterpret_cast<uint2*>(to + i * queryThreads + firstPack() / 2 * 2) + firstPack() % 2;
                quarters[0] = {packPair<__half>(x[0], x[1]), packPair<__half>(x[4], x[5])};
                quarters[2] = {packPair<__half>(x[2], x[3]), packPair<__half>(x[6], x[7])};
            } else {
                to[i * queryThreads + firstPack()] = packs_[i];
            }
        }
        if (firstPack() == 0) {
            staged.positions[query()] = p.isLive(position_) ? position_ : -1;
            staged.places[query()] = place_;
        }
        __syncthreads();
    }

private:
    static constexpr int queryThreads = threads / StagedQueries<D>::most;
    static constexpr int rounds = D / 8 / queryThreads;

    __device__ static unsigned query() { return threadIdx.x / queryThreads; }
    __device__ static unsigned firstPack() { return threadIdx.x % queryThreads; }

    uint4 packs_[rounds]{};
    int position_ = -1;
    std::int64_t place_ = 0;
};

}  // namespace keel::kernels::stream
