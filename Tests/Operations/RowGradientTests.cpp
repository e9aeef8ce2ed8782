// The gradients of gates, norms, embeddings and dropout.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "Operations/Arrays.h"
#include "Support/Checks.h"
#include "Support/HiddenTargets.h"

import Keel.Test.GradientTrial;

using namespace keel;
using namespace keel::test;
using namespace keel::reference;

namespace {

using Size = std::int64_t;

void gates(GradientTrial& trial, Size rows, Size width) {
    for (int i = 0; i <= static_cast<int>(Activation::Tanh); ++i) {
        const auto activation = static_cast<Activation>(i);
        const std::string name = "x" + std::to_string(i);
        trial.differentiate(gate(trial.variable(name, {rows, 2 * width}, 2), activation), [=](const Point& at) {
            const Matrix x = at[name];
            return activated(columns(x, 0, width), activation) * columns(x, width, width);
        });
    }
}

void declare(GradientTrial& trial, const Norm& norm, Size width) {
    trial.weight(norm.name + ".weight", {width}, 0.3, 1 - norm.gainOffset);
    if (norm.kind == NormKind::Layer && norm.bias) trial.weight(norm.name + ".bias", {width});
}

Matrix normOf(const Matrix& x, const Norm& norm, const Point& at) {
    Matrix gain = at[norm.name + ".weight"];
    for (double& value : gain.values) value += norm.gainOffset;
    const Matrix y = normalized(x, norm.kind, norm.epsilon) * gain;
    return norm.kind == NormKind::Layer && norm.bias ? y + at[norm.name + ".bias"] : y;
}

/// As in a transformer, x has a gradient from its residual as well.
void norm(GradientTrial& trial, const Norm& norm, Size rows, Size width) {
    declare(trial, norm, width);
    const Value x = trial.variable("x", {rows, width}, 2, 1);
    const Value y = normalize(x, norm);
    trial.differentiate(y, [=](const Point& at) { return normOf(at["x"], norm, at); });
    trial.differentiate(-x, [](const Point& at) {
        Matrix negated = at["x"];
        for (double& value : negated.values) value = -value;
        return negated;
    });
    for (const auto& [name, values] : trial.point().arrays) {
        if (name != "x") trial.expectRounded(name, Rounded::LongTruncatedSum);
    }
}

void normsWithSums(GradientTrial& trial) {
    const Norm before{"before", NormKind::Layer};
    const Norm unread{"unread"};
    const Norm after{"after"};
    for (const Norm& each : {before, unread, after}) declare(trial, each, 24);
    const Value x = trial.variable("x", {5, 24});
    const Value residual = trial.variable("residual", {5, 24});
    const Operand fixed = trial.input(5, 24);

    const auto sum = [](const Point& at) { return at["x"] + at["residual"]; };
    const NormalizedSum both = addAndNormalize(x, residual, before);
    trial.differentiate(both.sum, sum);
    trial.differentiate(
        both.normalized, [=](const Point& at) { return normOf(sum(at), before, at); }, Rounded::Repeatedly);
    trial.differentiate(addAndNormalize(x, residual, unread).sum, sum);
    trial.differentiate(normalizeAndAdd(x, after, x),
                        [=](const Point& at) { return normOf(at["x"], after, at) + at["x"]; });
    trial.differentiate(normalizeAndAdd(fixed.value, after, residual),
                        [=](const Point& at) { return normOf(fixed.exact, after, at) + at["residual"]; });
}

/// Most are one of a few, as in text. Some are outside the table.
std::vector<std::int32_t> skewedIds(Size count, int entries) {
    std::mt19937 random{static_cast<unsigned>(count)};
    std::vector<std::int32_t> ids(count);
    for (std::int32_t& id : ids) id = static_cast<int>(random() % (1 + random() % 2 * random() % (entries + 3)));
    for (Size i = 1; i < count; i += 7) ids[i] = -1 - static_cast<int>(i % 2);
    return ids;
}

Matrix gathered(const Matrix& table, const std::vector<std::int32_t>& ids, double scale = 1) {
    return tabulate(std::ssize(ids), table.width, [&](Size row, Size column) {
        return ids[row] >= 0 && ids[row] < table.rows ? scale * table(ids[row], column) : 0;
    });
}

Matrix scattered(const Matrix& rows, const std::vector<std::int32_t>& ids, Size entries) {
    Matrix table{entries, rows.width};
    for (Size row = 0; row < rows.rows; ++row) {
        if (ids[row] < 0 || ids[row] >= entries) continue;
        for (Size column = 0; column < rows.width; ++column) table(ids[row], column) += rows(row, column);
    }
    return table;
}

void lookUps(GradientTrial& trial, Size count, int entries, Size width) {
    const std::vector<std::int32_t> ids = skewedIds(count, entries);
    trial.weight("table.weight", {entries, width});
    const Matrix toTable = trial.differentiate(embedding(trial.indices(ids), "table", {entries, width, trial.type()}),
                                               [=](const Point& at) { return gathered(at["table.weight"], ids); });
    trial.expectGradient("table.weight", scattered(toTable, ids, entries));
    trial.expectRounded("table.weight", Rounded::LongTruncatedSum);

    const Matrix toRows = trial.differentiate(pickRows(trial.variable("x", {entries, width}), trial.indices(ids)),
                                              [=](const Point& at) { return gathered(at["x"], ids); });
    trial.expectGradient("x", scattered(toRows, ids, entries));
}

void tiedTable(GradientTrial& trial) {
    const std::vector<std::int32_t> ids = skewedIds(12, 9);
    trial.weight("table.weight", {9, 8});
    const Value addend = trial.variable("addend", {3, 4, 8});
    const Value rows = embedding(trial.indices(ids, {3, 4}), "table", {9, 8, trial.type(), addend, 1.5F});
    trial.differentiate(rows, [=](const Point& at) { return gathered(at["table.weight"], ids, 1.5) + at["addend"]; });

    const Value table = trial.graph().weight("table.weight", trial.type(), {9, 8});
    trial.differentiate(batchedMatmul(trial.variable("x", {5, 8}), table, {.transposeB = true}),
                        [](const Point& at) { return product(at["x"], at["table.weight"]); });
    trial.expectRounded("table.weight", Rounded::LongTruncatedSum);
}

/// What dropout makes of ones.
std::vector<double> maskOf(IExecutionContext& context, DType type, Size count, float rate, Size seed,
                           const std::string& name = "drop") {
    Graph graph{context.getSpec(), {}, Purpose::Training};
    graph.output("y", dropout(graph.input("x", type, {count}), rate, name));
    Network network{context, Plan{graph, Placement::Guarded}};
    network.write("x", encode(type, std::vector(count, 1.0)));
    network.write(dropoutSeedName, std::vector{seed});
    network.run();
    return download(context, network.view("y"));
}

/// The mask comes from the CPU, and from a longer tensor of another type.
void dropped(GradientTrial& trial, Size count) {
    CpuExecutionContext cpu;
    std::vector<double> mask = maskOf(cpu, DType::F32, count + 3, 0.3F, 5);
    mask.resize(count);
    trial.seedDropout(5);
    trial.differentiate(dropout(trial.variable("x", {count}), 0.3F, "drop"),
                        [=](const Point& at) { return at["x"] * Matrix{1, count, mask}; });
}

std::vector<GradientCase> cases() {
    std::vector<GradientCase> all{{"norms with sums", normsWithSums}, {"tied table", tiedTable}};
    const auto addCase = [&](const std::string& name, auto build, const auto&... sizes) {
        all.push_back({name, [=](GradientTrial& trial) { build(trial, sizes...); }});
    };
    addCase("gates", gates, 3, 16);
    addCase("odd gates", gates, 2, 13);
    addCase("wide gates", gates, 2, 2056);

    const Norm layer{"norm", NormKind::Layer};
    const Norm rms{"norm", NormKind::Rms};
    addCase("LayerNorm of no rows", norm, layer, 0, 8);
    addCase("LayerNorm of odd rows", norm, layer, 9, 21);
    addCase("LayerNorm of narrow rows", norm, layer, 70, 40);
    addCase("LayerNorm", norm, layer, 37, 768);
    addCase("LayerNorm without a bias", norm, Norm{"norm", NormKind::Layer, 0.1F, 0, false}, 6, 264);
    addCase("LayerNorm of wide rows", norm, layer, 3, 8200);
    addCase("RMSNorm of heads", norm, rms, 50, 128);
    addCase("RMSNorm", norm, rms, 7, 4096);
    addCase("RMSNorm with an offset", norm, Norm{"norm", NormKind::Rms, 1e-6F, 1}, 11, 1160);
    addCase("frozen norm", norm, layer, 5, 48);
    all.back().policy = [](auto) { return ParameterPolicy{.frozen = true}; };

    addCase("no ids", lookUps, 0, 3, 8);
    addCase("one id", lookUps, 1, 3, 8);
    addCase("few ids", lookUps, 65, 300, 7);
    addCase("ids", lookUps, 512, 40, 136);
    addCase("many ids", lookUps, 4500, 900, 12);
    for (const int count : {7, 1024}) addCase("dropout " + std::to_string(count), dropped, count);
    return all;
}

double shareOfZeros(const std::vector<double>& values) {
    return static_cast<double>(std::ranges::count(values, 0.0)) / static_cast<double>(values.size());
}

}  // namespace

