#include "Compute/ThreadPool.h"
#include "Pipeline/Kernels/Batch/Tasks.h"
#include "Pipeline/Kernels/Warp/Sampler.h"

namespace keel::kernels {
namespace {

constexpr int rowsInTask = 64;

template <class Sampler>
void warpTile(const WarpRule& rule, const Warping& frame, std::int64_t task) {
    constexpr int rank = Sampler::rank;
    const Sampler sampler{rule, frame};
    const WarpTile tile{frame, task, rowsInTask};
    // Copies, since a store of bytes could change anything that lies behind a reference.
    const bool isLinear = rule.isLinear;
    const int channels = frame.channels;
    const AffineMap map = frame.map;
    for (int row = 0; row < tile.rows; ++row) {
        float place[rank];
        for (int i = 0; i < rank; ++i) place[i] = startOfStretch<rank>(frame, i, tile.firstRow + row, tile.stretch);
        auto* pixel = static_cast<typename Sampler::Output*>(frame.to) + tile.offsetOf(frame, row);
        for (int x = 0; x < tile.width; ++x, pixel += channels) {
            isLinear ? sampler.linear(place, pixel) : sampler.nearest(place, pixel);
            for (int i = 0; i < rank; ++i) place[i] += map.linear[i][0];
        }
    }
}

}  // namespace

void launch(ThreadPool& threads, const WarpRule& rule, std::span<Warping> frames) {
    void (*kernel)(const WarpRule&, const Warping&, std::int64_t) = nullptr;
    withSamplerOf(rule, [&]<class Sampler>() { kernel = warpTile<Sampler>; });
    const TaskOwners<Warping> owners{frames.data(), static_cast<int>(frames.size())};
    threads.forEach(assignTasks(frames, rowsInTask),
                    [&](std::int64_t task, int) { kernel(rule, owners.of(task), task); });
}

}  // namespace keel::kernels
