#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "Compute/Quantize.h"
#include "Compute/QuantizedMatrix.h"

// The arithmetic of quantizing weights, which both devices run. It gives the same bits on each, because every step is
// one correctly rounded operation in a fixed order: no product here is followed by a sum that a compiler could fuse.
namespace keel {

inline constexpr float largestFp4 = 6;

/// Rounds to nearest, ties to even, and saturates.
KEEL_HOST_DEVICE inline std::uint32_t encodeFp4(float value) {
    const float magnitude = fminf(fabsf(value), largestFp4);
    const int binade = magnitude < 2 ? 0 : magnitude < 4 ? 1 : 2;
    const auto steps = static_cast<int>(rintf(magnitude * 2 / static_cast<float>(1 << binade)));
    return static_cast<std::uint32_t>(2 * binade + steps) | (bitsAs<std::uint32_t>(value) >> 28 & 8);
}

/// Rounds a scale to one that a checkpoint can keep exactly: in bf16, and in fp16 too if the weights have that type.
KEEL_HOST_DEVICE inline float storableScale(float scale, DType type) {
    const auto rounded = bitsAs<float>((bitsAs<std::uint32_t>(scale) + 0x8000) & 0xffff0000U);
    return type == DType::F16 ? ceilf(rounded * 0x1p24F) * 0x1p-24F : rounded;
}

KEEL_HOST_DEVICE inline float fp8RowScale(float largestMagnitude, DType type) {
    return storableScale(fp8ScaleFor(largestMagnitude), type);
}

/// The signed number of steps that stands for a value.
KEEL_HOST_DEVICE inline float int4Steps(float value, float inverseScale, float zero) {
    const float steps = rintf(value * inverseScale);
    const float raised = steps > -zero ? steps : -zero;  // On x86 these are one instruction each, and fmaxf is not.
    return raised < 15 - zero ? raised : 15 - zero;
}

/// The scale and zero point for the `count` values that `load(i)` gives. Of some scales near the one that spans the
/// values, it takes the one with the least squared error, counting large weights for more because they matter more to a
/// model. It takes none whose plain squared error is worse than the spanning scale's.
template <class Load>
KEEL_HOST_DEVICE Int4Group fitGroup(const Load& load, int count, DType type) {
    float lowest = 0;
    float highest = 0;
    float magnitudes = 0;
    for (int i = 0; i < count; ++i) {
        lowest = fminf(lowest, load(i));
        highest = fmaxf(highest, load(i));
        magnitudes += fabsf(load(i));
    }
    const float usualMagnitude = magnitudes / static_cast<float>(count);
    const float spanningScale = fmaxf(highest / 15 - lowest / 15, 0x1p-120F);
    const float zero = fminf(rintf(-lowest / storableScale(spanningScale, type)), 15);

    // The scales are tried side by side, which a CPU does in vectors.
    constexpr int candidates = 12;
    constexpr int spanning = 2;
    float scales[candidates];
    float inverses[candidates];
    for (int c = 0; c < candidates; ++c) {
        const float scale = spanningScale * (static_cast<float>(64 + spanning - c) / 64);
        scales[c] = storableScale(scale, type);
        inverses[c] = 1 / scales[c];
    }
    float errors[candidates] = {};
    float weightedErrors[candidates] = {};
    for (int i = 0; i < count; ++i) {
        const float value = load(i);
        const float importance = fabsf(value) + usualMagnitude;
        for (int c = 0; c < candidates; ++c) {
            const float miss = fmaf(int4Steps(value, inverses[c], zero), scales[c], -value);
            errors[c] = fmaf(miss, miss, errors[c]);
            weightedErrors[c] = fmaf(miss * importance, miss, weightedErrors[c]);
        }
    }
    float bestScale = scales[spanning];
    float leastError = weightedErrors[spanning];
    for (int c = 0; c < candidates; ++c) {
        if (!(weightedErrors[c] < leastError && errors[c] <= errors[spanning])) continue;
        bestScale = scales[c];
        leastError = weightedErrors[c];
    }
    return {bitsAs<std::uint32_t>(bestScale) | static_cast<std::uint32_t>(zero)};
}

/// Where a task's results go. `row` counts from the task's first.
template <class Code>
KEEL_HOST_DEVICE Code* codesOf(const RowsToQuantize& task, std::int64_t row) {
    return reinterpret_cast<Code*>(static_cast<std::uint8_t*>(task.to) +
                                   (task.firstRow + row) * task.layout.rowBytes());
}

template <class Scale>
KEEL_HOST_DEVICE Scale* scalesOf(const RowsToQuantize& task, std::int64_t row) {
    return const_cast<Scale*>(task.layout.scales<Scale>(task.to)) + (task.firstRow + row) * task.layout.scalesPerRow();
}

/// Of Nvfp4. It lets the scale of the row's largest group be E4M3's largest.
KEEL_HOST_DEVICE inline void setRowFactor(const RowsToQuantize& task, std::int64_t row, float largestMagnitude) {
    const_cast<float*>(task.layout.rowFactors(task.to))[task.firstRow + row] =
        fp8ScaleFor(largestMagnitude / largestFp4);
}

/// Writes one block of a format that has groups. Its element i is `load(i)`, and no padding is loaded.
template <class Load>
class BlockQuantizer {
public:
    KEEL_HOST_DEVICE BlockQuantizer(const RowsToQuantize& task, std::int64_t row, std::int64_t block, const Load& load)
        : task_(task), row_(row), block_(block), load_(load) {
        const std::int64_t left = task.layout.columns - block * Int4Group::size;
        count_ = left < Int4Group::size ? static_cast<int>(left) : Int4Group::size;
    }

