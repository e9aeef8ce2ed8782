#pragma once

#include <hwy/targets.h>

#include <cstdint>

namespace keel::test {

/// Hides some instruction sets while it lives, so that the code for older processors runs too.
struct HiddenTargets {
    explicit HiddenTargets(std::int64_t targets) { hwy::DisableTargets(targets); }
    ~HiddenTargets() { hwy::DisableTargets(0); }
};

inline constexpr std::int64_t fromAvx512 = HWY_AVX3 * 2 - 1;
inline constexpr std::int64_t fromAvx2 = HWY_AVX2 * 2 - 1;

}  // namespace keel::test
