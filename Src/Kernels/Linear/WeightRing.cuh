#pragma once

#include "Kernels/Cuda/BulkCopy.cuh"
#include "Kernels/Linear/WeightSlab.cuh"

// The ring buffer through which the few-row kernels' weights reach shared memory. A tile is 16 whole weight rows, and a
// stage is as much of a tile as gives each warp one slab. From Hopper on TMA bulk copies fill the stages. Older cards
// use cp.async, which costs more instructions and holds up every other load on the multiprocessor while it queues.
namespace keel::kernels {

inline constexpr int ringWarps = slabRows;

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

/// The stages of a block's tiles, in the order of their use. Every thread of the block makes every call. A ring that
/// is filled in bulk has a fixed depth, `BulkDepth`, which is otherwise zero.
template <class Format, int BulkDepth>
class WeightRing {
public:
    /// It takes the same columns of `tilesAbreast` tiles before it moves along their rows.
    __device__ WeightRing(Stage<Format>* stages, int depth, const WeightRows& weight, const Tiling& tiling,
                          int tilesAbreast = 1)
        : stages_(stages),
          depth_(BulkDepth > 0 ? BulkDepth : depth),
          weight_(weight),
          tiling_(tiling),
          tilesAbreast_(tilesAbreast) {
        if constexpr (bulk) {
            if (threadIdx.x == 0) guard().initialise(slabRows, ringWarps * warpLanes);
            __syncthreads();
        }
    }

    /// Starts the first copies to these stages. All must be started, in order, before the ring is used.
    __device__ void fill(int first, int end) {
#pragma unroll 1
        for (int stage = first; stage < end; ++stage) fetch(stage);
    }

    /// Waits for the copies that this thread began before the ring's.
    __device__ void awaitEarlierCopies() const { awaitCopyGroups(bulk ? 0 : depth_); }

    /// Calls `use(held, index)` with this warp's slab of the oldest stage, if the rows reach that far, and refills the
    /// stage. A warp lets go of the stage before that call, so warps drift apart and their loads and arithmetic
    /// overlap.
    template <class Use>
    __device__ void next(int firstSlab, Use use) {
        const int slab = firstSlab + warp_;
        if constexpr (bulk) {
            guard().await(oldest_);
        } else {
            awaitCopyGroups(depth_ - 1);
            __syncwarp();
        }
        const HeldSlab<Format> held = stages_[oldest_ % depth_].hold(warp_, weight_.rowBytes - slab * cacheLineBytes);
        if constexpr (bulk) {
            // An arrival can overtake those loads, and the next copy with it, when another kernel's loads hold them up.
            fenceAsyncProxy();
            guard().release(oldest_);
        }
        __syncwarp();
        if (slab < weight_.slabs) use(held, slab);
        fetch(oldest_++ + depth_);
    }

private:
    static constexpr bool bulk = BulkDepth > 0 && hasBulkCopy;

    __device__ static auto& guard() {
        __shared__ Ring<BulkDepth> barriers;
        return barriers;
    }

    /// A warp issues its lanes' copies one by one, so each warp takes a row.
    __device__ void fetchRowInBulk(Stage<Format>& stage, Barrier& arrival) const {
        const int offset = firstSlab_ * cacheLineBytes;
        const std::uint64_t start = std::int64_t{tiling_.weightRow(tile_, warp_)} * weight_.rowBytes + offset;
        const unsigned bytes = min(ringWarps * cacheLineBytes, weight_.rowBytes - offset);
        const unsigned groupBytes = bytes / Format::blockBytes * BlockGroups<Format>::bytes;
        if (!isElected()) return;
        arrival.arriveExpecting(bytes + groupBytes);
        streamInBulk(stage.packs[warp_], weight_.codes + start, bytes, arrival);
        if constexpr (Format::groupsPerPack > 0) {
            streamInBulk(stage.groupWords[warp_],
                         weight_.groupWords + start / Format::blockBytes * BlockGroups<Format>::words, groupBytes,
                         arrival);
        }
    }

    __device__ void fetch(unsigned item) {
        if (tile_ < tiling_.tiles) {
            Stage<Format>& stage = stages_[item % depth_];
            if constexpr (bulk) {
                fetchRowInBulk(stage, guard().claim(item));
            } else {
                const auto rowOf = [&](int row) { return tiling_.weightRow(tile_, row); };
                stage.fetchCodes(warp_, weight_, firstSlab_ + warp_, rowOf);
                stage.fetchGroups(warp_, weight_, firstSlab_ + warp_, rowOf);
            }
        }
        if constexpr (!bulk) closeCopyGroup();
        advance();
    }

    __device__ void advance() {
        tile_ += gridDim.x;
        if (++turn_ < tilesAbreast_ && tile_ < tiling_.tiles) return;
        if ((firstSlab_ += ringWarps) < weight_.slabs) {
            tile_ -= turn_ * gridDim.x;
        } else {
            firstSlab_ = 0;
        }
        turn_ = 0;
    }

    Stage<Format>* stages_;
    int depth_;
    const WeightRows& weight_;
    const Tiling& tiling_;
    int tilesAbreast_;
    int warp_ = uniformWarpIndex();
    unsigned oldest_ = 0;
    int tile_ = blockIdx.x;  ///< Of the next fetch.
    int firstSlab_ = 0;
    int turn_ = 0;  ///< Among the tiles abreast.
};

}  // namespace keel::kernels
