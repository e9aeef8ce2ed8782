#include <bit>

#include "Compute/ThreadPool.h"
#include "Kernels/Penalty/Penalty.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Penalty/PenaltyCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

void penalize(ThreadPool& threads, const PenaltyProblem& problem) {
    threads.forRows(problem.rows, problem.width, [&](std::int64_t row) {
        const Source logits = Source{problem.logits, problem.type} + row * problem.width;
        const Destination y = Destination{problem.y, problem.type} + row * problem.width;
        copyElements(logits, y, problem.width);
        const float penalty = problem.settings[row].repetitionPenalty;
        if (penalty == 1) return;

        std::uint8_t* const seen = problem.seen + row * problem.rowBytes();
        if (const std::int32_t token = problem.tokens[row]; token >= 0 && token < problem.width) {
            seen[token / marksPerByte] |= 1U << token % marksPerByte;
        }
        for (std::int64_t byte = 0; byte < problem.rowBytes(); ++byte) {
            for (unsigned marks = seen[byte]; marks != 0; marks &= marks - 1) {
                const std::int64_t token = byte * marksPerByte + std::countr_zero(marks);
                if (token < problem.width) y.store(splat(penalized(logits[token], penalty)), token, 1);
            }
        }
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const PenaltyProblem& problem) {
    KEEL_DISPATCH(penalize)(threads, problem);
}
#endif
