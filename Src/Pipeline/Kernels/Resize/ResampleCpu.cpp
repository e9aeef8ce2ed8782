#include <algorithm>
#include <array>
#include <vector>

#include "Compute/ThreadPool.h"
#include "Pipeline/Kernels/Resize/Resample.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Pipeline/Kernels/Resize/ResampleCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

constexpr std::size_t cacheLine = 64;
constexpr int tileRows = 16;
/// Rows that are filtered along together, to share their columns' taps and to keep several sums in flight.
constexpr int groupRows = 4;

/// A thread's rows. Each has a vector to spare at its end.
template <class Weight>
struct Lines {
    Weight* data;
    std::int64_t stride;

    Weight* operator[](int row) const { return data + row * stride; }
};

template <class Tag, class T>
HWY_INLINE hn::Vec<Tag> loadPixels(Tag tag, const T* from) {
    if constexpr (std::is_same_v<T, float>) {
        return hn::LoadU(tag, from);
    } else if constexpr (std::is_integral_v<hn::TFromD<Tag>>) {
        return hn::PromoteTo(tag, hn::LoadU(hn::Rebind<T, Tag>{}, from));
    } else {
        return hn::ConvertTo(tag, hn::PromoteTo(hn::RebindToSigned<Tag>{}, hn::LoadU(hn::Rebind<T, Tag>{}, from)));
    }
}

/// What a pass makes of weighted sums.
template <class Tag>
HWY_INLINE hn::Vec<Tag> finished(Tag tag, hn::Vec<Tag> sums) {
    if constexpr (std::is_integral_v<hn::TFromD<Tag>>) {
        constexpr int bits = PillowAxis::fractionBits;
        const auto rounded = hn::ShiftRight<bits>(sums + hn::Set(tag, 1 << (bits - 1)));
        return hn::Clamp(rounded, hn::Zero(tag), hn::Set(tag, UINT8_MAX));
    } else {
        return sums;
    }
}

/// Halves round away from zero, and the result saturates.
template <class Tag, class T>
HWY_INLINE void storePixels(Tag tag, hn::Vec<Tag> values, T* to) {
    constexpr hn::Rebind<T, Tag> narrow;
    if constexpr (std::is_same_v<T, float>) {
        hn::StoreU(values, tag, to);
    } else if constexpr (std::is_integral_v<hn::TFromD<Tag>>) {
        hn::StoreU(hn::DemoteTo(narrow, values), narrow, to);
    } else {
        const auto nudge = hn::Set(tag, 0x1.fffffep-2F);
        const auto nudged = values + (std::is_signed_v<T> ? hn::CopySignToAbs(nudge, values) : nudge);
        hn::StoreU(hn::DemoteTo(narrow, hn::ConvertInRangeTo(hn::RebindToSigned<Tag>{}, nudged)), narrow, to);
    }
}

/// Calls body(tag, index) to cover `count` elements with whole vectors. The last may overlap the one before it.
template <class Weight, class Body>
HWY_INLINE void coverWithVectors(int begin, int count, const Body& body) {
    if (count < lanes) {
        for (int i = begin; i < count; ++i) body(hn::CappedTag<Weight, 1>{}, i);
    } else {
        for (int i = begin; i < count; i += lanes) body(hn::ScalableTag<Weight>{}, std::min(i, count - lanes));
    }
}

template <int Vectors, class Tag, class T, class Weight>
HWY_INLINE void sumDown(Tag tag, const T* from, std::int64_t stride, const Weight* weights, int taps, Weight* to) {
    constexpr int width = hn::MaxLanes(Tag{});
    hn::Vec<Tag> sums[Vectors];
    for (auto& sum : sums) sum = hn::Zero(tag);
    for (int tap = 0; tap < taps; ++tap, from += stride) {
        const auto weight = hn::Set(tag, weights[tap]);
        for (int v = 0; v < Vectors; ++v) sums[v] = hn::MulAdd(weight, loadPixels(tag, from + v * width), sums[v]);
    }
    for (int v = 0; v < Vectors; ++v) hn::StoreU(finished(tag, sums[v]), tag, to + v * width);
}

template <class T, class Weight>
void filterDown(const T* from, std::int64_t stride, const Weight* weights, int taps, int count, Weight* to) {
    constexpr int vectors = 8;
    int done = 0;
    for (; done + vectors * lanes <= count; done += vectors * lanes) {
        sumDown<vectors>(hn::ScalableTag<Weight>{}, from + done, stride, weights, taps, to + done);
    }
    coverWithVectors<Weight>(done, count,
                             [&](auto tag, int i) { sumDown<1>(tag, from + i, stride, weights, taps, to + i); });
}

