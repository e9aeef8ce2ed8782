#include <algorithm>
#include <cstdint>
#include <span>

#include "Compute/ThreadPool.h"
#include "Kernels/Gather/Scatter.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Gather/ScatterCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

void scatter(ThreadPool& threads, const ScatterProblem& problem) {
    const std::int64_t width = problem.width;
    HWY_ALIGN float storage[lanes];
    const Destination rounded{storage, problem.type};
    rounded.store(splat(problem.scale), 0);
    const Vector scale = rounded.load(0);

    const std::span keys(problem.keys, problem.rows);
    for (std::int64_t row = 0; row < problem.rows; ++row) keys[row] = rowKeyOf(problem.ids[row], row);
    std::ranges::sort(keys);

    threads.forRows(problem.tableRows, width, [&](std::int64_t id) {
        const auto own = std::ranges::equal_range(keys, id, {}, idOfKey);
        const Source x{problem.x, problem.type};
        const Source addend = Source{problem.addend, problem.outputType} + id * width;
        const Destination y = Destination{problem.y, problem.outputType} + id * width;
        forVectors(width, [&](std::int64_t i, int count) {
            Vector sum = splat(0);
            for (const RowKey key : own) sum += x.load(rowOfKey(key) * width + i, count);
            y.store(hn::MulAdd(sum, scale, addend ? addend.load(i, count) : splat(0)), i, count);
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const ScatterProblem& problem) {
    KEEL_DISPATCH(scatter)(threads, problem);
}
#endif
