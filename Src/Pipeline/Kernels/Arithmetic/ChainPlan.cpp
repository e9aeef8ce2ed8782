#include "Pipeline/Kernels/Arithmetic/ChainPlan.h"

namespace keel::kernels {

ChainPlan::ChainPlan(const ChainProblem& problem, std::int64_t tile, std::int64_t alignment) {
    chain_.outputType = problem.output->type();
    int operands = 0;
    for (const auto& [function, operand, constant] : problem.steps) {
        const DType type = operand != nullptr ? operand->type() : problem.workingType;
        chain_.steps[chain_.length++] = {function, type, static_cast<int>(sizeOf(type)),
                                         operand != nullptr ? operands++ : -1, constant};
    }

    samples_.reserve(problem.output->size());
    operands_.reserve(problem.output->size() * operands);
    for (std::size_t i = 0; i < problem.output->size(); ++i) {
        const TensorView output = (*problem.output)[i];
        const std::int64_t elements = output.shape.elements();
        if (elements == 0) continue;
        const auto lead =
            static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(output.data) / sizeOf(output.type) % alignment);
        samples_.push_back({tasks, std::ssize(operands_), output.data, elements, lead});
        tasks += ceilDiv(lead + elements, tile);
        for (const ChainProblem::Step& step : problem.steps) {
            if (step.operand != nullptr) addOperand((*step.operand)[i], output.shape);
        }
    }
}

void ChainPlan::addOperand(const TensorView& operand, const TensorShape& output) {
    ChainOperand& added = operands_.emplace_back(ChainOperand{operand.data, std::ssize(axes_)});
    added.isDense = operand.shape.elements() == output.elements();
    if (added.isDense) return;

    std::int64_t stride = 1;
    std::int64_t extent = 1;
    const auto endAxis = [&] {
        if (extent == 1) return;
        axes_.push_back({Divisor{stride}, Divisor{extent}});
        ++added.axes;
    };
    for (int fromEnd = 1; fromEnd <= operand.shape.rank(); ++fromEnd) {
        const std::int64_t wanted = output[output.rank() - fromEnd];
        if (operand.shape[operand.shape.rank() - fromEnd] == wanted) {
            extent *= wanted;
        } else {
            endAxis();
            stride *= extent * wanted;
            extent = 1;
        }
    }
    endAxis();
}

Chain ChainPlan::at(const ChainSample* samples, const ChainOperand* operands, const SharedAxis* axes) const {
    Chain chain = chain_;
    chain.samples = {samples, static_cast<int>(samples_.size())};
    chain.operands = operands;
    chain.axes = axes;
    return chain;
}

Chain ChainPlan::onHost() const {
    return at(samples_.data(), operands_.data(), axes_.data());
}

Chain ChainPlan::onGpu(Scratchpad& scratchpad) const {
    const auto [samples, operands, axes] = scratchpad.toContiguousGpu(samples_, operands_, axes_);
    return at(samples, operands, axes);
}

void launch(const KernelContext& context, const ChainProblem& problem) {
#if KEEL_HAS_CUDA
    if (context.onGpu()) return launchOnGpu(context, problem);
#endif
    launchOnCpu(context, problem);
}

}  // namespace keel::kernels
