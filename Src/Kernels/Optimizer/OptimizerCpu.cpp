#include <algorithm>
#include <numeric>

#include "Compute/ThreadPool.h"
#include "Kernels/Optimizer/Optimizer.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Optimizer/OptimizerCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// Calls body(piece, its index). A thread takes neighbouring pieces, which suits the prefetcher.
template <class Tensor, class Body>
void forPieces(ThreadPool& threads, const TensorGroup<Tensor>& group, const Body& body) {
    threads.forRows(group.pieces(), group.pieceElements,
                    [&](std::int64_t index) { body(group.piece(static_cast<int>(index)), index); });
}

void accumulate(ThreadPool& threads, const AccumulateProblem& problem) {
    const bool adds = problem.settings->microBatch > 0;
    forPieces(threads, problem.group, [&](const auto& piece, std::int64_t /*index*/) {
        const Source term{piece.tensor.term + piece.first, DType::F32};
        const Destination sum{piece.tensor.sum + piece.first, DType::F32};
        forVectors(piece.count, [&](std::int64_t i, int count) {
            sum.store(term.load(i, count) + (adds ? sum.load(i, count) : splat(0)), i, count);
        });
    });
}

void sumSquares(ThreadPool& threads, const SquaresProblem& problem) {
    forPieces(threads, problem.group, [&](const auto& piece, std::int64_t index) {
        const Source gradient{piece.tensor.gradient + piece.first, DType::F32};
        Vector sum = splat(0);
        forVectors(piece.count, [&](std::int64_t i, int count) {
            const Vector g = gradient.load(i, count);
            sum = hn::MulAdd(g, g, sum);
        });
        problem.squares[index] = hn::ReduceSum(floats, sum);
    });
}

void update(ThreadPool& threads, const UpdateProblem& problem) {
    if (problem.outcome->skipped) return;
    forPieces(threads, problem.group, [&](const auto& piece, std::int64_t /*index*/) {
        const UpdateProblem::Tensor& tensor = piece.tensor;
        const UpdateFactors f{problem.rule, *problem.outcome, tensor.decays};
        const Source gradients = Source{tensor.gradient, DType::F32} + piece.first;
        const Destination weights = Destination{tensor.weight, DType::F32} + piece.first;
        const Destination narrowWeights = Destination{tensor.narrowWeight, DType::BF16} + piece.first;
        const Destination firstMoments = Destination{tensor.firstMoment, DType::F32} + piece.first;
        const Destination secondMoments = Destination{tensor.secondMoment, DType::F32} + piece.first;
        forVectors(piece.count, [&](std::int64_t i, int count) {
            const Vector g = gradients.load(i, count) * splat(f.gradientScale);
            Vector weight = weights.load(i, count);
            Vector first = firstMoments ? firstMoments.load(i, count) : splat(0);
            if (problem.rule.isAdamW) {
                first = hn::MulAdd(splat(f.oneMinusBeta1), g - first, first);
                const Vector second =
                    hn::MulAdd(splat(f.oneMinusBeta2) * g, g, splat(f.beta2) * secondMoments.load(i, count));
                secondMoments.store(second, i, count);
                weight = hn::NegMulAdd(splat(f.decay), weight, weight);
                weight -= splat(f.stepSize) * first / (hn::Sqrt(second) / splat(f.secondCorrection) + splat(f.epsilon));
            } else {
                first = hn::MulAdd(splat(f.beta1), first, hn::MulAdd(splat(f.decay), weight, g));
                weight = hn::NegMulAdd(splat(f.stepSize), first, weight);
            }
            weights.store(weight, i, count);
            if (narrowWeights) narrowWeights.store(weight, i, count);
            if (firstMoments) firstMoments.store(first, i, count);
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const AccumulateProblem& problem) {
    KEEL_DISPATCH(accumulate)(threads, problem);
}

void keel::kernels::launch(ThreadPool& threads, const SquaresProblem& problem) {
    KEEL_DISPATCH(sumSquares)(threads, problem);
}

void keel::kernels::launch(ThreadPool& /*threads*/, const OutcomeProblem& problem) {
    problem.finish(std::accumulate(problem.squares, problem.squares + problem.pieces, 0.0));
}

void keel::kernels::launch(ThreadPool& threads, const UpdateProblem& problem) {
    KEEL_DISPATCH(update)(threads, problem);
}

void keel::kernels::launch(ThreadPool& /*threads*/, const SettleProblem& problem) {
    for (int i = 0; i < problem.group.size; ++i) {
        const auto [count, present, saved] = problem.group.tensors[i];
        problem.outcome->skipped ? std::copy_n(saved, count, present) : std::copy_n(present, count, saved);
    }
}

void keel::kernels::launch(ThreadPool& threads, const TransferProblem& problem) {
    threads.forRows(problem.group.pieces(), problem.group.pieceElements / 4, [&](std::int64_t index) {
        const auto [tensor, first, count] = problem.group.piece(static_cast<int>(index));
        std::copy_n(tensor.from + first, count, tensor.to + first);
    });
}
#endif
