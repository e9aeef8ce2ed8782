#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "Kernels/Sampling/GumbelNoise.h"
#include "Support/Checks.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;

/// Draws from one row of logits with each counter from zero up.
Ids draws(IExecutionContext& context, DType type, const std::vector<double>& logits, const Sampling& settings,
          int count) {
    Graph graph{context.getSpec()};
    const Value row = graph.input("logits", type, {1, std::ssize(logits)});
    const Value rows = pickRows(row, graph.input("zeros", DType::I32, {count}));
    graph.output("ids",
                 sample(rows, samplingInput(graph, "settings", count), graph.input("counters", DType::I32, {count})));
    Network network{context, Plan{graph, Placement::Guarded}};
    Ids counters(count);
    std::iota(counters.begin(), counters.end(), 0);
    network.write("logits", encode(type, logits));
    network.write("settings", std::vector(count, settings));
    network.write("counters", counters);
    network.run();
    return network.read<std::int32_t>("ids");
}

/// The probability of each token, found by sorting.
std::vector<double> distribution(const std::vector<double>& logits, const Sampling& settings) {
    std::vector<double> sorted = logits;
    std::ranges::sort(sorted, std::greater{});
    const auto weightsFrom = [&](const std::vector<double>& values, double lowest) {
        std::vector<double> weights = values;
        for (double& weight : weights)
            weight = weight >= lowest ? std::exp((weight - sorted[0]) / settings.temperature) : 0;
        const double total = std::reduce(weights.begin(), weights.end());
        for (double& weight : weights) weight /= total;
        return weights;
    };
    const bool cuts = settings.topK > 0 && settings.topK < std::ssize(sorted);
    const std::vector<double> topK = weightsFrom(sorted, cuts ? sorted[settings.topK - 1] : sorted.back());
    std::size_t last = 0;
    for (double mass = topK[0];
         (settings.topP >= 1 || mass < settings.topP) && last + 1 < topK.size() && topK[last + 1] > 0;) {
        mass += topK[++last];
    }
    return weightsFrom(logits,
                       std::max(sorted[last], sorted[0] + settings.temperature * std::log(double{settings.minP})));
}

std::vector<double> randomLogits(DType type, std::size_t count) {
    std::mt19937 bits{7};
    std::normal_distribution normal{0.0, 2.5};
    std::vector<double> logits(count);
    for (double& logit : logits) logit = normal(bits);
    return decode(type, encode(type, logits));
}

}  // namespace

TEMPLATE_TEST_CASE("A draw is the noisy best of the tokens that a sort keeps", "[sampling]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    for (const DType type : {DType::F32, DType::BF16, DType::F16}) {
        for (const std::size_t width : {1, 37, 50257}) {
            const std::vector<double> logits = randomLogits(type, width);
            for (const Sampling& settings : std::vector<Sampling>{{1, 0, 1, 1},
                                                                  {0.7F, 40, 1, 2},
                                                                  {1.5F, 0, 0.3F, 3},
                                                                  {2, 20000, 0.6F, 4},
                                                                  {1, 1, 1, 5},
                                                                  {1, 0, 1e-6F, 6},
                                                                  {1, 0, 0x1.fffffep-1F, 7},
                                                                  {1.5F, 0, 1, 8, 1, 0.05F},
                                                                  {2, 300, 0.7F, 9, 1, 0.2F}}) {
                CAPTURE(toString(type), width, settings.seed);
                const std::vector<double> kept = distribution(logits, settings);
                Ids expected(12);
                for (int counter = 0; counter < std::ssize(expected); ++counter) {
                    const kernels::GumbelNoise noise{settings.seed, counter};
                    std::vector<double> scores(width);
                    for (std::size_t id = 0; id < width; ++id) scores[id] = std::log(kept[id]) + noise(id);
                    expected[counter] = static_cast<std::int32_t>(std::ranges::max_element(scores) - scores.begin());
                }
                CHECK(draws(*context, type, logits, settings, 12) == expected);
            }
        }
    }
}

TEMPLATE_TEST_CASE("Draws follow the softmax", "[sampling]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Sampling settings = GENERATE(Sampling{2, 0, 1, 9}, Sampling{3, 7, 0.9F, 10});
    constexpr int count = 70'000;
    const std::vector<double> logits = randomLogits(DType::F32, 12);
    const Ids ids = draws(*context, DType::F32, logits, settings, count);
    const std::vector<double> expected = distribution(logits, settings);
    for (int id = 0; id < std::ssize(logits); ++id) {
        const double mean = count * expected[id];
        CHECK(std::abs(static_cast<double>(std::ranges::count(ids, id)) - mean) <= 4 * std::sqrt(mean));
    }
}

TEMPLATE_TEST_CASE("Sampling at its edges", "[sampling]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const auto drawn = [&](const std::vector<double>& logits, const Sampling& settings) {
        const Ids ids = draws(*context, DType::F32, logits, settings, 400);
        return std::set<int>{ids.begin(), ids.end()};
    };
    constexpr double nan = std::numeric_limits<double>::quiet_NaN();
    constexpr double never = -std::numeric_limits<double>::infinity();
    const std::vector quarters{std::log(0.1), std::log(0.4), std::log(0.2), std::log(0.3)};

    CHECK(drawn({1, 5, 5, 2}, {}) == std::set{1});
    CHECK(drawn({never, -3, never}, {}) == std::set{1});
    CHECK(drawn({never, -3, never, -3}, {1, 3, 0.99F}) == std::set{1, 3});
    for (const Sampling& settings : {Sampling{}, Sampling{1, 1, 0.5F}}) {
        CHECK(drawn({never, never}, settings) == std::set{-1});
        for (const double broken : {nan, -nan, -never}) {
            std::vector<double> wide(5000, 1);
            wide[4321] = broken;
            CHECK(drawn(wide, settings) == std::set{-1});
        }
    }
    CHECK(drawn({7, 9, 8}, {1e-38F}) == std::set{1});
    CHECK(drawn({-9, -7, -8}, {1e-38F}) == std::set{1});
    CHECK(drawn({0, 1, 1, 2}, {1, 2}) == std::set{1, 2, 3});
    CHECK(drawn(quarters, {.temperature = 1, .minP = 0.49F}) == std::set{1, 2, 3});
    CHECK(drawn(quarters, {.temperature = 1, .minP = 0.51F}) == std::set{1, 3});
    CHECK(drawn(quarters, {.temperature = 1, .minP = 1}) == std::set{1});
    CHECK(drawn(quarters, {.temperature = 1, .topP = 0.75F, .minP = 0.49F}) == std::set{1, 2, 3});
    CHECK(drawn(quarters, {1, 0, 0.69F}) == std::set{1, 3});
    CHECK(drawn(quarters, {1, 0, 0.71F}) == std::set{1, 2, 3});
    CHECK(drawn(quarters, {1, 0, 0.9999999F}) == std::set{0, 1, 2, 3});
}
