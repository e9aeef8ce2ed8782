#pragma once

#include "Kernels/Bidirectional/Share.cuh"
#include "Kernels/Cuda/RunningSoftmax.cuh"

// What the two tensor-core kernels share.
namespace keel::kernels::bidirectional {

inline constexpr int warpRows = 16;
inline constexpr int tileRows = 64;

/// Stops the compiler from working an address out afresh at every use.
template <class T>
__device__ void keepInRegister(T*& pointer) {
    asm("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
}

/// Rows of D elements in shared memory, with zeros past the end of their sequence. Their 16-byte packs are swizzled, so
/// that the eight rows of an ldmatrix have no bank conflicts. Rows of 64 and 128 then form the panels of Hopper.cuh.
template <class T, int D>
class Tile {
public:
    /// Lanes that move a row together, a pack each. Some idle unless the size is a power of two.
    static constexpr int rowLanes = D <= 32 ? 4 : D <= 64 ? 8 : D <= 128 ? 16 : 32;

    /// In row `base + row`. The base is a multiple of eight, which leaves the swizzle alone and folds into a constant.
    __device__ T* at(int base, unsigned row, unsigned column) {
        const unsigned swizzle = row / (8 / swizzled) % swizzled;
        return &panels_[column / width][row][column % width ^ swizzle * 8] + base * width;
    }

private:
    static constexpr int width = D % 64 == 0 ? 64 : D;
    static constexpr int swizzled = (width & -width) / 8;  ///< Packs that trade places.

    T panels_[D / width][tileRows][width];
};

/// This lane's row of the four matrices that make 16 x 16, down and then across.
template <class T, int D>
__device__ const T* squareAt(Tile<T, D>& tile, int row, int column) {
    return tile.at(row, laneIndex() % 16, column + laneIndex() / 16 * 8);
}

/// The same, across and then down, as a right operand that is transposed has them.
template <class T, int D>
__device__ const T* squareAcrossAt(Tile<T, D>& tile, int row, int column) {
    const unsigned lane = laneIndex();
    return tile.at(row, lane / 16 * 8 + lane % 8, column + lane / 8 % 2 * 8);
}

template <class T>
__device__ void multiplySquares(float* c, const uint4& a, const uint4& b) {
    auto* const halves = reinterpret_cast<float (*)[4]>(c);
    multiplyAdd<T>(halves[0], a, b.x, b.y);
    multiplyAdd<T>(halves[1], a, b.z, b.w);
}

/// One step of the main loop: some queries against one tile of their keys.
struct alignas(16) Step {
    int firstQuery;
    int queries;   ///< Zero says that no step is left.
    int keysDone;  ///< By their earlier steps.
    int keysLeft;  ///< These included.

    __device__ bool isFirst() const { return keysDone == 0; }
    __device__ bool isLast() const { return keysLeft <= tileRows; }
};

/// Leaves a warp's scores as they are.
struct AnyDistance {
    template <int Keys>
    __device__ void apply(float (&)[tileRows / 2], int) const {}
};

/// A warp's quarter of a tile of queries, for the heads that lie side by side in it. `Products` has the tensor-core
/// instructions.
template <class T, class Products>
class WarpQueries {
    using Tile = Products::Operand;

public:
    __device__ explicit WarpQueries(const Problem& p)
        : p_(p), y_(static_cast<T*>(p.y) + p.yIndex(firstRow_ + outputRow(), headOfBlock(p)) + outputColumn()) {
        keepInRegister(y_);
    }

    __device__ bool hasAnyOf(int rows) const { return firstRow_ < rows; }

    __device__ void begin(Tile& queries) {
        products_.takeQueries(queries);
#pragma unroll
        for (auto& softmax : softmax_) softmax = {};
    }

    /// A sequence's last step is cut short where it can be, so that 197 keys cost as much as 208.
    template <class Terms = AnyDistance>
    __device__ void attend(Tile& keys, Tile& values, int rows, int liveKeys, const Terms& terms = {}) {
        if (liveKeys > 32) return step<tileRows>(keys, values, rows, liveKeys, terms);
        liveKeys > 16 ? step<32>(keys, values, rows, liveKeys, terms) : step<16>(keys, values, rows, liveKeys, terms);
    }

    /// After the last step, for a tile of one head.
    __device__ void addSink() {
#pragma unroll
        for (auto& row : softmax_[0].rows) row.template addSink<T>(p_.sinks, headOfBlock(p_));
    }

    /// The epilogue. Results are staged in this warp's rows of a tile, so that the stores to y are coalesced.
    __device__ void store(Tile& tile, int firstQuery, int rows) const {
        if (p_.logSumExp != nullptr) storeLogSumExp(firstQuery, rows);
        __syncwarp();
#pragma unroll
        for (int head = 0; head < heads; ++head) {
            softmax_[head].finish([&](int column, const uint4& matrices) {
                const std::uint32_t pairs[]{matrices.x, matrices.y, matrices.z, matrices.w};
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    T* const pack = tile.at(firstRow_ + i % 2 * 8, fragmentRow(), head * headSize + column + i / 2 * 8);
                    reinterpret_cast<std::uint32_t*>(pack)[fragmentPair()] = pairs[i];
                }
            });
        }
        __syncwarp();

        if (outputColumn() >= heads * headSize) return;
        constexpr int rowsAtOnce = warpLanes / rowLanes;
        T* y = y_ + p_.yIndex(firstQuery, 0);
#pragma unroll
        for (int down = 0; down < warpRows; down += rowsAtOnce, y += p_.yIndex(rowsAtOnce, 0)) {
            keepInRegister(y);
            const T* const from = tile.at(firstRow_ + down / 8 * 8, down % 8 + outputRow(), outputColumn());
            const uint4 pack = *reinterpret_cast<const uint4*>(from);
            if (down < rows - firstRow_ - outputRow()) *reinterpret_cast<uint4*>(y) = pack;
        }
    }

private:
    static constexpr int heads = Products::heads;
    static constexpr int headSize = Products::headSize;
    static constexpr int rowLanes = Tile::rowLanes;

    __device__ static int outputRow() { return laneIndex() / rowLanes; }
    __device__ static int outputColumn() { return laneIndex() % rowLanes * 8; }

    __device__ void storeLogSumExp(int firstQuery, int rows) const {
#pragma unroll
        for (int i = 0; i < 2 * heads; ++i) {
            const RunningRow<4>& softmax = softmax_[i / 2].rows[i % 2];
            const float logarithm = softmax.shift - __log2f(softmax.normalizer());
            const int row = firstRow_ + i % 2 * 8 + fragmentRow();
            if (row < rows && fragmentPair() == 0)
                p_.logSumExp[p_.statisticIndex(firstQuery + row, headOfBlock(p_) * heads + i / 2)] = logarithm;
        }
    }

    template <int Keys, class Terms>
    __device__ void step(Tile& keys, Tile& values, int rows, int liveKeys, const Terms& terms) {
#pragma unroll
        for (int head = 0; head < heads; ++head) {
            float scores[tileRows / 2];
            products_.template score<Keys>(scores, keys, head);
            if (hasAnyOf(rows)) {  // A warp with no rows may still have to join its warpgroup's products.
                terms.template apply<Keys>(scores, firstRow_);
                if (liveKeys < Keys) mask<Keys>(scores, liveKeys);
                softmax_[head].template weigh<Keys / 16>(scores, p_.scale * log2OfE, weights_);
            }
            products_.template sumValues<Keys>(softmax_[head].sums, weights_, values, head);
        }
    }

    template <int Keys>
    __device__ static void mask(float (&scores)[tileRows / 2], int liveKeys) {
        constexpr int surelyLive = Keys == 16 ? 0 : Keys / 2;
#pragma unroll
        for (int i = surelyLive / 2; i < Keys / 2; ++i) {
            if (i / 4 * 8 + i % 2 >= liveKeys - 2 * fragmentPair()) scores[i] = -INFINITY;
        }
    }

    const Problem& p_;
    const int firstRow_ = uniformWarpIndex() * warpRows % unsigned{tileRows};
    T* y_;  ///< This lane's first pack, were a tile to begin at row zero.
    Products products_;
    uint4 weights_[tileRows / 16]{};  ///< Kept here so that steps of every length use the same registers.
    RunningFragment<T, headSize> softmax_[heads];
};

}  // namespace keel::kernels::bidirectional
