#pragma once

#include "Kernels/Convolution/ImplicitGemm.h"
#include "Kernels/Convolution/Sums.cuh"

// The side of ImplicitGemm.cuh that brings windows and filters into shared memory.
namespace keel::kernels::implicit {

static_assert(stepDepth == panelWidth);

template <class T, Tiling Tile>
struct Stage {
    Panel<T, Tile.places> x;
    Panel<T, Tile.features> filters;
};

/// A block's work. Blocks go across the features first, so x is read from memory once while the filters stay in L2.
template <Tiling Tile>
struct Job {
    int split;
    int steps;
    int group;
    int feature;  ///< Within the group.
    int place;

    __device__ Job(const ConvolutionProblem& p, unsigned splits)
        : split(blockIdx.x % splits), steps(ceilDiv<unsigned>(p.depth(), stepDepth * splits)) {
        const unsigned tile = blockIdx.x / splits;
        const unsigned tilesAcross = ceilDiv(p.groupFeatures, Tile.features);
        feature = tile % tilesAcross * Tile.features;
        group = tile / tilesAcross % p.groups;
        place = tile / tilesAcross / p.groups * Tile.places;
    }

    __device__ int depthAt(int step) const { return (split * steps + step) * stepDepth; }
};

/// A thread's part in filling the stages. What lies outside the image, the filters or their depth arrives as zeros.
template <class T, Tiling Tile>
class Feed {
public:
    __device__ Feed(const ConvolutionProblem& p, const Job<Tile>& job) : p_(p), job_(job) {
#pragma unroll
        for (int i = 0; i < cornerCount; ++i)
            corners_[i] = p.window.cornerAt(job.place + (Tile.gathers ? ownRow() : rowOf(i)));
    }

    __device__ void loadFilters(Stage<T, Tile>& stage, int step) const {
        const int stride = p_.filterStride();
        const int k = job_.depthAt(step) + ownPack() * pack;
#pragma unroll
        for (int i = 0; i < Tile.features / rowsAtOnce; ++i) {
            const int row = rowOf(i);
            const int feature = job_.feature + featureInRow(row);
            const std::int64_t start = std::int64_t{job_.group * p_.groupFeatures + feature} * stride;
            copyToShared(packIn(stage.filters, row, ownPack()), static_cast<const T*>(p_.filters) + start + k,
                         feature < p_.groupFeatures && k < stride);
        }
    }

    __device__ void loadWindows(Stage<T, Tile>& stage, int step) const {
        if constexpr (Tile.gathers) {
            gather(stage, step);
        } else {
            const SlidingWindow::Tap tap = p_.tapOf(job_.group, job_.depthAt(step) + ownPack() * pack);
#pragma unroll
            for (int i = 0; i < cornerCount; ++i) {
                copyToShared(packIn(stage.x, rowOf(i), ownPack()),
                             static_cast<const T*>(p_.x) + corners_[i].index + tap.index,
                             p_.window.reaches(corners_[i], tap));
            }
        }
    }

private:
    static constexpr int rowsAtOnce = Tile.threads() / rowPacks;
    static constexpr int cornerCount = Tile.gathers ? 1 : Tile.places / rowsAtOnce;

    __device__ static int ownPack() { return threadIdx.x % rowPacks; }
    __device__ static int rowOf(int i) { return threadIdx.x / rowPacks + i * rowsAtOnce; }
    __device__ static int ownRow() { return threadIdx.x % Tile.places; }

    /// A thread fills half of one row, so a warp reads neighbouring pixels together. Each lane works out one of the
    /// taps for all of them.
    __device__ void gather(Stage<T, Tile>& stage, int step) const {
        constexpr int packs = warpLanes / pack;
        const int half = threadIdx.x / Tile.places;
        const int first = job_.depthAt(step) + half * warpLanes;
        const SlidingWindow::Tap own = p_.tapOf(job_.group, first + laneIndex());
        const auto* x = static_cast<const std::uint16_t*>(p_.x) + corners_[0].index;
        asm("" : "+l"(x));  // Otherwise the compiler works it out again for each element.

        std::uint32_t elements[warpLanes]{};
        if (first < p_.depth()) {
#pragma unroll
            for (int i = 0; i < warpLanes; ++i) {
                const SlidingWindow::Tap tap{__shfl_sync(wholeWarp, own.index, i), __shfl_sync(wholeWarp, own.row, i),
                                             __shfl_sync(wholeWarp, own.column, i)};
                elements[i] = *(p_.window.reaches(corners_[0], tap) ? x + tap.index : &paddingElement);
            }
        }
#pragma unroll
        for (int i = 0; i < packs; ++i) {
            const auto pair = [&](int j) { return elements[i * pack + 2 * j] | elements[i * pack + 2 * j + 1] << 16; };
            *reinterpret_cast<uint4*>(packIn(stage.x, ownRow(), half * packs + i)) = {pair(0), pair(1), pair(2),
                                                                                      pair(3)};
        }
    }

    const ConvolutionProblem& p_;
    Job<Tile> job_;
    SlidingWindow::Corner corners_[cornerCount];
};

}  // namespace keel::kernels::implicit
