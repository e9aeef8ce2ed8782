#pragma once

#include "Kernels/Cuda/BulkCopy.cuh"
#include "Kernels/Linear/WeightSlab.cuh"

// How the few-row kernel's weights reach shared memory. A tile is 16 whole weight rows, and a stage is as much of a
// tile as gives each warp one slab. From Hopper on the copy engine fills the stages. Ordinary asynchronous copies,
// which older cards use, cost more instructions and hold up every other load on the multiprocessor while they queue.
namespace keel::kernels {

inline constexpr int ringWarps = slabRows;
inline constexpr int fullRingDepth = 4;

/// With a gate, a tile is eight gate rows and the eight rows that they multiply.
struct Tiling {
    int outputs;
    int outputsPerTile;
    int tiles;

    explicit Tiling(const LinearProblem& p)
        : outputs(static_cast<int>(p.outputs)),
          outputsPerTile(p.gated ? slabRows / 2 : slabRows),
          tiles(ceilDiv(outputs, outputsPerTile)) {}

    __device__ int weightRow(int tile, int row) const {
        return min(tile * outputsPerTile + (row & (outputsPerTile - 1)), outputs - 1) +
               (row >= outputsPerTile ? outputs : 0);
    }
};

template <class Format>
using Stage = Slabs<Format, ringWarps>;

/// The stages of a block's tiles, in the order of their use. Every thread of the block makes every call. With `Bulk`
/// the ring has its full depth.
template <class Format, bool Bulk>
class WeightRing {
public:
    __device__ WeightRing(Stage<Format>* stages, int depth, const WeightRows& weight, const Tiling& tiling)
        : stages_(stages), depth_(Bulk ? fullRingDepth : depth), weight_(weight), tiling_(tiling) {
        if constexpr (Bulk) {
            if (threadIdx.x < fullRingDepth) arrivals()[threadIdx.x].initialise(slabRows);
            __syncthreads();
        }
#pragma unroll 1
        for (int stage = 0; stage < depth_; ++stage) fetchInto(stage);
    }

    /// Waits for the copies that this thread began before the ring's.
    __device__ void awaitEarlierCopies() const { awaitCopyGroups(usesCopyGroups ? depth_ : 0); }

    /// This warp's slab of the oldest stage, once it has arrived.
    __device__ HeldSlab<Format> hold(int slab) const {
        if constexpr (usesCopyGroups) {
            awaitCopyGroups(depth_ - 1);
            __syncwarp();
        }
        if constexpr (Bulk) arrivals()[oldest_].await(lap_);
        return stages_[oldest_].hold(warpIndex(), weight_.rowBytes - slab * cacheLineBytes);
    }

    /// Reuses the oldest stage. A barrier must have followed the last hold.
    __device__ void refill() {
        fetchInto(oldest_);
        if (++oldest_ < depth_) return;
        oldest_ = 0;
        lap_ ^= 1;
    }

private:
    static constexpr bool usesCopyGroups = !Bulk || Format::hasGroups;

    __device__ static BulkArrival* arrivals() {
        __shared__ BulkArrival ofStage[fullRingDepth];
        return ofStage;
    }

    __device__ void fetchInto(int stage) {
        if (tile_ < tiling_.tiles) {
            const auto rowOf = [&](int row) { return tiling_.weightRow(tile_, row); };
            if constexpr (!Bulk) {
                stages_[stage].fetchCodes(warpIndex(), weight_, firstSlab_ + warpIndex(), rowOf);
            } else if (laneIndex() == 0) {  // A warp issues its lanes' copies one by one, so each warp takes a row.
                const int offset = firstSlab_ * cacheLineBytes;
                streamInBulk(stages_[stage].packs[warpIndex()], weight_.codesOf(rowOf(warpIndex())) + offset,
                             min(ringWarps * cacheLineBytes, weight_.rowBytes - offset), arrivals()[stage]);
            }
            stages_[stage].fetchGroups(warpIndex(), weight_, firstSlab_ + warpIndex(), rowOf);
        }
        if constexpr (usesCopyGroups) closeCopyGroup();
        if ((firstSlab_ += ringWarps) < weight_.slabs) return;
        firstSlab_ = 0;
        tile_ += gridDim.x;
    }

    Stage<Format>* stages_;
    int depth_;
    const WeightRows& weight_;
    const Tiling& tiling_;
    int oldest_ = 0;
    int lap_ = 0;
    int tile_ = blockIdx.x;  ///< Of the next fetch.
    int firstSlab_ = 0;
};

}  // namespace keel::kernels
