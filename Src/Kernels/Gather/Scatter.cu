// The sort is a merge by ranks: keys are distinct, so a key's place is the number of smaller ones, which it finds in
// each sorted stretch by bisection. Unlike a library's sort, it needs no workspace that only a GPU could size.

#include <utility>

#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Gather/Scatter.h"

namespace keel::kernels {
namespace {

constexpr int fanIn = 8;
constexpr int runRows = ScatterProblem::runRows;

/// Merges each `fanIn` sorted stretches of `length` keys, which is a power of two. Stretches of one are made from the
/// ids.
__global__ void mergeKernel(const std::int32_t* ids, const RowKey* from, RowKey* to, std::int64_t count,
                            std::int64_t length) {
    pdlWaitAndTrigger();
    const std::int64_t own = gridThread();
    if (own >= count) return;
    const auto keyAt = [&](std::int64_t i) { return length == 1 ? rowKeyOf(ids[i], i) : from[i]; };
    const RowKey key = keyAt(own);
    const std::int64_t first = own & ~(fanIn * length - 1);

    // The bisections go in step, so that their loads overlap.
    std::int64_t smaller[fanIn]{};
    for (std::int64_t step = length; step > 0; step /= 2) {
#pragma unroll
        for (int i = 0; i < fanIn; ++i) {
            const std::int64_t probe = first + i * length + smaller[i] + step - 1;
            const RowKey other = keyAt(min(probe, count - 1));
            if (smaller[i] < length && probe < count && other < key) smaller[i] += step;
        }
    }
    std::int64_t place = first;
#pragma unroll
    for (const std::int64_t each : smaller) place += each;
    to[place] = key;
}

__global__ void startsKernel(ScatterProblem p) {
    pdlWaitAndTrigger();
    const std::int64_t id = gridThread();
    if (id > p.tableRows) return;
    std::int64_t low = 0;
    for (std::int64_t high = p.rows; low < high;) {
        const std::int64_t middle = (low + high) / 2;
        idOfKey(p.keys[middle]) < id ? low = middle + 1 : high = middle;
    }
    p.starts[id] = static_cast<std::int32_t>(low);
}

/// A pack here has as many elements in every type, since x and y may differ in theirs.
template <class T, int N>
struct alignas(N * sizeof(T)) Pack {
    T elements[N];
};

template <class T, int N>
__device__ void addPack(Floats<N>& sum, const void* data, std::int64_t index) {
    const Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(static_cast<const T*>(data) + index);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += static_cast<float>(pack.elements[i]);
}

template <class T, int N>
__device__ void store(const Floats<N>& values, void* data, std::int64_t index) {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.elements[i] = static_cast<T>(values[i]);
    *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(data) + index) = pack;
}

/// Those of x between these places in the sorted order.
template <class T, int N>
__device__ void addRows(Floats<N>& sum, const ScatterProblem& p, int begin, int end, std::int64_t column) {
#pragma unroll 4
    for (int i = begin; i < end; ++i) addPack<T>(sum, p.x, rowOfKey(p.keys[i]) * p.width + column);
}

template <class T, int N>
__global__ void runsKernel(ScatterProblem p) {
    pdlWaitAndTrigger();
    const auto [run, column] = placeOfThread<N>(p.width);
    if (run >= p.runs()) return;
    const auto begin = static_cast<int>(run * runRows);
    const std::int64_t id = idOfKey(p.keys[begin]);
    if (id >= p.tableRows || id != idOfKey(p.keys[begin + runRows - 1])) return;
    Floats<N> sum{};
    addRows<T>(sum, p, begin, begin + runRows, column);
    store<float>(sum, p.runSums, run * p.width + column);
}

template <class T, class Output, int N>
__global__ void tableKernel(ScatterProblem p) {
    pdlWaitAndTrigger();
    const auto [id, column] = placeOfThread<N>(p.width);
    if (id >= p.tableRows) return;
    const int begin = p.starts[id];
    const int end = p.starts[id + 1];
    Floats<N> result{};
    if (p.addend != nullptr) addPack<Output>(result, p.addend, id * p.width + column);

    if (begin < end) {
        const int firstRun = static_cast<int>(ceilDiv<unsigned>(begin, runRows));
        const int endRun = end / runRows;
        Floats<N> sum{};
        addRows<T>(sum, p, begin, firstRun < endRun ? firstRun * runRows : end, column);
#pragma unroll 4
        for (int run = firstRun; run < endRun; ++run) addPack<float>(sum, p.runSums, run * p.width + column);
        if (firstRun < endRun) addRows<T>(sum, p, endRun * runRows, end, column);
#pragma unroll
        for (int i = 0; i < N; ++i) result[i] += sum[i] * static_cast<float>(static_cast<T>(p.scale));
    }
    store<Output>(result, p.y, id * p.width + column);
}

template <class T, int N>
void launchSums(const CudaQueue& queue, const ScatterProblem& p) {
    launchKernel(queue, runsKernel<T, N>, threadPerPack(p.runs() * p.width / N), p);
    launchKernel(queue, p.outputType == DType::F32 ? tableKernel<T, float, N> : tableKernel<T, T, N>,
                 threadPerPack(p.tableRows * p.width / N), p);
}

}  // namespace

void launch(const CudaQueue& queue, const ScatterProblem& problem) {
    ScatterProblem p = problem;
    for (std::int64_t length = 1; length == 1 || length < p.rows; length *= fanIn) {
        std::swap(p.keys, p.spareKeys);
        launchKernel(queue, mergeKernel, threadPerPack(p.rows), p.ids, p.spareKeys, p.keys, p.rows, length);
    }
    launchKernel(queue, startsKernel, threadPerPack(p.tableRows + 1), p);
    const bool wide = allowsWidePacks(DType::F32, p.width, p.x, p.addend, p.y, p.runSums);
    withElement(p.type,
                [&]<class T>() { wide ? launchSums<T, widePack<float>>(queue, p) : launchSums<T, 1>(queue, p); });
}

}  // namespace keel::kernels
