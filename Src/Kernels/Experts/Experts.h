#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "Kernels/Linear/Linear.h"
#include "Kernels/Linear/LinearCpu.h"

// A mixture of experts. A pair is a row and one of its chosen experts, numbered row * chosen + rank. Sorted by expert,
// and then by that number, each pair has a slot. So an expert's rows are neighbours, and the slots are as many whatever
// the scores say.
namespace keel::kernels {

inline constexpr int mostExperts = 512;
inline constexpr int mostChosen = 32;

/// Some neighbouring slots of one expert.
struct alignas(16) SlotTile {
    std::int32_t expert;
    std::int32_t first;
    std::int32_t count;
};

/// Chooses each row's experts, and fills the tables that the other problems read. A NaN is the highest score.
struct RoutingProblem {
    DType type = DType::F32;  ///< Of the share scales, and of all the rows that follow these routes.
    std::int64_t rows = 0;
    int experts = 0;
    int chosen = 0;
    bool normalizesChosen = true;
    int tileSlots = 0;                  ///< The most in a tile.
    const float* scores = nullptr;      ///< [rows, experts]
    const void* shareScales = nullptr;  ///< [experts], or null

    SlotTile* tiles = nullptr;
    std::int32_t* firstTileOfExpert = nullptr;  ///< After the last expert's comes the number of tiles.
    std::int32_t* expertOfPair = nullptr;
    float* shareOfPair = nullptr;
    std::int32_t* slotOfPair = nullptr;
    std::int32_t* rowOfSlot = nullptr;

    KEEL_HOST_DEVICE std::int64_t pairs() const { return rows * chosen; }
    std::int64_t mostTiles() const { return pairs() < experts ? pairs() : experts + (pairs() - experts) / tileSlots; }
    std::int64_t tableWords() const { return 4 * mostTiles() + experts + 1 + 4 * pairs(); }

    /// Lays the tables out in that many words, which are aligned to 16 bytes.
    void placeTables(std::int32_t* words) {
        tiles = reinterpret_cast<SlotTile*>(words);
        firstTileOfExpert = words + 4 * mostTiles();
        expertOfPair = firstTileOfExpert + experts + 1;
        slotOfPair = expertOfPair + pairs();
        rowOfSlot = slotOfPair + pairs();
        shareOfPair = reinterpret_cast<float*>(rowOfSlot + pairs());
    }
};

/// activation(g) * u, or if it clamps g * sigmoid(slope * g) * (u + 1), with g up to the limit and u within it.
struct ExpertGate {
    Activation activation = Activation::None;
    bool clamps = false;
    float limit = 0;
    float slope = 0;
};

/// A matrix for each expert, one below another.
struct ExpertMatrices {
    Quantization quantization = Quantization::None;
    int experts = 0;
    std::int64_t rows = 0;  ///< Of each.
    std::int64_t inputs = 0;
    const void* weight = nullptr;  ///< [experts * rows, inputs]
    const void* bias = nullptr;    ///< [experts * rows], or null

    /// All of them as one layer, which is how the linear kernels' pieces take a weight.
    LinearProblem stacked(DType type) const {
        return {.type = type,
                .outputType = type,
                .inputs = inputs,
                .outputs = experts * rows,
                .weight = weight,
                .bias = bias,
                .quantization = quantization};
    }
};

/// A grouped product: y[slot] = x * matrix^T + bias, with the matrix of the slot's expert.
struct ExpertProductProblem {
    RoutingProblem routing;
    ExpertMatrices matrices;
    int firstExpert = 0;   ///< Whose matrix comes first. The slots of experts that have none here are left alone.
    bool gathers = false;  ///< Whether x has a row for each row that was routed, and not one for each slot.
    bool gated = false;    ///< Whether the first half of a matrix's results gates the second.
    ExpertGate gate;
    const void* x = nullptr;
    void* y = nullptr;        ///< [slots, outputs()]
    void* scratch = nullptr;  ///< For the CPU: cpuScratchBytes(), on a cache line.

