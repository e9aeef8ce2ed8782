#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "Operations/Arrays.h"
#include "Operations/DeltaRule.h"
#include "Support/Checks.h"

import Keel.Test.GradientTrial;

using namespace keel;
using namespace keel::test;
using reference::DeltaLayer;
using reference::Matrix;

namespace {

using Indices = std::vector<std::int32_t>;

constexpr DeltaNetOptions odd{2, 6, 5, 19, 3, 1e-3F};
/// The sizes that take tensor cores.
constexpr DeltaNetOptions published{1, 2, 128, 128};

DeltaLayer layerOf(const DeltaNetOptions& options) {
    return {options.keyHeads,  options.valueHeads, options.keySize,
            options.valueSize, options.taps,       options.normEpsilon};
}

/// One sequence's rows in a pass.
struct Span {
    int rows;
    std::int32_t load = -1;
    std::map<int, std::int32_t> stores;  ///< By row of the span.
    std::vector<int> padding;
    bool holdsNaN = false;
    double valueScale = 1;  ///< Of the inputs of v.
};

struct Capacity {
    int rows;
    std::optional<int> sequences;  ///< None for decoding.
};

/// A layer with slots, beside float64's. It runs each pass on guarded memory, and again packed and replayed.
class Served : Trial {
public:
    static constexpr int slots = 20;

    /// The mean of the decays' biases decides how long a head remembers.
    Served(IExecutionContext& context, DType type, const DeltaNetOptions& options, Capacity capacity,
           double stepBias = -3)
        : Trial(context, type), context_(context), layer_(layerOf(options)), capacity_(capacity) {
        const auto stored = [&](const std::string& name, const TensorShape& shape, double mean) {
            Matrix values = random(1, shape.elements(), 0.5, mean);
            weights().add("layer." + name, type, shape, values.values);
            return std::move(values.values);
        };
        layer_.filters = stored("conv1d.weight", {layer_.convolvedWidth(), 1, layer_.taps}, 0);
        layer_.logRates = stored("A_log", {layer_.valueHeads}, 0);
        layer_.stepBiases = stored("dt_bias", {layer_.valueHeads}, stepBias);
        layer_.gain = stored("norm.weight", {layer_.valueSize}, 1);

        Graph graph = this->graph();
        const auto indices = [&](const char* name, int count) { return graph.input(name, DType::I32, {count}); };
        StateSlots states{indices("positions", capacity.rows), std::nullopt,
                          indices("loads", capacity.sequences.value_or(capacity.rows)),
                          indices("stores", capacity.rows), slots};
        if (capacity.sequences) states.offsets = indices("offsets", *capacity.sequences + 1);
        const Value qkvz = graph.input("qkvz", type, {capacity.rows, layer_.width()});
        const Value rates = graph.input("rates", type, {capacity.rows, std::int64_t{2} * layer_.valueHeads});
        graph.output("y", gatedDeltaNet(qkvz, rates, "layer", states, options));
        networks_.emplace_back(context, Plan{graph, Placement::Guarded}, weights(), NetworkOptions{.replay = false});
        networks_.emplace_back(context, Plan{graph}, weights());
    }

