#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/Bidirectional/QkvRotation.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Bidirectional/QkvRotationCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/HeadRotation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

void rotateQkv(ThreadPool& threads, const kernels::QkvRotationProblem& p) {
    threads.forRows(p.rows, std::int64_t{3} * p.heads * p.headSize, [&](std::int64_t row) {
        const Rotation rotation{p.headSize, p.positions[row], p.frequencies, p.magnitude};
        float room[kernels::maxHeadSize];
        for (int head = 0; head < p.headsInRow(); ++head) {
            const Source from =
                normalized(Source{p.qkv, p.type} + p.qkvIndex(row, head), p.headSize, p.normOf(head), room);
            for (std::int64_t copy = 0; copy < p.copiesOf(head); ++copy) {
                const Destination to = Destination{p.y, p.type} + (p.yIndex(row, head) + copy * p.headSize);
                p.isValue(head) ? copyElements(from, to, p.headSize) : rotation.copy(from, to);
            }
        }
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const QkvRotationProblem& problem) {
    KEEL_DISPATCH(rotateQkv)(threads, problem);
}
#endif
