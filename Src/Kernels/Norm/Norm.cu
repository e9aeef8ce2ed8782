#include "Kernels/Norm/Norm.h"
#include "Kernels/Norm/NormalizeRow.cuh"

namespace keel::kernels {
namespace {

template <class T, int N>
__global__ __launch_bounds__(maxRowThreads) void normKernel(NormProblem p) {
    pdlWaitAndTrigger();
    const std::int64_t start = blockIdx.x * p.width;
    if (p.residual != nullptr) {
        // No barrier follows, because each thread reads back only the packs that it wrote.
        forEachPack<N>(p.width, [&](std::int64_t column) {
            Floats<N> sum = loadPack<T, N>(p.x, start + column);
            const Floats<N> residual = loadPack<T, N>(p.residual, start + column);
#pragma unroll
            for (int i = 0; i < N; ++i) sum[i] += residual[i];
            storePack<T, N>(p.sum, start + column, sum);
        });
    }
    normalizeRow<T, N>({p.kind, p.epsilon, p.gainOffset, p.gain, p.bias}, p.width,
                       static_cast<const T*>(p.residual != nullptr ? p.sum : p.x) + start, static_cast<T*>(p.y) + start,
                       p.addend != nullptr ? static_cast<const T*>(p.addend) + start : nullptr);
}

constexpr int narrowThreads = 128;

/// For rows that a few lanes can hold, where a block for each would be bound by the rate at which blocks start. The
/// last rows go first: the layer before wrote them last, so they are still in L2, as the first will be for the next.
template <class T, int Lanes>
__global__ __launch_bounds__(narrowThreads) void narrowNormKernel(NormProblem p) {
    constexpr int N = widePack<T>;
    const std::int64_t row = p.rows - 1 - gridThread() / Lanes;
    const int width = static_cast<int>(p.width);
    const auto forEachHeld = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < heldPacks; ++i) {
            if (const int column = (i * Lanes + threadIdx.x % Lanes) * N; row >= 0 && column < width) visit(i, column);
        }
    };
    const auto hold = [&](uint4(&packs)[heldPacks], const void* from, std::int64_t start) {
        forEachHeld([&](int i, int column) {
            packs[i] = *reinterpret_cast<const uint4*>(static_cast<const T*>(from) + start + column);
        });
    };

    uint4 gains[heldPacks]{};
    uint4 biases[heldPacks]{};
    uint4 x[heldPacks]{};
    hold(gains, p.gain, 0);
    if (p.bias != nullptr) hold(biases, p.bias, 0);
    pdlWaitAndTrigger();
    hold(x, p.x, row * width);

    const auto meanOf = [&](auto term) {
        float share = 0;
        forEachHeld([&](int i, int) {
            const Floats<N> pack = unpack<T>(x[i]);
#pragma unroll
            for (int j = 0; j < N; ++j) share += term(pack[j]);
        });
        return reduceLanes<1, Lanes>(share, Sum{}) / static_cast<float>(width);
    };
    const float mean = p.kind == NormKind::Layer ? meanOf([](float value) { return value; }) : 0;
    const float scale = rsqrtf(meanOf([mean](float value) { return (value - mean) * (value - mean); }) + p.epsilon);
    forEachHeld([&](int i, int column) {
        Floats<N> pack = unpack<T>(x[i]);
        const Floats<N> gain = unpack<T>(gains[i]);
        const Floats<N> bias = unpack<T>(biases[i]);
#pragma unroll
        for (int j = 0; j < N; ++j) pack[j] = (pack[j] - mean) * scale * (gain[j] + p.gainOffset) + bias[j];
        storePack<T, N>(p.y, row * width + column, pack);
    });
}

/// Returns false if a row is too wide for this many lanes.
template <int Lanes>
bool tryNarrow(const CudaQueue& queue, const NormProblem& p) {
    if (p.width * sizeOf(p.type) > Lanes * heldPacks * sizeof(uint4)) return false;
    const LaunchShape shape{
        .blocks = ceilDiv(p.rows * Lanes, narrowThreads), .threads = narrowThreads, .sharesMultiprocessor = true};
    withElement(p.type, [&]<class T>() { launchKernel(queue, narrowNormKernel<T, Lanes>, shape, p); });
    return true;
}

}  // namespace

void launch(const CudaQueue& queue, const NormProblem& p) {
    const bool wide = allowsWidePacks(p.type, p.width, p.x, p.residual, p.gain, p.bias, p.addend, p.sum, p.y);
    const bool plain = p.residual == nullptr && p.addend == nullptr;
    if (wide && plain && (tryNarrow<warpLanes / 2>(queue, p) || tryNarrow<warpLanes>(queue, p))) return;
    withPack(p.type, wide,
             [&]<class T, int N>() { launchKernel(queue, normKernel<T, N>, blockPerRow(p.rows, p.width / N), p); });
}

}  // namespace keel::kernels
