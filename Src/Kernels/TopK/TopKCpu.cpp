#include <algorithm>
#include <cstdint>
#include <functional>

#include "Compute/ThreadPool.h"
#include "Kernels/TopK/TopK.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/TopK/TopKCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// The best so far are a heap with the worst on top. Most vectors have nothing better, and cost one comparison.
template <class T>
void selectRow(const TopKProblem& problem, std::int64_t row, const T* x) {
    const auto valueAt = [x](std::int64_t index) { return hwy::ConvertScalarTo<float>(x[index]); };
    TopKey* const heap = problem.scratch + row * problem.k;
    TopKey* const end = heap + problem.k;
    for (std::int64_t i = 0; i < problem.k; ++i) heap[i] = topKeyOf(valueAt(i), i);
    std::make_heap(heap, end, std::greater{});

    const auto offer = [&](std::int64_t index) {
        const TopKey key = topKeyOf(valueAt(index), index);
        if (key < *heap) return;
        std::pop_heap(heap, end, std::greater{});
        end[-1] = key;
        std::push_heap(heap, end, std::greater{});
    };
    std::int64_t next = problem.k;
    for (Vector worst = splat(valueAt(indexOfKey(*heap))); next + lanes <= problem.width; next += lanes) {
        const auto isBeaten = loadVector(x + next) <= worst;
        if (HWY_LIKELY(hn::AllTrue(floats, isBeaten))) continue;
        for (auto lane = hn::FindKnownFirstTrue(floats, hn::Not(isBeaten)); lane < lanes; ++lane) offer(next + lane);
        worst = splat(valueAt(indexOfKey(*heap)));
    }
    for (; next < problem.width; ++next) offer(next);

    std::sort_heap(heap, end, std::greater{});
    for (std::int64_t i = 0; i < problem.k; ++i) {
        problem.indices[row * problem.k + i] = static_cast<std::int32_t>(indexOfKey(heap[i]));
        if (problem.values != nullptr) static_cast<T*>(problem.values)[row * problem.k + i] = x[indexOfKey(heap[i])];
    }
}

void topK(ThreadPool& threads, const TopKProblem& problem) {
    threads.forRows(problem.rows, problem.width, [&](std::int64_t row) {
        (Source{problem.x, problem.type} + row * problem.width).visit([&](const auto* x) {
            selectRow(problem, row, x);
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const TopKProblem& problem) {
    KEEL_DISPATCH(topK)(threads, problem);
}

void keel::kernels::launch(ThreadPool& threads, const TopKGradientProblem& problem) {
    threads.forRows(problem.rows * problem.k, 1, problem);
}
#endif
