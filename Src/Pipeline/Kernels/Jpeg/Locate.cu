// Parallel Huffman decoding by self-synchronization. Where a code starts depends on all before it, but a reader that
// starts in the wrong place soon falls into step. So each thread reads a stretch from a guess, and again from where its
// neighbour ended, until no start changes. A last reading then notes the blocks.

#include <cub/block/block_scan.cuh>
#include <cuda/std/functional>

#include "Devices/Cuda/Launch.cuh"
#include "Pipeline/Kernels/Jpeg/Steps.cuh"

namespace keel::kernels {
namespace {

constexpr int threads = 512;
constexpr std::uint32_t shortestStretch = 1024;  // In bits.

struct Codebook {
    __device__ void load(const JpegScan& scan) {
        for (int i = threadIdx.x; i < sizeof tables / sizeof(uint4); i += threads)
            reinterpret_cast<uint4*>(&tables)[i] = reinterpret_cast<const uint4*>(scan.tables)[i];
        __syncthreads();
        for (int table = 0; table < JpegTables::count; ++table) {
            for (int entry = threadIdx.x; entry < HuffmanSteps::count; entry += threads) {
                steps[table].at[entry] = stepOfEntry(tables, table, entry).packed;
                if (table >= JpegTables::firstAc)
                    scan.acSteps[table - JpegTables::firstAc].at[entry] = steps[table].at[entry];
            }
        }
        __syncthreads();
    }

    JpegTables tables;
    HuffmanSteps steps[JpegTables::count];
};

struct Place {
    std::uint32_t bit;
    int block;  ///< In its unit.
    int coefficient;

    __device__ bool operator==(const Place& other) const {
        return bit == other.bit && block == other.block && coefficient == other.coefficient;
    }
};

struct Reading {
    Place end;
    std::uint32_t blocks = 0;  ///< That have ended.
    bool isFaulty = false;
};

__device__ std::uint32_t intervalsOf(const JpegLayout& layout) {
    return ceilDiv(layout.units(), layout.unitsInInterval);
}

__device__ std::uint32_t intervalAt(const JpegScan& scan, std::uint32_t bit) {
    std::uint32_t first = 0;
    for (std::uint32_t last = intervalsOf(scan.layout) - 1; first < last;) {
        const std::uint32_t middle = (first + last) / 2;
        scan.intervalEnds[middle] <= bit / 8 ? first = middle + 1 : last = middle;
    }
    return first;
}

/// Reads the codes that start before `limit`. It goes on after a fault, which may come from a wrong guess. Only the
/// last reading knows how many blocks came before, and so can note them and find faults.
template <bool IsLast>
__device__ Reading read(const JpegScan& scan, const Codebook& codebook, Place place, std::uint32_t limit,
                        std::uint32_t blocks = 0) {
    const JpegLayout& layout = scan.layout;
    const int blocksInUnit = layout.blocksInUnit();
    bool isFaulty = false;
    for (std::uint32_t interval = intervalAt(scan, place.bit); place.bit < limit; ++interval) {
        const std::uint32_t end = 8 * scan.intervalEnds[interval];
        BitReader reader{scan.codes, place.bit};
        const auto readCode = [&] {
            const bool isDc = place.coefficient == 0;
            const int table = isDc ? layout.dcChoices >> place.block & 1
                                   : JpegTables::firstAc + (layout.acChoices >> place.block & 1);
            const std::uint32_t window = reader.window();
            const Step step = stepAt(codebook.steps[table], codebook.tables, table, window);
            reader.skip(max(step.bits(), 1));
            place.coefficient += step.coefficients();
            if constexpr (IsLast) {
                if (isDc && blocks < layout.blocks()) scan.blocks[blocks] = {reader.bit(), step.valueIn(window)};
                isFaulty |= step.bits() == 0 ||
                            (place.coefficient > jpegBlockSamples && step.coefficients() != Step::endsBlock);
            }
            if (place.coefficient < jpegBlockSamples) return;
            place.coefficient = 0;
            place.block = place.block + 1 < blocksInUnit ? place.block + 1 : 0;
            ++blocks;
        };
        for (const std::uint32_t stop = min(limit, end - 7); reader.bit() < stop;) readCode();
        // Ones fill the last byte.
        while (reader.bit() < min(limit, end)) {
            const int left = end - reader.bit();
            ~reader.window() >> (32 - left) == 0 ? reader.skip(left) : readCode();
        }
        place.bit = reader.bit();
        if (place.bit < end) break;

        const std::uint32_t units = min((interval + 1) * layout.unitsInInterval, layout.units());
        isFaulty |= !(place == Place{end, 0, 0}) || blocks != units * blocksInUnit;
        place = {end, 0, 0};
    }
    return {place, blocks, isFaulty};
}

/// Each component's DC coefficient after some units, from what it was before them unless they restart.
struct Predictions {
    int dc[3];
    bool restarts;

