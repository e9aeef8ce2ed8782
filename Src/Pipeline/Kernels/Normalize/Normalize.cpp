// Statistics give each group its coefficients, and a chain then applies them.

#include <algorithm>

#include "Pipeline/Kernels/Arithmetic/Chain.h"
#include "Pipeline/Kernels/Normalize/Statistics.h"

namespace keel::kernels {
namespace {

bool needsDouble(DType type) {
    return sizeOf(type) >= 4 && type != DType::F32;
}

/// Where each sample's groups are among all of the batch's.
struct GroupPlaces {
    std::vector<TensorShape> shapes;
    std::vector<std::int64_t> firsts;
    std::int64_t total = 0;

    explicit GroupPlaces(const NormalizeProblem& problem) {
        for (const TensorShape& shape : problem.input->shape()) {
            shapes.push_back(shape.elements() == 0 ? shape : shapeOfGroups(shape, problem.reduced));
            firsts.push_back(problem.spansBatch ? 0 : total);
            total = std::max(total, firsts.back() + shapes.back().elements());
        }
    }

    TensorListView viewOf(void* terms, DType type) const {
        std::vector<void*> samples(firsts.size());
        std::ranges::transform(firsts, samples.begin(), [&](std::int64_t first) {
            return static_cast<std::byte*>(terms) + first * sizeOf(type);
        });
        return {std::move(samples), type, shapes};
    }
};

Coefficients allocateCoefficients(const KernelContext& context, const NormalizeProblem& problem, std::int64_t groups,
                                  DType type) {
    const auto given = [&](const std::vector<double>& values) -> Coefficients::Given {
        if (values.empty()) return {};
        return {context.onGpu() ? context.scratchpad->toGpu(values) : values.data(), values.size() == 1 ? 0 : 1};
    };
    const auto terms = [&] {
        const MemoryKind kind = context.onGpu() ? MemoryKind::Device : MemoryKind::Host;
        return context.scratchpad->allocate(kind, groups * sizeOf(type), bufferAlignment);
    };
    return {problem.formula, given(problem.means), given(problem.deviations), type == DType::F64, terms(), terms(),
            terms()};
}

void measure(const KernelContext& context, const NormalizeProblem& problem, const Coefficients& coefficients) {
#if KEEL_HAS_CUDA
    if (context.onGpu()) return measureOnGpu(context, problem, coefficients);
#endif
    measureOnCpu(context, problem, coefficients);
}

}  // namespace

TensorShape shapeOfGroups(const TensorShape& shape, AxisSet reduced) {
    std::int64_t extents[TensorShape::maxRank];
    for (int axis = 0; axis < shape.rank(); ++axis) extents[axis] = reduced[axis] ? 1 : shape[axis];
    return TensorShape{std::span{extents}.first(shape.rank())};
}

void launch(const KernelContext& context, const NormalizeProblem& problem) {
    const GroupPlaces places{problem};
    if (places.total == 0) return;
    const DType inputType = problem.input->type();
    const DType type = needsDouble(inputType) || needsDouble(problem.output->type()) ? DType::F64 : DType::F32;
    const Coefficients coefficients = allocateCoefficients(context, problem, places.total, type);
    measure(context, problem, coefficients);

    const TensorListView centres = places.viewOf(coefficients.centres, type);
    const TensorListView gains = places.viewOf(coefficients.gains, type);
    const TensorListView offsets = places.viewOf(coefficients.offsets, type);
    // The mean of bytes is too small to lose anything in a float, and so their offsets are as good as the shift.
    const ChainProblem::Step offset{
        Function::Add, sizeOf(inputType) == 1 ? nullptr : &offsets, {problem.formula.shift}};
    launch(context,
           ChainProblem{
               type,
               {{Function::Take, problem.input}, {Function::Subtract, &centres}, {Function::Multiply, &gains}, offset},
               problem.output});
}

}  // namespace keel::kernels
