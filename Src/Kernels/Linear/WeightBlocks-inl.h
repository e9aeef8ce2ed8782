// The weight formats, as blocks of a row that are decoded into registers. Included once for each target.
#if defined(KEEL_WEIGHT_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_WEIGHT_BLOCKS_INL_H
#undef KEEL_WEIGHT_BLOCKS_INL_H
#else
#define KEEL_WEIGHT_BLOCKS_INL_H
#endif

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "Compute/QuantizedMatrix.h"
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

// A block is `columns` weights that lie in `bytes`, and decode() brings one into registers. It is x that adapts to a
// format: stage() writes a row of x as an Input for each block, in the type and the order that make decoding cheapest,
// and returns the scale of those Inputs. A dot product is the lanes' total, after addProduct() for each block, times
// that scale and rowScale().

inline constexpr hn::Repartition<std::uint8_t, Floats> bytesTag;
inline constexpr hn::Repartition<std::int8_t, Floats> charsTag;
inline constexpr hn::Repartition<std::int16_t, Floats> shorts;
inline constexpr hn::Repartition<std::int32_t, Floats> ints;

using Bytes = hn::Vec<decltype(bytesTag)>;
using Shorts = hn::Vec<decltype(shorts)>;

/// A row of x, followed by any number of zeros.
struct PaddedRow {
    Source values;
    std::int64_t width;

    HWY_INLINE Vector load(std::int64_t i) const {
        return i < width ? values.load(i, static_cast<int>(std::min<std::int64_t>(width - i, lanes))) : splat(0);
    }

    /// The step in which this many steps reach the largest magnitude. It is NaN unless every value is finite.
    float unitFor(float steps) const {
        Vector largest = splat(0);
        Vector poison = splat(0);
        for (std::int64_t i = 0; i < width; i += lanes) {
            const Vector magnitudes = hn::Abs(load(i));
            largest = hn::Max(largest, magnitudes);
            poison += magnitudes * splat(0);
        }
        return std::max(hn::ReduceMax(floats, largest) / steps, FLT_MIN) + hn::ReduceSum(floats, poison);
    }
};

/// Weights that become vectors of fp32, exactly. If `splitsPairs`, each two vectors hold the even columns and
/// then the odd ones, because shifts and masks are cheaper than widening in order.
template <int vectors, bool splitsPairs>
struct FloatBlock {
    static constexpr int count = vectors;
    static constexpr int columns = count * lanes;
    struct Input {
        Vector values[count];
    };

    static float stage(const PaddedRow& x, Input* to) {
        for (std::int64_t first = 0; first < x.width; first += columns, ++to) {
            for (int i = 0; i < count; ++i) to->values[i] = x.load(first + i * lanes);
            for (int i = 1; splitsPairs && i < count; i += 2) {
                const Vector lower = to->values[i - 1];
                to->values[i - 1] = hn::ConcatEven(floats, to->values[i], lower);
                to->values[i] = hn::ConcatOdd(floats, to->values[i], lower);
            }
        }
        return 1;
    }

    HWY_INLINE Vector addProduct(const Input& x, Vector sum) const {
        HWY_UNROLL(4)
        for (int i = 0; i < count; ++i) sum = hn::MulAdd(weights[i], x.values[i], sum);
        return sum;
    }

    Vector weights[count];
};

template <class T>
struct PlainBlock : FloatBlock<2, std::is_same_v<T, hwy::bfloat16_t>> {
    static constexpr int bytes = 2 * lanes * sizeof(T);

    HWY_INLINE void decode(const std::uint8_t* codes, const void* /*scales*/, std::int64_t /*block*/) {
        const auto* const values = reinterpret_cast<const T*>(codes);
        if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
            const auto pairs = hn::LoadU(hn::Repartition<T, Floats>{}, values);
            this->weights[0] = hn::PromoteEvenTo(floats, pairs);
            this->weights[1] = hn::PromoteOddTo(floats, pairs);
        } else {
            this->weights[0] = loadVector(values);
            this->weights[1] = loadVector(values + lanes);
        }
    }
    static float rowScale(const void* /*scales*/) { return 1; }
};

/// With a zero bit put ahead of its exponent, an FP8 code is the fp16 of its value over 2^8, even when it is subnormal.
/// `slid` has the code in bits 7 to 14, and its sign in bit 15.
template <class V>
HWY_INLINE auto fp8AsHalves(V slid) {
    const hn::DFromV<V> tag;
    return hn::BitCast(hn::Rebind<hwy::float16_t, decltype(tag)>{}, hn::And(slid, hn::Set(tag, ~0x407f)));
}

struct Fp8RowBlock : FloatBlock<4, true> {
    static constexpr int bytes = columns;

