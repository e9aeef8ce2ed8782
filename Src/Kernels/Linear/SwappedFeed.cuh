#pragma once

#include "Kernels/Cuda/TensorMap.cuh"
#include "Kernels/Linear/SwappedTiling.h"

// The producer side of SwappedLinear.cu, which loads x and the weights into shared memory by TMA.
namespace keel::kernels::swapped {

inline constexpr int mostStages = 24;

/// A product under one tiling.
struct Cut {
    int tileRows;  ///< Of x. They are spread evenly, and what lies past them in a stage is stale.
    int tilesDown;
    int tileOutputs;  ///< With a gate, a tile has these gate rows and then as many that they multiply.
    int consumers;
    int splits;
    int steps;  ///< Through all the inputs, a stage at a time.
    int stages;
    int stageBytes;
    int copiedBytes;  ///< Into a stage.
    int ringBytes;
    int ownedWarps;    ///< Each block of a cluster finishes the outputs of this many warps.
    int stagedStride;  ///< Bytes between the rows of those, in shared memory.
};

/// This block's part of the product. Blocks that share weights are neighbours, so that L2 serves all but the first.
struct Place {
    int split;
    int row;
    int output;
    int firstStep;
    int steps;

    __device__ explicit Place(const Cut& cut)
        : split(blockIdx.x % cut.splits),
          row(blockIdx.x / cut.splits % cut.tilesDown * cut.tileRows),
          output(blockIdx.x / cut.splits / cut.tilesDown * cut.tileOutputs),
          firstStep(split * cut.steps / cut.splits),
          steps((split + 1) * cut.steps / cut.splits - firstStep) {}
};

struct TensorMaps {
    CUtensorMap x;
    CUtensorMap weight;
};

/// What follows the ring in shared memory.
struct Trailer {
    Barrier filled[mostStages];
    Barrier drained[mostStages];
    Barrier gathered;  ///< The other blocks' sums are in.
    alignas(8) float inputScales[mostRows];
};

/// A place in a ring whose depth is chosen at launch. A stage holds the panels of x and then the weights.
class Cursor {
public:
    __device__ Cursor(char* ring, const Cut& cut) : ring_(ring), cut_(cut) {}

    __device__ Trailer& trailer() const { return *reinterpret_cast<Trailer*>(ring_ + cut_.ringBytes); }
    __device__ int slot() const { return slot_; }
    __device__ char* stage() const { return ring_ + slot_ * cut_.stageBytes; }
    __device__ Barrier& filled() const { return trailer().filled[slot_]; }
    __device__ void awaitData() const { filled().awaitPhase(parity_); }
    __device__ void awaitRoom() const { trailer().drained[slot_].awaitPhase(parity_ ^ 1); }

    __device__ void advance() {
        if (++slot_ < cut_.stages) return;
        slot_ = 0;
        parity_ ^= 1;
    }

private:
    char* ring_;
    const Cut& cut_;
    int slot_ = 0;
    unsigned parity_ = 0;
};

/// The producer thread. With PDL, its first weights load before the previous kernel has ended. It triggers the next
/// kernel only near its own last load, so that the next weights are read while memory would be idle.
template <class Operands, int Rows>
__device__ void feed(const Cut& cut, const Place& tile, const TensorMaps& maps, const Cursor& start) {
    constexpr int panelBytes = sizeof(Panel<std::uint16_t, Rows>);
    const auto loadWeights = [&](const Cursor& at, int step) {
        const int3 corner{(tile.firstStep + step) * (Operands::weightBytes / 2), tile.output, 0};
        char* const to = at.stage() + Operands::panels * panelBytes;
        at.filled().arriveExpecting(cut.copiedBytes);
        if (cut.tilesDown == 1) {
            copyBox(to, maps.weight, corner, at.filled(), readOncePolicy());
        } else {
            copyBox(to, maps.weight, corner, at.filled());
        }
    };

    prefetchMap(maps.x);
    const int early = min(cut.stages, tile.steps);
    Cursor ahead = start;
#pragma unroll 1
    for (int step = 0; step < early; ++step, ahead.advance()) loadWeights(ahead, step);
    pdlWait();

    Cursor at = start;
    const int triggerStep = max(tile.steps - 3, 0);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, at.advance()) {
        if (step >= early) {
            at.awaitRoom();
            loadWeights(at, step);
        }
#pragma unroll
        for (int panel = 0; panel < Operands::panels; ++panel) {
            copyBox(at.stage() + panel * panelBytes, maps.x,
                    {((tile.firstStep + step) * Operands::panels + panel) * panelWidth, tile.row, 0}, at.filled());
        }
        if (step == triggerStep) pdlTrigger();
    }
}

}  // namespace keel::kernels::swapped
