#include <algorithm>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/Linear/Expand.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Linear/ExpandCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Linear/Fp4Block-inl.h"
#include "Kernels/Linear/WeightBlocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// `decode(codes, group)` gives the weights of a vector of codes, which all lie in that group of the row.
template <class Decode>
void expandFourBits(const QuantizedMatrix& layout, const std::uint8_t* codes, Destination y, const Decode& decode) {
    const int groupsPerBlock = layout.groupsPerBlock();
    for (std::int64_t first = 0; first < layout.columns; first += Int4Group::size) {
        const auto* const words = reinterpret_cast<const std::uint32_t*>(codes + first / 2);
        HWY_ALIGN std::int32_t steps[Int4Group::size];
        HWY_UNROLL(128)
        for (int i = 0; i < Int4Group::size; ++i) {
            steps[i] = static_cast<std::int32_t>(words[Int4Group::wordOf(i)] >> Int4Group::shiftOf(i) & 15);
        }
        forVectors(std::min<std::int64_t>(Int4Group::size, layout.columns - first), [&](std::int64_t i, int count) {
            y.store(decode(hn::Load(ints, steps + i), (first + i) * groupsPerBlock / Int4Group::size), first + i,
                    count);
        });
    }
}

void expandInt4(const QuantizedMatrix& layout, const std::uint8_t* codes, const Int4Group* groups, Destination y) {
    expandFourBits(layout, codes, y, [&](auto steps, std::int64_t group) {
        return hn::ConvertTo(floats, steps - hn::Set(ints, groups[group].zero())) * splat(groups[group].scale());
    });
}

void expandFp4(const QuantizedMatrix& layout, const std::uint8_t* codes, const std::uint8_t* scales, float factor,
               Destination y) {
    expandFourBits(layout, codes, y, [&](auto steps, std::int64_t group) {
        const float scale =
            layout.format == Quantization::Mxfp4 ? decodePowerOfTwo(scales[group]) : decodeFp8(scales[group]);
        const Vector values = hn::ConvertTo(floats, doubledFp4(hn::ShiftLeft<24>(steps))) * splat(0x1p-25F);
        return values * splat(scale) * splat(factor);
    });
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
        const float* const scales = layout.scales<float>(problem.weight) + row * layout.scalesPerRow();
        if (layout.isInt4()) return expandInt4(layout, codes, reinterpret_cast<const Int4Group*>(scales), y);
        if (layout.isFp4()) {
            const float factor = layout.format == Quantization::Nvfp4 ? layout.rowFactors(problem.weight)[row] : 1;
            return expandFp4(layout, codes, reinterpret_cast<const std::uint8_t*>(scales), factor, y);
        }
        const bool isInt8 = layout.format == Quantization::Int8;
        const bool hasGroups = layout.hasGroups();
        forVectors(layout.columns, [&](std::int64_t i, int count) {
            const Vector values = isInt8 ? int8InOrder(codes + i) : Fp8RowBlock::inOrder(codes + i) * splat(0x1p8F);
            y.store(values * splat(scales[hasGroups ? i / Int4Group::size : 0]), i, count);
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
