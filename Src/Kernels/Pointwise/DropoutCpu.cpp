#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/Pointwise/Dropout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Pointwise/DropoutCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Pointwise/Stretch-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

void dropout(ThreadPool& threads, const DropoutProblem& problem) {
    const DropoutMask mask{problem};
    forStretches(threads, problem.elements, [&](std::int64_t first, int count) {
        HWY_ALIGN float staged[stretch];
        widenStretch(Source{problem.x, problem.type} + first, count, staged);
        for (int i = 0; i < count; ++i) staged[i] *= mask(first + i);
        roundStretch(staged, count, Destination{problem.y, problem.type} + first);
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const DropoutProblem& problem) {
    KEEL_DISPATCH(dropout)(threads, problem);
}
#endif
