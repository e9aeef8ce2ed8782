// Each pass leaves a group a sixty-fourth of its members, so an image takes three.

#include "Pipeline/Kernels/Reduce/Reduce.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "Pipeline/Kernels/Batch/Jobs.h"
#include "Pipeline/Kernels/Reduce/Fold.h"

namespace keel::kernels {
namespace {

constexpr std::int64_t membersPerPart = 64;

DType workingTypeOf(const BatchReduceProblem& problem) {
    const auto isReal = [](DType type) { return isFloating(type) || type == DType::F64; };
    const DType type = problem.input->type();
    if (problem.reduction >= BatchReduction::Mean || isReal(type) || isReal(problem.output->type())) return DType::F64;
    return type == DType::U64 ? DType::U64 : DType::I64;
}

/// What a sample has left to fold, and where the result belongs.
struct Pending {
    Fold fold;
    void* result;
};

Pending firstPassOf(const BatchReduceProblem& problem, std::size_t sample) {
    const TensorView input = (*problem.input)[sample];
    const GroupTable table{input.shape.elements() > 0 ? input.shape : shapeOfGroups(input.shape, problem.reduced),
                           problem.reduced};
    Fold fold{.from = input.data,
              .fromType = input.type,
              .workingType = workingTypeOf(problem),
              .resultType = problem.output->type(),
              .reduction = problem.reduction,
              .squares = problem.reduction >= BatchReduction::MeanSquare,
              .table = table};
    if (input.shape.elements() == 0) fold.table.members = 0;
    fold.count = fold.table.members;
    return {fold, (*problem.output)[sample].data};
}

Fold passAfter(Fold fold) {
    const std::int64_t groups = fold.table.groups;
    fold.table = fold.hasGroupsInnermost() ? GroupTable{{fold.parts, groups}, AxisSet{}.set(0)}
                                           : GroupTable{{groups, fold.parts}, AxisSet{}.set(1)};
    fold.from = fold.to;
    fold.fromType = fold.workingType;
    fold.squares = false;
    return fold;
}

}  // namespace

void launch(const KernelContext& context, const BatchReduceProblem& problem) {
    std::vector<Pending> pending;
    pending.reserve(problem.input->size());
    for (std::size_t i = 0; i < problem.input->size(); ++i) pending.push_back(firstPassOf(problem, i));
    while (!pending.empty()) {
        std::vector<Fold> pass;
        std::vector<Pending> later;
        for (auto& [fold, result] : pending) {
            fold.parts = std::max<std::int64_t>(ceilDiv(fold.table.members, membersPerPart), 1);
            fold.items = fold.parts * fold.table.groups;
            fold.to = fold.parts == 1 ? result : allocateFor<double>(context, fold.items);
            pass.push_back(fold);
            if (fold.parts > 1) later.push_back({passAfter(fold), result});
        }
        launchJobs(context, pass);
        pending = std::move(later);
    }
}

}  // namespace keel::kernels
