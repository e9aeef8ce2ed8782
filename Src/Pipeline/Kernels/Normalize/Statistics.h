#pragma once

#include <cstdint>
#include <vector>

#include "Pipeline/Kernels/Batch/Tasks.h"
#include "Pipeline/Kernels/Normalize/Moments.h"

// A sample is seen as a table of groups and their members. The members are cut into parts, and a task measures one part
// of a few neighbouring groups. Where a group has several parts, a second pass adds them up. The cuts depend on shapes
// alone, so results repeat.
namespace keel::kernels {

/// The reduced axes of a sample or the others, from the innermost, with neighbours taken as one. There is at least one.
struct StridedAxes {
    struct Axis {
        std::int64_t extent;
        std::int64_t stride;
    };

    Axis axes[TensorShape::maxRank / 2];
    int count;

    KEEL_HOST_DEVICE std::int64_t offsetOf(std::int64_t index) const {
        std::int64_t offset = 0;
        for (int i = 0; i + 1 < count; ++i) {
            const std::int64_t outer = index / axes[i].extent;
            offset += (index - outer * axes[i].extent) * axes[i].stride;
            index = outer;
        }
        return offset + index * axes[count - 1].stride;
    }
};

struct GroupTable {
    StridedAxes kept;
    StridedAxes reduced;
    std::int64_t groups;
    std::int64_t members;

    GroupTable(const TensorShape& shape, AxisSet reducedAxes);

    /// How many groups lie side by side in memory.
    KEEL_HOST_DEVICE std::int64_t width() const { return kept.axes[0].stride == 1 ? kept.axes[0].extent : 1; }
};

struct Cut {
    std::int64_t groups;
    std::int64_t members;
};

/// How a device cuts the work into tasks.
struct Cutter {
    Cut (*measuring)(const GroupTable& table);
    std::int64_t (*groupsToAddUp)(std::int64_t parts);
};

struct MeasuredSample {
    std::int64_t firstTask;
    const void* data;
    GroupTable table;
    Cut cut;
    std::int64_t firstGroup;
    std::int64_t firstPartial;  ///< Of its moments, by part and then by group. -1 if no second pass is needed.
};

/// Groups whose parts have to be added up: those of a sample, or of the whole batch.
struct PartedGroups {
    std::int64_t firstTask;
    std::int64_t firstGroup;
    std::int64_t firstPartial;
    std::int64_t groups;
    std::int64_t parts;
    std::int64_t groupsPerTask;
};

struct StatisticsPlan {
    StatisticsPlan(const NormalizeProblem& problem, const Cutter& cutter);

    std::vector<MeasuredSample> samples;
    std::vector<PartedGroups> parted;
    std::int64_t measuringTasks = 0;
    std::int64_t addingTasks = 0;
    std::int64_t partials = 0;
};

/// One task of the first pass.
struct MeasuringTask {
    std::int64_t part;
    std::int64_t firstGroup;
    std::int64_t endGroup;
    std::int64_t firstMember;
    std::int64_t endMember;

    KEEL_HOST_DEVICE MeasuringTask(const MeasuredSample& sample, std::int64_t task) {
        const auto& [groups, members] = sample.cut;
        const std::int64_t tasksPerPart = ceilDiv(sample.table.groups, groups);
        part = (task - sample.firstTask) / tasksPerPart;
        firstGroup = (task - sample.firstTask - part * tasksPerPart) * groups;
        endGroup = sample.table.groups - firstGroup < groups ? sample.table.groups : firstGroup + groups;
        firstMember = part * members;
        endMember = sample.table.members - firstMember < members ? sample.table.members : firstMember + members;
    }

    KEEL_HOST_DEVICE void report(const MeasuredSample& sample, std::int64_t group, const Moments& moments,
                                 Moments* partials, const Coefficients& coefficients) const {
        if (sample.firstPartial < 0) return coefficients.write(sample.firstGroup + group, moments);
        partials[sample.firstPartial + part * sample.table.groups + group] = moments;
    }
};

// These write the coefficients of every group.

void measureOnCpu(const KernelContext& context, const NormalizeProblem& problem, const Coefficients& coefficients);
void measureOnGpu(const KernelContext& context, const NormalizeProblem& problem, const Coefficients& coefficients);

}  // namespace keel::kernels
