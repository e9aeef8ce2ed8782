#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "Compute/ThreadPool.h"
#include "Kernels/Reduce/Reduce.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Reduce/ReduceCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// Columns whose running results stay in the L1 cache.
constexpr int stripWidth = 2048;

float maximumOf(Source row, std::int64_t length, float sign) {
    Vector largest = splat(-infinity);
    auto hasNan = hn::MaskFalse(floats);
    forVectors(length, [&](std::int64_t i, int count) {
        const Vector values = firstOr(row.load(i, count) * splat(sign), count, -infinity);
        largest = hn::Max(largest, values);
        hasNan = hn::Or(hasNan, hn::IsNaN(values));
    });
    return hn::AllFalse(floats, hasNan) ? hn::ReduceMax(floats, largest) : std::numeric_limits<float>::quiet_NaN();
}

HWY_INLINE void finish(const ReduceProblem& problem, Vector results, std::int64_t index, int count) {
    Destination{problem.y, problem.outputType}.store(results * splat(problem.sign()) / splat(problem.divisor), index,
                                                     count);
}

/// Folds `width` elements into as many results, which have room for whole vectors. The others keep their values.
template <bool sums>
HWY_INLINE void foldInto(float* results, Source from, std::int64_t width, float sign) {
    forVectors(width, [&](std::int64_t i, int count) {
        const Vector old = loadVector(results + i);
        if constexpr (sums) {
            storeVector(old + from.load(i, count), results + i);
        } else {
            const Vector values = firstOr(from.load(i, count) * splat(sign), count, -infinity);
            storeVector(hn::IfThenElse(hn::Or(old > values, hn::IsNaN(old)), old, values), results + i);
        }
    });
}

template <bool sums>
void reduceStrip(const ReduceProblem& problem, Source x, std::int64_t length, int width, std::int64_t output) {
    // Narrow rows go several at a time, side by side, so that they fill whole vectors.
    const int together = problem.inner < 4 * std::int64_t{lanes} && length >= 4 * std::int64_t{lanes} ? lanes : 1;
    HWY_ALIGN float results[stripWidth];
    std::fill_n(results, roundUp(together * width, lanes), sums ? 0 : -infinity);
    for (std::int64_t row = 0; row < length; row += together) {
        foldInto<sums>(results, x + row * problem.inner, std::min<std::int64_t>(together, length - row) * width,
                       problem.sign());
    }
    for (std::int64_t i = 1; i < together; ++i) foldInto<sums>(results, {results + i * width, DType::F32}, width, 1);
    forVectors(width, [&](std::int64_t i, int count) { finish(problem, loadVector(results + i), output + i, count); });
}

void reduce(ThreadPool& threads, const ReduceProblem& problem) {
    const std::int64_t splitLength = problem.splitLength();
    const std::int64_t strips = ceilDiv(problem.inner, stripWidth);
    const std::int64_t taskElements = splitLength * std::min<std::int64_t>(problem.inner, stripWidth);
    threads.forRows(problem.outer * problem.splits * strips, taskElements, [&](std::int64_t task) {
        const std::int64_t split = task / strips;
        const std::int64_t column = task % strips * stripWidth;
        const std::int64_t first = std::min(split % problem.splits * splitLength, problem.length);
        const std::int64_t length = std::min(splitLength, problem.length - first);
        const Source x = Source{problem.x, problem.type} +
                         ((split / problem.splits * problem.length + first) * problem.inner + column);
        if (problem.inner == 1) {
            const float result = problem.sums()
                                     ? sumOver(length, [&](std::int64_t i, int count) { return x.load(i, count); })
                                     : maximumOf(x, length, problem.sign());
            return finish(problem, splat(result), split, 1);
        }
        const auto width = static_cast<int>(std::min<std::int64_t>(stripWidth, problem.inner - column));
        (problem.sums() ? reduceStrip<true> : reduceStrip<false>)(problem, x, length, width,
                                                                  split * problem.inner + column);
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const ReduceProblem& problem) {
    KEEL_DISPATCH(reduce)(threads, problem);
}
#endif
