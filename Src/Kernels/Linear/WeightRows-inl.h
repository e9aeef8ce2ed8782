// One row of a weight in each format, read as vectors of fp32. Included once for each target.
#if defined(KEEL_WEIGHT_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_WEIGHT_ROWS_INL_H
#undef KEEL_WEIGHT_ROWS_INL_H
#else
#define KEEL_WEIGHT_ROWS_INL_H
#endif

#include <hwy/cache_control.h>

#include <cstdint>

#include "Devices/Cpu/Vectors-inl.h"
#include "Kernels/Linear/Linear.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

// A row is a run of blocks, and steps(block, i) is the vector from a block's element i on. Quantized weights are
// exactly those steps times scale(block); their steps fit bf16, and are padded with zeros to a whole vector.

inline constexpr int prefetchBytes = 4096;

template <class T>
struct PlainRow {
    static constexpr int blockSize = lanes;
    static constexpr bool quantized = false;

    const T* values;

    static PlainRow of(const kernels::LinearProblem& problem, std::int64_t row) {
        return {static_cast<const T*>(problem.weight) + row * problem.inputs};
    }
    HWY_INLINE void prefetch(std::int64_t block) const {
        hwy::Prefetch(values + block * blockSize + prefetchBytes / sizeof(T));
    }
    HWY_INLINE Vector steps(std::int64_t block, int i) const { return loadVector(values + block * blockSize + i); }
};

struct Fp8Row {
    static constexpr int blockSize = 64;
    static constexpr bool quantized = true;

    const std::int8_t* codes;
    float rowScale;

    static Fp8Row of(const kernels::LinearProblem& problem, std::int64_t row) {
        const QuantizedMatrix layout{Quantization::Fp8, problem.outputs, problem.inputs};
        return {static_cast<const std::int8_t*>(problem.weight) + row * layout.rowBytes(),
                layout.scales<float>(problem.weight)[row] * 0x1p8F};
    }
    HWY_INLINE void prefetch(std::int64_t block) const { hwy::Prefetch(codes + block * blockSize + prefetchBytes); }
    HWY_INLINE float scale(std::int64_t /*block*/) const { return rowScale; }

    /// With a zero bit put ahead of its exponent, a code is the fp16 of its value over 2^8, even when it is subnormal.
    HWY_INLINE Vector steps(std::int64_t block, int i) const {
        const hn::Rebind<std::int16_t, Floats> shorts;
        const auto extended =
            hn::PromoteTo(shorts, hn::LoadU(hn::Rebind<std::int8_t, Floats>{}, codes + block * blockSize + i));
        const auto halves = hn::AndNot(hn::Set(shorts, 0x4000), hn::ShiftLeft<7>(extended));
        return hn::PromoteTo(floats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>{}, halves));
    }
};

struct Int4Row {
    static constexpr int blockSize = Int4Group::size;
    static constexpr bool quantized = true;

    const std::uint32_t* words;
    const Int4Group* groups;

    static Int4Row of(const kernels::LinearProblem& problem, std::int64_t row) {
        const QuantizedMatrix layout{Quantization::Int4, problem.outputs, problem.inputs};
        const std::int64_t firstGroup = row * layout.scalesPerRow();
        return {static_cast<const std::uint32_t*>(problem.weight) + firstGroup * Int4Group::words,
                layout.scales<Int4Group>(problem.weight) + firstGroup};
    }
    HWY_INLINE void prefetch(std::int64_t block) const {
        hwy::Prefetch(words + block * Int4Group::words + prefetchBytes / sizeof *words);
    }
    HWY_INLINE float scale(std::int64_t block) const { return groups[block].scale(); }

    /// Each lane takes its word and shifts its code down, into the last bits of 2^23, where it counts in ones.
    HWY_INLINE Vector steps(std::int64_t block, int i) const {
        constexpr hn::RebindToUnsigned<Floats> bits;
        constexpr std::uint32_t twoTo23 = 0x4b000000;
        const std::uint32_t* const group = words + block * Int4Group::words;
        auto packed = hn::Set(bits, group[Int4Group::wordOf(i)]);
        if constexpr (lanes > 8) {
            packed = hn::IfThenElse(hn::FirstN(bits, 8), packed, hn::Set(bits, group[Int4Group::wordOf(i + 8)]));
        }
        std::uint32_t shifts[lanes];
        HWY_UNROLL(16)
        for (int lane = 0; lane < lanes; ++lane) shifts[lane] = Int4Group::shiftOf((lanes < 8 ? i : 0) + lane);
        const auto codes = hn::OrAnd(hn::Set(bits, twoTo23), packed >> hn::LoadU(bits, shifts), hn::Set(bits, 15));
        return hn::BitCast(floats, codes) - hn::BitCast(floats, hn::Set(bits, twoTo23 | groups[block].zero()));
    }
};

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
