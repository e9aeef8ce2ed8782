#pragma once

#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Cuda/Cluster.cuh"
#include "Kernels/Linear/SwappedProducts.cuh"

// The end of a tile in SwappedLinear.cu. Its sums are transposed, so they pass through the shared memory that the ring
// has left. There the blocks of a cluster also find each other's, and each finishes some rows of y.
namespace keel::kernels::swapped {

/// One consumer's sums. The padding spares them bank conflicts.
template <int Rows>
using StagedSums = float[Rows][consumerRows + 4];

/// Gives the bytes of shared memory that the epilogue needs.
template <int Rows>
int planEpilogue(const LinearProblem& /*p*/, const Cut& cut) {
    return cut.consumers * sizeof(StagedSums<Rows>);
}

/// Four neighbours in the bias, the residual or y. They are kept as bits until they are used, since converting them
/// would wait for the load.
template <class T>
class Quad {
public:
    Quad() = default;
    __device__ Quad(const LinearProblem& p, const void* operand, std::int64_t index) {
        if (operand == nullptr) return;
        if (p.outputType == DType::F32) {
            bits_ = *reinterpret_cast<const uint4*>(static_cast<const float*>(operand) + index);
        } else {
            const uint2 narrow = *reinterpret_cast<const uint2*>(static_cast<const T*>(operand) + index);
            bits_ = {narrow.x, narrow.y};
        }
    }

    __device__ Floats<4> values(const LinearProblem& p) const {
        const Floats<8> narrow = unpack<T>(bits_);
        return p.outputType == DType::F32 ? unpack<float>(bits_)
                                          : Floats<4>{narrow[0], narrow[1], narrow[2], narrow[3]};
    }

    __device__ static void store(const LinearProblem& p, std::int64_t index, const Floats<4>& values) {
        if (p.outputType == DType::F32) return storePack<float, 4>(p.y, index, values);
        *reinterpret_cast<uint2*>(static_cast<T*>(p.y) + index) = {packPair<T>(values[0], values[1]),
                                                                   packPair<T>(values[2], values[3])};
    }

private:
    uint4 bits_{};
};

/// A thread finishes the same four outputs in each of its rows, a batch of rows at a time so that their loads overlap.
template <class Operands, int Rows>
class Epilogue {
    using T = typename Operands::Element;
    static constexpr int batch = Rows <= 32 ? 1 : Rows <= 64 ? 2 : 4;

public:
    __device__ Epilogue(const Share& share, const Cursor& start)
        : p_(share.p), cut_(share.cut), share_(share), staged_(reinterpret_cast<StagedSums<Rows>*>(start.stage())) {
        if constexpr (Operands::hasRowScale) {
#pragma unroll
            for (int line = 0; line < 2; ++line)
                scales_[line] = p_.quantized().template scales<float>(p_.weight)[share.weightRow(line)];
        }
    }

    __device__ void finish(const float (&sums)[Rows / 2]) const {
        const int quads = cut_.tileOutputs / 4;
        const int column = threadIdx.x % quads * 4;
        const int output = share_.tile.output + column;
        const int rows = output < p_.outputs ? min(cut_.tileRows, static_cast<int>(p_.rows) - share_.tile.row) : 0;
        const int stride = (p_.gated ? 16 : 8) * cut_.splits;
        const Quad<T> bias{p_, rows > 0 ? p_.bias : nullptr, output};
        const Quad<T> factorBias{p_, rows > 0 && p_.gated ? p_.bias : nullptr, output + p_.outputs};

        pdlWait();
        syncConsumers();  // All have finished with the ring.
        stage(sums);
        cut_.splits > 1 ? publishInCluster() : syncConsumers();

#pragma unroll 1
        for (int first = threadIdx.x / quads * cut_.splits + share_.tile.split; first < rows; first += batch * stride) {
            int row[batch]{};
            Quad<T> residuals[batch];
            float scales[batch];
            const auto indexOf = [&](int i) {
                return std::int64_t{share_.tile.row + row[i]} * static_cast<int>(p_.outputs) + output;
            };
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                row[i] = first + i * stride < rows ? first + i * stride : first;
                residuals[i] = {p_, p_.residual, indexOf(i)};
                scales[i] = Operands::roundsInput
                                ? p_.roundedInput().template scales<float>(p_.x)[share_.tile.row + row[i]]
                                : 1;
            }
            Floats<4> values[batch];
            gather(values, row, column, scales, bias);
            activateAll(values);
            if (p_.gated) {
                Floats<4> factors[batch];
                gather(factors, row, column + cut_.tileOutputs, scales, factorBias);
                forEach([&](int i, int j) { values[i][j] *= factors[i][j]; });
            }
            if (p_.residual != nullptr) forEach([&](int i, int j) { values[i][j] += residuals[i].values(p_)[j]; });
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                if (first + i * stride < rows) Quad<T>::store(p_, indexOf(i), values[i]);
            }
        }
        if (cut_.splits > 1) meetCluster();
    }

