// For a few rows, a mixture is two streams of weights: the chosen experts' gate and up rows, and then their down rows.
// For quantized weights one kernel does either, and each block routes its row for itself. GemvExperts.cu has the rest.
//
// A tile is two lines of eight weight rows. On the way up those are gates and what they multiply. On the way down they
// are the same outputs of two experts, and a block has all the experts of its outputs, so that it can mix them. Warps
// take turns at the slabs of the block's tiles, and each has a ring of its own, so none waits for another.
//
// The second kernel starts only after the first has waited, and by then the scores are complete. So it routes, and
// fills its rings, while the first still runs.

#include "Kernels/Experts/Choice.cuh"
#include "Kernels/Experts/GemvExperts.h"
#include "Kernels/Experts/Grouped.cuh"
#include "Kernels/Experts/TwoLines.cuh"
#include "Kernels/Linear/LinearCuda.h"
#include "Kernels/Norm/NormalizeRow.cuh"

namespace keel::kernels {
namespace {

constexpr int warps = 16;
constexpr int threads = warps * warpLanes;
constexpr int lineRows = slabRows / 2;
constexpr int mostTiles = warpLanes;
constexpr int fullDepth = 2;
/// A block lets the next kernel start when it has this many slabs left. That one's first weights are then read as its
/// own run out, while memory would be idle.
constexpr int triggerSlabs = 6 * warps;

using TileSums = float[warps][slabRows];

/// One of the two kernels. A row's results are shared out among its blocks in octets.
struct Phase {
    bool goesDown;
    LinearProblem stacked;
    WeightRows weight;
    int width;   ///< Of an expert's result.
    int octets;  ///< For a row.
    int tilesPerOctet;
    int blocksPerRow;
    int depth;

    // Where things lie in shared memory, in bytes. First come the rows of x, or x and the norm's gain.
    int inputStride;
    int sumsOffset;
    int ringOffset;

    __device__ int firstOctetOf(int block) const { return block * octets / blocksPerRow; }
};

struct Line {
    int firstRow;
    int inputOffset;
    float share;
};

/// What a lane of the first warp can tell of its tile before the row is routed.
struct TilePlace {
    int rank;  ///< Of the upper line's expert.
    int firstOutput;

    /// On the way down, a block takes all its octets of two experts before the next two.
    __device__ TilePlace(const Phase& phase, int firstOctet, int octets) {
        const int output = (firstOctet + laneIndex()) * lineRows;
        rank = phase.goesDown ? laneIndex() / octets * 2 : output / phase.width;
        firstOutput = phase.goesDown ? (firstOctet + laneIndex() % octets) * lineRows : output % phase.width;
        asm volatile("" : "+r"(rank), "+r"(firstOutput));  // Otherwise the divisions come after the wait.
    }
};

/// Routes the row, and describes the lane's tile.
template <class T>
__device__ void describeTile(const RoutingProblem& routing, const Phase& phase, int row, const TilePlace& place,
                             Line (&lines)[2]) {
    if (!phase.goesDown) {
        const int expert = choose<false>(routing, row).expert;
        const int gates = 2 * __shfl_sync(wholeWarp, expert, place.rank) * phase.width + place.firstOutput;
        lines[0] = {gates, 0, 1};
        lines[1] = {gates + phase.width, 0, 1};
        return;
    }
    const Choice choice = choose(routing, row);
    const float share = choice.share<T>(routing);
#pragma unroll
    for (int line = 0; line < 2; ++line) {
        // With an odd number of experts, the last fills both lines.
        const int rank = min(place.rank + line, routing.chosen - 1);
        lines[line] = {__shfl_sync(wholeWarp, choice.expert, rank) * phase.width + place.firstOutput,
                       rank * phase.inputStride,
                       __shfl_sync(wholeWarp, share, rank) * (rank == place.rank + line ? 1 : 0)};
    }
}

/// Starts the copies of some rows to shared memory, and pads them with zeros.
__device__ void fetchRows(char* to, int stride, const void* from, int rows, int packs) {
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
#pragma unroll 1
        for (int pack = threadIdx.x; pack < stride / 16; pack += threads)
            copyToShared(to + row * stride + pack * 16, static_cast<const uint4*>(from) + row * packs + pack,
                         pack < packs);
    }
    closeCopyGroup();
}

/// A warp's place among the slabs of the block's tiles.
class Turn {
public:
    __device__ explicit Turn(int slabs)
        : tile(uniformWarpIndex() / slabs),
          slab(uniformWarpIndex() % slabs),
          slabs_(slabs),
          tileStep_(warps / slabs),
          slabStep_(warps % slabs) {}

