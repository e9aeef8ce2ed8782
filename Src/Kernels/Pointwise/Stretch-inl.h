// Pointwise kernels go a stretch at a time: they widen it to fp32 in the L1 cache, compute, and round it. So each
// function and each type has one loop, and there is none for each pair. Included once for each target.
#if defined(KEEL_STRETCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_STRETCH_INL_H
#undef KEEL_STRETCH_INL_H
#else
#define KEEL_STRETCH_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

inline constexpr int stretch = 256;

/// Calls body(first, count) for each stretch. Only the last may be short.
template <class Body>
void forStretches(ThreadPool& threads, std::int64_t elements, const Body& body) {
    threads.forRows(ceilDiv(elements, stretch), stretch, [&](std::int64_t index) {
        body(index * stretch, static_cast<int>(std::min<std::int64_t>(stretch, elements - index * stretch)));
    });
}

/// Whether whole vectors of fp32 can be read or written where they lie.
HWY_INLINE bool needsNoStaging(DType type, int count) {
    return type == DType::F32 && count == stretch;
}

/// It writes whole vectors.
inline HWY_NOINLINE void widenStretch(Source from, int count, float* to) {
    const int whole = count / lanes * lanes;
    from.visit([&](const auto* elements) {
        for (int i = 0; i < whole; i += lanes) storeVector(loadVector(elements + i), to + i);
    });
    if (whole < count) storeVector(from.load(whole, count - whole), to + whole);
}

/// It reads whole vectors.
inline HWY_NOINLINE void roundStretch(const float* from, int count, Destination to) {
    const int whole = count / lanes * lanes;
    to.visit([&](auto* elements) {
        for (int i = 0; i < whole; i += lanes) storeVector(loadVector(from + i), elements + i);
    });
    if (whole < count) to.store(loadVector(from + whole), whole, count - whole);
}

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
