// The delta rule a row at a time, with the convolution before it and the norm after it. A block keeps one head's state
// in its registers, a row of keys for each value, so that a warp needs no other to take a step.

#include "Kernels/Cuda/TensorCores.cuh"
#include "Kernels/DeltaNet/Chunks.h"
#include "Kernels/DeltaNet/Sigmoid.cuh"

namespace keel::kernels {
namespace {

constexpr int side = maxDeltaHeadSize;
constexpr int threads = 2 * side;

constexpr int keyLanes = 8;
constexpr int ownValues = 4;
constexpr int ownPacks = side / keyLanes / 4;

struct StagedRow {
    alignas(16) float queryAndKey[2][side];  ///< Not yet at unit length.
    float value[side];
    float read[side];
    float gate[side];  ///< With the gain.
    float squares[2][side / warpLanes];
    float strength;
    float decay;
    std::int32_t store;
};

__device__ float4 packAt(const float* data, int index) {
    return reinterpret_cast<const float4*>(data)[index];
}

__device__ float overLength(const float* squares) {
    const float4 shares = packAt(squares, 0);
    return rsqrtf(shares.x + shares.y + shares.z + shares.w + unitLengthEpsilon);
}

/// A load under a condition would be waited for at once, so an element that is not wanted is read from `instead`.
template <class T>
__device__ float loadOrZero(bool isWanted, const void* data, std::int64_t index, const void* instead) {
    const T* address = isWanted ? static_cast<const T*>(data) + index : static_cast<const T*>(instead);
    const float value = static_cast<float>(__ldcg(address));
    return isWanted ? value : 0;
}

/// One channel of the convolution. A shorter filter starts with zeros, and a channel that the head lacks gives zeros.
template <class T>
class Channel {
public:
    __device__ Channel(const DeltaNetProblem& p, int head, int channel, bool exists, std::int32_t slot)
        : channel_(channel), column_(exists ? p.columnOf(head, channel) : -1) {
#pragma unroll
        for (int age = 0; age < maxDeltaTaps; ++age) {
            const int tap = p.taps - 1 - age;
            filter_[age] = loadOrZero<T>(exists && tap >= 0, p.filters, column_ * p.taps + tap, p.gain);
            inputs_[age] =
                loadOrZero<T>(exists && slot >= 0 && tap > 0, p.histories, historyIndex(p, slot, head, age), p.gain);
        }
    }

    __device__ int column() const { return column_; }

    __device__ float next(const DeltaNetProblem& p, float input) {
        float sum = 0;
#pragma unroll
        for (int age = maxDeltaTaps - 1; age >= 0; --age) {
            inputs_[age] = age == 0 ? input : inputs_[age - 1];
            if (age < p.taps) sum += filter_[age] * inputs_[age];
        }
        return sum * quickSigmoid(sum);
    }

    __device__ void store(const DeltaNetProblem& p, std::int32_t slot, int head) const {
#pragma unroll
        for (int age = 0; age < maxDeltaTaps - 1; ++age) {
            if (column_ < 0 || age >= p.taps - 1) continue;
            storeElement<T>(p.histories, historyIndex(p, slot, head, age), inputs_[age]);
        }
    }

private:
    __device__ std::int64_t historyIndex(const DeltaNetProblem& p, std::int32_t slot, int head, int age) const {
        return p.historyIndex(slot, head) + ((p.taps - 2 - age) * p.channels() + channel_);
    }

    int channel_;
    int column_;
    float filter_[maxDeltaTaps] = {};  ///< Both newest first.
    float inputs_[maxDeltaTaps] = {};
};

/// A thread's share of a head's state. What lies past the head's sizes stays zero.
class StateShare {
public:
    __device__ void load(const DeltaNetProblem& p, float* state) {
        forPacks(p, state, [](float4& own, const float4* stored) { own = __ldcs(stored); });
    }
    __device__ void store(const DeltaNetProblem& p, float* state) {
        forPacks(p, state, [](const float4& own, float4* stored) { __stcs(stored, own); });
    }

