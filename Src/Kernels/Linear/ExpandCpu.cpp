#include <algorithm>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/Linear/Expand.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Linear/ExpandCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Linear/WeightBlocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

void expandInt4(const QuantizedMatrix& layout, const std::uint8_t* codes, const Int4Group* groups, Destination y) {
    for (std::int64_t first = 0; first < layout.columns; first += Int4Group::size) {
        const auto* const words = reinterpret_cast<const std::uint32_t*>(codes + first / 2);
        HWY_ALIGN std::int32_t steps[Int4Group::size];
        HWY_UNROLL(128)
        for (int i = 0; i < Int4Group::size; ++i) {
            steps[i] = static_cast<std::int32_t>(words[Int4Group::wordOf(i)] >> Int4Group::shiftOf(i) & 15);
        }
        forVectors(std::min<std::int64_t>(Int4Group::size, layout.columns - first), [&](std::int64_t i, int count) {
            const Int4Group group = groups[(first + i) * layout.groupsPerBlock() / Int4Group::size];
            const auto centred = hn::Load(ints, steps + i) - hn::Set(ints, group.zero());
            y.store(hn::ConvertTo(floats, centred) * splat(group.scale()), first + i, count);
        });
    }
}

HWY_INLINE Vector int8InOrder(const std::uint8_t* codes) {
    const auto steps = hn::LoadU(hn::Rebind<std::int8_t, Floats>{}, reinterpret_cast<const std::int8_t*>(codes));
    return hn::ConvertTo(floats, hn::PromoteTo(ints, steps));
}

// Rows of codes are padded to whole vectors.
void expand(ThreadPool& threads, const ExpandProblem& problem) {
    const QuantizedMatrix& layout = problem.layout;
    threads.forRows(problem.rows, layout.columns, [&](std::int64_t index) {
        const std::int64_t row = problem.firstRow + index;
        const std::uint8_t* const codes = static_cast<const std::uint8_t*>(problem.weight) + row * layout.rowBytes();
        const Destination y = Destination{problem.y, problem.type} + index * layout.columns;
        if (layout.isInt4()) {
            return expandInt4(layout, codes, layout.scales<Int4Group>(problem.weight) + row * layout.scalesPerRow(), y);
        }
        const bool isFp8 = layout.format == Quantization::Fp8;
        const float* const stored = layout.scales<float>(problem.weight) + row;
        const Vector scale = splat(isFp8 ? Fp8Block::rowScale(stored) : Int8Block::rowScale(stored));
        forVectors(layout.columns, [&](std::int64_t i, int count) {
            y.store((isFp8 ? Fp8Block::inOrder(codes + i) : int8InOrder(codes + i)) * scale, i, count);
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const ExpandProblem& problem) {
    KEEL_DISPATCH(expand)(threads, problem);
}
#endif