    /// `sameness` is how much of each row is common to all, which makes keys alike.
    void pass(const std::vector<Span>& spans, double sameness = 0) {
        Matrix qkvz = random(capacity_.rows, layer_.width(), 1 - sameness) + random(1, layer_.width(), sameness + 0.1);
        qkvz.values = decode(type(), encode(type(), qkvz.values));
        Matrix rates = random(capacity_.rows, std::int64_t{2} * layer_.valueHeads, 1.5);
        const auto fill = [&](int row, double value) {
            for (Matrix* input : {&qkvz, &rates}) std::fill_n(&(*input)(row, 0), input->width, value);
        };
        Matrix exact{capacity_.rows, layer_.yWidth()};
        std::vector<double> uncancelled(capacity_.rows);
        Indices offsets{0};
        Indices loads(capacity_.sequences.value_or(capacity_.rows), -1);
        Indices positions(capacity_.rows, capacity_.sequences ? 0 : -1);
        Indices stores(capacity_.rows, slots - 1);  // Rows past the last sequence must not store.
        std::map<std::int32_t, reference::DeltaState> after = kept_;
        for (const Span& span : spans) {
            loads[offsets.size() - 1] = span.load;
            reference::DeltaState state = kept_[span.load];
            for (int i = 0, row = offsets.back(); i < span.rows; ++i, ++row) {
                const bool isPadding = std::ranges::count(span.padding, i) > 0;
                positions[row] = isPadding ? -1 : i;
                stores[row] = span.stores.contains(i) ? span.stores.at(i) : -1;
                if (isPadding || span.holdsNaN) fill(row, NAN);
                if (isPadding) continue;
                for (double& v : std::span{&qkvz(row, 0), &qkvz(row, layer_.convolvedWidth())}.last(layer_.yWidth()))
                    v *= span.valueScale;
                uncancelled[row] = state.advance(layer_, &qkvz(row, 0), &rates(row, 0), &exact(row, 0));
                if (stores[row] >= 0 && stores[row] < slots) after[stores[row]] = state;
            }
            offsets.push_back(offsets.back() + span.rows);
        }
        kept_ = std::move(after);
        for (int row = offsets.back(); row < capacity_.rows; ++row) fill(row, NAN);
        offsets.resize(loads.size() + 1, offsets.back());

        std::vector<std::vector<double>> results;
        for (Network& network : networks_) {
            network.write("qkvz", encode(type(), qkvz.values));
            network.write("rates", encode(type(), rates.values));
            run(network, positions, offsets, loads, stores);
            results.push_back(download(context_, network.view("y")));
        }
        check(results[0], exact, uncancelled);
        CHECK(
            std::ranges::equal(results[0], results[1], [](double a, double b) { return a == b || std::isnan(a * b); }));
    }

    /// Nothing is expected of it but that it stays in bounds.
    void passAtRandom(std::mt19937& bits) {
        const auto drawn = [&](int count, int most) {
            Indices values(count);
            for (std::int32_t& value : values) value = static_cast<int>(bits() % (most + 8)) - 4;
            return values;
        };
        const int rows = capacity_.rows;
        const Indices offsets = drawn(*capacity_.sequences + 1, rows);
        const Indices loads = drawn(*capacity_.sequences, slots);
        const Indices stores = drawn(rows, 8 * slots);
        run(networks_[0], drawn(rows, rows), offsets, loads, stores);
    }

private:
    void run(Network& network, const Indices& positions, const Indices& offsets, const Indices& loads,
             const Indices& stores) const {
        network.write("positions", positions);
        if (capacity_.sequences) network.write("offsets", offsets);
        network.write("loads", loads);
        network.write("stores", stores);
        network.run();
    }

    // Row by row, since the gates make an element's error depend on more than its own size. Padding must be zeros.
    // A row whose q.S cancels is short, and keeps the error of its terms, as it does in transformers.
    void check(const std::vector<double>& found, const Matrix& exact, const std::vector<double>& uncancelled) const {
        const double tolerance = toleranceOf(type(), Rounded::Repeatedly);
        double allErrors = 0;
        double allSquares = 0;
        for (std::int64_t row = 0; row < exact.rows; ++row) {
            if (std::isnan(exact(row, 0))) continue;
            double errors = 0;
            double squares = 0;
            for (std::int64_t i = 0; i < exact.width; ++i) {
                errors += std::pow(found[row * exact.width + i] - exact(row, i), 2);
                squares += std::pow(exact(row, i), 2);
            }
            if (!(std::sqrt(errors) <= 8 * tolerance * std::max(std::sqrt(squares), uncancelled[row]))) {
                FAIL("row " << row << " is off by " << std::sqrt(errors) << " in " << std::sqrt(squares));
            }
            allErrors += errors;
            allSquares += squares;
        }
        CHECK(std::sqrt(allErrors) <= (type() == DType::BF16 ? 0.5 : 2) * tolerance * std::sqrt(allSquares));
    }

