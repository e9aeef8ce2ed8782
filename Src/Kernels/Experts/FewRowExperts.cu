// For a few rows, a mixture is two streams of weights: the chosen experts' gate and up rows, and then their down rows.
// One kernel does either, and each block routes its row for itself.
//
// A tile is two lines of eight weight rows. On the way up those are gates and what they multiply. On the way down they
// are the same outputs of two experts, and a block has all the experts of its outputs, so that it can mix them. Warps
// take turns at the slabs of the block's tiles, and each has a ring of its own, so none waits for another.
//
// The second kernel starts only when the first has waited, and by then the scores are complete. So it routes, and fills
// its rings, while the first still runs.

#include "Kernels/Experts/Choice.cuh"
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
    int lead;  ///< The next kernel starts when a block has this many slabs left.
    int prefetches;

    // Where things lie in shared memory, in bytes. First come the rows of x, or x and the norm's gain.
    int inputStride;
    int sumsOffset;
    int ringOffset;
};

struct Line {
    int firstRow;
    int inputOffset;
    float share;
};

/// The first warp routes the row, and each of its lanes then describes a tile.
template <class T>
__device__ void describeTile(const RoutingProblem& routing, const Phase& phase, int row, int firstOctet,
                             Line (&lines)[2]) {
    const int expert = chooseExpert(routing, row);
    const float share = phase.goesDown ? shareOf<T>(routing, row, expert) : 1;
    const int first = (firstOctet + laneIndex() / phase.tilesPerOctet) * lineRows;
#pragma unroll
    for (int line = 0; line < 2; ++line) {
        if (phase.goesDown) {
            // With an odd number of experts, the last fills both lines.
            const int wanted = laneIndex() % phase.tilesPerOctet * 2 + line;
            const int rank = min(wanted, routing.chosen - 1);
            lines[line] = {__shfl_sync(wholeWarp, expert, rank) * phase.width + first, rank * phase.inputStride,
                           __shfl_sync(wholeWarp, share, rank) * (wanted == rank ? 1 : 0)};
        } else {
            const int matrix = __shfl_sync(wholeWarp, expert, first / phase.width);
            lines[line] = {(2 * matrix + line) * phase.width + first % phase.width, 0, 1};
        }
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

/// Asks for a line's codes and groups to be brought to L2.
template <class Format>
__device__ void prefetchLine([[maybe_unused]] const WeightRows& weight, [[maybe_unused]] const Line& line) {
#if __CUDA_ARCH__ >= 900
    const auto prefetch = [&](const void* rows, unsigned rowBytes) {
        const char* const first = static_cast<const char*>(rows) + std::int64_t{line.firstRow} * rowBytes;
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(lineRows * rowBytes));
    };
    if constexpr (Format::groupsPerPack > 0)
        prefetch(weight.groupWords, weight.rowBytes / Format::blockBytes * BlockGroups<Format>::bytes);
    prefetch(weight.codes, weight.rowBytes);
#endif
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
    const auto octetOf = [&](std::int64_t index) {
        return static_cast<int>(index * phase.octets / phase.blocksPerRow);
    };
    const int firstOctet = octetOf(part);
    const int tiles = (octetOf(part + 1) - firstOctet) * phase.tilesPerOctet;
    const int inputPacks = static_cast<int>(phase.stacked.inputs / 8);
    const bool normalizes = !phase.goesDown && p.normGain != nullptr;

    for (int i = threadIdx.x; i < tiles * warps * slabRows; i += threads) (&tileSums[0][0][0])[i] = 0;
    Turn ahead{weight.slabs};
    Turn turn = ahead;
    if (!phase.goesDown) {
        if (normalizes) fetchRows(shared + phase.inputStride, phase.inputStride, p.normGain, 1, inputPacks);
        pdlWait();
        if (tiles * weight.slabs <= phase.lead) pdlTrigger();
        fetchRows(shared, phase.inputStride, static_cast<const uint4*>(p.x) + row * inputPacks, 1, inputPacks);
    }
    if (warp == 0) describeTile<T>(p.routing, phase, row, firstOctet, lines[laneIndex()]);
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
    const bool hasResult = threadIdx.x / lineRows * phase.tilesPerOctet < tiles;
    OutputOperand<T> residual;
    if (phase.goesDown) {
        if (phase.prefetches && threadIdx.x < 2 * tiles) prefetchLine<Format>(weight, lines[threadIdx.x / 2][threadIdx.x % 2]);
        pdlWaitAndTrigger();
        const int chosen = p.routing.chosen;
        fetchRows(shared, phase.inputStride, static_cast<const uint4*>(p.hidden) + row * chosen * inputPacks, chosen,
                  inputPacks);
        if (hasResult) residual = {phase.stacked, p.residual, firstResult + threadIdx.x};
    }
    awaitCopyGroups(phase.goesDown ? 0 : phase.depth);
    if (normalizes) {
        // Each thread normalizes the packs that it copied.
        T* const x = reinterpret_cast<T*>(shared);
        normalizeRow<T, 8>({p.normKind, p.normEpsilon, p.normGainOffset, shared + phase.inputStride, p.normBias},
                           phase.stacked.inputs, x, x);
    }
    __syncthreads();

#pragma unroll 1
    for (int stage = 0; turn.tile < tiles; turn.advance(), stage = stage + 1 == phase.depth ? 0 : stage + 1) {
        if ((tiles - turn.tile) * weight.slabs - turn.slab <= phase.lead) pdlTrigger();
        awaitCopyGroups(phase.depth - 1);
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
    const int firstTile = threadIdx.x / lineRows * phase.tilesPerOctet;
    const auto resultOf = [&](int tile, int line) {
        return tileSums[tile][0][line * lineRows + threadIdx.x % lineRows];
    };
    if (!phase.goesDown) {
        return storeElement<T>(p.hidden, firstResult + threadIdx.x,
                               applyGate(p.gate, resultOf(firstTile, 0), resultOf(firstTile, 1)));
    }
    float sum = 0;
    for (int tile = firstTile; tile < firstTile + phase.tilesPerOctet; ++tile)
        sum += resultOf(tile, 0) + resultOf(tile, 1);
    storeElement<T>(p.y, firstResult + threadIdx.x, sum + residual.value(phase.stacked));
}

int knob(const char* name, int otherwise) {                  // KNOB
    const char* const value = std::getenv(name);             // KNOB
    return value != nullptr ? std::atoi(value) : otherwise;  // KNOB
}  // KNOB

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
    if (knob("EVEN", 0)) phase.blocksPerRow = ceilDiv(phase.octets, ceilDiv(phase.octets, phase.blocksPerRow));
    phase.lead = goesDown ? 0 : knob("LEAD", 4) * warps;
    phase.prefetches = knob("PRE", 1) && rows == 1;
    const int tiles = ceilDiv(phase.octets, phase.blocksPerRow) * phase.tilesPerOctet;

    withNarrowFormat(stacked, [&]<class Format>() {
        constexpr std::size_t stageBytes = sizeof(Slabs<Format, warps>);
        phase.inputStride = phase.weight.slabs * slabColumns<Format> * 2 + Format::inputPadding;
        phase.sumsOffset = (goesDown ? chosen : 2) * phase.inputStride;
        phase.ringOffset = phase.sumsOffset + tiles * sizeof(TileSums);
        phase.depth = std::min(countStages(queue, stageBytes, staticBytes + phase.ringOffset),
                               goesDown ? knob("DOWN", 2) : knob("UP", 2));
        // With over half of the shared memory, no multiprocessor is given two blocks of the first kernel.
        const std::size_t leastBytes =
            goesDown ? knob("DOWNMIN", 0) << 10 : knob("UPMIN", 1) * queue.sharedBytesLimit / 2;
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
    if (p.routing.rows == 0) return;
    if (!allowsWidePacks(p.routing.type, p.gateUp.inputs, p.x, p.normGain, p.normBias))
        throw std::invalid_argument("a mixture of experts on few rows needs operands that start on 16 bytes");
    launchPhase(queue, p, false);
    launchPhase(queue, p, true);
}

}  // namespace keel::kernels
