// Each tile of an expert's rows is a linear layer of its own, which all the threads share.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>

#include "Compute/ThreadPool.h"
#include "Kernels/Experts/ExpertsGradient.h"
#include "Kernels/Ranking.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Experts/ExpertsCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Slopes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// The softmax of a row whose experts have been chosen.
class RowSoftmax {
public:
    RowSoftmax(const RoutingProblem& p, std::int64_t row) : scores_(p.scores + row * p.experts) {
        const std::int32_t* const chosen = p.expertOfPair + row * p.chosen;
        highest_ = scores_[chosen[0]];
        for (int i = 0; i < (p.normalizesChosen ? p.chosen : p.experts); ++i)
            total_ += std::exp(scores_[p.normalizesChosen ? chosen[i] : i] - highest_);
    }

    float operator()(int expert) const { return std::exp(scores_[expert] - highest_) / total_; }

private:
    const float* scores_;
    float highest_;
    float total_ = 0;
};

void chooseExperts(const RoutingProblem& p, std::int64_t row) {
    std::array<TopKey, mostExperts> keys;
    for (int expert = 0; expert < p.experts; ++expert)
        keys[expert] = topKeyOf(p.scores[row * p.experts + expert], expert);
    std::partial_sort(keys.begin(), keys.begin() + p.chosen, keys.begin() + p.experts, std::greater{});
    std::int32_t* const chosen = p.expertOfPair + row * p.chosen;
    std::transform(keys.begin(), keys.begin() + p.chosen, chosen, indexOfKey);

    const RowSoftmax softmax{p, row};
    const Source scales{p.shareScales, p.type};
    for (int rank = 0; rank < p.chosen; ++rank)
        p.shareOfPair[row * p.chosen + rank] = softmax(chosen[rank]) * (scales ? scales[chosen[rank]] : 1);
}

void route(ThreadPool& threads, const RoutingProblem& p) {
    threads.forRows(p.rows, std::int64_t{p.experts} * p.chosen, [&](std::int64_t row) { chooseExperts(p, row); });

    std::array<int, mostExperts> counts{};
    for (int pair = 0; pair < p.pairs(); ++pair) ++counts[p.expertOfPair[pair]];
    std::array<int, mostExperts> nextSlot{};
    int tiles = 0;
    for (int expert = 0, first = 0; expert < p.experts; first += counts[expert++]) {
        nextSlot[expert] = first;
        p.firstTileOfExpert[expert] = tiles;
        for (int done = 0; done < counts[expert]; done += p.tileSlots)
            p.tiles[tiles++] = {expert, first + done, std::min(p.tileSlots, counts[expert] - done)};
    }
    p.firstTileOfExpert[p.experts] = tiles;
    for (int pair = 0; pair < p.pairs(); ++pair) {
        const int slot = nextSlot[p.expertOfPair[pair]]++;
        p.slotOfPair[pair] = slot;
        p.rowOfSlot[slot] = pair / p.chosen;
    }
}

/// The two sides of a gate, whose product is its result. Comparisons clamp them, so that a NaN stays one.
struct GateSides {
    GateSides(const ExpertGate& gate, Vector g, Vector u) {
        if (!gate.clamps) {
            opening = activate(gate.activation, g);
            factor = u;
            return;
        }
        const Vector limit = splat(gate.limit);
        g = hn::IfThenElse(g > limit, limit, g);
        opening = g / (splat(1) + exp(splat(-gate.slope) * g));
        factor = hn::IfThenElse(hn::Abs(u) > limit, hn::CopySign(limit, u), u) + splat(1);
    }

    Vector opening;
    Vector factor;
};

void multiplyTile(ThreadPool& threads, const ExpertProductProblem& p, const SlotTile& tile) {
    const DType type = p.routing.type;
    const auto& [quantization, experts, rows, inputs, weight, bias] = p.matrices;
    const Destination gathered{p.scratch, type};
    const Destination sums{gathered.as<std::byte>() + p.cpuTileBytes(inputs), type};
    const Destination y = Destination{p.y, type} + tile.first * p.outputs();
    const Source x{p.x, type};
    if (p.gathers) {
        threads.forRows(tile.count, inputs, [&](std::int64_t i) {
            std::memcpy((gathered + i * inputs).data, (x + p.routing.rowOfSlot[tile.first + i] * inputs).data,
                        inputs * sizeOf(type));
        });
    }

    const std::int64_t firstRow = (tile.expert - p.firstExpert) * rows;
    LinearProblem layer = p.matrices.stacked(type);
    layer.rows = tile.count;
    layer.outputs = rows;
    layer.x = p.gathers ? gathered.data : (x + tile.first * inputs).data;
    layer.bias = (Source{bias, type} + firstRow).data;
    layer.y = p.gated ? sums.data : y.data;
    layer.scratch = sums.as<std::byte>() + p.cpuTileBytes(rows);
    if (quantization == Quantization::None) {
        layer.weight = (Source{weight, type} + firstRow * inputs).data;
    } else {
        layer.rowsBefore = firstRow;
        layer.rowsAfter = (experts - 1) * rows - firstRow;
    }
    launch(threads, layer);
    if (!p.gated) return;

    const std::int64_t width = p.outputs();
    threads.forRows(tile.count, width, [&](std::int64_t row) {
        const Destination both = sums + row * rows;
        forVectors(width, [&](std::int64_t i, int count) {
            const GateSides sides{p.gate, both.load(i, count), both.load(width + i, count)};
            y.store(sides.opening * sides.factor, row * width + i, count);
        });
    });
}

