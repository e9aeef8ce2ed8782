// Chains that should be bound by memory bandwidth. A thread keeps sixteen running values in registers, so that one
// branch on a type or a function serves them all, and two kernels cover every combination.

#include "Devices/Cuda/Launch.cuh"
#include "Pipeline/Kernels/Arithmetic/ChainPlan.h"
#include "Pipeline/Kernels/Arithmetic/Functions.h"

namespace keel::kernels {
namespace {

constexpr int threads = 192;
constexpr int packElements = 4;
constexpr int packs = 4;
/// The distance between a thread's packs. The usual numbers of channels divide it, three among them.
constexpr int packStride = threads * packElements;
constexpr int tileElements = packs * packStride;

template <class T>
struct alignas(packElements * sizeof(T)) Pack {
    T elements[packElements];
};

template <class V>
using Values = V[packs * packElements];

/// A block's part of a sample. It may reach past either end.
struct Tile {
    int begin;
    int sampleElements;

    __device__ bool isWhole() const { return begin >= 0 && begin + tileElements <= sampleElements; }
    /// The element of the sample that a thread's value is for.
    __device__ int elementOf(int value) const {
        return begin + static_cast<int>(threadIdx.x) * packElements + value / packElements * packStride +
               value % packElements;
    }
    __device__ unsigned clamped(int element) const { return min(max(element, 0), sampleElements - 1); }
};

/// Calls body(T{}) for the types that fit in V.
template <class V, class Body>
__device__ void withNarrowElementOf(DType type, const Body& body) {
    withElementOf(type, [&]<class T>(T element) {
        if constexpr (canMeet<V, T> && sizeof(T) <= sizeof(V)) body(element);
    });
}

template <class V>
__device__ void loadPacks(DType type, const void* data, const Tile& tile, Values<V>& values) {
    withNarrowElementOf<V>(type, [&]<class T>(T) {
        const auto* const from = reinterpret_cast<const Pack<T>*>(static_cast<const T*>(data) + tile.elementOf(0));
        Pack<T> loaded[packs];
#pragma unroll
        for (int i = 0; i < packs; ++i) loaded[i] = from[i * threads];
#pragma unroll
        for (int i = 0; i < packs * packElements; ++i) {
            values[i] = widen<V>(loaded[i / packElements].elements[i % packElements]);
        }
    });
}

/// Loads the first `Count` values one by one, and repeats them for the rest.
template <int Count, class V, class ElementOf>
__device__ void gather(const Chain& chain, DType type, const ChainOperand& operand, const ElementOf& elementOf,
                       Values<V>& values) {
    unsigned offsets[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) offsets[i] = operand.isDense ? elementOf(i) : 0;
#pragma unroll 1
    for (int index = operand.axes - 1; index >= 0; --index) {
        const SharedAxis axis = chain.axes[operand.firstAxis + index];
#pragma unroll
        for (int i = 0; i < Count; ++i) {
            const unsigned place = axis.stride.quotientOf(elementOf(i));
            offsets[i] =
                (offsets[i] - axis.extent.quotientOf(place)) * static_cast<unsigned>(axis.extent.value) + place;
        }
    }
    withNarrowElementOf<V>(type, [&]<class T>(T) {
#pragma unroll
        for (int i = 0; i < Count; ++i) values[i] = widen<V>(static_cast<const T*>(operand.data)[offsets[i]]);
    });
#pragma unroll
    for (int i = Count; i < packs * packElements; ++i) values[i] = values[i % Count];
}

/// Whether the whole tile has one value, as it mostly does with one for each plane of an image.
__device__ bool isConstantInTile(const Chain& chain, const ChainOperand& operand, const Tile& tile) {
    if (operand.axes == 0) return true;
    const Divisor stride = chain.axes[operand.firstAxis].stride;
    return stride.quotientOf(tile.clamped(tile.begin)) ==
           stride.quotientOf(tile.clamped(tile.begin + tileElements - 1));
}

/// Whether a thread's packs have the same values, as they do with one for each of a few interleaved channels.
__device__ bool isPeriodic(const Chain& chain, const ChainOperand& operand) {
    const SharedAxis outermost = chain.axes[operand.firstAxis + operand.axes - 1];
    const unsigned periods = outermost.extent.quotientOf(outermost.stride.quotientOf(packStride));
    return periods * static_cast<unsigned>(outermost.extent.value) * static_cast<unsigned>(outermost.stride.value) ==
           packStride;
}

template <class V>
__device__ void load(const Chain& chain, const Chain::Step& step, std::int64_t firstOperand, const Tile& tile,
                     Values<V>& values) {
    if (step.operand < 0) {
#pragma unroll
        for (V& value : values) value = valueOf<V>(step.constant);
        return;
    }
    const ChainOperand operand = chain.operands[firstOperand + step.operand];
    if (operand.isDense) {
        const auto address = reinterpret_cast<std::uintptr_t>(operand.data) + std::int64_t{tile.begin} * step.bytes;
        if (tile.isWhole() && (address & (packElements * step.bytes - 1)) == 0) {
            return loadPacks(step.type, operand.data, tile, values);
        }
    } else if (isConstantInTile(chain, operand, tile)) {
        return gather<1>(chain, step.type, operand, [&](int) { return tile.clamped(tile.begin); }, values);
    } else if (isPeriodic(chain, operand)) {
        const auto onePeriodOn = [&](int value) { return tile.elementOf(value) + packStride; };  // Never negative.
        return gather<packElements>(chain, step.type, operand, onePeriodOn, values);
    }
    // Or the compiler would find these elements before the first step, and spill to keep them for this rare path.
    Tile opaque = tile;
    asm volatile("" : "+r"(opaque.begin));
    const auto inSample = [&](int value) { return opaque.clamped(opaque.elementOf(value)); };
    gather<packs * packElements>(chain, step.type, operand, inSample, values);
}

template <class V>
__device__ void store(DType type, void* data, const Tile& tile, const Values<V>& values) {
    withNarrowElementOf<V>(type, [&]<class T>(T) {
#pragma unroll
        for (int first = 0; first < packs * packElements; first += packElements) {
            Pack<T> pack;
#pragma unroll
            for (int i = 0; i < packElements; ++i) pack.elements[i] = narrow<T>(values[first + i]);
            const int element = tile.elementOf(first);
            T* const to = static_cast<T*>(data) + element;
            if (element >= 0 && element + packElements <= tile.sampleElements) {
                *reinterpret_cast<Pack<T>*>(to) = pack;
            } else {
#pragma unroll
                for (int i = 0; i < packElements; ++i) {
                    if (element + i >= 0 && element + i < tile.sampleElements) to[i] = pack.elements[i];
                }
            }
        }
    });
}

template <class V>
__global__ __launch_bounds__(threads, 4) void packedChainKernel(const __grid_constant__ Chain chain) {
    const ChainSample& sample = chain.samples.of(blockIdx.x);
    const Tile tile{static_cast<int>((blockIdx.x - sample.firstTask) * tileElements - sample.lead),
                    static_cast<int>(sample.elements)};
    Values<V> running = {};
#pragma unroll 1
    for (int index = 0; index < chain.length; ++index) {
        const Chain::Step& step = chain.steps[index];
        Values<V> operands;
        load(chain, step, sample.firstOperand, tile, operands);
        withCheapFunction<V>(step.function, [&](auto function) {
#pragma unroll
            for (int i = 0; i < packs * packElements; ++i) running[i] = function(running[i], operands[i]);
        });
    }
    store(chain.outputType, sample.output, tile, running);
}

}  // namespace

void launchPacked(const KernelContext& context, const ChainProblem& problem) {
    const ChainPlan plan{problem, tileElements, warpLanes};
    launchKernel({context.gpu.stream, context.gpu.multiprocessors},
                 problem.workingType == DType::F32 ? packedChainKernel<float> : packedChainKernel<std::int32_t>,
                 {plan.tasks, threads}, plan.onGpu(*context.scratchpad));
}

}  // namespace keel::kernels