    KEEL_HOST_DEVICE void run() const {
        switch (task_.layout.format) {
            case Quantization::Fp8Block: return writeFp8();
            case Quantization::Mxfp4: return writeMxfp4();
            case Quantization::Nvfp4: return writeNvfp4();
            default: return writeInt4();
        }
    }

private:
    static constexpr int runSize = 32;

    KEEL_HOST_DEVICE void writeFp8() const {
        const float scale = scales<float>()[0] = fp8ScaleFor(largestOf(0, Int4Group::size));
        std::uint8_t* const codes = codesOf<std::uint8_t>(task_, row_) + block_ * Int4Group::size;
        for (int i = 0; i < Int4Group::size; ++i) codes[i] = encodeFp8(at(i) / scale);
    }

    /// The scale puts a group's largest between 3.5 and 7, where clipping it to 6 costs no more than rounding would.
    KEEL_HOST_DEVICE void writeMxfp4() const {
        for (int start = 0; start < Int4Group::size; start += runSize) {
            const float largest = fminf(fmaxf(largestOf(start, runSize), 0x1p-124F), 0x1p127F);
            const auto code = static_cast<std::uint8_t>(((bitsAs<std::uint32_t>(largest) + (1 << 21)) >> 23) - 2);
            scales<std::uint8_t>()[start / runSize] = code;
            writeRun(start, [&](int i) { return encodeFp4(at(i) / decodePowerOfTwo(code)); });
        }
    }

    /// The row's factor is already there.
    KEEL_HOST_DEVICE void writeNvfp4() const {
        constexpr int size = runSize / 2;
        const float factor = task_.layout.rowFactors(task_.to)[task_.firstRow + row_];
        const auto fit = [&](int start) {
            const std::uint8_t code = encodeFp8(largestOf(start, size) / largestFp4 / factor);
            scales<std::uint8_t>()[start / size] = code;
            return fmaxf(decodeFp8(code) * factor, FLT_MIN);
        };
        for (int start = 0; start < Int4Group::size; start += runSize) {
            const float front = fit(start);
            const float back = fit(start + size);
            writeRun(start, [&](int i) { return encodeFp4(at(i) / (i < start + size ? front : back)); });
        }
    }

    KEEL_HOST_DEVICE void writeInt4() const {
        const int size = task_.layout.groupSize();
        for (int start = 0; start < Int4Group::size; start += size) {
            const int count = count_ - start < size ? count_ - start : size;
            const Int4Group group =
                count > 0 ? fitGroup([&](int i) { return load_(start + i); }, count, task_.fromType) : Int4Group{};
            scales<Int4Group>()[start / size] = group;

            const auto zero = static_cast<float>(group.zero());
            const float inverse = count > 0 ? 1 / group.scale() : 0;
            for (int run = start; run < start + size; run += runSize)
                writeRun(run,
                         [&](int i) { return static_cast<std::uint32_t>(int4Steps(at(i), inverse, zero) + zero); });
        }
    }

    template <class CodeOf>
    KEEL_HOST_DEVICE void writeRun(int start, const CodeOf& codeOf) const {
        std::uint32_t* const words = codesOf<std::uint32_t>(task_, row_) + block_ * Int4Group::words;
        for (int first = start; first < start + 8; first += 2) {
            std::uint32_t word = 0;
            for (int code = 0; code < 8; ++code) {
                const int i = first + code / 2 * 8 + code % 2;
                word |= codeOf(i) << Int4Group::shiftOf(i);
            }
            words[Int4Group::wordOf(first)] = word;
        }
    }

    KEEL_HOST_DEVICE float at(int i) const { return i < count_ ? load_(i) : 0; }

    KEEL_HOST_DEVICE float largestOf(int start, int count) const {
        float largest = 0;
        for (int i = start; i < start + count; ++i) largest = fabsf(at(i)) > largest ? fabsf(at(i)) : largest;
        return largest;
    }

    template <class Scale>
    KEEL_HOST_DEVICE Scale* scales() const {
        return reinterpret_cast<Scale*>(scalesOf<std::uint32_t>(task_, row_)) + block_ * task_.layout.groupsPerBlock();
    }

    const RowsToQuantize& task_;
    std::int64_t row_;
    std::int64_t block_;
    const Load& load_;
    int count_;
};

}  // namespace keel
