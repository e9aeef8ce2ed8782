#pragma once

// The instruction sets that CPU code is compiled for: AVX-512, AVX2 and SSE2, or NEON. Highway picks one at run time.
// A SIMD source names itself in HWY_TARGET_INCLUDE, and then includes this header before any other of Highway's.

// Each target adds to the build time, so only a source that asks gets those with fast bf16 dot products.
#ifdef KEEL_WANTS_BF16_TARGETS
#define KEEL_EXTRA_TARGETS (HWY_AVX3_ZEN4 | HWY_NEON_BF16)
#else
#define KEEL_EXTRA_TARGETS 0
#endif

#define HWY_DISABLED_TARGETS \
    (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_EMU128 | HWY_SCALAR | KEEL_EXTRA_TARGETS))

/// Calls the best target's version of a function in keel::cpu::HWY_NAMESPACE. The arguments follow.
#define KEEL_DISPATCH(function)  \
    using namespace ::keel::cpu; \
    HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(function)

#include <hwy/foreach_target.h>  // IWYU pragma: export
