#include <algorithm>
#include <bit>

#include "Pipeline/Kernels/Normalize/Statistics.h"

namespace keel::kernels {
namespace {

constexpr std::int64_t mostLanes = 256;
constexpr std::int64_t taskElements = 1 << 16;

constexpr Cutter cutter{[](const GroupTable& table) {
                            const std::int64_t members = std::min(table.members, mostTerms);
                            return Cut{std::max(std::min(table.width(), mostLanes), taskElements / members), members};
                        },
                        [](std::int64_t parts) { return ceilDiv(taskElements / 16, parts); }};

/// Independent sums for neighbouring elements, which the compiler vectorizes.
template <class T>
struct Lanes {
    SumOf<T> pivots[mostLanes];
    SumOf<T> sums[mostLanes];
    SumOf<T> squares[mostLanes];

    void add(const T* __restrict elements, std::int64_t count) {
        for (std::int64_t i = 0; i < count; ++i) {
            const SumOf<T> distance = convertElement<SumOf<T>>(elements[i]) - pivots[i];
            sums[i] += distance;
            squares[i] += distance * distance;
        }
    }
};

/// Measures the task's members of `columns` groups that lie side by side. If those are all that do, their members are
/// contiguous, and several go abreast.
template <class T>
void measureColumns(const void* data, const GroupTable& table, const MeasuringTask& task, std::int64_t firstGroup,
                    std::int64_t columns, Moments* moments) {
    const T* const first = static_cast<const T*>(data) + table.kept.offsetOf(firstGroup);
    const std::int64_t members = task.endMember - task.firstMember;
    const auto [rowsInRun, rowStride] = table.reduced.axes[0];
    const std::int64_t fitting = columns == rowStride ? std::min(mostLanes / columns, members / 8) : 1;
    const std::int64_t abreast = static_cast<std::int64_t>(std::bit_floor(std::max<std::uint64_t>(fitting, 1)));

    Lanes<T> lanes;
    const T* const pivots = first + table.reduced.offsetOf(task.firstMember);
    for (std::int64_t i = 0; i < abreast * columns; ++i) {
        lanes.pivots[i] = i < columns ? convertElement<SumOf<T>>(pivots[i]) : lanes.pivots[i - columns];
        lanes.sums[i] = lanes.squares[i] = 0;
    }
    for (std::int64_t member = task.firstMember; member < task.endMember;) {
        const T* const run = first + table.reduced.offsetOf(member);
        const std::int64_t rows = std::min(task.endMember - member, rowsInRun - member % rowsInRun);
        for (std::int64_t row = 0; row < rows; row += abreast) {
            lanes.add(run + row * rowStride, std::min(abreast, rows - row) * columns);
        }
        member += rows;
    }
    for (std::int64_t column = 0; column < columns; ++column) {
        moments[column] = {static_cast<double>(members), static_cast<double>(lanes.pivots[column])};
        for (std::int64_t i = column; i < abreast * columns; i += columns) {
            moments[column].sum += lanes.sums[i];
            moments[column].squares += lanes.squares[i];
        }
    }
}

void measure(DType type, const MeasuredSample& sample, const MeasuringTask& task, Moments* partials,
             const Coefficients& coefficients) {
    const auto measureTyped = withElementOf(type, []<class T>(T) { return &measureColumns<T>; });
    const std::int64_t width = sample.table.width();
    for (std::int64_t group = task.firstGroup; group < task.endGroup;) {
        const std::int64_t columns = std::min({mostLanes, width - group % width, task.endGroup - group});
        Moments moments[mostLanes];
        measureTyped(sample.data, sample.table, task, group, columns, moments);
        for (std::int64_t i = 0; i < columns; ++i) task.report(sample, group++, moments[i], partials, coefficients);
    }
}

void addUp(const PartedGroups& parted, std::int64_t task, const Moments* partials, const Coefficients& coefficients) {
    const std::int64_t first = (task - parted.firstTask) * parted.groupsPerTask;
    for (std::int64_t group = first; group < std::min(parted.groups, first + parted.groupsPerTask); ++group) {
        Moments moments{};
        for (std::int64_t part = 0; part < parted.parts; ++part) {
            moments.add(partials[parted.firstPartial + part * parted.groups + group]);
        }
        coefficients.write(parted.firstGroup + group, moments);
    }
}

}  // namespace

void measureOnCpu(const KernelContext& context, const NormalizeProblem& problem, const Coefficients& coefficients) {
    const StatisticsPlan plan{problem, cutter};
    Moments* const partials = context.scratchpad->allocateHost<Moments>(plan.partials);

    const TaskOwners<MeasuredSample> samples{plan.samples.data(), static_cast<int>(plan.samples.size())};
    context.cpu.threads->forEach(plan.measuringTasks, [&](std::int64_t task, int) {
        const MeasuredSample& sample = samples.of(task);
        measure(problem.input->type(), sample, {sample, task}, partials, coefficients);
    });
    const TaskOwners<PartedGroups> parted{plan.parted.data(), static_cast<int>(plan.parted.size())};
    context.cpu.threads->forEach(plan.addingTasks,
                                 [&](std::int64_t task, int) { addUp(parted.of(task), task, partials, coefficients); });
}

}  // namespace keel::kernels