    __device__ Predictions operator+(const Predictions& later) const {
        if (later.restarts) return later;
        return {{dc[0] + later.dc[0], dc[1] + later.dc[1], dc[2] + later.dc[2]}, restarts};
    }
};

/// A block's DC coefficient is coded as its difference from the last. This goes through the thread's share of units.
template <bool Writes>
__device__ Predictions sumDifferences(const JpegScan& scan, Predictions sums) {
    const JpegLayout& layout = scan.layout;
    const std::uint32_t share = ceilDiv(layout.units(), threads);
    for (std::uint32_t unit = threadIdx.x * share; unit < min((threadIdx.x + 1) * share, layout.units()); ++unit) {
        if (unit % layout.unitsInInterval == 0) sums = {.restarts = true};
        JpegBlock* const blocks = scan.blocks + unit * layout.blocksInUnit();
#pragma unroll
        for (int component = 0; component < 3; ++component) {
            if (component >= layout.components) break;
            for (int block = layout.firstBlockOf(component); block < layout.firstBlockOf(component + 1); ++block) {
                sums.dc[component] += blocks[block].dc;
                if (Writes) blocks[block].dc = sums.dc[component];
            }
        }
    }
    return sums;
}

__global__ void __launch_bounds__(threads, 1024 / threads) locate(const JpegScan* scans) {
    using Counts = cub::BlockScan<std::uint32_t, threads, cub::BLOCK_SCAN_WARP_SCANS>;
    using Sums = cub::BlockScan<Predictions, threads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Codebook codebook;
    __shared__ Place ends[threads];
    __shared__ Counts::TempStorage counts;
    __shared__ Sums::TempStorage sums;
    pdlWait();
    const JpegScan scan = scans[blockIdx.x];
    codebook.load(scan);

    const std::uint32_t endBit = 8 * scan.intervalEnds[intervalsOf(scan.layout) - 1];
    const std::uint32_t stretch = max(ceilDiv(endBit, threads), shortestStretch);
    Place start{threadIdx.x * stretch, 0, 0};
    const bool hasStretch = start.bit < endBit;
    const std::uint32_t limit = min(start.bit + stretch, endBit);
    Reading reading{start};
    bool isStale = hasStretch;
    do {
        if (isStale) reading = read<false>(scan, codebook, start, limit);
        ends[threadIdx.x] = reading.end;
        __syncthreads();
        isStale = hasStretch && threadIdx.x > 0 && !(ends[threadIdx.x - 1] == start);
        if (isStale) start = ends[threadIdx.x - 1];
    } while (__syncthreads_or(isStale));

    std::uint32_t blocksBefore = 0;
    Counts{counts}.ExclusiveSum(reading.blocks, blocksBefore);
    if (__syncthreads_or(read<true>(scan, codebook, start, limit, blocksBefore).isFaulty)) {
        if (threadIdx.x == 0) *scan.isDamaged = 1;
        return;
    }
    Predictions before{};
    Sums{sums}.ExclusiveScan(sumDifferences<false>(scan, {}), before, Predictions{}, cuda::std::plus<>{});
    sumDifferences<true>(scan, before);
}

}  // namespace

void locateJpegBlocks(const KernelContext& context, std::span<const JpegScan> scans) {
    launchKernel(CudaQueue{context.gpu.stream, context.gpu.multiprocessors}, locate, {std::ssize(scans), threads},
                 context.scratchpad->toGpu(scans));
}

}  // namespace keel::kernels
