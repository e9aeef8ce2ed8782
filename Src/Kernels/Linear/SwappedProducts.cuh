#pragma once

#include "Kernels/Cuda/WarpgroupProduct.cuh"
#include "Kernels/Linear/SwappedFeed.cuh"
#include "Kernels/Linear/SwappedGroups.cuh"
#include "Kernels/Linear/WeightFormats.cuh"

// The consumers' loops in SwappedLinear.cu, one for each pair of operands. Each says how many bytes of a weight row,
// and how many panels of x, make a step. A `share` is a Share, or whatever answers like one.
namespace keel::kernels::swapped {

/// A thread's place among the consumers. It has sums for two weight rows, eight apart.
struct Share {
    const LinearProblem& p;
    const Cut& cut;
    Place tile;
    int warp;

    __device__ int consumer() const { return warp / warpgroupWarps; }
    __device__ int tileRow(int line) const { return warp * 16 + line * 8 + fragmentRow(); }

    /// A row past the last output stands for that one.
    __device__ int weightRow(int line) const {
        const int outputs = static_cast<int>(p.outputs);
        const bool isFactor = tileRow(line) >= cut.tileOutputs;
        return min(tile.output + tileRow(line) - (isFactor ? cut.tileOutputs : 0), outputs - 1) +
               (isFactor ? outputs : 0);
    }
};

/// Calls `step(x, weights, release)` for each stage. The step calls `release` once the previous stage's products have
/// ended.
template <int Panels, int N, class Step>
__device__ void forEachStage(float (&sums)[N], const auto& share, Cursor at, Step step) {
    const int steps = share.tile.steps;
    int previous = 0;
    __builtin_assume(steps > 0);  // Otherwise the compiler waits after every product.
#pragma unroll 1
    for (int i = 0; i < steps; ++i, at.advance()) {
        at.awaitData();
        const auto* const x = reinterpret_cast<const Panel<std::uint16_t, 2 * N>*>(at.stage());
        step(SharedMatrix{x}, reinterpret_cast<const char*>(x + Panels), [&] {
            // A branch here, as an election would make, has the compiler wait after every product.
            if (i > 0 && laneIndex() == 0) at.trailer().drained[previous].arrive();
        });
        previous = at.slot();
    }
    awaitProducts<0>(sums);
}

/// Weights and x of one type, which the tensor cores read from shared memory: T, or with `IsFp8` E4M3.
template <class T, bool IsFp8>
struct Alike {
    using Element = T;
    static constexpr int weightBytes = 128;
    static constexpr int panels = 1;
    static constexpr bool widens = false;
    static constexpr bool hasRowScale = IsFp8;
    static constexpr bool roundsInput = IsFp8;
    static constexpr bool allowsFp32 = false;

    __device__ static float rowScale(const QuantizedMatrix& layout, const void* weight, std::int64_t row) {
        return layout.format == Quantization::Fp8 ? Fp8<T>::rowScale(layout, weight, row) : 1;
    }

    template <int N>
    __device__ static void multiply(float (&sums)[N], const auto& share, const Cursor& start) {
        if constexpr (IsFp8) {
            if (share.p.quantization == Quantization::Fp8Block) return multiplyBlocks(sums, share, start);
        }
        forEachStage<panels>(sums, share, start, [&](const SharedMatrix& x, const char* all, auto release) {
            multiplyPanels<T, IsFp8>(sums, weightsOf(share, all), x);
            awaitProducts<1>(sums);
            release();
        });
    }

private:
    __device__ static SharedMatrix weightsOf(const auto& share, const char* all) {
        return SharedMatrix{reinterpret_cast<const Panel<T, consumerRows>*>(all) + share.consumer()};
    }

    /// While one consumer scales its sums, the tensor cores work for another.
    template <int N>
    __device__ static void multiplyBlocks(float (&sums)[N], const auto& share, const Cursor& start) {
        const auto scaleBy = [&](float2 factors) {
#pragma unroll
            for (int i = 0; i < N; ++i) sums[i] *= i / 2 % 2 == 0 ? factors.x : factors.y;
        };
        BlockUnits blocks{share};
        forEachStage<panels>(sums, share, start, [&](const SharedMatrix& x, const char* all, auto release) {
            const float2 factors = blocks.advance();
            awaitProducts<0>(sums);
            release();
            scaleBy(factors);
            multiplyPanels<T, IsFp8>(sums, weightsOf(share, all), x);
        });
        scaleBy(blocks.units());
    }
};

/// A step of 128 inputs, for weights that pass through registers. `widen(run, line)` gives a weight row's four pairs
/// among 32 inputs. One batch of them is widened while the tensor cores multiply the last.
template <class T, int N, class Widen, class Release>
__device__ void multiplyWidened(float (&sums)[N], const SharedMatrix& x, Widen widen, Release release) {
    constexpr int batch = N <= 64 ? 2 : 1;  // Of runs. Many sums leave few registers.
#pragma unroll
    for (int first = 0; first < 4; first += batch) {
        uint4 weights[2 * batch];
#pragma unroll
        for (int run = 0; run < batch; ++run) {
            const uint4 upper = widen(first + run, 0);
            const uint4 lower = widen(first + run, 1);
            weights[2 * run] = {upper.x, lower.x, upper.y, lower.y};
            weights[2 * run + 1] = {upper.z, lower.z, upper.w, lower.w};
        }
        // As `pin` does for the sums.
#pragma unroll
        for (uint4& each : weights) asm volatile("" : "+r"(each.x), "+r"(each.y), "+r"(each.z), "+r"(each.w));
        startProducts(sums, [&] {
#pragma unroll
            for (int i = 0; i < 2 * batch; ++i) multiplyAdd<T, true>(sums, weights[i], x.at(0, first * 32 + i * 16));
        });
        awaitProducts<1>(sums);
        if (first == 0) release();
    }
}

/// FP8 weights: widened exactly, or with a scale for each block, scaled and rounded to T.
template <class T>
struct WidenedFp8 {
    using Element = T;
    static constexpr int weightBytes = 128;
    static constexpr int panels = 2;
    static constexpr bool widens = true;
    static constexpr bool hasRowScale = true;
    static constexpr bool allowsFp32 = true;
    static constexpr bool roundsInput = false;