/// A pixel's channels are a vector's lanes. Those to spare spill into the next pixel, which is written later.
template <int FixedTaps, class Axis, class Weight = Axis::Weight>
void filterAlong(const TiledResampling<Axis>& sample, int leftmost, Lines<Weight> from, Lines<Weight> to) {
    constexpr hn::CappedTag<Weight, 4> tag;
    constexpr int width = hn::MaxLanes(tag);
    const int taps = FixedTaps > 0 ? FixedTaps : sample.columns.taps;
    const int* const begin = sample.columns.first;
    const int* const end = begin + sample.x.extent;
    const std::int64_t channels = sample.channels;

    for (std::int64_t channel = roundUp(channels, width) - width; channel >= 0; channel -= width) {
        const Weight* weight = sample.columns.weights;
        std::int64_t out = channel;
        for (const int* first = begin; first != end; ++first, out += channels) {
            std::int64_t in = (*first - leftmost) * channels + channel;
            hn::Vec<decltype(tag)> sums[groupRows];
            for (auto& sum : sums) sum = hn::Zero(tag);
            for (int tap = 0; tap < taps; ++tap, in += channels) {
                const auto factor = hn::Set(tag, *weight++);
                for (int row = 0; row < groupRows; ++row) {
                    sums[row] = hn::MulAdd(factor, hn::LoadU(tag, from[row] + in), sums[row]);
                }
            }
            for (int row = 0; row < groupRows; ++row) hn::StoreU(sums[row], tag, to[row] + out);
        }
    }
}

template <class Weight, class T>
void storeRow(const Weight* from, int count, T* to) {
    coverWithVectors<Weight>(
        0, count, [&](auto tag, int i) { storePixels(tag, finished(tag, hn::LoadU(tag, from + i)), to + i); });
}

template <class Axis, class Weight>
void resampleTile(const ResampleProblem<Axis>& problem, const TiledResampling<Axis>& sample, std::int64_t tile,
                  Lines<Weight> between, Lines<Weight> done) {
    const int tilesDown = ceilDiv(sample.y.extent, tileRows);
    const std::int64_t frame = tile / tilesDown;
    const int top = static_cast<int>(tile % tilesDown) * tileRows;
    const int bottom = std::min(top + tileRows, sample.y.extent);

    const auto [leftmost, rightmost] = std::minmax(sample.columns.first[0], sample.columns.first[sample.x.extent - 1]);
    const int needed = (rightmost + sample.columns.taps - leftmost) * sample.channels;
    const int sourceWidth = sample.x.sourceExtent * sample.channels;
    const int width = sample.x.extent * sample.channels;
    constexpr std::array unrolled{filterAlong<1, Axis>, filterAlong<2, Axis>, filterAlong<3, Axis>,
                                  filterAlong<4, Axis>};
    const auto along =
        sample.columns.taps <= std::ssize(unrolled) ? unrolled[sample.columns.taps - 1] : filterAlong<0, Axis>;

    for (int y = top; y < bottom; y += groupRows) {
        const int rows = std::min(groupRows, bottom - y);
        withPixelOf<Weight>(problem.fromType, [&]<class T>(T) {
            const T* const from = static_cast<const T*>(sample.from) + leftmost * sample.channels;
            const auto [first, weights, taps] = sample.rows;
            for (int row = 0; row < rows; ++row) {
                filterDown(from + (frame * sample.y.sourceExtent + first[y + row]) * sourceWidth, sourceWidth,
                           weights + std::int64_t{y + row} * taps, taps, needed, between[row]);
            }
        });
        along(sample, leftmost, between, done);
        withPixelOf<Weight>(problem.toType, [&]<class T>(T) {
            T* const to = static_cast<T*>(sample.to) + (frame * sample.y.extent + y) * width;
            for (int row = 0; row < rows; ++row) storeRow(done[row], width, to + std::int64_t{row} * width);
        });
    }
}

template <class Axis>
void resample(ThreadPool& threads, Scratchpad& scratchpad, const ResampleProblem<Axis>& problem) {
    using Weight = Axis::Weight;
    if (problem.samples.empty()) return;
    const auto samples = tile<MemoryKind::Host>(scratchpad, problem.samples, tileRows, largestResampledExtent);
    threads.forEach(std::ssize(samples), [&](std::int64_t i, int) {
        tabulate(samples[i].y, samples[i].rows, 0, 1);
        tabulate(samples[i].x, samples[i].columns, 0, 1);
    });

    std::int64_t widest = 0;
    for (const Resampling<Axis>& sample : samples) {
        widest = std::max(widest, std::int64_t{std::max(sample.x.sourceExtent, sample.x.extent)} * sample.channels);
    }
    const std::int64_t stride = roundUp(widest + lanes, cacheLine / sizeof(Weight));
    const std::int64_t group = groupRows * stride;
    Weight* const lines = scratchpad.allocateHost<Weight>(2 * group * threads.size(), cacheLine);
    // Spare lanes and rows are computed on too, and subnormal rubbish there would be slow.
    std::vector<char> isCleared(threads.size());

    threads.forEach(samples.back().endTile, [&](std::int64_t index, int thread) {
        Weight* const own = lines + 2 * group * thread;
        if (isCleared[thread] == 0) {
            std::fill_n(own, group, Weight{});
            isCleared[thread] = 1;
        }
        const auto& sample = *std::ranges::upper_bound(samples, index, {}, &TiledResampling<Axis>::endTile);
        resampleTile<Axis, Weight>(problem, sample, index - sample.firstTile, {own, stride}, {own + group, stride});
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, Scratchpad& scratchpad, const ResampleProblem<ResampledAxis>& problem) {
    KEEL_DISPATCH(resample<ResampledAxis>)(threads, scratchpad, problem);
}

void keel::kernels::launch(ThreadPool& threads, Scratchpad& scratchpad, const ResampleProblem<PillowAxis>& problem) {
    KEEL_DISPATCH(resample<PillowAxis>)(threads, scratchpad, problem);
}
#endif
