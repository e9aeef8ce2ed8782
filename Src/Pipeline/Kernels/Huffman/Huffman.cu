// Parallel Huffman decoding by self-synchronization. Where a code starts depends on all before it, but a reader that
// starts in the wrong place soon falls into step. So each thread reads a stretch from a guess, and again from where its
// neighbour ended, until no start changes.

#include "Devices/Cuda/Launch.cuh"
#include "Pipeline/Kernels/Huffman/Huffman.h"

namespace keel::kernels {
namespace {

constexpr int threads = 256;
constexpr std::uint32_t shortestStretch = 1024;  // In bits.
constexpr int longestCode = 16;
constexpr int tableBytes = longestCode + 256;
constexpr int tables = 4;
constexpr int firstAcTable = 2;
constexpr int indexBits = 10;
constexpr int blockCoefficients = 64;

/// What a code and its value amount to. No bits means that there is no such code.
struct alignas(2) Step {
    std::uint8_t bits;
    std::uint8_t coefficients;  ///< None for the code that ends a block.
};

/// The window has the next bit at its top.
__device__ Step search(const std::uint8_t* allTables, int table, std::uint32_t window, int longest) {
    const std::uint8_t* const counts = allTables + table * tableBytes;
    const std::uint8_t* symbols = counts + longestCode;
    std::uint32_t firstCode = 0;
    for (int length = 1; length <= longest; ++length) {
        const std::uint32_t count = counts[length - 1];
        if (const std::uint32_t rank = (window >> (32 - length)) - firstCode; rank < count) {
            const int zeros = symbols[rank] >> 4;
            const int valueBits = symbols[rank] & 15;
            const auto bits = static_cast<std::uint8_t>(length + valueBits);
            if (table < firstAcTable) return {bits, 1};
            if (zeros == 0 && valueBits == 0) return {bits, 0};
            const bool isDefined = valueBits == 0 ? zeros == 15 : valueBits <= 10;
            return isDefined ? Step{bits, static_cast<std::uint8_t>(zeros + 1)} : Step{};
        }
        symbols += count;
        firstCode = (firstCode + count) * 2;
    }
    return {};
}

struct Codebook {
    std::uint8_t stored[tables * tableBytes];
    Step shortCodes[tables][1 << indexBits];

    __device__ void load(const std::uint8_t* from) {
        for (int i = threadIdx.x; i < tables * tableBytes; i += threads) stored[i] = from[i];
        __syncthreads();
        for (int table = 0; table < tables; ++table) {
            for (std::uint32_t index = threadIdx.x; index < 1 << indexBits; index += threads) {
                shortCodes[table][index] = search(stored, table, index << (32 - indexBits), indexBits);
            }
        }
        __syncthreads();
    }

    __device__ Step stepAt(int table, std::uint32_t window) const {
        const Step step = shortCodes[table][window >> (32 - indexBits)];
        return step.bits != 0 ? step : search(stored, table, window, longestCode);
    }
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
    std::uint32_t units = 0;
    bool isFaulty = false;
};

/// Reads the codes that start before `limit`. It goes on after a fault, which may come from a wrong guess.
__device__ Reading read(const HuffmanInterval& interval, const Codebook& codebook, Place place, std::uint32_t limit) {
    const auto* const words = reinterpret_cast<const std::uint32_t*>(interval.codes);
    const auto wordAt = [&](std::uint32_t index) { return __byte_perm(__ldg(words + index), 0, 0x0123); };
    if (place.bit >= limit) return {place};

    Reading reading;
    std::uint32_t index = place.bit / 32;
    std::uint32_t high = wordAt(index);
    std::uint32_t low = wordAt(index + 1);
    while (place.bit < limit) {
        if (place.bit / 32 != index) {
            high = low;
            low = wordAt(++index + 1);
        }
        const std::uint32_t window = __funnelshift_l(low, high, place.bit);
        // Ones fill the last byte.
        if (const std::uint32_t left = 8 * interval.end - place.bit; left < 8 && ~window >> (32 - left) == 0) {
            place.bit += left;
            break;
        }
        const int table = place.coefficient == 0 ? interval.dcChoices >> place.block & 1
                                                 : firstAcTable + (interval.acChoices >> place.block & 1);
        const Step step = codebook.stepAt(table, window);
        place.bit += max(step.bits, 1);
        place.coefficient += step.coefficients;
        reading.isFaulty |= step.bits == 0 || place.coefficient > blockCoefficients;
        if (step.coefficients == 0 || place.coefficient >= blockCoefficients) {
            place.coefficient = 0;
            place.block = place.block + 1 < interval.blocksInUnit ? place.block + 1 : 0;
            reading.units += place.block == 0;
        }
    }
    reading.end = place;
    return reading;
}

__global__ void __launch_bounds__(threads) check(const HuffmanInterval* intervals) {
    __shared__ Codebook codebook;
    __shared__ Place ends[threads];
    __shared__ std::uint32_t units;
    pdlWaitAndTrigger();
    const HuffmanInterval interval = intervals[blockIdx.x];
    if (threadIdx.x == 0) units = 0;
    codebook.load(interval.tables);

    const std::uint32_t endBit = 8 * interval.end;
    const std::uint32_t stretch = max(ceilDiv(endBit - 8 * interval.begin, threads), shortestStretch);
    Place start{8 * interval.begin + threadIdx.x * stretch, 0, 0};
    const bool hasStretch = threadIdx.x == 0 || start.bit < endBit;
    const std::uint32_t limit = min(start.bit + stretch, endBit);
    Reading reading;
    bool isStale = true;
    do {
        if (isStale) reading = read(interval, codebook, start, limit);
        ends[threadIdx.x] = reading.end;
        __syncthreads();
        isStale = hasStretch && threadIdx.x > 0 && !(ends[threadIdx.x - 1] == start);
        if (isStale) start = ends[threadIdx.x - 1];
    } while (__syncthreads_or(isStale));

    atomicAdd(&units, reading.units);
    const bool endsWrongly = hasStretch && limit == endBit && !(reading.end == Place{endBit, 0, 0});
    const bool isFaulty = __syncthreads_or(reading.isFaulty || endsWrongly);
    if (threadIdx.x == 0 && (isFaulty || units != interval.units)) *interval.isDamaged = 1;
}

}  // namespace

void checkHuffmanCodes(const KernelContext& context, std::span<const HuffmanInterval> intervals) {
    launchKernel(CudaQueue{context.gpu.stream, context.gpu.multiprocessors}, check, {std::ssize(intervals), threads},
                 context.scratchpad->toGpu(intervals));
}

}  // namespace keel::kernels
