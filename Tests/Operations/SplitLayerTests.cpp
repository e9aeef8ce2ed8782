// One rank's share of a layer. The ranks run in turn on one device, and the tests add up their terms.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Support/Checks.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

using enum Quantization;
using Values = std::vector<double>;

Graph graphFor(Rank rank, ParameterPolicy policy = {.splits = true}, DeviceSpec target = DeviceSpec::named("h100"),
               Purpose purpose = Purpose::Inference) {
    target.rank = rank;
    return Graph{target, [=](std::string_view) { return policy; }, purpose};
}

/// The shares that count must follow one another, and fill their whole.
void checkTiling(const std::vector<Share>& shares) {
    std::int64_t next = 0;
    for (const Share& share : shares) {
        REQUIRE((share.count > 0 && share.first >= 0 && share.first + share.count <= share.whole));
        if (share.isSpare) continue;
        REQUIRE(share.first == next);
        next += share.count;
    }
    REQUIRE(next == shares.front().whole);
    REQUIRE(!shares.front().isSpare);
}

Values normalValues(std::int64_t count, double deviation = 1) {
    std::mt19937 random{static_cast<unsigned>(count)};
    std::normal_distribution normal{0.0, deviation};
    Values values(count);
    for (double& value : values) value = normal(random);
    return values;
}

Value constantOf(Graph graph, const std::string& name, DType type, const TensorShape& shape, const Values& values) {
    return graph.constant(name, type, shape, encode(type, values));
}

Values sumOfTerms(DeviceId device, int ranks, Quantization format, const WeightSource& weights,
                  const std::function<Value(const Graph&)>& termOf) {
    Values sum;
    for (int index = 0; index < ranks; ++index) {
        const auto context = contextOn(device);
        if (ranks > 1) detail::joinAbsentRanks(*context, {index, ranks});
        Graph graph = graphFor({index, ranks}, {.quantization = format, .splits = true}, context->getSpec());
        graph.output("term", termOf(graph) + 0.0);
        Network network{*context, Plan{graph, Placement::Guarded}, weights};
        network.run();
        const Values term = download(*context, network.view("term"));
        sum.resize(term.size());
        std::ranges::transform(sum, term, sum.begin(), std::plus{});
    }
    return sum;
}

/// As a share of the largest wanted value.
double worstError(const Values& found, const Values& wanted) {
    REQUIRE(found.size() == wanted.size());
    double worst = 0;
    double largest = 0;
    for (std::size_t i = 0; i < found.size(); ++i) {
        worst = std::isfinite(found[i]) ? std::max(worst, std::abs(found[i] - wanted[i])) : INFINITY;
        largest = std::max(largest, std::abs(wanted[i]));
    }
    return worst / largest;
}

}  // namespace

TEST_CASE("The ranks' shares of heads cover each once, beside its own key head", "[operations][split]") {
    for (int ranks = 1; ranks <= 17; ++ranks) {
        for (const int keyHeads : {1, 2, 3, 8}) {
            for (const int group : {1, 2, 7}) {
                CAPTURE(ranks, keyHeads, group);
                std::vector<Share> shares;
                for (int index = 0; index < ranks; ++index) {
                    const auto [heads, keys] = shareOfHeads(graphFor({index, ranks}), "o", keyHeads * group, keyHeads);
                    REQUIRE(heads.first / group == keys.first);
                    REQUIRE((heads.first + heads.count - 1) / group == keys.first + keys.count - 1);
                    REQUIRE(heads.count % keys.count == 0);
                    REQUIRE(keys.count <= (keyHeads + ranks - 1) / ranks);
                    REQUIRE((!heads.isSpare || ranks > keyHeads * group));
                    shares.push_back(heads);
                }
                checkTiling(shares);
            }
        }
    }
}

TEST_CASE("The ranks' shares of features cover each once, in whole blocks", "[operations][split]") {
    const auto [format, grain] = GENERATE(table<Quantization, int>({{None, 8}, {Fp8, 16}, {Mxfp4, 128}}));
    for (int ranks = 1; ranks <= 9; ++ranks) {
        for (const std::int64_t features : {1, 20, 129, 768, 2880, 28672}) {
            CAPTURE(format, ranks, features);
            std::vector<Share> shares;
            for (int index = 0; index < ranks; ++index) {
                shares.push_back(shareOfFeatures(graphFor({index, ranks}, {.quantization = format, .splits = true}),
                                                 "down", features));
                REQUIRE(shares.back().first % grain == 0);
                REQUIRE(shares.back().count <= features / ranks * 33 / 32 + grain + 1);
            }
            checkTiling(shares);
        }
    }
    CHECK(!shareOfFeatures(graphFor({1, 2}, {}), "down", 768).isSplit());
}

