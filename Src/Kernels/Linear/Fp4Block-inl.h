// The formats with E2M1 codes, as blocks like those of WeightBlocks-inl.h. Included once for each target.
#if defined(KEEL_FP4_BLOCK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_FP4_BLOCK_INL_H
#undef KEEL_FP4_BLOCK_INL_H
#else
#define KEEL_FP4_BLOCK_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "Kernels/Linear/WeightBlocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

/// Each byte that is an E2M1 code becomes twice its value.
template <class V>
HWY_INLINE V doubledFp4(V codes) {
    const auto table = hn::Dup128VecFromValues(charsTag, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    return hn::TableLookupBytes(table, codes);
}

/// x takes 15 bits, with a scale for each run of 32 columns. As in Int4Block, lane w keeps to run w % 4. A word's pairs
/// are looked up one at a time, into the upper bytes of two shorts.
template <Quantization format>
struct Fp4Block {
    static constexpr int columns = Int4Group::size;
    static constexpr int bytes = columns / 2;
    static constexpr int count = bytes / sizeof(Bytes);
    static constexpr int runs = 4;
    static constexpr int runColumns = columns / runs;
    static constexpr int pairs = 4;
    static constexpr int groupsPerRun = QuantizedMatrix{format}.groupsPerBlock() / runs;
    struct alignas(Vector) Input {
        std::int16_t steps[pairs][columns / pairs];
        float units[runs];
    };

    static float stage(const PaddedRow& x, Input* to) {
        constexpr float largestStep = INT16_MAX / 2.0F;  // So that a run's products fit an int.
        constexpr float lookupGain = 2 << 8;
        for (std::int64_t first = 0; first < x.width; first += columns, ++to) {
            HWY_ALIGN std::int32_t steps[columns];
            for (int run = 0; run < runs; ++run) {
                const std::int64_t start = std::min(first + run * runColumns, x.width);
                const PaddedRow part{x.values + start, std::min<std::int64_t>(x.width - start, runColumns)};
                to->units[run] = part.unitFor(largestStep * lookupGain);
                for (int i = 0; i < runColumns; i += lanes) {
                    hn::Store(hn::NearestInt(part.load(i) / splat(to->units[run] * lookupGain)), ints,
                              steps + run * runColumns + i);
                }
            }
            HWY_UNROLL(128)
            for (int i = 0; i < columns; ++i)
                to->steps[i % runColumns / 8][2 * Int4Group::wordOf(i) + i % 2] = static_cast<std::int16_t>(steps[i]);
        }
        return 1;
    }

    HWY_INLINE void decode(const std::uint8_t* codes, const void* rowScales, std::int64_t block) {
        const auto lookUp = [](Shorts slid) { return doubledFp4(hn::And(slid, hn::Set(shorts, 0x0f00))); };
        HWY_UNROLL(4)
        for (int i = 0; i < count; ++i) {
            const Shorts words = hn::BitCast(shorts, hn::LoadU(bytesTag, codes + i * sizeof(Bytes)));
            weights[0][i] = lookUp(hn::ShiftLeft<8>(words));
            weights[1][i] = lookUp(hn::ShiftLeft<4>(words));
            weights[2][i] = lookUp(words);
            weights[3][i] = lookUp(hn::ShiftRight<4>(words));
        }
        using Scales = hwy::SignedFromSize<runs * groupsPerRun>;
        const auto all = hn::Set(hn::Repartition<Scales, Floats>{}, static_cast<const Scales*>(rowScales)[block]);
        for (int group = 0; group < groupsPerRun; ++group) {
            const auto places = hn::Dup128VecFromValues(ints, group, group + groupsPerRun, group + 2 * groupsPerRun,
                                                        group + 3 * groupsPerRun);
            scales[group] = scalesOf(hn::TableLookupBytes(all, hn::ShiftLeft<24>(places)));
        }
    }
    static float rowScale(const void* /*scales*/) { return 1; }

    HWY_INLINE Vector addProduct(const Input& x, Vector sum) const {
        constexpr int perGroup = pairs / groupsPerRun * count;
        HWY_UNROLL(2)
        for (int group = 0; group < groupsPerRun; ++group) {
            auto dots = hn::Zero(ints);
            HWY_UNROLL(16)
            for (int i = group * perGroup; i < (group + 1) * perGroup; ++i) {
                const Shorts steps = hn::Load(shorts, x.steps[i / count] + i % count * 2 * lanes);
                dots += hn::WidenMulPairwiseAdd(ints, weights[i / count][i % count], steps);
            }
            sum = hn::MulAdd(hn::ConvertTo(floats, dots) * hn::LoadDup128(floats, x.units), scales[group], sum);
        }
        return sum;
    }

    /// From each lane's top byte.
    HWY_INLINE static Vector scalesOf(hn::Vec<decltype(ints)> codes) {
        if constexpr (format == Quantization::Mxfp4) {
            const auto bits = hn::And(hn::ShiftRight<1>(codes), hn::Set(ints, 0xff << 23));
            return hn::BitCast(floats, hn::Max(bits, hn::Set(ints, 1 << 22)));
        } else {
            const auto slid = hn::And(hn::ShiftRight<4>(codes), hn::Set(ints, INT32_MIN | 0x7f << 20));
            return hn::BitCast(floats, slid) * splat(0x1p120F);
        }
    }

    Shorts weights[pairs][count];
    Vector scales[groupsPerRun];
};

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