    __device__ void advance() {
        tile += tileStep_;
        slab += slabStep_;
        if (slab < slabs_) return;
        slab -= slabs_;
        ++tile;
    }

    int tile;
    int slab;

private:
    int slabs_;
    int tileStep_;
    int slabStep_;
};

/// It leaves half of the registers to its neighbours in time.
template <class Format>
__global__ __launch_bounds__(threads, 2) void fewRowExpertsKernel(const __grid_constant__ FewRowExpertsProblem p,
                                                                  const __grid_constant__ Phase phase) {
    using T = typename Format::Element;
    extern __shared__ uint4 memory[];
    __shared__ Line lines[mostTiles][2];
    char* const shared = reinterpret_cast<char*>(memory);
    auto* const tileSums = reinterpret_cast<TileSums*>(shared + phase.sumsOffset);
    auto* const ring = reinterpret_cast<Slabs<Format, warps>*>(shared + phase.ringOffset);
    const WeightRows& weight = phase.weight;
    const int warp = uniformWarpIndex();
    const int row = blockIdx.x / phase.blocksPerRow;
    const int part = blockIdx.x % phase.blocksPerRow;
    const int firstOctet = phase.firstOctetOf(part);
    const int octets = phase.firstOctetOf(part + 1) - firstOctet;
    const int tiles = octets * phase.tilesPerOctet;
    const TilePlace place{phase, firstOctet, max(octets, 1)};
    const int inputPacks = static_cast<int>(phase.stacked.inputs / 8);
    const bool normalizes = !phase.goesDown && p.normGain != nullptr;

    for (int i = threadIdx.x; i < tiles * warps * slabRows; i += threads) (&tileSums[0][0][0])[i] = 0;
    Turn ahead{weight.slabs};
    Turn turn = ahead;
    if (!phase.goesDown) {
        if (normalizes) fetchRows(shared + phase.inputStride, phase.inputStride, p.normGain, 1, inputPacks);
        pdlWait();
        if (tiles * weight.slabs <= triggerSlabs) pdlTrigger();
        fetchRows(shared, phase.inputStride, static_cast<const uint4*>(p.x) + row * inputPacks, 1, inputPacks);
    }
    if (warp == 0) describeTile<T>(p.routing, phase, row, place, lines[laneIndex()]);
    __syncthreads();

    const auto fetch = [&](int stage) {
        if (ahead.tile < tiles) {
            const int upper = lines[ahead.tile][0].firstRow;
            const int lower = lines[ahead.tile][1].firstRow - lineRows;
            const auto rowOf = [&](int index) { return (index < lineRows ? upper : lower) + index; };
            ring[stage].fetchCodes(warp, weight, ahead.slab, rowOf);
            ring[stage].fetchGroups(warp, weight, ahead.slab, rowOf);
        }
        closeCopyGroup();
        ahead.advance();
    };
#pragma unroll 1
    for (int stage = 0; stage < phase.depth; ++stage) fetch(stage);

    // Each of the first threads will finish one weight row, and each of the very first one result.
    const int ownTile = threadIdx.x / slabRows;
    const int ownRow = threadIdx.x % slabRows;
    const Line& ownLine = lines[ownTile][ownRow / lineRows];
    const auto terms =
        ownTile < tiles ? RowTerms<Format>{phase.stacked, ownLine.firstRow + ownRow % lineRows} : RowTerms<Format>{};
    const int firstResult = (row * phase.octets + firstOctet) * lineRows;
    const bool hasResult = threadIdx.x < octets * lineRows;
    OutputOperand<T> residual;
    if (phase.goesDown) {
        pdlWait();
        if (tiles * weight.slabs <= triggerSlabs) pdlTrigger();
        const int chosen = p.routing.chosen;
        fetchRows(shared, phase.inputStride, static_cast<const uint4*>(p.hidden) + row * chosen * inputPacks, chosen,
                  inputPacks);
        if (hasResult) residual = {phase.stacked, p.residual, firstResult + threadIdx.x};
    }
    awaitCopyGroups<fullDepth>(phase.goesDown ? 0 : phase.depth);
    if (normalizes) {
        // Each thread normalizes the packs that it copied.
        T* const x = reinterpret_cast<T*>(shared);
        normalizeRow<T, 8>({p.normKind, p.normEpsilon, p.normGainOffset, shared + phase.inputStride, p.normBias},
                           phase.stacked.inputs, x, x);
    }
    __syncthreads();

#pragma unroll 1
    for (int stage = 0; turn.tile < tiles; turn.advance(), stage = stage + 1 == phase.depth ? 0 : stage + 1) {
        if ((tiles - turn.tile) * weight.slabs - turn.slab <= triggerSlabs) pdlTrigger();
        awaitCopyGroups<fullDepth - 1>(phase.depth - 1);
        __syncwarp();
        const HeldSlab<Format> held = ring[stage].hold(warp, cacheLineBytes);
        __syncwarp();
        fetch(stage);
        const float sum = multiplyLines(held, [&](int line) {
            return reinterpret_cast<const T*>(shared + lines[turn.tile][line].inputOffset) +
                   turn.slab * slabColumns<Format>;
        });
        if (fragmentPair() < 2) tileSums[turn.tile][warp][fragmentPair() * lineRows + fragmentRow()] += sum;
    }
    __syncthreads();

    if (ownTile < tiles) {
        float sum = 0;
#pragma unroll
        for (int from = 0; from < warps; ++from) sum += tileSums[ownTile][from][ownRow];
        tileSums[ownTile][0][ownRow] = terms(phase.stacked, sum) * ownLine.share;
    }
    __syncthreads();
    if (!hasResult) return;
    const int firstTile = threadIdx.x / lineRows;
    const auto resultOf = [&](int tile, int line) {
        return tileSums[tile][0][line * lineRows + threadIdx.x % lineRows];
    };
    if (!phase.goesDown) {
        return storeElement<T>(p.hidden, firstResult + threadIdx.x,
                               applyGate(p.gate, resultOf(firstTile, 0), resultOf(firstTile, 1)));
    }
    float sum = 0;
    for (int tile = firstTile; tile < tiles; tile += octets) sum += resultOf(tile, 0) + resultOf(tile, 1);
    storeElement<T>(p.y, firstResult + threadIdx.x, sum + residual.value(phase.stacked));
}

void launchPhase(const CudaQueue& queue, const FewRowExpertsProblem& p, bool goesDown) {
    constexpr std::size_t staticBytes = 1024;
    const LinearProblem stacked = (goesDown ? p.down : p.gateUp).stacked(p.routing.type);
    const int rows = static_cast<int>(p.routing.rows);
    const int chosen = p.routing.chosen;
    const auto width = static_cast<int>(goesDown ? p.down.rows : p.down.inputs);
    Phase phase{.goesDown = goesDown,
                .stacked = stacked,
                .weight = WeightRows{stacked},
                .width = width,
                .octets = (goesDown ? 1 : chosen) * width / lineRows,
                .tilesPerOctet = goesDown ? ceilDiv(chosen, 2) : 1};

    // Whole waves of blocks, whose sums leave even a small card room for a ring.
    const int mostOctets = (queue.sharedBytesLimit > 128 << 10 ? mostTiles : mostTiles / 2) / phase.tilesPerOctet;
    const int fewestBlocks = ceilDiv(phase.octets, mostOctets);
    phase.blocksPerRow = std::min(roundUp(rows * fewestBlocks, queue.multiprocessors) / rows, phase.octets);
    const int tiles = ceilDiv(phase.octets, phase.blocksPerRow) * phase.tilesPerOctet;

    withQuantizedFormat(stacked, [&]<class Format>() {
        constexpr std::size_t stageBytes = sizeof(Slabs<Format, warps>);
        phase.inputStride = phase.weight.slabs * slabColumns<Format> * 2 + Format::inputPadding;
        phase.sumsOffset = (goesDown ? chosen : 2) * phase.inputStride;
        phase.ringOffset = phase.sumsOffset + tiles * sizeof(TileSums);
        phase.depth = std::min(countStages(queue, stageBytes, staticBytes + phase.ringOffset), fullDepth);
        // With half of the shared memory, no multiprocessor is given two blocks of the first kernel, and so none has
        // room for two of the second.
        const std::size_t leastBytes = goesDown ? 0 : queue.sharedBytesLimit / 2;
        launchKernel(queue, fewRowExpertsKernel<Format>,
                     {.blocks = rows * phase.blocksPerRow,
                      .threads = threads,
                      .sharedBytes = std::max(phase.ringOffset + phase.depth * stageBytes, leastBytes),
                      .sharesMultiprocessor = true},
                     p, phase);
    });
}

}  // namespace

void launch(const CudaQueue& queue, const FewRowExpertsProblem& p) {
    if (p.routing.rows == 0 || p.gateUp.inputs == 0) return;
    if (!allowsWidePacks(p.routing.type, p.gateUp.inputs, p.x, p.normGain, p.normBias))
        throw std::invalid_argument("a mixture of experts on few rows needs operands that start on 16 bytes");
    p.gateUp.quantization == Quantization::None ? launchGateUpGemv(queue, p) : launchPhase(queue, p, false);
    p.down.quantization == Quantization::None ? launchDownGemv(queue, p) : launchPhase(queue, p, true);
}

}  // namespace keel::kernels