    HWY_INLINE void decode(const std::uint8_t* codes, const void* /*scales*/, std::int64_t /*block*/) {
        constexpr hn::Repartition<hwy::float16_t, Floats> halvesTag;
        const Shorts pairs = hn::BitCast(shorts, hn::LoadU(bytesTag, codes));
        HWY_ALIGN hwy::float16_t halves[2][2 * lanes];
        hn::Store(fp8AsHalves(hn::ShiftRight<1>(hn::ShiftLeft<8>(pairs))), halvesTag, halves[0]);
        hn::Store(fp8AsHalves(hn::ShiftRight<1>(pairs)), halvesTag, halves[1]);
        asm("" : "+m"(halves));  // Keeps them in memory, from where x86 widens twice as fast.
        HWY_UNROLL(4)
        for (int i = 0; i < count; ++i) weights[i] = loadVector(halves[i % 2] + i / 2 * lanes);
    }
    static float rowScale(const void* scales) { return *static_cast<const float*>(scales) * 0x1p8F; }

    /// One vector of weights over rowScale(), in order, for packing. They fit bf16.
    HWY_INLINE static Vector inOrder(const std::uint8_t* codes) {
        const auto narrow = hn::LoadU(hn::Rebind<std::int8_t, Floats>{}, reinterpret_cast<const std::int8_t*>(codes));
        const auto extended = hn::PromoteTo(hn::Rebind<std::int16_t, Floats>{}, narrow);
        return hn::PromoteTo(floats, fp8AsHalves(hn::ShiftLeft<7>(extended)));
    }
};

/// FP8 with a scale for each 128 columns.
struct Fp8GroupBlock : Fp8RowBlock {
    /// The codes are padded to a whole group, so x must be too.
    static float stage(const PaddedRow& x, Input* to) {
        std::fill(to + x.width / columns, to + roundUp(x.width, Int4Group::size) / columns, Input{});
        return Fp8RowBlock::stage(x, to);
    }

    HWY_INLINE void decode(const std::uint8_t* codes, const void* scales, std::int64_t block) {
        Fp8RowBlock::decode(codes, scales, block);
        scale = splat(static_cast<const float*>(scales)[block / (Int4Group::size / columns)]);
    }
    static float rowScale(const void* /*scales*/) { return 0x1p8F; }

    HWY_INLINE Vector addProduct(const Input& x, Vector sum) const {
        return hn::MulAdd(Fp8RowBlock::addProduct(x, splat(0)), scale, sum);
    }

    Vector scale;
};

/// x takes 16 bits, which leave room for the huge activations that meet an output projection.
struct Int8Block {
    static constexpr int count = 4;
    static constexpr int columns = count * 2 * lanes;
    static constexpr int bytes = columns;
    struct Input {
        Shorts steps[count];
    };

    static float stage(const PaddedRow& x, Input* to) {
        const float unit = x.unitFor(INT16_MAX);
        const auto stepsAt = [&](std::int64_t i) { return hn::NearestInt(x.load(i) / splat(unit)); };
        for (std::int64_t first = 0; first < x.width; ++to) {
            for (Shorts& steps : to->steps) {
                steps = hn::OrderedDemote2To(shorts, stepsAt(first), stepsAt(first + lanes));
                first += 2 * lanes;
            }
        }
        return unit;
    }

    HWY_INLINE void decode(const std::uint8_t* codes, const void* /*scales*/, std::int64_t /*block*/) {
        const auto* const steps = reinterpret_cast<const std::int8_t*>(codes);
        HWY_UNROLL(4)
        for (int i = 0; i < count; ++i) {
            weights[i] = hn::PromoteTo(shorts, hn::LoadU(hn::Half<decltype(charsTag)>{}, steps + i * 2 * lanes));
        }
    }
    static float rowScale(const void* scales) { return *static_cast<const float*>(scales); }

    HWY_INLINE Vector addProduct(const Input& x, Vector sum) const {
        auto dots = hn::Zero(ints);
        HWY_UNROLL(4)
        for (int i = 0; i < count; ++i) dots += hn::WidenMulPairwiseAdd(ints, weights[i], x.steps[i]);
        return sum + hn::ConvertTo(floats, dots);
    }

    Shorts weights[count];
};

/// x takes 8 bits, with a scale for each run of 32 columns. That scale is a whole multiple of the row's, so the
/// instruction that widens the sums applies it for nothing. Word w of the codes is in run w % 4, and so is lane w.
template <int groups>
struct Int4Block {
    static constexpr int columns = Int4Group::size;
    static constexpr int bytes = columns / 2;
    static constexpr int count = bytes / sizeof(Bytes);
    static constexpr int groupsPerBlock = groups;
    static constexpr int runs = 4;
    static constexpr int runColumns = columns / runs;
    struct alignas(Vector) Input {
        std::int8_t steps[2][bytes];  ///< For the low and the high half of each byte of codes.
        std::int16_t multiples[runs][2];
    };

