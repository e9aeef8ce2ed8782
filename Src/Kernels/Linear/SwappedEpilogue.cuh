#pragma once

#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Cuda/Cluster.cuh"
#include "Kernels/Linear/Epilogue.cuh"
#include "Kernels/Linear/SwappedProducts.cuh"

// The end of a tile in SwappedLinear.cu. Its sums are transposed, so they are staged in the shared memory that the ring
// has left, with their scales and bias and in the type of y. The activation, the gate and the residual then follow as
// they are copied out. Few warps share this work and nothing hides it, so it is kept to few instructions.
namespace keel::kernels::swapped {

/// The sums of one warp, as another block sent them.
template <int Rows>
using Part = float4[Rows / 8][warpLanes];

/// Fills in the epilogue's part of a cut, and gives the bytes of shared memory that it needs.
template <int Rows>
int planEpilogue(const LinearProblem& p, Cut& cut) {
    constexpr int padding = 16;  // Against bank conflicts.
    cut.ownedWarps = ceilDiv(cut.consumers * warpgroupWarps, cut.splits);
    cut.stagedStride = cut.ownedWarps * 16 * static_cast<int>(sizeOf(p.outputType)) + padding;
    return Rows * cut.stagedStride + cut.ownedWarps * (cut.splits - 1) * sizeof(Part<Rows>);
}

__device__ __noinline__ inline float activateApart(Activation kind, float value) {
    return activate(kind, value);
}

/// A thread copies the same 16 bytes of outputs from each of its staged rows to y.
template <class T, int Rows>
class CopyOut {
    static constexpr int batch = Rows / 16 < 8 ? Rows / 16 : 8;

public:
    __device__ CopyOut(const Share& share, const char* staged) : p_(share.p), cut_(share.cut) {
        const int size = p_.outputType == DType::F32 ? 4 : 2;
        const unsigned packs = min(cut_.ownedWarps * 16, cut_.tileOutputs) * size / 16;
        const int row = threadIdx.x / packs;
        const int column = share.tile.split * cut_.ownedWarps * 16 * size + threadIdx.x % packs * 16;
        const std::int64_t rowBytes = p_.outputs * size;
        const std::int64_t inRow = std::int64_t{share.tile.output} * size + column;
        step_ = cut_.consumers * warpgroupThreads / packs;
        const bool exists = row < step_ && column < cut_.tileOutputs * size && inRow < rowBytes;
        rowsLeft_ = exists ? min(cut_.tileRows, static_cast<int>(p_.rows) - share.tile.row) - row : 0;
        from_ = staged + row * cut_.stagedStride + threadIdx.x % packs * 16;
        to_ = (share.tile.row + row) * rowBytes + inRow;
        toStep_ = step_ * rowBytes;
    }

    __device__ void requestResiduals() {
#pragma unroll
        for (int i = 0; i < batch; ++i) residuals_[i] = residual(i);
    }

    template <class Out>
    __device__ void run() {
        if (p_.activation != Activation::None || p_.gated) return runActivated<Out>();
#pragma unroll 1
        while (true) {
#pragma unroll
            for (int i = 0; i < batch; ++i) {
                if (i * step_ < rowsLeft_) output(i) = sumOf<Out>(staged(i), residuals_[i]);
            }
            advance(batch);
            if (rowsLeft_ <= 0) return;
            requestResiduals();
        }
    }

private:
    template <class Out>
    __device__ void runActivated() {
        constexpr int pack = widePack<Out>;
#pragma unroll 1
        for (; rowsLeft_ > 0; advance(1)) {
            const uint4 added = residual(0);
            Floats<pack> values = unpack<Out>(staged(0));
            const Floats<pack> factors = unpack<Out>(staged(0, p_.gated ? cut_.tileOutputs * sizeof(Out) : 0));
            const auto apply = [&](auto function) {
#pragma unroll
                for (int i = 0; i < pack; ++i) values[i] = function(values[i]) * (p_.gated ? factors[i] : 1);
            };
            // Only the gates' usual activations get straight code, in which the elements overlap.
            switch (p_.activation) {
                case Activation::Silu: apply([](float value) { return activate(Activation::Silu, value); }); break;
                case Activation::GeluTanh:
                    apply([](float value) { return activate(Activation::GeluTanh, value); });
                    break;
                default: apply([&](float value) { return activateApart(p_.activation, value); });
            }
            uint4 bits;
            storePack<Out, pack>(&bits, 0, values);
            output(0) = sumOf<Out>(bits, added);
        }
    }

    template <class Out>
    __device__ static uint4 sumOf(const uint4& a, const uint4& b) {
        using Word = std::conditional_t<sizeof(Out) == 2, PairOf<T>, float>;
        const auto add = [](std::uint32_t x, std::uint32_t y) {
            return bitsAs<std::uint32_t>(bitsAs<Word>(x) + bitsAs<Word>(y));
        };
        return {add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w)};
    }

    __device__ uint4 staged(int i, int offset = 0) const {
        return *reinterpret_cast<const uint4*>(from_ + i * step_ * cut_.stagedStride + offset);
    }
    __device__ uint4 residual(int i) const {
        if (p_.residual == nullptr || i * step_ >= rowsLeft_) return {};
        return *reinterpret_cast<const uint4*>(static_cast<const char*>(p_.residual) + to_ + i * toStep_);
    }
    __device__ uint4& output(int i) const {
        return *reinterpret_cast<uint4*>(static_cast<char*>(p_.y) + to_ + i * toStep_);
    }

