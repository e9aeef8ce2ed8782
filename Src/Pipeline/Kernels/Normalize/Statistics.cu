// Each warp takes one task. Its lanes are dealt out to a few groups in turn, and those of a group take its members in
// turn, so that a warp reads neighbouring elements (coalesced) whichever axes are reduced.

#include <algorithm>

#include "Kernels/Cuda/Reduce.cuh"
#include "Pipeline/Kernels/Normalize/Statistics.h"

namespace keel::kernels {
namespace {

constexpr int threads = 128;
constexpr int warps = threads / warpLanes;
constexpr int loadsInFlight = 8;

/// How many groups a warp must take for each of its lanes to have a few items.
std::int64_t groupsToKeepBusy(std::int64_t items, std::int64_t itemsPerLane) {
    return warpLanes / std::clamp<std::int64_t>(items / itemsPerLane, 1, warpLanes);
}

Cut cutForMeasuring(const GroupTable& table) {
    constexpr std::int64_t fewestTerms = 128;
    constexpr std::int64_t partsToFillCard = 4096;
    const std::int64_t groups =
        std::max(std::min<std::int64_t>(table.width(), warpLanes), groupsToKeepBusy(table.members, 2 * loadsInFlight));
    const std::int64_t lanes = warpLanes / groups;
    const std::int64_t terms = roundUp(table.members / (lanes * partsToFillCard), loadsInFlight);
    return {groups, lanes * std::clamp(terms, fewestTerms, mostTerms)};
}

constexpr Cutter cutter{cutForMeasuring, [](std::int64_t parts) { return groupsToKeepBusy(parts, 4); }};

/// A lane's place among those of its group. A few lanes may be left over.
struct Seat {
    int groups;
    int lanes;
    int group;
    int rank;

    __device__ explicit Seat(std::int64_t groupsOfWarp)
        : groups(static_cast<int>(groupsOfWarp)),
          lanes(warpLanes / groups),
          group(laneIndex() % groups),
          rank(laneIndex() / groups) {}

    /// Gives the first lane of each group the moments of them all. The whole warp calls it.
    __device__ Moments gather(Moments moments) const {
        for (int distance = 1; distance < lanes; distance *= 2) {
            const auto further = [&](double value) { return __shfl_down_sync(wholeWarp, value, distance * groups); };
            const Moments other{further(moments.count), further(moments.pivot), further(moments.sum),
                                further(moments.squares)};
            if (rank + distance < lanes) moments.add(other);
        }
        return moments;
    }
};

__device__ std::int64_t taskOfWarp() {
    return std::int64_t{blockIdx.x} * warps + uniformWarpIndex();
}

template <class T>
__device__ Moments measure(const T* group, const StridedAxes& reduced, std::int64_t member, std::int64_t end,
                           int step) {
    using Sum = SumOf<T>;
    const Sum pivot = convertElement<Sum>(group[reduced.offsetOf(member)]);
    Sum sum = 0;
    Sum squares = 0;
    const auto add = [&](T element) {
        const Sum distance = convertElement<Sum>(element) - pivot;
        sum += distance;
        squares += distance * distance;
    };

    int count = 0;
    const auto [run, stride] = reduced.axes[0];
    while (member < end) {
        const std::int64_t endOfRun = reduced.count == 1 ? end : min(end, (member / run + 1) * run);
        const int terms = ceilDiv(static_cast<int>(endOfRun - member), step);
        const T* next = group + reduced.offsetOf(member);
        int term = 0;
        for (; term + loadsInFlight <= terms; term += loadsInFlight) {
            T elements[loadsInFlight];
#pragma unroll
            for (int i = 0; i < loadsInFlight; ++i, next += step * stride) elements[i] = *next;
#pragma unroll
            for (const T element : elements) add(element);
        }
        for (; term < terms; ++term, next += step * stride) add(*next);
        count += terms;
        member += terms * step;
    }
    return {static_cast<double>(count), static_cast<double>(pivot), static_cast<double>(sum),
            static_cast<double>(squares)};
}

template <class T>
__global__ __launch_bounds__(threads) void measureKernel(TaskOwners<MeasuredSample> samples, std::int64_t tasks,
                                                         Moments* partials, const Coefficients coefficients) {
    const std::int64_t number = taskOfWarp();
    if (number >= tasks) return;
    const MeasuredSample& sample = samples.of(number);
    const MeasuringTask task{sample, number};
    const Seat seat{sample.cut.groups};
    const std::int64_t group = task.firstGroup + seat.group;
    const std::int64_t member = task.firstMember + seat.rank;

    Moments moments{};
    if (group < task.endGroup && seat.rank < seat.lanes && member < task.endMember) {
        const T* const first = static_cast<const T*>(sample.data) + sample.table.kept.offsetOf(group);
        moments = measure(first, sample.table.reduced, member, task.endMember, seat.lanes);
    }
    moments = seat.gather(moments);
    if (group < task.endGroup && seat.rank == 0) task.report(sample, group, moments, partials, coefficients);
}

__global__ __launch_bounds__(threads) void addUpKernel(TaskOwners<PartedGroups> owners, std::int64_t tasks,
                                                       const Moments* partials, const Coefficients coefficients) {
    const std::int64_t task = taskOfWarp();
    if (task >= tasks) return;
    const PartedGroups parted = owners.of(task);
    const Seat seat{parted.groupsPerTask};
    const std::int64_t group = (task - parted.firstTask) * seat.groups + seat.group;

    Moments moments{};
    if (group < parted.groups && seat.rank < seat.lanes) {
#pragma unroll 4
        for (std::int64_t part = seat.rank; part < parted.parts; part += seat.lanes) {
            const Moments partial = partials[parted.firstPartial + part * parted.groups + group];
            moments.add(partial);
        }
    }
    moments = seat.gather(moments);
    if (group < parted.groups && seat.rank == 0) coefficients.write(parted.firstGroup + group, moments);
}

}  // namespace

void measureOnGpu(const KernelContext& context, const NormalizeProblem& problem, const Coefficients& coefficients) {
    const StatisticsPlan plan{problem, cutter};
    Moments* const partials = context.scratchpad->allocateGpu<Moments>(plan.partials);
    const auto [samples, parted] = context.scratchpad->toContiguousGpu(plan.samples, plan.parted);

    const CudaQueue queue{context.gpu.stream, context.gpu.multiprocessors};
    launchKernel(queue, withElementOf(problem.input->type(), []<class T>(T) { return &measureKernel<T>; }),
                 {ceilDiv(plan.measuringTasks, warps), threads},
                 TaskOwners<MeasuredSample>{samples, static_cast<int>(plan.samples.size())}, plan.measuringTasks,
                 partials, coefficients);
    launchKernel(queue, addUpKernel, {ceilDiv(plan.addingTasks, warps), threads},
                 TaskOwners<PartedGroups>{parted, static_cast<int>(plan.parted.size())}, plan.addingTasks, partials,
                 coefficients);
}

}  // namespace keel::kernels
