// A stretch of the output goes through one step at a time while it stays in the L1 cache. Each step is then a plain
// loop over one type, which the compiler vectorizes, and types and functions add to the code without multiplying it.

#include <algorithm>

#include "Pipeline/Kernels/Arithmetic/ChainPlan.h"
#include "Pipeline/Kernels/Arithmetic/Functions.h"

namespace keel::kernels {
namespace {

constexpr std::int64_t tileElements = 1 << 15;
constexpr std::int64_t stretchElements = 1 << 10;

template <class V>
void load(DType type, const void* data, std::int64_t first, std::int64_t count, V* __restrict to) {
    withElementOf(type, [=]<class T>(T) {
        if constexpr (canMeet<V, T>) {
            for (std::int64_t i = 0; i < count; ++i) to[i] = widen<V>(static_cast<const T*>(data)[first + i]);
        }
    });
}

template <class V>
void store(DType type, void* data, std::int64_t first, std::int64_t count, const V* __restrict from) {
    withElementOf(type, [=]<class T>(T) {
        if constexpr (canMeet<V, T>) {
            T* const to = static_cast<T*>(data) + first;
            std::transform(from, from + count, to, [](V value) { return narrow<T>(value); });
        }
    });
}

/// Writes each value `repeats` times, but leaves out the first `skipped` of these and stops after `count`.
template <class V>
void repeatEach(const V* values, std::int64_t repeats, std::int64_t skipped, std::int64_t count, V* to) {
    for (V* const end = to + count; to < end; skipped = 0) {
        to = std::fill_n(to, std::min<std::int64_t>(repeats - skipped, end - to), *values++);
    }
}

template <class V>
void broadcast(const Chain& chain, DType type, const ChainOperand& operand, std::int64_t first, std::int64_t count,
               V* to) {
    const SharedAxis& outermost = chain.axes[operand.firstAxis + operand.axes - 1];
    const std::int64_t period = std::min(count, outermost.stride.value * outermost.extent.value);
    const std::int64_t repeats = chain.axes[operand.firstAxis].stride.value;
    const std::int64_t row = repeats * chain.axes[operand.firstAxis].extent.value;

    std::int64_t done = 0;
    while (done < period) {
        const std::int64_t element = first + done;
        const std::int64_t length = std::min(period - done, row - element % row);
        if (repeats == 1) {
            load(type, operand.data, chain.offsetIn(operand, element), length, to + done);
        } else {
            V values[stretchElements];
            const std::int64_t skipped = element % repeats;
            load(type, operand.data, chain.offsetIn(operand, element), ceilDiv(skipped + length, repeats), values);
            repeatEach(values, repeats, skipped, length, to + done);
        }
        done += length;
    }
    for (; done < count; done *= 2) std::copy_n(to, std::min(done, count - done), to + done);
}

template <class V>
void computeStretch(const Chain& chain, const ChainSample& sample, std::int64_t first, std::int64_t count) {
    alignas(64) V running[stretchElements];
    alignas(64) V operands[stretchElements];
    for (const Chain::Step& step : std::span{chain.steps}.first(chain.length)) {
        const ChainOperand* const operand =
            step.operand < 0 ? nullptr : &chain.operands[sample.firstOperand + step.operand];
        V* const to = step.function == Function::Take ? running : operands;
        if (operand != nullptr && operand->isDense) {
            load(step.type, operand->data, first, count, to);
        } else if (operand != nullptr && operand->axes > 0) {
            broadcast(chain, step.type, *operand, first, count, to);
        } else {
            V scalar = valueOf<V>(step.constant);
            if (operand != nullptr) load(step.type, operand->data, 0, 1, &scalar);
            std::fill_n(to, count, scalar);
        }
        if (step.function == Function::Take) continue;
        withFunction<V>(step.function,
                        [&](auto function) { std::transform(running, running + count, operands, running, function); });
    }
    store(chain.outputType, sample.output, first, count, running);
}

}  // namespace

void launchOnCpu(const KernelContext& context, const ChainProblem& problem) {
    const ChainPlan plan{problem, tileElements, 1};
    const Chain chain = plan.onHost();
    withWorkingType(problem.workingType, [&]<class V>(V) {
        context.cpu.threads->forEach(plan.tasks, [&](std::int64_t task, int) {
            const ChainSample& sample = chain.samples.of(task);
            const std::int64_t begin = (task - sample.firstTask) * tileElements;
            const std::int64_t end = std::min(sample.elements, begin + tileElements);
            for (std::int64_t first = begin; first < end; first += stretchElements) {
                computeStretch<V>(chain, sample, first, std::min(stretchElements, end - first));
            }
        });
    });
}

}  // namespace keel::kernels
