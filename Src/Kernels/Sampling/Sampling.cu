// Gumbel-max sampling, without a sort. Many blocks each find the winner of a slice of the row, and one block picks
// among those. That settles greedy and unfiltered draws. For top-k, that block finds the k-th largest logit by radix
// selection. For top-p it tests the winner, and while it falls outside the nucleus draws again among the likelier
// tokens: the noise is fixed, so the first winner to pass is the winner of the nucleus.

#include <algorithm>
#include <cfloat>
#include <cub/block/block_scan.cuh>

#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/Sampling/GumbelNoise.h"
#include "Kernels/Sampling/Ranking.cuh"
#include "Kernels/Sampling/Sampling.h"

namespace keel::kernels {
namespace {

constexpr int sliceThreads = 256;
constexpr int residentSlices = 6;  // As many as any card runs on one multiprocessor.
constexpr int rowThreads = 1024;

/// Outranks every token, and has the id -1.
constexpr TopKey notFinite = TopKey{~0U} << 32;

template <class T>
struct Row {
    const T* logits;
    std::int64_t width;
    Sampling settings;
    GumbelNoise noise;

    __device__ Row(const SampleProblem& p, std::int64_t row)
        : logits(static_cast<const T*>(p.logits) + row * p.width),
          width(p.width),
          settings(p.settings[row]),
          noise(settings.seed, p.counters[row]) {}

    __device__ bool isGreedy() const { return !(settings.temperature > 0); }
    __device__ float operator[](std::int64_t id) const { return loadElement<T>(logits, id); }
    __device__ TopKey draw(float logit, std::int64_t id) const {
        return entryOf(logit > -INFINITY ? fmaxf(logit / settings.temperature + noise(id), -FLT_MAX) : logit, id);
    }