    static constexpr bool lanesKeepToRuns() {
        for (int i = 0; i < columns; ++i) {
            if (Int4Group::wordOf(i) % runs != i / runColumns) return false;
        }
        return true;
    }

    /// The Inputs are followed by their total for each group, which is what its zero point multiplies.
    static float stage(const PaddedRow& x, Input* to) {
        static_assert(lanesKeepToRuns());
        constexpr float largestStep = INT8_MAX;
        constexpr float largestMultiple = 1 << 14;
        const float unit = x.unitFor(largestStep * largestMultiple);
        const std::int64_t blocks = ceilDiv(x.width, columns);
        auto* const totals = reinterpret_cast<float*>(to + blocks);
        std::fill_n(totals, roundUp(blocks * groups, lanes), 0.0F);
        for (std::int64_t block = 0; block < blocks; ++block) {
            HWY_ALIGN std::int32_t steps[columns];
            for (int run = 0; run < runs; ++run) {
                Vector units[runColumns / lanes];
                Vector largest = splat(0);
                for (int i = 0; i < runColumns / lanes; ++i) {
                    units[i] = x.load(block * columns + run * runColumns + i * lanes) / splat(unit);
                    largest = hn::Max(largest, hn::Abs(units[i]));
                }
                const float multiple = std::fmax(std::ceil(hn::ReduceMax(floats, largest) / largestStep), 1.0F);
                auto total = hn::Zero(ints);
                for (int i = 0; i < runColumns / lanes; ++i) {
                    const auto rounded = hn::NearestInt(units[i] / splat(multiple));
                    hn::Store(rounded, ints, steps + run * runColumns + i * lanes);
                    total += rounded;
                }
                std::ranges::fill(to[block].multiples[run], static_cast<std::int16_t>(multiple));
                totals[block * groups + run * groups / runs] +=
                    static_cast<float>(hn::ReduceSum(ints, total)) * multiple;
            }
            HWY_UNROLL(128)
            for (int i = 0; i < columns; ++i) {
                const int nibble = Int4Group::wordOf(i) * 8 + Int4Group::shiftOf(i) / 4;
                to[block].steps[nibble % 2][nibble / 2] = static_cast<std::int8_t>(steps[i]);
            }
        }
        return unit;
    }

    HWY_INLINE void decode(const std::uint8_t* codes, const void* rowGroups, std::int64_t block) {
        HWY_UNROLL(4)
        for (int i = 0; i < count; ++i) {
            const Bytes both = hn::LoadU(bytesTag, codes + i * sizeof(Bytes));
            halves[0][i] = hn::And(both, hn::Set(bytesTag, 15));
            halves[1][i] = hn::ShiftRight<4>(both);
        }
        const auto* const bits = static_cast<const std::int32_t*>(rowGroups) + block * groups;
        if constexpr (groups == 1) {
            scales = scalesOf(hn::Set(ints, *bits));
        } else if constexpr (groups == 2) {
            const auto both = hn::BitCast(ints, hn::Set(hn::Repartition<std::int64_t, Floats>{},
                                                        bitsAs<std::int64_t>(std::array{bits[0], bits[1]})));
            scales = scalesOf(hn::InterleaveLower(ints, both, both));
        } else {
            scales = scalesOf(hn::LoadDup128(ints, bits));
        }
    }
    static float rowScale(const void* /*scales*/) { return 1; }

    /// Of the codes as they are. A lane of `dots` has 16 products at most, and 16 * 15 * 127 fits it.
    HWY_INLINE Vector addProduct(const Input& x, Vector sum) const {
        Shorts dots = hn::Zero(shorts);
        HWY_UNROLL(8)
        for (int i = 0; i < 2 * count; ++i) {
            const auto steps = hn::LoadU(charsTag, x.steps[i % 2] + i / 2 * sizeof(Bytes));
            dots += hn::SatWidenMulPairwiseAdd(shorts, halves[i % 2][i / 2], steps);
        }
        const auto scaled = hn::WidenMulPairwiseAdd(ints, dots, hn::LoadDup128(shorts, x.multiples[0]));
        return hn::MulAdd(hn::ConvertTo(floats, scaled), scales, sum);
    }

    /// What the zero points of `live` groups take from each weight.
    HWY_INLINE static Vector offsetsOf(const void* rowGroups, std::int64_t first, int live) {
        const auto* const from = static_cast<const std::int32_t*>(rowGroups) + first;
        const auto bits = live < lanes ? hn::LoadN(ints, from, live) : hn::LoadU(ints, from);
        return hn::ConvertTo(floats, hn::And(bits, hn::Set(ints, 15))) * scalesOf(bits);
    }

    HWY_INLINE static Vector scalesOf(hn::Vec<decltype(ints)> bits) {
        return hn::BitCast(floats, hn::And(bits, hn::Set(ints, ~15)));
    }

    Bytes halves[2][count];
    Vector scales;
};

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