TEMPLATE_TEST_CASE("A layer that is split by its inputs has the whole matrix's quantized values", "[operations][split]",
                   Cpu, Cuda) {
    // Heads of this size end inside the blocks of every format.
    constexpr int heads = 5;
    constexpr std::int64_t headSize = 72;
    constexpr std::int64_t inputs = heads * headSize;
    constexpr std::int64_t outputs = 24;
    const bool transposed = GENERATE(false, true);
    HostWeights weights;
    weights.add("o.weight", DType::F32, transposed ? TensorShape{inputs, outputs} : TensorShape{outputs, inputs},
                normalValues(inputs * outputs));

    // Each row picks one column, so the result is the matrix.
    const auto columnsOf = [&](const Graph& graph) {
        const Share share = shareOfHeads(graph, "o.weight", heads, heads).heads.times(headSize);
        Values picks(inputs * share.count);
        for (std::int64_t i = 0; i < share.count; ++i) picks[(share.first + i) * share.count + i] = 1;
        return linear(constantOf(graph, "x", DType::F16, {inputs, share.count}, picks), "o",
                      {.features = outputs,
                       .bias = false,
                       .fp32Output = true,
                       .transposed = transposed,
                       .inputShare = share,
                       .leavesSum = true});
    };
    for (const Quantization format : {None, Fp8, Int8, Fp8Block, Int4, Int4Group64, Int4Group32, Mxfp4, Nvfp4}) {
        if (format == Int8 && TestType::id.type != DeviceType::Cpu) continue;
        const Values whole = sumOfTerms(TestType::id, 1, format, weights, columnsOf);
        for (const int ranks : {2, 3, 6}) {
            CAPTURE(transposed, toString(format), ranks);
            CHECK(worstError(sumOfTerms(TestType::id, ranks, format, weights, columnsOf), whole) < 1e-6);
        }
    }
}

TEMPLATE_TEST_CASE("The ranks' terms of a mixture of experts add up to the whole", "[operations][split]", Cpu, Cuda) {
    constexpr std::int64_t experts = 8;
    constexpr std::int64_t inputs = 128;
    constexpr std::int64_t width = 352;
    HostWeights weights;
    weights.add("e.gate_up_proj", DType::F32, {experts, 2 * width, inputs},
                normalValues(experts * 2 * width * inputs, 0.1));
    weights.add("e.gate_up_proj_bias", DType::F32, {experts, 2 * width}, normalValues(experts * 2 * width));
    weights.add("e.down_proj", DType::F32, {experts, inputs, width}, normalValues(experts * inputs * width, 0.1));
    weights.add("e.down_proj_bias", DType::F32, {experts, inputs}, normalValues(experts * inputs));

    const std::int64_t rows = GENERATE(1, 40);
    const auto mix = [&](const Graph& graph) {
        return mixtureOfExperts(constantOf(graph, "x", DType::F16, {rows, inputs}, normalValues(rows * inputs)),
                                constantOf(graph, "scores", DType::F32, {rows, experts}, normalValues(rows * experts)),
                                "e",
                                {.chosen = 2,
                                 .width = width,
                                 .bias = true,
                                 .widthShare = shareOfFeatures(graph, "e.down_proj", width),
                                 .leavesSum = true});
    };
    for (const Quantization format : {None, Fp8, Int4, Mxfp4}) {
        const Values whole = sumOfTerms(TestType::id, 1, format, weights, mix);
        for (const int ranks : {2, 4}) {
            CAPTURE(rows, toString(format), ranks);
            CHECK(worstError(sumOfTerms(TestType::id, ranks, format, weights, mix), whole) < 0x1p-9);
        }
    }
}

TEST_CASE("A split that cannot be right is refused", "[operations][split]") {
    using Refusal = std::invalid_argument;
    Graph graph = graphFor({1, 2}, {.quantization = Int4, .splits = true});
    const Value x = graph.input("x", DType::BF16, {3, 128});
    const Share share = shareOfFeatures(graph, "down.weight", 256);
    const Share stray{200, 128, 256, share.rank};
    CHECK_REFUSED(linear(x, "down", {.features = 8, .norm = Norm{"n"}, .inputShare = share}), Refusal, "no norm");
    CHECK_REFUSED(linear(x, "down", {.features = 8, .inputShare = share.times(2)}), Refusal, "share of 256 inputs");
    CHECK_REFUSED(linear(x, "down", {.features = 8, .inputShare = stray}), Refusal, "128 from 200 on, out of 256");
    CHECK_REFUSED(linear(x, "up", {.features = 300, .outputShares = {share}}), Refusal, "do not cover its 300");
    CHECK_REFUSED(joinedLinear(x, "up", {{"up", 256, Slice{{2, 256}, 0, 2}, {share}}}), Refusal,
                  "no slice of [2, 256]");
    CHECK_REFUSED(linear(x, "up", {.features = 256, .outputShares = {{0, 128, 256, {0, 2}}}}), Refusal,
                  "for rank 0 of 2");
    CHECK_REFUSED(linear(x, "head", {.features = 128, .residual = x, .splitsVocabulary = true}), Refusal,
                  "no residual");
    CHECK_REFUSED(mixtureOfExperts(x, graph.input("scores", DType::F32, {3, 4}), "e",
                                   {.chosen = 1, .width = 256, .widthShare = {64, 128, 256, share.rank}}),
                  Refusal, "that shareOfFeatures gives");
    CHECK_REFUSED(shareOfHeads(graph, "o", 7, 2), Refusal, "found 7 and 2");
    CHECK_REFUSED(splitHeads(graph, "o", splitHeads(graph, "o", AttentionOptions{4, 2, 8})), Refusal, "already split");
    CHECK(graph.keptTensors().empty());

    const Graph trained = graphFor({1, 2}, {.splits = true}, graph.target(), Purpose::Training);
    CHECK_REFUSED(shareOfFeatures(trained, "down.weight", 256), Refusal, "in training");
    Graph adapted = graphFor({1, 2}, {.lora = Lora{}, .splits = true});
    CHECK_REFUSED(linear(adapted.input("x", DType::BF16, {3, 128}), "down", {.features = 8, .inputShare = share}),
                  Refusal, "merge its adapter");
}
