#include <algorithm>
#include <cmath>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/DeltaNet/DeltaNet.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/DeltaNet/DeltaNetCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/DeltaNet/HeadMatrix-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

Source floatsAt(const float* data) {
    return {data, DType::F32};
}

Destination floatsTo(float* data) {
    return {data, DType::F32};
}

float dotOf(const float* a, const float* b, int size) {
    return sumOver(size,
                   [&](std::int64_t i, int count) { return floatsAt(a).load(i, count) * floatsAt(b).load(i, count); });
}

void scaleFloats(float* x, int size, float factor) {
    for (int i = 0; i < size; ++i) x[i] *= factor;
}

DeltaGates gatesOf(const DeltaNetProblem& p, int row, int head) {
    const Source rates = Source{p.rates, p.type} + p.rateIndex(row, head);
    return DeltaGates::from(rates[0], rates[p.valueHeads], p.logRates[head], p.stepBiases[head]);
}

/// A head's convolution, which is fed one row at a time.
struct HeadWindow {
    float filters[maxDeltaTaps][maxDeltaChannels];
    float inputs[maxDeltaTaps][maxDeltaChannels];  ///< Oldest first.

    void start(const DeltaNetProblem& p, int head) {
        forParts(p, [&](int first, int size) {
            float stored[maxDeltaHeadSize * maxDeltaTaps];
            const Source from = Source{p.filters, p.type} + std::int64_t{p.columnOf(head, first)} * p.taps;
            copyElements(from, floatsTo(stored), std::int64_t{size} * p.taps);
            for (int tap = 0; tap < p.taps; ++tap) {
                for (int i = 0; i < size; ++i) filters[tap][first + i] = stored[i * p.taps + tap];
            }
        });
        for (int tap = 0; tap < p.taps; ++tap) std::ranges::fill(inputs[tap], 0.0F);
    }

    void push(const DeltaNetProblem& p, int row, int head) {
        for (int tap = 1; tap < p.taps; ++tap) std::copy_n(inputs[tap], p.channels(), inputs[tap - 1]);
        float* const newest = inputs[p.taps - 1];
        if (!p.isLive(row)) return void(std::fill_n(newest, p.channels(), 0.0F));
        forParts(p, [&](int first, int size) {
            const Source from = Source{p.qkvz, p.type} + p.inputIndex(row, p.columnOf(head, first));
            copyElements(from, floatsTo(newest + first), size);
        });
    }

    /// The newest row's channels, after SiLU.
    void convolve(const DeltaNetProblem& p, float* to) const {
        forVectors(p.channels(), [&](std::int64_t i, int count) {
            Vector sum = splat(0);
            for (int tap = 0; tap < p.taps; ++tap) {
                sum = hn::MulAdd(floatsAt(filters[tap]).load(i, count), floatsAt(inputs[tap]).load(i, count), sum);
            }
            floatsTo(to).store(activate(Activation::Silu, sum), i, count);
        });
    }

    /// Calls body(first channel, size) for q, k and v.
    template <class Body>
    static void forParts(const DeltaNetProblem& p, const Body& body) {
        for (int part = 0; part < 3; ++part) body(part * p.keySize, part < 2 ? p.keySize : p.valueSize);
    }
};

void toUnitLength(float* x, int size) {
    scaleFloats(x, size, 1 / std::sqrt(dotOf(x, x, size) + unitLengthEpsilon));
}

struct Workspace {
    HeadMatrix state;
    HeadWindow window;
};

void writeZeros(const DeltaNetProblem& p, std::int64_t first, std::int64_t size) {
    forVectors(size, [&](std::int64_t i, int count) { Destination{p.y, p.type}.store(splat(0), first + i, count); });
}

void writeGated(const DeltaNetProblem& p, int row, int head, float* read) {
    scaleFloats(read, p.valueSize, p.queryScale());
    const float meanSquare = dotOf(read, read, p.valueSize) / static_cast<float>(p.valueSize);
    const Vector factor = splat(1 / std::sqrt(meanSquare + p.normEpsilon));
    const Source gates = Source{p.qkvz, p.type} + p.gateIndex(row, head);
    const Destination y = Destination{p.y, p.type} + p.yIndex(row, head);
    forVectors(p.valueSize, [&](std::int64_t i, int count) {
        const Vector normalized = floatsAt(read).load(i, count) * factor * Source{p.gain, p.type}.load(i, count);
        y.store(normalized * activate(Activation::Silu, gates.load(i, count)), i, count);
    });
}

void runHead(const DeltaNetProblem& p, int sequence, int head, Workspace& own) {
    const int first = p.offsetOf(sequence);
    const int end = p.offsetOf(sequence + 1);
    if (end <= first) return;
    const auto historyOf = [&](std::int32_t slot, int tap) {
        return Destination{p.histories, p.type} + (p.historyIndex(slot, head) + std::int64_t{tap - 1} * p.channels());
    };
    own.window.start(p, head);
    own.state.clear(p.keySize, p.valueSize);
    if (const std::int32_t slot = p.loadOf(sequence); slot >= 0) {
        own.state.load(p.stateOf(slot, head));
        for (int tap = 1; tap < p.taps; ++tap) {
            copyElements({historyOf(slot, tap).data, p.type}, floatsTo(own.window.inputs[tap]), p.channels());
        }
    }

    float q[maxDeltaChannels];
    float* const k = q + p.keySize;
    const float* const v = k + p.keySize;
    float read[maxDeltaHeadSize];
    for (int row = first; row < end; ++row) {
        own.window.push(p, row, head);
        if (!p.isLive(row)) {
            writeZeros(p, p.yIndex(row, head), p.valueSize);
            continue;
        }
        own.window.convolve(p, q);
        toUnitLength(q, p.keySize);
        toUnitLength(k, p.keySize);
        const DeltaGates gates = gatesOf(p, row, head);
        const float decay = gates.decay();

        own.state.multiply(k, read);
        for (int i = 0; i < p.valueSize; ++i) read[i] = v[i] - decay * read[i];
        own.state.update(decay, k, gates.strength, read);
        own.state.multiply(q, read);
        writeGated(p, row, head, read);

        if (const std::int32_t slot = p.storeOf(row); slot >= 0) {
            own.state.store(p.stateOf(slot, head));
            for (int tap = 1; tap < p.taps; ++tap) {
                copyElements(floatsAt(own.window.inputs[tap]), historyOf(slot, tap), p.channels());
            }
        }
    }
}

void deltaNet(ThreadPool& threads, const DeltaNetProblem& p) {
    const std::int64_t used = p.yIndex(p.offsetOf(p.sequences), 0);
    writeZeros(p, used, p.yIndex(p.rows, 0) - used);
    threads.forEach(std::int64_t{p.sequences} * p.valueHeads, [&](std::int64_t task, int thread) {
        runHead(p, static_cast<int>(task / p.valueHeads), static_cast<int>(task % p.valueHeads),
                threads.workspace<Workspace>(thread));
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const DeltaNetProblem& problem) {
    KEEL_DISPATCH(deltaNet)(threads, problem);
}
#endif