TEMPLATE_TEST_CASE("Row operations' gradients match float64", "[operations][training]", Cpu, Cuda) {
    runGradientCases(*contextOn(TestType::id), cases());
}

TEST_CASE("Row operations' gradients match float64 on the oldest processors", "[operations][training]") {
    const HiddenTargets hidden{fromAvx2};
    runGradientCases(*contextOn(Cpu::id), cases());
}

TEST_CASE("Small gradients of row operations", "[.small]") {
    runSmallGradientCases(cases(), {"gates", "LayerNorm of odd rows", "LayerNorm of narrow rows", "LayerNorm",
                                    "RMSNorm with an offset", "ids", "dropout 1024"});
}

TEST_CASE("A norm's gradient covers rows that take each block several turns", "[operations][training][cuda]") {
    const auto context = contextOn(Cuda::id);
    GradientTrial trial{*context, DType::BF16};
    norm(trial, {"norm", GENERATE(NormKind::Layer, NormKind::Rms)}, 3 * context->getSpec().multiprocessors * 2 + 5,
         2056);
    trial.run();
}

TEMPLATE_TEST_CASE("Padding rows put nothing into a table's gradient", "[operations][training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Graph graph{context->getSpec(), {}, Purpose::Training};
    const Value rows = embedding(graph.input("ids", DType::I32, {70}), "table", {2, 1});
    const GradientOptions options{.upstream = graph.input("dy", DType::F32, {70, 1})};
    graph.output("gradient", gradients(rows, {graph.parameters().front().value}, options).front());

    std::vector<std::int32_t> ids(70, -1);
    std::vector<float> given(70, std::numeric_limits<float>::quiet_NaN());
    ids[40] = 1;
    given[40] = 3;
    Network network{*context, Plan{graph, Placement::Guarded}, RandomWeights{}};
    network.write("ids", ids);
    network.write("dy", given);
    network.run();
    CHECK(network.read<float>("gradient") == std::vector<float>{0, 3});
}