    __device__ static float rowScale(const QuantizedMatrix& layout, const void* weight, std::int64_t row) {
        return layout.format == Quantization::Fp8 ? Fp8<T>::rowScale(layout, weight, row) : 1;
    }

    template <int N>
    __device__ static void multiply(float (&sums)[N], const auto& share, const Cursor& start) {
        if (share.p.quantization == Quantization::Fp8) {
            return multiplyCodes(
                sums, share, start, [] {}, [](std::uint16_t codes, int) { return Fp8<T>::widen(codes); });
        }
        GroupStream<Fp8Block<T>> groups{share};
        PairOf<T> terms[2];
        const auto nextScales = [&] {
            groups.advance();
            terms[0] = groups.at(0, 0);
            terms[1] = groups.at(1, 0);
        };
        multiplyCodes(sums, share, start, nextScales,
                      [&](std::uint16_t codes, int line) { return Fp8Block<T>::scaledPair(codes, terms[line]); });
    }

private:
    template <int N, class BeforeStep, class WidenPair>
    __device__ static void multiplyCodes(float (&sums)[N], const auto& share, const Cursor& start,
                                         BeforeStep beforeStep, WidenPair widenPair) {
        // The swizzle moves each 16 bytes of a row by the last bits of its index.
        const int own = share.tileRow(0) * weightBytes + fragmentRow() * 16 + fragmentPair() * 2;
        forEachStage<panels>(sums, share, start, [&](const SharedMatrix& x, const char* codes, auto release) {
            beforeStep();
            const auto widen = [&](int run, int line) {
                const auto pair = [&](int i) {
                    const int offset = (own ^ (2 * run + i / 2) * 16) + line * 8 * weightBytes + i % 2 * 8;
                    return widenPair(*reinterpret_cast<const std::uint16_t*>(codes + offset), line);
                };
                return uint4{pair(0), pair(1), pair(2), pair(3)};
            };
            multiplyWidened<T>(sums, x, widen, release);
        });
    }
};

/// Weights of four bits, scaled and rounded to T. The formats share a kernel, and so the code of its epilogue.
template <class T>
struct WidenedFourBits {
    using Element = T;
    static constexpr int weightBytes = Int4Group::size / 2;
    static constexpr int panels = 2;
    static constexpr bool widens = true;
    static constexpr bool hasRowScale = true;
    static constexpr bool allowsFp32 = false;
    static constexpr bool roundsInput = false;

    __device__ static float rowScale(const QuantizedMatrix& layout, const void* weight, std::int64_t row) {
        return layout.format == Quantization::Nvfp4 ? Nvfp4<T>::rowScale(layout, weight, row) : 1;
    }

    template <int N>
    __device__ static void multiply(float (&sums)[N], const auto& share, const Cursor& start) {
        switch (share.p.quantization) {
            case Quantization::Int4: return multiplyGroups<Int4<T>>(sums, share, start);
            case Quantization::Int4Group64: return multiplyGroups<Int4<T, 64>>(sums, share, start);
            case Quantization::Int4Group32: return multiplyGroups<Int4<T, 32>>(sums, share, start);
            case Quantization::Mxfp4: return multiplyGroups<Mxfp4<T>>(sums, share, start);
            default: return multiplyGroups<Nvfp4<T>>(sums, share, start);
        }
    }

private:
    template <class Format, int N>
    __device__ static void multiplyGroups(float (&sums)[N], const auto& share, const Cursor& start) {
        constexpr int perStep = Format::groupsPerPack;
        GroupStream<Format> groups{share};
        const int own = share.tileRow(0) * weightBytes + fragmentPair() * 16;
        forEachStage<panels>(sums, share, start, [&](const SharedMatrix& x, const char* codes, auto release) {
            const uint4 packs[]{*reinterpret_cast<const uint4*>(codes + own),
                                *reinterpret_cast<const uint4*>(codes + own + 8 * weightBytes)};
            groups.advance();
            PairOf<T> terms[2];
            const auto widen = [&](int run, int line) {
                if (run * perStep % 4 == 0) terms[line] = groups.at(line, run * perStep / 4);
                return Format::scaledWord(wordOf(packs[line], run), terms[line]);
            };
            multiplyWidened<T>(sums, x, widen, release);
        });
    }
};

/// Calls `body.template operator()<Operands>()`.
template <class Body>
void withOperands(const LinearProblem& p, const Body& body) {
    withNarrowElement(p.type, [&]<class T>() {
        if (p.quantization == Quantization::None) return body.template operator()<Alike<T, false>>();
        if (roundsInputToFp8(p)) return body.template operator()<Alike<T, true>>();
        if (p.quantized().hasFourBits()) return body.template operator()<WidenedFourBits<T>>();
        body.template operator()<WidenedFp8<T>>();
    });
}

}  // namespace keel::kernels::swapped