void multiplyExperts(ThreadPool& threads, const ExpertProductProblem& p) {
    const std::int32_t* const firstTiles = p.routing.firstTileOfExpert + p.firstExpert;
    for (int tile = firstTiles[0]; tile < firstTiles[p.matrices.experts]; ++tile)
        multiplyTile(threads, p, p.routing.tiles[tile]);
}

void mix(ThreadPool& threads, const MixProblem& p) {
    const RoutingProblem& routing = p.routing;
    threads.forRows(routing.rows, routing.chosen * p.width, [&](std::int64_t row) {
        const Source x{p.x, routing.type};
        const Source residual = Source{p.residual, routing.type} + row * p.width;
        const Destination y = Destination{p.y, routing.type} + row * p.width;
        forVectors(p.width, [&](std::int64_t i, int count) {
            Vector sum = splat(0);
            for (std::int64_t pair = row * routing.chosen; pair < (row + 1) * routing.chosen; ++pair) {
                sum = hn::MulAdd(x.load(routing.slotOfPair[pair] * p.width + i, count),
                                 splat(routing.shareOfPair[pair]), sum);
            }
            y.store(residual ? sum + residual.load(i, count) : sum, i, count);
        });
    });
}

/// Returns the gradient of the pair's share, which is dy times its expert's result.
float backThroughGate(const ExpertsGradientProblem& p, std::int64_t pair) {
    const RoutingProblem& routing = p.routing;
    const std::int64_t slot = routing.slotOfPair[pair];
    const Source dHidden = Source{p.dHidden, routing.type} + slot * p.width;
    const Destination sums = Destination{p.sums, routing.type} + 2 * slot * p.width;
    const float ofHidden = sumOver(p.width, [&](std::int64_t i, int count) {
        const Vector g = sums.load(i, count);
        const Vector u = sums.load(p.width + i, count);
        const Vector given = dHidden.load(i, count);
        const GateSides sides{p.gate, g, u};
        const Vector limit = splat(p.gate.clamps ? p.gate.limit : infinity);
        const Vector slope = p.gate.clamps ? slopeWithSigmoid(g, g * splat(p.gate.slope), splat(p.gate.slope))
                                           : slopeOf(p.gate.activation, g);
        sums.store(hn::IfThenZeroElse(g > limit, given * sides.factor * slope), i, count);
        sums.store(hn::IfThenZeroElse(hn::Abs(u) > limit, given * sides.opening), p.width + i, count);
        return given * sides.opening * sides.factor;
    });
    if (p.downBias == nullptr) return ofHidden;
    const Source dy = Source{p.dy, routing.type} + pair / routing.chosen * p.outputs;
    const Source bias = Source{p.downBias, routing.type} + routing.expertOfPair[pair] * p.outputs;
    return ofHidden +
           sumOver(p.outputs, [&](std::int64_t i, int count) { return dy.load(i, count) * bias.load(i, count); });
}

void expertsGradient(ThreadPool& threads, const ExpertsGradientProblem& p) {
    const RoutingProblem& routing = p.routing;
    threads.forRows(routing.rows, routing.chosen * p.width, [&](std::int64_t row) {
        const std::int64_t first = row * routing.chosen;
        const std::int64_t end = first + routing.chosen;
        float total = 0;
        for (std::int64_t pair = first; pair < end; ++pair) {
            p.dShares[pair] = backThroughGate(p, pair);
            total += p.dShares[pair] * routing.shareOfPair[pair];
        }
        const RowSoftmax softmax{routing, row};
        float* const dScores = p.dScores + row * routing.experts;
        for (int expert = 0; expert < routing.experts; ++expert)
            dScores[expert] = routing.normalizesChosen ? 0 : -softmax(expert) * total;
        for (std::int64_t pair = first; pair < end; ++pair) {
            const int expert = routing.expertOfPair[pair];
            dScores[expert] = p.dShares[pair] * routing.shareOfPair[pair] - softmax(expert) * total;
        }
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const RoutingProblem& problem) {
    KEEL_DISPATCH(route)(threads, problem);
}

void keel::kernels::launch(ThreadPool& threads, const ExpertProductProblem& problem) {
    KEEL_DISPATCH(multiplyExperts)(threads, problem);
}

void keel::kernels::launch(ThreadPool& threads, const MixProblem& problem) {
    KEEL_DISPATCH(mix)(threads, problem);
}

void keel::kernels::launch(ThreadPool& /*threads*/, const FewRowExpertsProblem& /*problem*/) {
    throw std::logic_error("the few-row kernel for experts is only for CUDA");
}

void keel::kernels::launch(ThreadPool& threads, const ExpertsGradientProblem& problem) {
    KEEL_DISPATCH(expertsGradient)(threads, problem);
}
#endif
