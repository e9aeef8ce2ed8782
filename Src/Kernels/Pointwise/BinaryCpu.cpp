#include <algorithm>
#include <cmath>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/Pointwise/Binary.h"
#include "Kernels/Walk.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Pointwise/BinaryCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Pointwise/Stretch-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// Each run is written as whole vectors, so the last may overhang.
using Staged = float[stretch + lanes];

/// An operand as the result sees it.
class Broadcast {
public:
    Broadcast(const BinaryProblem& problem, const BinaryProblem::Operand& operand)
        : data_{operand.data, problem.type},
          number_(operand.number),
          walk_(Walk<1>::over(problem.shape, {stridesOf(operand.shape, problem.shape.rank())})) {}

    /// Its elements for a stretch of the result.
    const float* read(std::int64_t first, int count, Staged& staged) const {
        const float* found = staged;
        float* to = staged;
        walk_.forEachRun(first, first + count, [&](const Offsets<1>& at, std::int64_t run) {
            const auto length = static_cast<int>(run);
            if (walk_.last().strides[0] == 0) {
                const Vector repeated = splat(data_ ? data_[at[0]] : number_);
                for (int i = 0; i < length; i += lanes) storeVector(repeated, to + i);
            } else if (needsNoStaging(data_.type, length)) {
                found = data_.as<float>() + at[0];
            } else {
                widenStretch(data_ + at[0], length, to);
            }
            to += length;
        });
        if (found == staged) storeVector(splat(0), to);
        return found;
    }

private:
    Source data_;
    float number_;
    Walk<1> walk_;
};

HWY_INLINE Vector oneIf(hn::Mask<Floats> holds) {
    return hn::IfThenElseZero(holds, splat(1));
}

void apply(Binary function, const float* left, const float* right, int count, float* to) {
    const auto each = [=](auto of) {
        for (int i = 0; i < count; i += lanes) storeVector(of(loadVector(left + i), loadVector(right + i)), to + i);
    };
    switch (function) {
        case Binary::Add: return each([](Vector a, Vector b) { return a + b; });
        case Binary::Subtract: return each([](Vector a, Vector b) { return a - b; });
        case Binary::Multiply: return each([](Vector a, Vector b) { return a * b; });
        case Binary::Divide: return each([](Vector a, Vector b) { return a / b; });
        case Binary::Power:
            for (int i = 0; i < roundUp(count, lanes); ++i) to[i] = std::pow(left[i], right[i]);
            return;
        case Binary::Min:
            return each([](Vector a, Vector b) { return hn::IfThenElse(hn::Or(a < b, hn::IsNaN(a)), a, b); });
        case Binary::Max:
            return each([](Vector a, Vector b) { return hn::IfThenElse(hn::Or(a > b, hn::IsNaN(a)), a, b); });
        case Binary::Equal: return each([](Vector a, Vector b) { return oneIf(a == b); });
        case Binary::NotEqual: return each([](Vector a, Vector b) { return oneIf(hn::Not(a == b)); });
        case Binary::Less: return each([](Vector a, Vector b) { return oneIf(a < b); });
        case Binary::LessOrEqual: return each([](Vector a, Vector b) { return oneIf(a <= b); });
        case Binary::Greater: return each([](Vector a, Vector b) { return oneIf(a > b); });
        case Binary::GreaterOrEqual: return each([](Vector a, Vector b) { return oneIf(a >= b); });
    }
}

void select(const float* condition, const float* a, const float* b, int count, float* to) {
    for (int i = 0; i < count; i += lanes) {
        storeVector(hn::IfThenElse(loadVector(condition + i) == splat(0), loadVector(b + i), loadVector(a + i)),
                    to + i);
    }
}

void binary(ThreadPool& threads, const BinaryProblem& problem) {
    const Broadcast a{problem, problem.a};
    const Broadcast b{problem, problem.b};
    const Broadcast condition{problem, problem.condition};
    forStretches(threads, problem.shape.elements(), [&](std::int64_t first, int count) {
        HWY_ALIGN Staged staged[3];
        const Destination y = Destination{problem.y, problem.type} + first;
        float* const to = needsNoStaging(problem.type, count) ? y.as<float>() : staged[0];
        const float* const left = a.read(first, count, staged[0]);
        const float* const right = b.read(first, count, staged[1]);
        if (problem.function) {
            apply(*problem.function, left, right, count, to);
        } else {
            select(condition.read(first, count, staged[2]), left, right, count, to);
        }
        if (to == staged[0]) roundStretch(to, count, y);
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const BinaryProblem& problem) {
    KEEL_DISPATCH(binary)(threads, problem);
}
#endif