    __device__ void step(StagedRow& row) {
        const float keyFactor = overLength(row.squares[1]);
        const float decay = row.decay;
        const Floats<ownValues> recalled = times(row.queryAndKey[1]);
        Floats<ownValues> change;
#pragma unroll
        for (int i = 0; i < ownValues; ++i) {
            change[i] = keyFactor * row.strength * (row.value[firstValue() + i] - decay * keyFactor * recalled[i]);
        }
#pragma unroll
        for (int pack = 0; pack < ownPacks; ++pack) {
            const float4 k = packAt(row.queryAndKey[1], keyPack(pack));
#pragma unroll
            for (int i = 0; i < ownValues; ++i) {
                float4& s = packs_[i][pack];
                s = {fmaf(k.x, change[i], decay * s.x), fmaf(k.y, change[i], decay * s.y),
                     fmaf(k.z, change[i], decay * s.z), fmaf(k.w, change[i], decay * s.w)};
            }
        }
        const Floats<ownValues> read = times(row.queryAndKey[0]);
        if (threadIdx.x % keyLanes == 0) storePack<float, ownValues>(row.read, firstValue(), read);
    }

private:
    __device__ static int firstValue() { return static_cast<int>(threadIdx.x / keyLanes * ownValues); }
    __device__ static int keyPack(int pack) { return pack * keyLanes + static_cast<int>(threadIdx.x % keyLanes); }

    template <class Body>
    __device__ void forPacks(const DeltaNetProblem& p, float* state, const Body& body) {
#pragma unroll
        for (int i = 0; i < ownValues; ++i) {
            const int value = firstValue() + i;
            float4* const first = reinterpret_cast<float4*>(state + value * p.paddedKeySize()) + keyPack(0);
#pragma unroll
            for (int pack = 0; pack < ownPacks; ++pack) {
                if (value < p.valueSize && keyPack(pack) * 4 < p.keySize)
                    body(packs_[i][pack], first + pack * keyLanes);
            }
        }
    }

    __device__ Floats<ownValues> times(const float* vector) const {
        Floats<ownValues> sums{};
#pragma unroll
        for (int pack = 0; pack < ownPacks; ++pack) {
            const float4 x = packAt(vector, keyPack(pack));
#pragma unroll
            for (int i = 0; i < ownValues; ++i) {
                const float4& s = packs_[i][pack];
                sums[i] = fmaf(s.w, x.w, fmaf(s.z, x.z, fmaf(s.y, x.y, fmaf(s.x, x.x, sums[i]))));
            }
        }
#pragma unroll
        for (int i = 0; i < ownValues; ++i) sums[i] = reduceLanes<1, keyLanes>(sums[i], Sum{});
        return sums;
    }

