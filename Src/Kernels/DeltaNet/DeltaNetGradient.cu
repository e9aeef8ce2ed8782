#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/DeltaNet/Edges.h"
#include "Kernels/DeltaNet/Sweeps.h"

namespace keel::kernels {
namespace {

constexpr int side = maxDeltaHeadSize;

template <class T>
struct Elements {
    __device__ static float load(const void* data, std::int64_t index) { return loadElement<T>(data, index); }
    __device__ static void store(void* data, std::int64_t index, float value) { storeElement<T>(data, index, value); }
    __device__ static float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
};

/// A matrix in shared memory, of which each thread has a column.
class Columns {
public:
    __device__ explicit Columns(float* memory) : own_(memory + threadIdx.x) {}

    __device__ void clear(int rows, int columns) {
        rows_ = threadIdx.x < columns ? rows : 0;
        columns_ = columns;
        for (int row = 0; row < rows_; ++row) at(row) = 0;
    }
    __device__ void store(float* to) {
        for (int row = 0; row < rows_; ++row) to[row * columns_ + threadIdx.x] = at(row);
    }
    __device__ float dotOf(int column, const float* stored) {
        float sum = 0;
        for (int row = 0; row < rows_; ++row) sum += at(row) * stored[row * columns_ + column];
        return sum;
    }
    __device__ void multiply(const float* column, float* product) {
        float sum = 0;
#pragma unroll 16
        for (int row = 0; row < rows_; ++row) sum += column[row] * at(row);
        product[threadIdx.x] = sum;
    }
    __device__ void update(float decay, const float* column, float factor, const float* row) {
        const float term = rows_ > 0 ? factor * row[threadIdx.x] : 0;
#pragma unroll 16
        for (int i = 0; i < rows_; ++i) at(i) = fmaf(column[i], term, decay * at(i));
    }

private:
    __device__ float& at(int row) { return own_[row * side]; }

    float* own_;
    int rows_ = 0;
    int columns_ = 0;
};

template <class T>
struct Block : Elements<T> {
    Columns matrix;
    float* product;
    float* gainSums;

    template <class Body>
    __device__ static void each(int size, const Body& body) {
        if (threadIdx.x < size) body(static_cast<int>(threadIdx.x));
    }
    template <class Term>
    __device__ static float sum(int size, const Term& term) {
        return reduceBlock(threadIdx.x < size ? term(static_cast<int>(threadIdx.x)) : 0.0F, Sum{});
    }
    __device__ static void sync() { __syncthreads(); }
};

struct SweepMemory {
    float matrix[side * side];
    float product[side];
    float gainSums[side];
};

template <class T>
__global__ __launch_bounds__(side) void sweepKernel(const __grid_constant__ DeltaNetGradientProblem problem) {
    extern __shared__ uint4 memory[];
    SweepMemory& shared = *reinterpret_cast<SweepMemory*>(memory);
    Block<T> team{{}, Columns{shared.matrix}, shared.product, shared.gainSums};
    const int heads = problem.forward.valueHeads;
    pdlWaitAndTrigger();
    Sweeps{problem, team, static_cast<int>(blockIdx.x / heads), static_cast<int>(blockIdx.x % heads)}.run();
}

template <class T>
__global__ void columnKernel(const __grid_constant__ DeltaNetGradientProblem problem) {
    const auto [tile, column] = placeOfThread<1>(problem.forward.convolvedWidth());
    pdlWaitAndTrigger();
    if (tile >= ChunkScratch::tilesOf(problem.forward)) return;
    ColumnGradient<Elements<T>>{problem, static_cast<int>(column)}.run(static_cast<int>(tile));
}

template <class T>
__global__ void decayKernel(const __grid_constant__ DeltaNetGradientProblem problem) {
    const auto [row, head] = placeOfThread<1>(problem.forward.valueHeads);
    pdlWaitAndTrigger();
    if (row < problem.forward.rows) decayGradient<Elements<T>>(problem, static_cast<int>(row), static_cast<int>(head));
}

}  // namespace

void launch(const CudaQueue& queue, const DeltaNetGradientProblem& problem) {
    const DeltaNetProblem& p = problem.forward;
    withElement(p.type, [&]<class T>() {
        if (p.mostRecurrentRows == 0) {
            chunkGradient(queue, problem);
        } else {
            launchKernel(queue, sweepKernel<T>, {std::int64_t{p.sequences} * p.valueHeads, side, sizeof(SweepMemory)},
                         problem);
        }
        launchKernel(queue, columnKernel<T>, threadPerPack(ChunkScratch::tilesOf(p) * p.convolvedWidth()), problem);
        launchKernel(queue, decayKernel<T>, threadPerPack(problem.headIndex(p.rows, 0)), problem);
    });
}

}  // namespace keel::kernels