    __device__ void advance(int count) {
        rowsLeft_ -= count * step_;
        from_ += count * step_ * cut_.stagedStride;
        to_ += count * toStep_;
    }

    const LinearProblem& p_;
    const Cut& cut_;
    int step_;  ///< In rows.
    int rowsLeft_;
    const char* from_;
    std::int64_t to_;  ///< In bytes, as is its step.
    std::int64_t toStep_;
    uint4 residuals_[batch];
};

template <class Operands, int Rows>
class Epilogue {
    using T = typename Operands::Element;
    using Sums = float[Rows / 2];

public:
    /// Made before the products, which then hide its loads.
    __device__ Epilogue(const Share& share, const Cursor& start)
        : p_(share.p),
          cut_(share.cut),
          share_(share),
          staged_(start.stage()),
          trailer_(start.trailer()),
          terms_{{p_, share.weightRow(0)}, {p_, share.weightRow(1)}} {
        if constexpr (Operands::roundsInput) {
            pdlWait();
            const float* const scales = p_.roundedInput().template scales<float>(p_.x) + share.tile.row;
            for (int row = threadIdx.x; row < Rows && share.tile.row + row < p_.rows; row += threads())
                trailer_.inputScales[row] = scales[row];
        }
    }

    __device__ void finish(Sums& sums) const {
        constexpr bool hasSpareRegisters = Rows <= 64;
        pdlWait();
        CopyOut<T, Rows> copy{share_, staged_};
        if constexpr (hasSpareRegisters) copy.requestResiduals();

        cut_.splits > 1 ? meetCluster() : syncConsumers();  // All have finished with their rings.
        const bool isOwn = cut_.splits == 1 || gather(sums);
        const bool isWide = Operands::allowsFp32 && p_.outputType == DType::F32;
        if (isOwn) isWide ? stageWide(sums) : stageNarrow(sums);
        if constexpr (!hasSpareRegisters) copy.requestResiduals();
        syncConsumers();
        isWide ? copy.template run<float>() : copy.template run<T>();
    }

private:
    __device__ int threads() const { return cut_.consumers * warpgroupThreads; }
    __device__ void syncConsumers() const { asm volatile("bar.sync 1, %0;" ::"r"(threads()) : "memory"); }
    /// This warp's place among those that the block owns.
    __device__ int ownWarp() const { return share_.warp - share_.tile.split * cut_.ownedWarps; }

    /// The split-K reduction: a warp's sums go through distributed shared memory to their owner, which adds them in a
    /// fixed order. Returns whether that is this block.
    __device__ bool gather(Sums& sums) const {
        const int others = cut_.splits - 1;
        const int split = share_.tile.split;
        const int owner = static_cast<unsigned>(share_.warp) / cut_.ownedWarps;
        auto* const parts = reinterpret_cast<Part<Rows>*>(staged_ + Rows * cut_.stagedStride) +
                            (share_.warp - owner * cut_.ownedWarps) * others;
        if (owner != split) {
            auto& part = parts[split < owner ? split : split - 1];
#pragma unroll
            for (int i = 0; i < Rows / 2; i += 4) {
                sendTo(owner, part[i / 4][laneIndex()], {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]},
                       trailer_.gathered);
            }
            return false;
        }
        const int owned = min(cut_.ownedWarps, cut_.consumers * warpgroupWarps - split * cut_.ownedWarps);
        if (ownWarp() == 0 && laneIndex() == 0) trailer_.gathered.arriveExpecting(owned * others * sizeof *parts);
        trailer_.gathered.awaitPhase(0);
#pragma unroll 1
        for (int other = 0; other < others; ++other) {
#pragma unroll
            for (int i = 0; i < Rows / 2; i += 4) {
                const Floats<4> four = loadPack<float, 4>(&parts[other][i / 4][laneIndex()], 0);
#pragma unroll
                for (int j = 0; j < 4; ++j) sums[i + j] += four[j];
            }
        }
        return true;
    }

    __device__ static int rowOf(int i) { return i / 4 * 8 + 2 * fragmentPair() + i % 2; }

    __device__ float valueOf(const Sums& sums, int i) const {
        return terms_[i / 2 % 2](p_, Operands::roundsInput ? sums[i] * trailer_.inputScales[rowOf(i)] : sums[i]);
    }

    __device__ void stageNarrow(const Sums& sums) const {
        const int row = laneIndex() / 16 * 8 + laneIndex() % 8;
        char* const own = staged_ + row * cut_.stagedStride + (ownWarp() * 16 + (laneIndex() & 8)) * sizeof(T);
        const auto pair = [&](int i) { return packPair<T>(valueOf(sums, i), valueOf(sums, i + 1)); };
#pragma unroll
        for (int i = 0; i < Rows / 2; i += 8)
            storeMatrices<true>(own + 2 * i * cut_.stagedStride, {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
    }

    __device__ void stageWide(const Sums& sums) const {
        char* const own = staged_ + (ownWarp() * 16 + fragmentRow()) * sizeof(float);
#pragma unroll
        for (int i = 0; i < Rows / 2; ++i)
            storeElement<float>(own + rowOf(i) * cut_.stagedStride, i / 2 % 2 * 8, valueOf(sums, i));
    }

    const LinearProblem& p_;
    const Cut& cut_;
    const Share& share_;
    char* staged_;
    Trailer& trailer_;
    RowTerms<Operands> terms_[2];
};

}  // namespace keel::kernels::swapped