    IExecutionContext& context_;
    DeltaLayer layer_;
    Capacity capacity_;
    std::vector<Network> networks_;
    std::map<std::int32_t, reference::DeltaState> kept_;
};

void checkStores(IExecutionContext& context, DType type, const DeltaNetOptions& options) {
    Served layer{context, type, options, {200, 8}};
    layer.pass({{3, -1, {{2, 0}}}, {0, 0}, {150, -1, {{0, 1}, {1, 2}, {60, 3}, {61, 4}, {100, 5}, {149, 6}}}, {17}});
    // A slot is loaded by several sequences, stored early by the one that loads it, or past the last.
    layer.pass({{1, 3, {{0, 7}}},
                {20, 3, {{19, 8}}},
                {30, 6, {{0, 6}, {1, 9}}},
                {5, 0, {{1, 0}, {4, Served::slots}}},
                {18, 1},
                {2, 2},
                {70, 4, {{69, 4}}},
                {19, Served::slots}});
    layer.pass({{4, 0}, {4, 4}, {4, 5}, {4, 6}, {4, 7}, {4, 8}, {17, 9}, {4, Served::slots - 1}});
}

void checkDecoding(IExecutionContext& context, DType type, const DeltaNetOptions& options) {
    Served layer{context, type, options, {4}};
    for (int step = 0; step < 6; ++step) {
        layer.pass({{1, 0, {{0, 0}}}, {1, 1 + step % 2, {{0, 2 - step % 2}}}, {1, 3, {{0, 3}}, {step % 3}}});
    }
}

}  // namespace

TEMPLATE_TEST_CASE("Gated DeltaNet stores a state after any row, and goes on from it", "[operations][deltanet]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const DType type = GENERATE(DType::F32, DType::BF16, DType::F16);
    for (const DeltaNetOptions& options : {odd, published, DeltaNetOptions{1, 1, 70, 33, 1}}) {
        CAPTURE(toString(type), options.keySize);
        checkStores(*context, type, options);
        checkDecoding(*context, type, options);
    }
}

TEMPLATE_TEST_CASE("Gated DeltaNet agrees however sequences are split into passes", "[operations][deltanet]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const auto [type, options] = GENERATE(std::pair{DType::F32, odd}, std::pair{DType::BF16, published},
                                          std::pair{DType::BF16, DeltaNetOptions{2, 6, 128, 128}});
    Served layer{*context, type, options, {150, 3}};
    std::mt19937 bits{1};
    for (int pass = 0; pass < 12 / options.keyHeads; ++pass) {
        std::vector<Span> spans;
        for (int sequence = 0; sequence < 3; ++sequence) {
            const auto rows = static_cast<int>(bits() % (bits() % 3 == 0 ? 4 : 51));
            spans.push_back({rows, sequence, {{rows - 1, sequence}}});
        }
        layer.pass(spans);
    }
}

TEMPLATE_TEST_CASE("Gated DeltaNet stores after every draft", "[operations][deltanet]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const int drafts = GENERATE(16, 18);
    Served layer{*context, DType::BF16, published, {40, drafts}};
    layer.pass({{25, -1, {{24, 3}}}});
    Span checked{drafts, 3};
    std::vector<Span> resumed;
    for (int row = 0; row < drafts; ++row) {
        checked.stores[row] = row;
        resumed.push_back({2, row});
    }
    layer.pass({checked});
    layer.pass(resumed);
}

TEMPLATE_TEST_CASE("Gated DeltaNet keeps padding and NaN from other rows", "[operations][deltanet]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Served layer{*context, DType::BF16, GENERATE(odd, published), {160, 6}};
    layer.pass({{20, -1, {{19, 0}}},
                {21, -1, {}, {}, true},
                {40, -1, {{0, 4}, {2, 1}, {39, 5}}, {0, 1, 38, 39}},
                {2, -1, {}, {}, true},
                {6, -1, {{3, 2}, {5, 2}}, {0, 4, 5}},
                {30, -1, {{29, 3}}}});
    layer.pass({{3, 0}, {3, 1}, {3, 2}, {3, 3}, {3, 4}, {3, 5}});
    layer.pass({});
}

TEMPLATE_TEST_CASE("Gated DeltaNet stays accurate if it forgets at once, or never", "[operations][deltanet]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const auto [stepBias, passes] = GENERATE(std::pair{2.0, 1}, std::pair{100.0, 1}, std::pair{-20.0, 4});
    CAPTURE(stepBias);
    Served layer{*context, DType::BF16, {1, 1, 128, 128}, {520, 1}, stepBias};
    for (int pass = 0; pass < passes; ++pass) layer.pass({{513, 0, {{512, 0}}}}, pass % 2 * 0.9);
}

