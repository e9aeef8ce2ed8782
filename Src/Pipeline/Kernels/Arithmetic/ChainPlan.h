#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "Kernels/Reciprocal.h"
#include "Pipeline/Kernels/Arithmetic/Chain.h"
#include "Pipeline/Kernels/Batch/Tasks.h"

// A chain as its kernels see it. Each output sample is a flat row of elements, and a task is one tile of it.
namespace keel::kernels {

/// A divisor of any size, for numbers below 2^31.
struct Divisor {
    std::int64_t value;
    Reciprocal reciprocal;

    explicit Divisor(std::int64_t divisor) : value(divisor), reciprocal(std::min(divisor, std::int64_t{1} << 31)) {}

    KEEL_HOST_DEVICE std::uint32_t quotientOf(std::uint32_t number) const { return reciprocal.quotientOf(number); }
};

/// Neighbouring axes of the output that an operand has too, taken as one.
struct SharedAxis {
    Divisor stride;  ///< In the output.
    Divisor extent;
};

/// One sample of an operand.
struct ChainOperand {
    const void* data;
    std::int64_t firstAxis;  ///< They are listed from the innermost.
    int axes;
    bool isDense;  ///< Whether it has all of the output's axes.
};

struct ChainSample {
    std::int64_t firstTask;
    std::int64_t firstOperand;
    void* output;
    std::int64_t elements;
    std::int64_t lead;  ///< Its first tile begins this many elements early, so that tiles are aligned in the output.
};

/// The pointers are for the device that runs it.
struct Chain {
    struct Step {
        Function function;
        DType type;
        int bytes;    ///< Of an element of that type.
        int operand;  ///< Among a sample's, or -1 for the constant.
        ChainConstant constant;
    };

    Step steps[ChainProblem::maxSteps];
    int length;
    DType outputType;
    TaskOwners<ChainSample> samples;
    const ChainOperand* operands;
    const SharedAxis* axes;

    /// Where an operand has its value for this element of the output.
    KEEL_HOST_DEVICE std::int64_t offsetIn(const ChainOperand& operand, std::int64_t element) const {
        if (operand.isDense) return element;
        std::int64_t offset = 0;
        for (int i = operand.axes - 1; i >= 0; --i) {
            const SharedAxis& axis = axes[operand.firstAxis + i];
            offset = offset * axis.extent.value + element / axis.stride.value % axis.extent.value;
        }
        return offset;
    }
};

struct ChainPlan {
    /// Both sizes are in elements. Empty samples are left out.
    ChainPlan(const ChainProblem& problem, std::int64_t tile, std::int64_t alignment);

    Chain onHost() const;
    Chain onGpu(Scratchpad& scratchpad) const;

    std::int64_t tasks = 0;

private:
    void addOperand(const TensorView& operand, const TensorShape& output);
    Chain at(const ChainSample* samples, const ChainOperand* operands, const SharedAxis* axes) const;

    Chain chain_{};
    std::vector<ChainSample> samples_;
    std::vector<ChainOperand> operands_;
    std::vector<SharedAxis> axes_;
};

void launchOnCpu(const KernelContext& context, const ChainProblem& problem);
void launchOnGpu(const KernelContext& context, const ChainProblem& problem);

/// For cheap functions and types of up to four bytes, on samples of up to this many elements.
void launchPacked(const KernelContext& context, const ChainProblem& problem);
inline constexpr std::int64_t largestPackedSample = (std::int64_t{1} << 31) - (1 << 16);

}  // namespace keel::kernels