    /// Calls `visit(logit, id)` for this thread's share of a range, with several loads in flight.
    template <class Visit>
    __device__ void forEach(unsigned begin, unsigned end, Visit visit) const {
        constexpr int batch = 8;
        for (unsigned first = begin + threadIdx.x; first < end; first += batch * blockDim.x) {
            float values[batch];
#pragma unroll
            for (int i = 0; i < batch; ++i) values[i] = (*this)[min(first + i * blockDim.x, end - 1)];
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                if (first + i * blockDim.x < end) visit(values[i], first + i * blockDim.x);
            }
        }
    }
};

template <class T>
__global__ __launch_bounds__(sliceThreads, residentSlices) void searchSlices(SampleProblem p, int slices,
                                                                             int sliceWidth) {
    pdlWaitAndTrigger();
    const int begin = blockIdx.x % slices * sliceWidth;
    const int end = static_cast<int>(min(std::int64_t{begin} + sliceWidth, p.width));
    const Row<T> row{p, blockIdx.x / slices};

    // A thread meets its ids in order, so a tie stays with the lowest. A NaN counts as infinity.
    float largest = -INFINITY;
    int largestId = 0;
    TopKey drawn = 0;
    const auto compare = [&](float logit, int id) {
        if (logit <= largest) return;
        largest = fminf(logit, INFINITY);
        largestId = id;
    };
    if (row.isGreedy()) {
        row.forEach(begin, end, compare);
    } else {
        row.forEach(begin, end, [&](float logit, int id) {
            compare(logit, id);
            drawn = max(drawn, row.draw(logit, id));
        });
    }
    TopKey likeliest = largest < INFINITY ? entryOf(largest, largestId) : notFinite;
    likeliest = reduceBlock(likeliest, Max{});
    drawn = reduceBlock(drawn, Max{});
    if (threadIdx.x == 0) {
        p.partials[2 * std::int64_t{blockIdx.x}] = likeliest;
        p.partials[2 * std::int64_t{blockIdx.x} + 1] = drawn;
    }
}

/// The rank of the k-th largest logit, found eleven bits at a time from the top.
template <class T>
__device__ std::uint32_t kthRank(const Row<T>& row, int k) {
    constexpr int bins = 2 * rowThreads;
    using Scan = cub::BlockScan<int, rowThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage scanStorage;
    __shared__ int counts[bins];
    __shared__ int chosenDigit;
    __shared__ int remaining;

    std::uint32_t prefix = 0;
    for (int shift = 22; shift >= 0; shift -= 11) {
        counts[threadIdx.x] = counts[threadIdx.x + rowThreads] = 0;
        __syncthreads();
        row.forEach(0, row.width, [&](float logit, std::int64_t) {
            const std::uint32_t high = rankOf(logit) >> shift;
            if (high / bins == prefix) atomicAdd(&counts[high % bins], 1);
        });
        __syncthreads();

        const int digit = bins - 1 - 2 * static_cast<int>(threadIdx.x);
        int own[]{counts[digit], counts[digit - 1]};
        int above[2];
        Scan{scanStorage}.ExclusiveSum(own, above);
        for (int i = 0; i < 2; ++i) {
            if (above[i] < k && k <= above[i] + own[i]) {
                chosenDigit = digit - i;
                remaining = k - above[i];
            }
        }
        __syncthreads();
        prefix = prefix * bins + chosenDigit;
        k = remaining;
    }
    return prefix;
}

template <class T>
__device__ std::int32_t drawFromRank(const Row<T>& row, std::uint32_t lowestRank) {
    TopKey drawn = 0;
    row.forEach(0, row.width, [&](float logit, std::int64_t id) {
        if (rankOf(logit) >= lowestRank) drawn = max(drawn, row.draw(logit, id));
    });
    return idOf(reduceBlock(drawn, Max{}));
}

/// Whether the tokens likelier than this one fall short of top-p, among those from `lowestRank` up.
template <class T>
__device__ bool isInNucleus(const Row<T>& row, float candidate, float largest, std::uint32_t lowestRank) {
    const float sharpness = 1 / row.settings.temperature;
    float likelier = 0;
    float total = 0;
    row.forEach(0, row.width, [&](float logit, std::int64_t) {
        const float weight = rankOf(logit) >= lowestRank ? __expf((logit - largest) * sharpness) : 0;
        total += weight;
        if (logit > candidate) likelier += weight;
    });
    likelier = reduceBlock(likelier, Sum{});
    return likelier < row.settings.topP * reduceBlock(total, Sum{});
}

template <class T>
__global__ __launch_bounds__(rowThreads) void pickTokens(SampleProblem p, std::int64_t slices) {
    pdlWait();
    const Row<T> row{p, blockIdx.x};
    const auto winnerOfSlices = [&](int which) {
        TopKey best = 0;
        for (std::int64_t slice = threadIdx.x; slice < slices; slice += rowThreads) {
            best = max(best, TopKey{p.partials[2 * (blockIdx.x * slices + slice) + which]});
        }
        return idOf(reduceBlock(best, Max{}));
    };

    std::int32_t id = winnerOfSlices(0);
    // Scores that overflow would all tie, where the likeliest token is as good as certain.
    if (id >= 0 && !row.isGreedy() && isfinite(row[id] / row.settings.temperature)) {
        const float largest = row[id];
        const int k = row.settings.topK;
        const std::uint32_t lowestRank = max(1U, k > 0 && k < p.width ? kthRank(row, k) : 0);
        id = winnerOfSlices(1);
        // Min-p narrows the draw, but not the total that top-p measures against.
        const std::uint32_t lowestDrawn = max(lowestRank, rankOf(minPCutoff(row.settings, largest)));
        if (rankOf(row[id]) < lowestDrawn) id = drawFromRank(row, lowestDrawn);
        while (row.settings.topP < 1 && row[id] < largest && !isInNucleus(row, row[id], largest, lowestRank)) {
            id = drawFromRank(row, rankOf(row[id]) + 1);
        }
    }
    if (threadIdx.x == 0) p.ids[blockIdx.x] = id;
}

__global__ void advanceKernel(AdvanceProblem p) {
    pdlWait();
    const std::int64_t row = gridThread();
    if (row >= p.rows || p.positions[row] < 0) return;
    p.tokens[row] = p.sampled[row];
    ++p.positions[row];
}

}  // namespace

void launch(const CudaQueue& queue, const SampleProblem& p) {
    if (p.rows == 0) return;
    // One wave of blocks. More would spend their time on their reductions.
    const std::int64_t slices =
        std::clamp<std::int64_t>(residentSlices * queue.multiprocessors / p.rows, 1, sampleSlices(p.width));
    withElement(p.type, [&]<class T>() {
        launchKernel(queue, searchSlices<T>, {p.rows * slices, sliceThreads}, p, static_cast<int>(slices),
                     static_cast<int>(roundUp(ceilDiv(p.width, slices), warpLanes)));
        launchKernel(queue, pickTokens<T>, {.blocks = p.rows, .threads = rowThreads, .feedsEarlyReads = true}, p,
                     slices);
    });
}

void launch(const CudaQueue& queue, const AdvanceProblem& p) {
    LaunchShape shape = threadPerPack(p.rows);
    shape.feedsEarlyReads = true;
    launchKernel(queue, advanceKernel, shape, p);
}

}  // namespace keel::kernels