TEMPLATE_TEST_CASE("Dropout keeps the mean, and its masks are independent", "[operations][training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    constexpr Size count = 100'000;
    constexpr double allowed = 0.007;  // Over four deviations of any share.
    const std::vector<double> mask = maskOf(*context, DType::F32, count, 0.2F, 1);
    CHECK(std::abs(shareOfZeros(mask) - 0.2) < allowed);
    CHECK(std::ranges::count(mask, 0.0) + std::ranges::count(mask, 1.25) == count);
    CHECK(maskOf(*context, DType::BF16, count, 0.2F, 1) == mask);

    std::vector<double> shifted = mask;
    std::ranges::rotate(shifted, shifted.begin() + 1);
    for (const std::vector<double>& other : {shifted, maskOf(*context, DType::F32, count, 0.2F, 2),
                                             maskOf(*context, DType::F32, count, 0.2F, 1, "dorp")}) {
        CHECK(std::abs(shareOfZeros((Matrix{1, count, mask} + Matrix{1, count, other}).values) - 0.04) < allowed);
    }
    CHECK(shareOfZeros(maskOf(*context, DType::F32, 100, 1, 1)) == 1);
}

TEST_CASE("Dropout adds nothing outside training, and refuses a rate that is no probability",
          "[operations][training]") {
    for (const Purpose purpose : {Purpose::Inference, Purpose::Validation, Purpose::Training}) {
        Graph graph{DeviceSpec::named("h100"), {}, purpose};
        const Value x = graph.input("x", DType::F32, {4096});
        const Footprint before = Plan{graph}.footprint();
        dropout(x, purpose == Purpose::Training ? 0 : 0.5F, "drop");
        for (const float rate : {-0.1F, 1.5F, std::numeric_limits<float>::quiet_NaN()}) {
            CHECK_REFUSED(dropout(x, rate, "drop"), std::invalid_argument, "node 'drop': expected a rate from 0 to 1");
        }
        CHECK(Plan{graph}.footprint() == before);
    }
}