private:
    template <class Visit>
    __device__ static void forEach(Visit visit) {
#pragma unroll
        for (int i = 0; i < 4 * batch; ++i) visit(i / 4, i % 4);
    }

    __device__ void syncConsumers() const {
        asm volatile("bar.sync 1, %0;" ::"r"(cut_.consumers * warpgroupThreads) : "memory");
    }

    __device__ void stage(const float (&sums)[Rows / 2]) const {
        float* const own = &staged_[share_.consumer()][2 * fragmentPair()][share_.tileRow(0) % consumerRows];
#pragma unroll
        for (int i = 0; i < Rows / 2; ++i)
            own[(i / 4 * 8 + i % 2) * (consumerRows + 4) + i / 2 % 2 * 8] = sums[i] * scales_[i / 2 % 2];
    }

    /// The split-K reduction, in a fixed order.
    __device__ void gather(Floats<4> (&values)[batch], const int (&row)[batch], int column,
                           const float (&scales)[batch], const Quad<T>& bias) const {
        constexpr int together = batch == 4 ? 2 : 4;
        const auto placeOf = [&](int i) -> const float4& {
            return reinterpret_cast<const float4&>(staged_[column / consumerRows][row[i]][column % consumerRows]);
        };
        if (cut_.splits == 1) {
#pragma unroll
            for (int i = 0; i < batch; ++i) values[i] = loadPack<float, 4>(&placeOf(i), 0);
        } else {
            forEach([&](int i, int j) { values[i][j] = 0; });
#pragma unroll 1
            for (int first = 0; first < cut_.splits; first += together) {
                float4 parts[together][batch]{};
#pragma unroll
                for (int i = 0; i < together * batch; ++i) {
                    if (first + i / batch < cut_.splits)
                        parts[i / batch][i % batch] = loadFrom(first + i / batch, placeOf(i % batch));
                }
#pragma unroll
                for (const auto& part : parts)
                    forEach([&](int i, int j) { values[i][j] += bitsAs<Floats<4>>(part[i])[j]; });
            }
        }
        const Floats<4> biases = bias.values(p_);
        forEach([&](int i, int j) { values[i][j] = values[i][j] * scales[i] + biases[j]; });
    }

    /// The usual activations have straight code.
    __device__ void activateAll(Floats<4> (&values)[batch]) const {
        const auto apply = [&](Activation kind) {
            forEach([&](int i, int j) { values[i][j] = activate(kind, values[i][j]); });
        };
        if (p_.activation == Activation::Silu) {
            apply(Activation::Silu);
        } else if (p_.activation == Activation::GeluTanh) {
            apply(Activation::GeluTanh);
        } else if (p_.activation != Activation::None) {
            forEach([&](int i, int j) { values[i][j] = activateApart(p_.activation, values[i][j]); });
        }
    }
    __device__ __noinline__ static float activateApart(Activation kind, float value) { return activate(kind, value); }

    const LinearProblem& p_;
    const Cut& cut_;
    const Share& share_;
    StagedSums<Rows>* staged_;
    float scales_[2]{1, 1};
};

}  // namespace keel::kernels::swapped
