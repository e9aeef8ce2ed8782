#pragma once

#include "Kernels/Experts/Gate.cuh"
#include "Kernels/Linear/Epilogue.cuh"
#include "Kernels/Linear/WeightFormats.cuh"

// What the grouped products share. On tensor cores the weights are a product's rows, and the slots its columns, of
// which there may be few.
namespace keel::kernels {

/// The tiles of the experts whose matrices a product has. Read them only after waiting.
class OwnTiles {
public:
    __device__ explicit OwnTiles(const ExpertProductProblem& p) {
        const std::int32_t* const firsts = p.routing.firstTileOfExpert + p.firstExpert;
        tiles_ = p.routing.tiles + firsts[0];
        count_ = firsts[p.matrices.experts] - firsts[0];
        firstExpert_ = p.firstExpert;
    }

    __device__ int count() const { return count_; }
    /// Its expert is counted among the matrices.
    __device__ SlotTile operator[](int index) const {
        SlotTile tile = tiles_[index];
        tile.expert -= firstExpert_;
        return tile;
    }

private:
    const SlotTile* tiles_;
    int count_;
    int firstExpert_;
};

__device__ inline int inputRowOf(const ExpertProductProblem& p, int slot) {
    return p.gathers ? p.routing.rowOfSlot[slot] : slot;
}

/// A warp multiplies a band of 16 rows of a matrix, in two lines of eight, and a thread has one row of each line. The
/// steps between rows are such that those two are a gate and what it multiplies, or else neighbouring outputs.
struct Bands {
    int count;  ///< In a matrix.
    int rowStep;
    int lineStep;
    int bandStep;

    explicit Bands(const ExpertProductProblem& p)
        : count(static_cast<int>(p.matrices.rows / 16)),
          rowStep(p.gated ? 1 : 2),
          lineStep(p.gated ? 8 * count : 1),
          bandStep(p.gated ? 8 : 16) {}

    /// Among all the matrices' rows. A band past the last stands for that one.
    __device__ int weightRow(int expert, int band, int line, int row) const {
        return expert * 16 * count + min(band, count - 1) * bandStep + line * lineStep + row * rowStep;
    }
};

/// A product, in the forms that the tensor cores' kernels want.
struct GroupedProduct {
    ExpertProductProblem problem;
    LinearProblem stacked;
    Bands bands;
    SigmoidGate gate;

    explicit GroupedProduct(const ExpertProductProblem& p)
        : problem(p), stacked(p.matrices.stacked(p.routing.type)), bands(p), gate(p.gate) {}
};

/// Finishes a warp's band. It asks for the rows' scales and biases as it is made, so make it ahead of the products.
template <class Format>
class BandOutput {
public:
    __device__ BandOutput(const GroupedProduct& product, const SlotTile& tile, int band)
        : product_(product),
          tile_(tile),
          band_(band),
          upper_(product.stacked, product.bands.weightRow(tile.expert, band, 0, fragmentRow())),
          lower_(product.stacked, product.bands.weightRow(tile.expert, band, 1, fragmentRow())) {}

    /// `sums` has an accumulator fragment for each eight slots.
    template <int Slots>
    __device__ __forceinline__ void store(const float* sums) const {
        if (band_ >= product_.bands.count) return;
        const float biases[]{upper_.bias.value(product_.stacked), lower_.bias.value(product_.stacked)};
        const auto upper = [&](int first, int i) { return sums[first / 2 + i] * upper_.scale + biases[0]; };
        const auto lower = [&](int first, int i) { return sums[first / 2 + 2 + i] * lower_.scale + biases[1]; };
        // In pairs of outputs.
        const unsigned bandWidth = product_.bands.bandStep / 2;
        const std::size_t stride = product_.bands.count * bandWidth;
        auto* to = static_cast<std::uint32_t*>(product_.problem.y) + tile_.first * stride + band_ * bandWidth;
        if (product_.problem.gated) {
            to += fragmentRow() * stride + fragmentPair();
            const int left = tile_.count - fragmentRow();
#pragma unroll
            for (int first = 0; first < Slots; first += 8, to += 8 * stride) {
                const auto gated = [&](int i) { return product_.gate(upper(first, i), lower(first, i)); };
                const std::uint32_t pair = transposed(packPair<T>(gated(0), gated(1)));
                if (first < left) *to = pair;
            }
            return;
        }
        to += 2 * fragmentPair() * stride + fragmentRow();
        const int left = tile_.count - 2 * fragmentPair();
#pragma unroll
        for (int first = 0; first < Slots; first += 8, to += 8 * stride) {
            const std::uint32_t pairs[]{packPair<T>(upper(first, 0), lower(first, 0)),
                                        packPair<T>(upper(first, 1), lower(first, 1))};
            if (first < left) to[0] = pairs[0];
            if (first + 1 < left) to[stride] = pairs[1];
        }
    }

private:
    using T = typename Format::Element;

    const GroupedProduct& product_;
    SlotTile tile_;
    int band_;
    RowTerms<Format> upper_;
    RowTerms<Format> lower_;
};

/// Calls `body.template operator()<Format>()` for a weight that meets 16-bit inputs.
template <class Body>
void withNarrowFormat(const LinearProblem& p, const Body& body) {
    if (p.quantization != Quantization::None) return withQuantizedFormat(p, body);
    withNarrowElement(p.type, [&]<class T>() { body.template operator()<Dense<T>>(); });
}

/// Returns false, having done nothing, on a card without sm_90a, or if the rows of x are shorter than a step.
bool tryGroupedOnWarpgroups(const CudaQueue& queue, const GroupedProduct& product);

}  // namespace keel::kernels