    float4 packs_[ownValues][ownPacks] = {};
};

/// By one warp.
template <class T>
__device__ void writeRow(const DeltaNetProblem& p, const StagedRow& row, bool isLive, std::int64_t first) {
    const float scale = overLength(row.squares[0]) * rsqrtf(static_cast<float>(p.keySize));
    const float4 x = packAt(row.read, laneIndex());
    const float squares = reduceLanes(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w, Sum{}) * scale * scale;
    const float factor = scale * rsqrtf(__fdividef(squares, static_cast<float>(p.valueSize)) + p.normEpsilon);
#pragma unroll
    for (int run = 0; run < side; run += warpLanes) {
        const int i = run + laneIndex();
        const float y = row.read[i] * factor * row.gate[i];
        if (i < p.valueSize) storeElement<T>(p.y, first + i, isLive ? y : 0);
    }
}

template <class T>
__device__ void zeroPadding(const DeltaNetProblem& p, int head) {
    const int element = static_cast<int>(threadIdx.x % side);
    if (element >= p.valueSize) return;
    for (int row = p.offsetOf(p.sequences) + threadIdx.x / side; row < p.rows; row += threads / side) {
        storeElement<T>(p.y, p.yIndex(row, head) + element, 0);
    }
}

/// The first half of the threads have an element each of q and v, and the second half of k and z.
///
/// It reads the states early and never fences, because only this node writes them, and a run's first node is not
/// started early.
template <class T, bool IsUsualStep>
__global__ __launch_bounds__(threads, 2) void recurrenceKernel(DeltaNetProblem p) {
    // A step is mostly a chain of latencies, and knowing these halves its instructions.
    if constexpr (IsUsualStep) {
        p.keySize = p.valueSize = side;
        p.taps = maxDeltaTaps;
        __builtin_assume(p.positions != nullptr && p.loads != nullptr && p.stores != nullptr);
    }
    __builtin_assume(threadIdx.x < threads);
    constexpr int stagedRows = IsUsualStep ? 1 : 4;
    __shared__ StagedRow staged[stagedRows];
    const int sequence = static_cast<int>(blockIdx.x / p.valueHeads);
    const int head = static_cast<int>(blockIdx.x % p.valueHeads);
    if (!IsUsualStep && sequence == p.sequences) {
        pdlWaitAndTrigger();
        return zeroPadding<T>(p, head);
    }
    const int first = IsUsualStep ? sequence : p.offsetOf(sequence);
    const int end = IsUsualStep ? first + 1 : p.offsetOf(sequence + 1);
    const std::int32_t slot = p.loadOf(sequence);
    if (!IsUsualStep && (end <= first || end - first > p.mostRecurrentRows)) return pdlWaitAndTrigger();

    StateShare state;
    if (slot >= 0) state.load(p, p.stateOf(slot, head));
    // Lane i asks about row i.
    const auto askedFrom = [&](int start) { return min(start + laneIndex(), end - 1); };
    bool isAskedLive = p.isLive(askedFrom(first));
    std::int32_t store = p.storeOf(askedFrom(first));
    const int half = uniformWarpIndex() / (side / warpLanes);
    const int element = static_cast<int>(threadIdx.x % side);
    const bool hasGate = half == 1 && element < p.valueSize;
    Channel<T> queryOrKey{p, head, half * p.keySize + element, element < p.keySize, slot};
    Channel<T> value{p, head, 2 * p.keySize + element, half == 0 && element < p.valueSize, slot};
    const int secondColumn = hasGate ? p.convolvedWidth() + head * p.valueSize + element : value.column();
    const float gain = loadOrZero<T>(hasGate, p.gain, element, p.gain);
    const float logRate = p.logRates[head];
    const float stepBias = p.stepBiases[head];
    pdlWaitAndTrigger();

    for (int start = first;;) {
        const int count = IsUsualStep ? 1 : min(stagedRows, end - start);
        const unsigned liveRows = __ballot_sync(wholeWarp, isAskedLive);
        const auto isLive = [&](int i) { return i < count && (liveRows >> i & 1) != 0; };
        float inputs[stagedRows][2];
#pragma unroll
        for (int i = 0; i < stagedRows; ++i) {
            const auto inputAt = [&](int column) {
                return loadOrZero<T>(isLive(i) && column >= 0, p.qkvz, p.inputIndex(start + i, column), p.gain);
            };
            inputs[i][0] = inputAt(queryOrKey.column());
            inputs[i][1] = inputAt(secondColumn);
        }
        if (uniformWarpIndex() == threads / warpLanes - 1 && laneIndex() < count) {
            const std::int64_t index = p.rateIndex(start + laneIndex(), head);
            DeltaGates gates = DeltaGates::from(loadElement<T>(p.rates, index),
                                                loadElement<T>(p.rates, index + p.valueHeads), logRate, stepBias);
            if (!isLive(laneIndex())) gates = {};
            staged[laneIndex()].strength = gates.strength;
            staged[laneIndex()].decay = gates.decay();
            staged[laneIndex()].store = store;
        }
        if (start != first) __syncthreads();  // The rows before have been written.
#pragma unroll
        for (int i = 0; i < stagedRows; ++i) {
            if (i >= count) break;
            const float x = queryOrKey.next(p, inputs[i][0]);
            staged[i].queryAndKey[half][element] = x;
            if (half == 0) staged[i].value[element] = value.next(p, inputs[i][1]);
            if (half == 1) staged[i].gate[element] = gain * inputs[i][1] * quickSigmoid(inputs[i][1]);
            const float squares = reduceLanes(x * x, Sum{});
            if (laneIndex() == 0) staged[i].squares[half][element / warpLanes] = squares;
            if (const std::int32_t to = __shfl_sync(wholeWarp, store, i); to >= 0) {
                queryOrKey.store(p, to, head);
                value.store(p, to, head);
            }
        }
        __syncthreads();
#pragma unroll 1
        for (int i = 0; i < count; ++i) {
            state.step(staged[i]);
            if (staged[i].store >= 0) state.store(p, p.stateOf(staged[i].store, head));
        }
        __syncthreads();
        if (const int i = uniformWarpIndex(); i < count)
            writeRow<T>(p, staged[i], isLive(i), p.yIndex(start + i, head));
        start += count;
        if (IsUsualStep || start == end) return;
        isAskedLive = p.isLive(askedFrom(start));
        store = p.storeOf(askedFrom(start));
    }
}

}  // namespace

void runRecurrence(const CudaQueue& queue, const DeltaNetProblem& p) {
    // One more sequence stands for the rows past the last, unless the chunks' norm will see to them.
    const bool zeroesPadding = p.offsets != nullptr && p.chunks == nullptr;
    const LaunchShape shape{.blocks = (std::int64_t{p.sequences} + (zeroesPadding ? 1 : 0)) * p.valueHeads,
                            .threads = threads,
                            .sharesMultiprocessor = true};
    if (p.offsets == nullptr && p.type != DType::F32 && hasChunkedSizes(p)) {
        return withNarrowElement(p.type, [&]<class T>() { launchKernel(queue, recurrenceKernel<T, true>, shape, p); });
    }
    withElement(p.type, [&]<class T>() { launchKernel(queue, recurrenceKernel<T, false>, shape, p); });
}

}  // namespace keel::kernels
