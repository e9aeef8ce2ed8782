#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <vector>

#include "Compute/Scratchpad.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"
#include "Pipeline/Kernels/Resize/Filters.h"
#include "Pipeline/Kernels/Resize/PillowFilters.h"

namespace keel::kernels {

/// The most rows of an image, and the most elements in one of them.
inline constexpr int largestResampledExtent = 1 << 30;

/// Dense images of [frames, rows, columns, channels], which are not empty.
template <class Axis>
struct Resampling {
    const void* from = nullptr;
    void* to = nullptr;
    std::int64_t frames = 1;
    Axis y;
    Axis x;
    int channels = 1;
};

/// Separable resampling: filters down the columns and then along the rows.
///
/// With a ResampledAxis that is in fp32, with no rounding between the two. The types are uint8, int16, uint16 or fp32,
/// and if they differ one is fp32. With a PillowAxis it is in fixed point, and each of the two rounds to uint8.
template <class Axis>
struct ResampleProblem {
    DType fromType = DType::U8;
    DType toType = DType::U8;
    std::span<const Resampling<Axis>> samples;
};

void launch(const CudaQueue& queue, Scratchpad& scratchpad, const ResampleProblem<ResampledAxis>& problem);
void launch(const CudaQueue& queue, Scratchpad& scratchpad, const ResampleProblem<PillowAxis>& problem);
void launch(ThreadPool& threads, Scratchpad& scratchpad, const ResampleProblem<ResampledAxis>& problem);
void launch(ThreadPool& threads, Scratchpad& scratchpad, const ResampleProblem<PillowAxis>& problem);

// What the two devices share.

/// Calls body(T{}) for the T of a type that can be resampled with such weights.
template <std::integral Weight, class Body>
void withPixelOf(DType /*type*/, const Body& body) {
    body(std::uint8_t{});
}

template <std::floating_point Weight, class Body>
void withPixelOf(DType type, const Body& body) {
    // NOLINTBEGIN(bugprone-branch-clone): each passes another type.
    switch (type) {
        case DType::U8: return body(std::uint8_t{});
        case DType::I16: return body(std::int16_t{});
        case DType::U16: return body(std::uint16_t{});
        default: return body(float{});
    }
    // NOLINTEND(bugprone-branch-clone)
}

/// A sample with room for its tables, and its place among the batch's tiles of work.
template <class Axis>
struct TiledResampling : Resampling<Axis> {
    TapTable<typename Axis::Weight> rows;
    TapTable<typename Axis::Weight> columns;
    std::int64_t firstTile = 0;
    std::int64_t endTile = 0;
};

/// A tile is this many rows of one output frame, by this many elements.
template <MemoryKind Kind, class Axis>
std::vector<TiledResampling<Axis>> tile(Scratchpad& scratchpad, std::span<const Resampling<Axis>> samples, int rows,
                                        int elements) {
    using Weight = Axis::Weight;
    const auto tableFor = [&](const Axis& axis) {
        const int taps = axis.taps();
        return TapTable<Weight>{scratchpad.allocate<Kind, int>(axis.extent),
                                scratchpad.allocate<Kind, Weight>(std::int64_t{axis.extent} * taps), taps};
    };
    std::vector<TiledResampling<Axis>> tiled;
    tiled.reserve(samples.size());
    std::int64_t end = 0;
    for (const Resampling<Axis>& sample : samples) {
        const std::int64_t first = end;
        const std::int64_t rowElements = std::int64_t{sample.x.extent} * sample.channels;
        end += sample.frames * ceilDiv(sample.y.extent, rows) * ceilDiv(rowElements, elements);
        tiled.push_back({sample, tableFor(sample.y), tableFor(sample.x), first, end});
    }
    return tiled;
}

}  // namespace keel::kernels
