#pragma once

#include "Kernels/Cuda/WarpgroupProduct.cuh"
#include "Kernels/Linear/SwappedFeed.cuh"
#include "Kernels/Linear/WeightFormats.cuh"

// The consumers' loops in SwappedLinear.cu, one for each pair of operands. Each says how many bytes of a weight row,
// and how many panels of x, make a step.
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
__device__ void forEachStage(float (&sums)[N], const Share& share, Cursor at, Step step) {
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

    template <int N>
    __device__ static void multiply(float (&sums)[N], const Share& share, const Cursor& start) {
        forEachStage<panels>(sums, share, start, [&](const SharedMatrix& x, const char* all, auto release) {
            const SharedMatrix weights{reinterpret_cast<const Panel<T, consumerRows>*>(all) + share.consumer()};
            multiplyPanels<T, IsFp8>(sums, weights, x);
            awaitProducts<1>(sums);
            release();
        });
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

/// FP8 weights, widened exactly.
template <class T>
struct WidenedFp8 {
    using Element = T;
    static constexpr int weightBytes = 128;
    static constexpr int panels = 2;
    static constexpr bool widens = true;
    static constexpr bool hasRowScale = true;
    static constexpr bool allowsFp32 = true;
    static constexpr bool roundsInput = false;

    template <int N>
    __device__ static void multiply(float (&sums)[N], const Share& share, const Cursor& start) {
        // The swizzle moves each 16 bytes of a row by the last bits of its index.
        const int own = share.tileRow(0) * weightBytes + fragmentRow() * 16 + fragmentPair() * 2;
        forEachStage<panels>(sums, share, start, [&](const SharedMatrix& x, const char* codes, auto release) {
            const auto widen = [&](int run, int line) {
                const auto pair = [&](int i) {
                    const int swizzled = own ^ (2 * run + i / 2) * 16;
                    return Fp8<T>::widen(
                        *reinterpret_cast<const std::uint16_t*>(codes + swizzled + line * 8 * weightBytes + i % 2 * 8));
                };
                return uint4{pair(0), pair(1), pair(2), pair(3)};
            };
            multiplyWidened<T>(sums, x, widen, release);
        });
    }
};

/// The Int4Groups of a thread's two rows, straight from global memory. The four lanes that share those rows each hold
/// one group, as its offset and its scale in T, and have asked for the one four further on.
template <class T, int PerStep>
class GroupStream {
public:
    __device__ explicit GroupStream(const Share& share) : left_(share.tile.steps * PerStep - fragmentPair()) {
        const QuantizedMatrix layout = share.p.quantized();
#pragma unroll
        for (int line = 0; line < 2; ++line) {
            next_[line] = layout.scales<Int4Group>(share.p.weight) +
                          std::int64_t{share.weightRow(line)} * (share.cut.steps * PerStep) +
                          share.tile.firstStep * PerStep + fragmentPair();
#pragma unroll 1
            for (int i = fragmentPair() * 16; i < left_; i += 64) prefetchToL2(next_[line] + i);
        }
        request();
    }

    /// Call it before each step.
    __device__ void advance() {
        first_ = (first_ + PerStep) & 3;
        if (first_ != 0) return;
#pragma unroll
        for (int line = 0; line < 2; ++line) {
            const Int4Group group{requested_[line]};
            held_[line] = bitsAs<std::uint32_t>(PairOf<T>{Int4<T>::offsetOf(group).x, T{Int4<T>::scaleOf(group)}});
        }
        request();
    }

    __device__ PairOf<T> at(int line, int index) const {
        return bitsAs<PairOf<T>>(__shfl_sync(wholeWarp, held_[line], first_ + index, 4));
    }

private:
    __device__ void request() {
#pragma unroll
        for (int line = 0; line < 2; ++line) {
            if (left_ > 0) requested_[line] = __ldg(&next_[line]->bits);
            next_[line] += 4;
        }
        left_ -= 4;
    }

    const Int4Group* next_[2];
    int left_;
    int first_ = -PerStep;  ///< The lane that holds this step's first group.
    std::uint32_t requested_[2]{};
    std::uint32_t held_[2]{};
};

/// Int4 weights, scaled and rounded to T.
template <class T>
struct WidenedInt4 {
    using Element = T;
    static constexpr int weightBytes = Int4Group::size / 2;
    static constexpr int panels = 2;
    static constexpr bool widens = true;
    static constexpr bool hasRowScale = false;
    static constexpr bool allowsFp32 = false;
    static constexpr bool roundsInput = false;

    template <int N>
    __device__ static void multiply(float (&sums)[N], const Share& share, const Cursor& start) {
        switch (share.p.quantized().groupsPerBlock()) {
            case 1: return multiplyGroups<1>(sums, share, start);
            case 2: return multiplyGroups<2>(sums, share, start);
            default: return multiplyGroups<4>(sums, share, start);
        }
    }

private:
    template <int PerStep, int N>
    __device__ static void multiplyGroups(float (&sums)[N], const Share& share, const Cursor& start) {
        GroupStream<T, PerStep> groups{share};
        const int own = share.tileRow(0) * weightBytes + fragmentPair() * 16;
        forEachStage<panels>(sums, share, start, [&](const SharedMatrix& x, const char* codes, auto release) {
            const uint4 packs[]{*reinterpret_cast<const uint4*>(codes + own),
                                *reinterpret_cast<const uint4*>(codes + own + 8 * weightBytes)};
            groups.advance();
            PairOf<T> terms[2];
            const auto widen = [&](int run, int line) {
                if (run * PerStep % 4 == 0) terms[line] = groups.at(line, run * PerStep / 4);
                const uint4 steps = Int4<T>::unpackWord(wordOf(packs[line], run), {terms[line].x, terms[line].x});
                const auto scaled = [&](std::uint32_t pair) {
                    return bitsAs<std::uint32_t>(
                        __hmul2(bitsAs<PairOf<T>>(pair), PairOf<T>{terms[line].y, terms[line].y}));
                };
                return uint4{scaled(steps.x), scaled(steps.y), scaled(steps.z), scaled(steps.w)};
            };
            multiplyWidened<T>(sums, x, widen, release);
        });
    }
};

}  // namespace keel::kernels::swapped
