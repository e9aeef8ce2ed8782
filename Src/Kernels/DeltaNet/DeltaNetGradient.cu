#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/DeltaNet/Edges.h"
#include "Kernels/DeltaNet/Sigmoid.cuh"
#include "Kernels/DeltaNet/Sweeps.h"

namespace keel::kernels {
namespace {

constexpr int side = maxDeltaHeadSize;

template <class T>
struct Elements {
    __device__ static float load(const void* data, std::int64_t index) { return loadElement<T>(data, index); }
    __device__ static void store(void* data, std::int64_t index, float value) { storeElement<T>(data, index, value); }
    __device__ static float sigmoid(float x) { return quickSigmoid(x); }
};

/// A matrix of which each thread has a column. What lies past its rows stays zero.
class Columns {
public:
    __device__ explicit Columns(float* staged) : staged_(staged) {}

    __device__ void clear(int rows, int columns) {
        rows_ = rows;
        columns_ = columns;
        forRows([](int, float& own) { own = 0; });
    }
    __device__ void store(float* to) {
        forRows([&](int row, float own) {
            if (row < rows_ && threadIdx.x < columns_) to[row * columns_ + threadIdx.x] = own;
        });
    }
    __device__ float dotOf(int column, const float* stored) {
        float sum = 0;
        forRows([&](int row, float own) { sum += own * stored[min(row, rows_ - 1) * columns_ + column]; });
        return sum;
    }
    __device__ void multiply(const float* column, float* product) {
        stage(column);
        float sums[4] = {};
        forRows([&](int row, float own) { sums[row % 4] += staged_[row] * own; });
        product[threadIdx.x] = sums[0] + sums[1] + sums[2] + sums[3];
    }
    __device__ void update(float decay, const float* column, float factor, const float* row) {
        const float term = threadIdx.x < columns_ ? factor * row[threadIdx.x] : 0;
        stage(column);
        forRows([&](int i, float& own) { own = fmaf(staged_[i], term, decay * own); });
    }

private:
    template <class Body>
    __device__ void forRows(const Body& body) {
#pragma unroll
        for (int row = 0; row < side; ++row) body(row, own_[row]);
    }
    __device__ void stage(const float* column) {
        const float element = threadIdx.x < rows_ ? column[threadIdx.x] : 0;
        __syncthreads();
        staged_[threadIdx.x] = element;
        __syncthreads();
    }

    float own_[side];
    float* staged_;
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

template <class T>
__global__ __launch_bounds__(side) void sweepKernel(const __grid_constant__ DeltaNetGradientProblem problem) {
    __shared__ __align__(16) float vectors[3][side];
    Block<T> team{{}, Columns{vectors[0]}, vectors[1], vectors[2]};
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
            launchKernel(queue, sweepKernel<T>, {std::int64_t{p.sequences} * p.valueHeads, side}, problem);
        }
        launchKernel(queue, columnKernel<T>, threadPerPack(ChunkScratch::tilesOf(p) * p.convolvedWidth()), problem);
        launchKernel(queue, decayKernel<T>, threadPerPack(problem.headIndex(p.rows, 0)), problem);
    });
}

}  // namespace keel::kernels
