// Copies a convolution's windows out of its images. Included once for each target.
#if defined(KEEL_WINDOWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_WINDOWS_INL_H
#undef KEEL_WINDOWS_INL_H
#else
#define KEEL_WINDOWS_INL_H
#endif

#include <algorithm>

#include "Devices/Cpu/Vectors-inl.h"
#include "Kernels/Convolution/Convolution.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

/// Terms of a sum that lie side by side in the image too.
struct Run {
    kernels::SlidingWindow::Tap tap;
    int length;
};

/// Returns the end of the runs that cover the terms from `k` to `end`.
inline const Run* listRuns(const kernels::ConvolutionProblem& problem, int group, int k, int end, Run* runs) {
    for (; k < end; k += runs++->length) {
        const int inPixel = problem.window.channelsFirst ? 1 : problem.groupChannels - k % problem.groupChannels;
        *runs = {problem.tapOf(group, k), std::min(inPixel, end - k)};
    }
    return runs;
}

/// Copies the window at one place, as fp32.
inline HWY_NOINLINE void gatherWindow(const kernels::ConvolutionProblem& problem, int place, const Run* runs,
                                      const Run* end, float* to) {
    const kernels::SlidingWindow window = problem.window;
    const kernels::SlidingWindow::Corner corner = window.cornerAt(place);
    Source{problem.x, problem.type}.visit([&](const auto* x) {
        for (const Run* run = runs; run != end; to += run++->length) {
            const int length = run->length;
            if (!window.reaches(corner, run->tap)) {
                std::fill_n(to, length, 0.0F);
                continue;
            }
            const auto* const from = x + (corner.index + run->tap.index);
            int i = 0;
            for (; i + lanes <= length; i += lanes) storeVector(loadVector(from + i), to + i);
            HWY_UNROLL(1)
            for (; i < length; ++i) to[i] = hwy::ConvertScalarTo<float>(from[i]);
        }
    });
}

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
