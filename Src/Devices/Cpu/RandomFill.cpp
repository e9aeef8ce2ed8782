#include "Devices/Cpu/RandomFill.h"

#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Devices/Cpu/RandomFill.cpp"
#include "Devices/Cpu/Targets.h"
#include "Devices/Cpu/Vectors-inl.h"

#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

Vector draw(Distribution distribution, std::uint64_t position) {
    // Two independent fractions in [0, 1) for each lane, with the 24 bits that a float holds.
    HWY_ALIGN float first[lanes];
    HWY_ALIGN float second[lanes];
    for (int lane = 0; lane < lanes; ++lane) {
        const std::uint64_t bits = randomBitsAt(position + lane);
        first[lane] = static_cast<float>(static_cast<std::int32_t>(bits >> 40)) * 0x1p-24F;
        second[lane] = static_cast<float>(static_cast<std::int32_t>(bits & 0xffffff)) * 0x1p-24F;
    }
    if (distribution == Distribution::Uniform) return loadVector(first);

    // The Box-Muller transform.
    const Vector radius = hn::Sqrt(splat(-2) * hn::Log(floats, splat(1) - loadVector(first)));
    return radius * hn::Cos(floats, splat(2 * std::numbers::pi_v<float>) * loadVector(second));
}

void fillRandom(ThreadPool& threads, const RandomFill& fill) {
    constexpr std::int64_t grain = 4096;
    threads.forRanges(fill.tensor.shape.elements(), grain, [&](std::int64_t begin, std::int64_t end) {
        const Destination to = Destination{fill.tensor.data, fill.tensor.type} + begin;
        forVectors(end - begin, [&](std::int64_t i, int count) {
            const Vector standard = draw(fill.distribution, fill.start + begin + i);
            to.store(hn::MulAdd(standard, splat(fill.scale), splat(fill.offset)), i, count);
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::cpu::fillRandom(ThreadPool& threads, const RandomFill& fill) {
    KEEL_DISPATCH(fillRandom)(threads, fill);
}
#endif
