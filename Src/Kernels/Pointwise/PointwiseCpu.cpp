#include "Compute/ThreadPool.h"
#include "Kernels/Pointwise/Pointwise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Pointwise/PointwiseCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

void pointwise(ThreadPool& threads, const PointwiseProblem& problem) {
    const std::int64_t width = problem.width;
    threads.forRows(problem.rows, width, [&](std::int64_t row) {
        const Source x = Source{problem.x, problem.type} + row * width * (problem.gated ? 2 : 1);
        const Source bias{problem.bias, problem.type};
        const Source addend = Source{problem.addend, problem.type} + row * width;
        const Destination y = Destination{problem.y, problem.type} + row * width;
        forVectors(width, [&](std::int64_t i, int count) {
            Vector values = x.load(i, count);
            if (bias) values += bias.load(i, count);
            values = activate(problem.activation, values);
            if (problem.gated) values *= x.load(width + i, count);
            if (addend) values += addend.load(i, count);
            y.store(values, i, count);
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const PointwiseProblem& problem) {
    KEEL_DISPATCH(pointwise)(threads, problem);
}
#endif
