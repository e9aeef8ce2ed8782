#include "Pipeline/Kernels/Normalize/Statistics.h"

namespace keel::kernels {

GroupTable::GroupTable(const TensorShape& shape, AxisSet reducedAxes) : kept{}, reduced{}, groups(1), members(1) {
    const StridedAxes* last = nullptr;
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
        if (shape[axis] == 1) continue;
        StridedAxes& kind = reducedAxes[axis] ? reduced : kept;
        if (&kind != last) kind.axes[kind.count++] = {1, groups * members};
        kind.axes[kind.count - 1].extent *= shape[axis];
        (reducedAxes[axis] ? members : groups) *= shape[axis];
        last = &kind;
    }
    for (StridedAxes* const kind : {&kept, &reduced}) {
        if (kind->count == 0) *kind = {{{1, 1}}, 1};
    }
}

StatisticsPlan::StatisticsPlan(const NormalizeProblem& problem, const Cutter& cutter) {
    std::int64_t firstGroup = 0;
    samples.reserve(problem.input->size());
    for (std::size_t i = 0; i < problem.input->size(); ++i) {
        const TensorView input = (*problem.input)[i];
        if (input.shape.elements() == 0) continue;
        // With nothing to measure, any one member serves to get a group its coefficients.
        const bool isAllGiven = !problem.means.empty() && !problem.deviations.empty();
        const GroupTable table{isAllGiven ? shapeOfGroups(input.shape, problem.reduced) : input.shape, problem.reduced};
        const Cut cut = cutter.measuring(table);
        const std::int64_t parts = ceilDiv(table.members, cut.members);
        const bool isParted = parts > 1 || problem.spansBatch;
        samples.push_back({measuringTasks, input.data, table, cut, firstGroup, isParted ? partials : -1});
        measuringTasks += parts * ceilDiv(table.groups, cut.groups);

        if (isParted) {
            if (parted.empty() || !problem.spansBatch) parted.push_back({0, firstGroup, partials, table.groups});
            parted.back().parts += parts;
            partials += parts * table.groups;
        }
        if (!problem.spansBatch) firstGroup += table.groups;
    }
    for (PartedGroups& groups : parted) {
        groups.firstTask = addingTasks;
        groups.groupsPerTask = cutter.groupsToAddUp(groups.parts);
        addingTasks += ceilDiv(groups.groups, groups.groupsPerTask);
    }
}

}  // namespace keel::kernels
