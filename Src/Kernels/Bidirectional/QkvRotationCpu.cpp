#include <algorithm>
#include <cmath>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/Bidirectional/QkvRotation.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Bidirectional/QkvRotationCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/HeadRotation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

void rotateQkv(ThreadPool& threads, const kernels::QkvRotationProblem& p) {
    threads.forRows(p.rows, p.headsInY() * p.headSize, [&](std::int64_t row) {
        const Rotation rotation{p.rotation, p.headSize, p.positions[row], p.isLong(row)};
        float room[kernels::maxHeadSize];
        for (int head = 0; head < p.headsInRow(); ++head) {
            const Source from =
                normalized(Source{p.qkv, p.type} + p.qkvIndex(row, head), p.headSize, p.normOf(head), room);
            for (std::int64_t copy = 0; copy < p.copiesOf(head); ++copy) {
                const Destination to = Destination{p.y, p.type} + (p.yIndex(row, head) + copy * p.headSize);
                p.isValue(head) ? copyElements(from, to, p.headSize) : rotation.copy(from, to, head < p.heads);
            }
        }
    });
}

/// Turns the gradient of a head's norm into that of the head, and adds to that of the gain, if there is one.
void throughNorm(float* gradient, Source head, int size, const kernels::HeadNorm& norm, float* dGain) {
    if (std::all_of(gradient, gradient + size, [](float value) { return value == 0; })) return;
    const Source given{gradient, DType::F32};
    const auto beforeGain = [&](std::int64_t i, int count) {
        return given.load(i, count) * gainsOf(norm, head.type, i, count);
    };
    const auto meanWithHead = [&](const auto& factor) {
        return sumOver(size, [&](std::int64_t i, int count) { return factor(i, count) * head.load(i, count); }) /
               static_cast<float>(size);
    };
    const float scale =
        1 / std::sqrt(meanWithHead([&](std::int64_t i, int count) { return head.load(i, count); }) + norm.epsilon);
    const Vector along = splat(meanWithHead(beforeGain) * scale * scale);
    forVectors(size, [&](std::int64_t i, int count) {
        const Vector x = head.load(i, count);
        if (const Destination sums{dGain, DType::F32}; sums)
            sums.store(hn::MulAdd(given.load(i, count), x * splat(scale), sums.load(i, count)), i, count);
        storeVector(hn::NegMulAdd(x, along, beforeGain(i, count)) * splat(scale), gradient + i);
    });
}

void differentiateRow(const kernels::QkvRotationGradientProblem& p, std::int64_t row, float* dQueryGain,
                      float* dKeyGain) {
    const kernels::QkvRotationProblem& f = p.forward;
    Rotation rotation{f.rotation, f.headSize, f.positions[row], f.isLong(row)};
    rotation.reverse();
    float gradient[kernels::maxHeadSize];
    for (int head = 0; head < f.headsInRow(); ++head) {
        const Source dy = Source{p.dy, f.type} + f.yIndex(row, head);
        forVectors(f.headSize, [&](std::int64_t i, int count) {
            Vector sum = dy.load(i, count);
            for (std::int64_t copy = 1; copy < f.copiesOf(head); ++copy) sum += dy.load(copy * f.headSize + i, count);
            storeVector(sum, gradient + i);
        });
        if (!f.isValue(head)) rotation.copy({gradient, DType::F32}, {gradient, DType::F32}, head < f.heads);
        if (const kernels::HeadNorm norm = f.normOf(head); norm.applies()) {
            throughNorm(gradient, Source{f.qkv, f.type} + f.qkvIndex(row, head), f.headSize, norm,
                        head < f.heads    ? dQueryGain
                        : f.isValue(head) ? nullptr
                                          : dKeyGain);
        }
        copyElements({gradient, DType::F32}, Destination{p.dqkv, f.type} + f.qkvIndex(row, head), f.headSize);
    }
}

void rotateQkvGradient(ThreadPool& threads, const kernels::QkvRotationGradientProblem& p) {
    const kernels::QkvRotationProblem& f = p.forward;
    if (p.gainShares == 0) {
        return threads.forRows(f.rows, f.headsInY() * f.headSize,
                               [&](std::int64_t row) { differentiateRow(p, row, nullptr, nullptr); });
    }
    threads.forEach(p.gainShares, [&](std::int64_t share, int) {
        float* const dQueryGain = p.dQueryGain + share * f.headSize;
        float* const dKeyGain = p.dKeyGain + share * f.headSize;
        std::fill_n(dQueryGain, f.headSize, 0.0F);
        std::fill_n(dKeyGain, f.headSize, 0.0F);
        for (std::int64_t row = share; row < f.rows; row += p.gainShares)
            differentiateRow(p, row, dQueryGain, dKeyGain);
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const QkvRotationProblem& problem) {
    KEEL_DISPATCH(rotateQkv)(threads, problem);
}

void keel::kernels::launch(ThreadPool& threads, const QkvRotationGradientProblem& problem) {
    KEEL_DISPATCH(rotateQkvGradient)(threads, problem);
}
#endif