TEMPLATE_TEST_CASE("Gated DeltaNet takes values of any size, beside others and after them", "[operations][deltanet]",
                   Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    // Inputs that fp16 holds still give a v and an S that it does not.
    const auto [type, large, small] =
        GENERATE(std::tuple{DType::BF16, 0x1p17, 0x1p-30}, std::tuple{DType::BF16, 0x1p50, 0x1p-18},
                 std::tuple{DType::F16, 0x1p13, 1.0});
    CAPTURE(toString(type), large);
    Served layer{*context, type, published, {200, 3}};
    layer.pass({{.rows = 90, .stores = {{40, 0}, {89, 1}}, .valueScale = large},
                {.rows = 30, .stores = {{29, 2}}},
                {.rows = 80, .stores = {{79, 3}}, .valueScale = small}});
    layer.pass({{.rows = 70, .load = 0},
                {.rows = 20, .load = 2, .valueScale = large},
                {.rows = 70, .load = 3, .valueScale = small}});
    layer.pass({{.rows = 2, .load = 1, .valueScale = large}});
}

TEMPLATE_TEST_CASE("Gated DeltaNet stays in bounds whatever its indices are", "[operations][deltanet]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    // On the CPU, sequences that overlap or share a slot would be a race for ThreadSanitizer to report.
    Served layer{*context, DType::BF16, published, {100, TestType::id == Cpu::id ? 1 : 5}};
    std::mt19937 bits{2};
    for (int pass = 0; pass < 20; ++pass) CHECK_NOTHROW(layer.passAtRandom(bits));
    layer.pass({{70}});
}

namespace {

/// Each head's dt_bias has the sum of its steps' gradients, and its A_log nearly so. These are their magnitudes' sums.
double sizeOfStepTerms(const std::vector<double>& dRates, int heads) {
    std::vector<double> sums(heads);
    for (std::size_t i = 0; i < dRates.size(); ++i) sums[i % heads] += i / heads % 2 == 1 ? std::abs(dRates[i]) : 0;
    return reference::rootMeanSquare(sums);
}

GradientCase gradientCase(std::string name, DeltaNetOptions options, const Indices& offsets, int rows,
                          double stepBias = -3, double filterDeviation = 0.5) {
    return {std::move(name), [=](GradientTrial& trial) {
                const DeltaLayer sizes = layerOf(options);
                trial.weight("layer.conv1d.weight", {sizes.convolvedWidth(), 1, sizes.taps}, filterDeviation);
                trial.weight("layer.A_log", {sizes.valueHeads});
                trial.weight("layer.dt_bias", {sizes.valueHeads}, 0.5, stepBias);
                trial.weight("layer.norm.weight", {sizes.valueSize}, 0.2, 1);
                const Value qkvz = trial.variable("qkvz", {rows, sizes.width()}, 0.5, 1);
                const Value rates = trial.variable("rates", {rows, std::int64_t{2} * sizes.valueHeads});
                // A decay's gradient is a difference of larger terms, and a short q or k makes a few gradients large.
                trial.loosen(4);
                // These sums can be far smaller than their terms. transformers' own error reaches 1.4% of those in bf16
                // (Benchmarks/delta_net_errors.py), and 9e-6 in fp32 under strong decay. This allows 1.6% and 1.5e-5.
                const bool takesChunks = trial.type() == DType::BF16 && options.keySize == published.keySize;
                if (takesChunks || (trial.type() == DType::F32 && stepBias > 0)) {
                    for (const char* const weight : {"layer.A_log", "layer.dt_bias"}) {
                        trial.expectCancelling(weight, "rates", [heads = sizes.valueHeads](const auto& dRates) {
                            return sizeOfStepTerms(dRates, heads);
                        });
                    }
                }
                const auto forward = [=](const Point& at) {
                    DeltaLayer layer = sizes;
                    layer.filters = at.array("layer.conv1d.weight").values;
                    layer.logRates = at.array("layer.A_log").values;
                    layer.stepBiases = at.array("layer.dt_bias").values;
                    layer.gain = at.array("layer.norm.weight").values;
                    return deltaRule(layer, at["qkvz"], at["rates"], offsets);
                };
                trial.differentiate(gatedDeltaNet(qkvz, rates, "layer", trial.indices(offsets), options), forward,
                                    Rounded::Repeatedly);
            }};
}

std::vector<GradientCase> gradientCases(DeviceId device) {
    std::vector<GradientCase> cases{gradientCase("odd", {2, 4, 5, 7, 3, 1e-3F}, {0, 1, 1, 4, 70}, 73),
                                    gradientCase("one tap", {1, 1, 3, 37, 1, 1e-3F}, {0, 9}, 9),
                                    gradientCase("strong decay", {1, 2, 6, 4, 4, 1e-3F}, {0, 20}, 20, 1)};
    if (device == Cpu::id) return cases;
    cases.push_back(gradientCase("published", published, {0, 2, 2, 20, 135, 140}, 200));
    cases.back().takesFp32 = false;
    return cases;
}

}  // namespace