    KEEL_HOST_DEVICE std::int64_t outputs() const { return gated ? matrices.rows / 2 : matrices.rows; }

    /// The CPU's scratch has room for a tile's rows of x, its sums, and what a linear layer needs.
    std::int64_t cpuTileBytes(std::int64_t width) const {
        return roundUp(routing.tileSlots * width * static_cast<std::int64_t>(sizeOf(routing.type)), 64);
    }
    std::int64_t cpuScratchBytes() const {
        return cpuTileBytes(matrices.inputs) + cpuTileBytes(matrices.rows) +
               routing.tileSlots * stagedRowBytes(matrices.stacked(routing.type));
    }
};

/// y[row] = residual[row] + the sum of x[slot] * share over the row's pairs, in the order of their ranks.
struct MixProblem {
    RoutingProblem routing;
    std::int64_t width = 0;
    const void* x = nullptr;
    const void* residual = nullptr;  ///< Or null.
    void* y = nullptr;
};

/// The whole layer for a few rows, on CUDA alone. It needs no tables: each block finds its row's experts for itself.
struct FewRowExpertsProblem {
    RoutingProblem routing;
    ExpertMatrices gateUp;
    ExpertMatrices down;
    ExpertGate gate;
    const void* x = nullptr;
    const void* residual = nullptr;  ///< Or null.
    void* hidden = nullptr;          ///< Scratch of [pairs, down.inputs].
    void* y = nullptr;

    const void* normGain = nullptr;  ///< If there is one, x is normalized first.
    const void* normBias = nullptr;
    NormKind normKind = NormKind::Rms;
    float normEpsilon = 0;
    float normGainOffset = 0;
};

/// The few-row kernel reads an expert again for each row that chose it, so it is for rows that seldom meet. A block
/// holds the hidden rows of all of one row's experts.
inline bool suitsFewRowExperts(const FewRowExpertsProblem& p) {
    const RoutingProblem& routing = p.routing;
    if (routing.rows > 1 && (routing.rows > 4 || 2 * routing.pairs() > routing.experts)) return false;
    const auto elementBytes = static_cast<std::int64_t>(sizeOf(routing.type));
    const std::int64_t held =
        std::max(routing.chosen * roundUp(p.down.inputs, 256), 2 * roundUp(p.gateUp.inputs, 256)) * elementBytes;
    return routing.type != DType::F32 && p.gateUp.inputs % 8 == 0 && p.down.inputs % 8 == 0 && held <= 32 << 10;
}

/// The heights of tile that the kernel on wgmma has, and the one on mma.sync.
inline constexpr int warpgroupHeights[]{32, 64, 128, 192};
inline constexpr int warpHeights[]{16, 64};

/// The least of the heights that holds this many slots, or else the last.
inline int heightFor(std::int64_t slots, std::span<const int> heights) {
    return *std::lower_bound(heights.begin(), heights.end() - 1, slots);
}

/// For RoutingProblem::tileSlots. A taller tile leaves a shallower ring, and a second tile reads the weights again.
inline int chooseTileSlots(const RoutingProblem& p, bool onCuda, int architecture) {
    if (!onCuda) return static_cast<int>(std::clamp<std::int64_t>(p.rows, 1, 256));
    const std::int64_t likelyMost = std::min(p.rows, 3 * p.pairs() / p.experts);
    return architecture == 90 ? heightFor(likelyMost, warpgroupHeights) : heightFor(likelyMost, warpHeights);
}

void launch(const CudaQueue& queue, const RoutingProblem& problem);
void launch(ThreadPool& threads, const RoutingProblem& problem);
void launch(const CudaQueue& queue, const ExpertProductProblem& problem);
void launch(ThreadPool& threads, const ExpertProductProblem& problem);
void launch(const CudaQueue& queue, const MixProblem& problem);
void launch(ThreadPool& threads, const MixProblem& problem);
void launch(const CudaQueue& queue, const FewRowExpertsProblem& problem);
/// Throws std::logic_error, since no plan for a CPU has this problem.
void launch(ThreadPool& threads, const FewRowExpertsProblem& problem);

}  // namespace keel::kernels
