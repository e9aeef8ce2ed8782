#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/DeltaNet/Edges.h"
#include "Kernels/DeltaNet/Sweeps.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/DeltaNet/DeltaNetGradientCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/DeltaNet/HeadMatrix-inl.h"
#include "Kernels/DeltaNet/Scalars.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

template <class T>
struct OneThread : Scalars<T> {
    HeadMatrix matrix;
    float product[maxDeltaHeadSize];
    float gainSums[maxDeltaHeadSize];

    template <class Body>
    static void each(int size, const Body& body) {
        for (int i = 0; i < size; ++i) body(i);
    }
    template <class Term>
    static float sum(int size, const Term& term) {
        double total = 0;
        for (int i = 0; i < size; ++i) total += term(i);
        return static_cast<float>(total);
    }
    static void sync() {}
};

template <class T>
void gradientIn(ThreadPool& threads, const DeltaNetGradientProblem& problem) {
    const DeltaNetProblem& p = problem.forward;
    threads.forEach(std::int64_t{p.sequences} * p.valueHeads, [&](std::int64_t task, int thread) {
        Sweeps{problem, threads.workspace<OneThread<T>>(thread), static_cast<int>(task / p.valueHeads),
               static_cast<int>(task % p.valueHeads)}
            .run();
    });
    const int width = p.convolvedWidth();
    threads.forRows(ChunkScratch::tilesOf(p) * width, tileRows, [&](std::int64_t task) {
        ColumnGradient<Scalars<T>>{problem, static_cast<int>(task % width)}.run(static_cast<int>(task / width));
    });
    threads.forRows(p.rows, p.valueHeads, [&](std::int64_t row) {
        for (int head = 0; head < p.valueHeads; ++head) decayGradient<Scalars<T>>(problem, static_cast<int>(row), head);
    });
}

void deltaNetGradient(ThreadPool& threads, const DeltaNetGradientProblem& problem) {
    Source{nullptr, problem.forward.type}.visit([&]<class T>(const T*) { gradientIn<T>(threads, problem); });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const DeltaNetGradientProblem& problem) {
    KEEL_DISPATCH(deltaNetGradient)(threads, problem);
}
#endif