TEMPLATE_TEST_CASE("Gated DeltaNet's gradients are those of float64", "[operations][training][deltanet]", Cpu, Cuda) {
    runGradientCases(*contextOn(TestType::id), gradientCases(TestType::id));
}

TEMPLATE_TEST_CASE("Gated DeltaNet's gradients take values beyond fp16", "[operations][training][deltanet]", Cuda) {
    const auto context = contextOn(TestType::id);
    GradientTrial trial{*context, DType::BF16};
    gradientCase("large", {1, 1, 128, 128}, {0, 70}, 70, -3, 1e6).build(trial);
    trial.run();
}

TEST_CASE("Small cases of Gated DeltaNet", "[.small][deltanet]") {
    const auto context = contextForSmallCases();
    for (const DeltaNetOptions& options : {odd, DeltaNetOptions{1, 1, 128, 128}}) {
        Served{*context, DType::BF16, options, {80, 2}}.pass({{5, 0, {{4, 0}}}, {70, 1, {{30, 2}, {69, 1}}}});
        Served{*context, DType::BF16, options, {2}}.pass({{1, 0, {{0, 0}}}});
    }
}

TEST_CASE("Small cases of Gated DeltaNet's gradient", "[.small][deltanet]") {
    const GradientCase chunked = gradientCase("chunked", {1, 1, 128, 128}, {0, 3, 66}, 70);
    runSmallGradientCases({chunked, gradientCase("swept", {1, 2, 5, 7, 3, 1e-3F}, {0, 1, 5}, 6)}, {"chunked", "swept"});
}

TEST_CASE("Gated DeltaNet names what is wrong with its operands", "[operations][deltanet]") {
    Graph graph{contextOn(Cpu::id)->getSpec()};
    const Value qkvz = graph.input("qkvz", DType::F32, {8, 20});
    const Value rates = graph.input("rates", DType::F32, {8, 4});
    const Value rows = graph.input("rows", DType::I32, {8});
    const Value few = graph.input("few", DType::I32, {3});
    const auto add = [&](const DeltaNetOptions& options) { return gatedDeltaNet(qkvz, rates, "layer", few, options); };
    CHECK_REFUSED(add({2, 3, 4, 3}), std::invalid_argument, "a whole number to each key head");
    CHECK_REFUSED(add({1, 2, 129, 3}), std::invalid_argument, "of size 1 to 128, found 129");
    CHECK_REFUSED(add({1, 2, 4, 3, 5}), std::invalid_argument, "1 to 4 taps");
    CHECK_REFUSED(add({1, 2, 4, 3, 4, -1}), std::invalid_argument, "epsilon");
    CHECK_REFUSED(add({1, 2, 4, 4}), std::invalid_argument, "qkvz");
    CHECK_REFUSED(add({1, 1, 4, 6}), std::invalid_argument, "the rates");
    const auto keep = [&](const StateSlots& slots) { return gatedDeltaNet(qkvz, rates, "layer", slots, {1, 2, 4, 3}); };
    CHECK_REFUSED(keep({few, {}, rows, rows, 1}), std::invalid_argument, "the positions");
    CHECK_REFUSED(keep({rows, {}, few, rows, 1}), std::invalid_argument, "the slots to load");
    CHECK_REFUSED(keep({rows, few, few, few, 1}), std::invalid_argument, "the slots to store");
    CHECK_REFUSED(keep({rows, few, few, rows, 0}), std::invalid_argument, "at least one slot");
}
