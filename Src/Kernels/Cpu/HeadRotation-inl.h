// What attention does to a head before it is used. Included once for each target.
#if defined(KEEL_HEAD_ROTATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_HEAD_ROTATION_INL_H
#undef KEEL_HEAD_ROTATION_INL_H
#else
#define KEEL_HEAD_ROTATION_INL_H
#endif

#include <cmath>
#include <cstdint>
#include <numbers>

#include "Kernels/Attention/Heads.h"
#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

/// The rotary embedding of heads at one position.
class Rotation {
public:
    /// With no pairs it only copies.
    Rotation(const kernels::HeadRotation& rotation, int headSize, std::int32_t position, bool isLong = false)
        : size_(headSize), pairs_(rotation.pairs), queryFactor_(rotation.queryFactor(position)) {
        forVectors(pairs_, [&](std::int64_t i, int count) {
            HWY_ALIGN float halfTurns[lanes] = {};
            for (int lane = 0; lane < count; ++lane)
                halfTurns[lane] = rotation.halfTurns(static_cast<int>(i) + lane, position, isLong);
            Vector sine;
            Vector cosine;
            hn::SinCos(floats, loadVector(halfTurns) * splat(std::numbers::pi_v<float>), sine, cosine);
            storeVector(sine * splat(rotation.magnitude), sines_ + i);
            storeVector(cosine * splat(rotation.magnitude), cosines_ + i);
        });
    }

    /// Makes it the transpose of what it was, as a gradient needs.
    void reverse() {
        forVectors(pairs_, [&](std::int64_t i, int) { storeVector(hn::Neg(loadVector(sines_ + i)), sines_ + i); });
    }

    void copy(Source from, Destination to, bool isQuery = false) const {
        const Vector factor = splat(isQuery ? queryFactor_ : 1);
        forVectors(pairs_, [&](std::int64_t i, int count) {
            const Vector sine = loadVector(sines_ + i) * factor;
            const Vector cosine = loadVector(cosines_ + i) * factor;
            const Vector first = from.load(i, count);
            const Vector second = from.load(pairs_ + i, count);
            to.store(hn::NegMulAdd(second, sine, first * cosine), i, count);
            to.store(hn::MulAdd(first, sine, second * cosine), pairs_ + i, count);
        });
        const std::int64_t turned = 2 * std::int64_t{pairs_};
        forVectors(size_ - turned, [&](std::int64_t i, int count) {
            to.store(from.load(turned + i, count) * factor, turned + i, count);
        });
    }

private:
    int size_;
    int pairs_;
    float queryFactor_;
    float sines_[kernels::maxHeadSize / 2];
    float cosines_[kernels::maxHeadSize / 2];
};

HWY_INLINE Vector gainsOf(const kernels::HeadNorm& norm, DType type, std::int64_t i, int count) {
    const Source gain{norm.gain, type};
    return gain ? gain.load(i, count) + splat(norm.gainOffset) : splat(norm.gainOffset);
}

/// The head itself if there is no norm, and otherwise its norm, which is written to `room`.
inline Source normalized(Source head, std::int64_t size, const kernels::HeadNorm& norm, float* room) {
    if (!norm.applies()) return head;
    const float squares = sumOver(size, [&](std::int64_t i, int count) {
        const Vector values = head.load(i, count);
        return values * values;
    });
    const Vector scale = splat(1 / std::sqrt(squares / static_cast<float>(size) + norm.epsilon));
    forVectors(size, [&](std::int64_t i, int count) {
        storeVector(head.load(i, count) * scale * gainsOf(norm, head.type, i, count), room + i);
    });
    return {room, DType::F32};
}

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
