// What attention does to a query or a key before it is used. Included once for each target.
#if defined(KEEL_HEAD_ROTATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_HEAD_ROTATION_INL_H
#undef KEEL_HEAD_ROTATION_INL_H
#else
#define KEEL_HEAD_ROTATION_INL_H
#endif

#include <cmath>
#include <cstdint>
#include <numbers>

#include "Kernels/Attention/Attention.h"
#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

/// The rotary embedding of heads at one position.
class Rotation {
public:
    /// With no frequencies it only copies.
    Rotation(int headSize, std::int32_t position, const std::uint64_t* frequencies, float magnitude = 1)
        : size_(headSize), half_(frequencies != nullptr ? headSize / 2 : 0) {
        forVectors(half_, [&](std::int64_t i, int count) {
            HWY_ALIGN float halfTurns[lanes] = {};
            for (int lane = 0; lane < count; ++lane)
                halfTurns[lane] = kernels::rotaryHalfTurns(position, frequencies[i + lane]);
            Vector sine;
            Vector cosine;
            hn::SinCos(floats, loadVector(halfTurns) * splat(std::numbers::pi_v<float>), sine, cosine);
            storeVector(sine * splat(magnitude), sines_ + i);
            storeVector(cosine * splat(magnitude), cosines_ + i);
        });
    }

    void copy(Source from, Destination to) const {
        if (half_ == 0) return copyElements(from, to, size_);
        forVectors(half_, [&](std::int64_t i, int count) {
            const Vector sine = loadVector(sines_ + i);
            const Vector cosine = loadVector(cosines_ + i);
            const Vector first = from.load(i, count);
            const Vector second = from.load(half_ + i, count);
            to.store(hn::NegMulAdd(second, sine, first * cosine), i, count);
            to.store(hn::MulAdd(first, sine, second * cosine), half_ + i, count);
        });
    }

private:
    int size_;
    int half_;
    float sines_[kernels::maxHeadSize / 2];
    float cosines_[kernels::maxHeadSize / 2];
};

/// The head itself if there is no norm, and otherwise its norm, which is written to `room`.
inline Source normalized(Source head, std::int64_t size, const kernels::HeadNorm& norm, float* room) {
    const Source gain{norm.gain, head.type};
    if (!gain) return head;
    const float squares = sumOver(size, [&](std::int64_t i, int count) {
        const Vector values = head.load(i, count);
        return values * values;
    });
    const Vector scale = splat(1 / std::sqrt(squares / static_cast<float>(size) + norm.epsilon));
    forVectors(size, [&](std::int64_t i, int count) {
        storeVector(head.load(i, count) * scale * (gain.load(i, count) + splat(norm.gainOffset)), room + i);
    });
    return {room, DType::F32};
}

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
