#pragma once

#include <cstdint>

#include "Kernels/DeltaNet/Blocks.cuh"
#include "Kernels/DeltaNet/Sigmoid.cuh"

// The convolution of a tile's rows, whatever sequences they belong to. A warp has 16 rows of one head's q, k or v.
namespace keel::kernels {

inline constexpr int historyRows = maxDeltaTaps - 1;
inline constexpr int laneChannels = chunkedHeadSize / warpLanes;

/// The sequence that a row belongs to.
struct Owner {
    int first;
    int end;
    std::int32_t load;
    bool isChunked;
};

/// A padding row gets a sequence with no rows.
__device__ inline Owner ownerOf(const DeltaNetProblem& p, int row) {
    const int sequence = p.sequenceAt(row);
    const int first = p.offsetOf(sequence);
    const int end = p.offsetOf(sequence + 1);
    if (row < first || row >= end) return {};
    return {first, end, p.loadOf(sequence), end - first > p.mostRecurrentRows};
}

template <class T>
__device__ Floats<laneChannels> unpackFour(const uint2& bits) {
    const Floats<8> values = unpack<T>({bits.x, bits.y, 0, 0});
    return {values[0], values[1], values[2], values[3]};
}

__device__ inline unsigned bitsBetween(int from, int to) {
    const auto below = [](int bit) { return (1U << max(0, min(bit, historyRows + blockSide))) - 1; };
    return below(to) & ~below(from);
}

using WarpRows = Floats<laneChannels>[blockSide];

/// Calls use(the lane's four channels in each of the warp's rows, a bit for each row that is valid) until it has had
/// all of those that take chunks. `live` has a bit for each of the rows and the three before.
template <class T, class Use>
__device__ void convolve(const DeltaNetProblem& p, const Owner* owners, int tileStart, unsigned live, int head,
                         int part, const Use& use) {
    const int channel = part * chunkedHeadSize + laneIndex() * laneChannels;
    const int column = p.columnOf(head, channel);
    const Floats<8> filters[]{loadPack<T, 8>(p.filters, std::int64_t{column} * maxDeltaTaps),
                              loadPack<T, 8>(p.filters, std::int64_t{column} * maxDeltaTaps + 8)};
    const int own = uniformWarpIndex() * blockSide;
    const int start = tileStart + own;

    // Once for each sequence among the rows, which is nearly always once.
    for (int from = 0, to; from < blockSide; from = to) {
        const Owner owner = owners[own + from];
        to = max(owner.end - start, from + 1);
        if (!owner.isChunked) continue;
        const unsigned present = live & bitsBetween(owner.first - start + historyRows, owner.end - start + historyRows);
        const T* const first = static_cast<const T*>(p.qkvz) + p.inputIndex(start - historyRows, column);
        uint2 inputs[historyRows + blockSide] = {};
#pragma unroll
        for (int i = 0; i < historyRows + blockSide; ++i) {
            if ((present >> i & 1) != 0) inputs[i] = *reinterpret_cast<const uint2*>(first + i * p.width());
        }
        if (owner.load >= 0 && owner.first > start - historyRows) {
            const T* const kept = static_cast<const T*>(p.histories) + p.historyIndex(owner.load, head) + channel;
#pragma unroll
            for (int i = 0; i < historyRows + blockSide - 1; ++i) {
                const int tap = start + i - owner.first;
                if (tap >= 0 && tap < historyRows)
                    inputs[i] = *reinterpret_cast<const uint2*>(kept + tap * p.channels());
            }
        }
        WarpRows rows{};
#pragma unroll
        for (int i = 0; i < blockSide; ++i) {
#pragma unroll
            for (int c = 0; c < laneChannels; ++c) {
#pragma unroll
                for (int tap = 0; tap < maxDeltaTaps; ++tap) {
                    rows[i][c] += filters[c / 2][c % 2 * maxDeltaTaps + tap] * unpackFour<T>(inputs[i + tap])[c];
                }
                rows[i][c] *= quickSigmoid(rows[i][c]);
            }
        }
        use(rows, bitsBetween(from, min(to, blockSide)));
    }
}

/// Returns the factor of the row whose index is the lane's.
__device__ inline float toUnitLength(WarpRows& rows) {
    float own = 0;
#pragma unroll
    for (int i = 0; i < blockSide; ++i) {
        float squares = 0;
#pragma unroll
        for (const float x : rows[i].values) squares += x * x;
        const float factor = rsqrtf(reduceLanes(squares, Sum{}) + unitLengthEpsilon);
#pragma unroll
        for (float& x : rows[i].values) x *= factor;
        if (i == laneIndex()) own = factor;
    }
    return own;
}

/// Divides each row by its scale, and returns that of the row whose index is the lane's.
template <class F>
__device__ float toRangeOf(WarpRows& rows) {
    float own = 1;
#pragma unroll
    for (int i = 0; i < blockSide; ++i) {
        float largest = 0;
#pragma unroll
        for (const float x : rows[i].values) largest = fmaxf(largest, fabsf(x));
        const float scale = scaleFor<F>(largestOfWarp(largest));
#pragma unroll
        for (float& x : rows[i].values) x *= inverseOfScale(scale);
        if (i == laneIndex()) own = scale;
    }
    return own;
}

}  // namespace keel::kernels
