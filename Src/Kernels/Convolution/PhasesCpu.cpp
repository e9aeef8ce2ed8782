#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/Convolution/Phases.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Convolution/PhasesCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

void placePixel(const InterleaveProblem& problem, std::int64_t number) {
    const SlidingWindow& window = problem.phases.window;
    const SlidingWindow::Pixel pixel = window.pixelAt(static_cast<unsigned>(number));
    const std::int64_t from = problem.phases.indexOf(pixel);
    const Source part = Source{from < 0 ? nullptr : problem.parts, problem.type} + from;
    const Source addend = Source{problem.addend, problem.type} + window.indexOf(pixel);
    const Destination y = Destination{problem.y, problem.type} + window.indexOf(pixel);
    const auto place = [&](std::int64_t channel, int count) {
        const std::int64_t to = channel * window.channelStride();
        Vector sum = part ? part.load(channel, count) : splat(0);
        if (addend) sum += addend.load(to, count);
        y.store(sum, to, count);
    };
    if (!window.channelsFirst) return forVectors(window.channels, place);
    for (int channel = 0; channel < window.channels; ++channel) place(channel, 1);
}

void interleave(ThreadPool& threads, const InterleaveProblem& problem) {
    const SlidingWindow& window = problem.phases.window;
    threads.forRows(window.pixels(), window.channels, [&](std::int64_t number) { placePixel(problem, number); });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const InterleaveProblem& problem) {
    KEEL_DISPATCH(interleave)(threads, problem);
}
#endif
