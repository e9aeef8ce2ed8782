// The gradients of linear layers, and their adapters, against float64.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Operations/Arrays.h"
#include "Support/Checks.h"

import Keel.Test.GradientTrial;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Size = std::int64_t;
using Adapters = std::map<std::string, Lora, std::less<>>;

Matrix sideBySide(const Matrix& left, const Matrix& right) {
    return tabulate(left.rows, left.width + right.width, [&](Size row, Size column) {
        return column < left.width ? left(row, column) : right(row, column - left.width);
    });
}

Matrix scaled(Matrix x, double factor) {
    for (double& value : x.values) value *= factor;
    return x;
}

/// Only the adapters learn, if there are any.
PolicyByName policyOf(const Adapters& adapters) {
    return [adapters](std::string_view name) {
        ParameterPolicy policy{.frozen = !adapters.empty() && name.find(".lora_") == std::string_view::npos};
        if (const auto found = adapters.find(name.substr(0, name.rfind('.'))); found != adapters.end())
            policy.lora = found->second;
        return policy;
    };
}

/// A stored layer, with PEFT's adapter if it has one.
struct Stored {
    std::string name;
    Size inputs;
    Size outputs;
    bool bias = true;
    bool transposed = false;
    std::optional<Lora> lora;

    void store(GradientTrial& trial) const {
        const double deviation = 1 / std::sqrt(static_cast<double>(inputs));
        trial.weight(name + ".weight", transposed ? TensorShape{inputs, outputs} : TensorShape{outputs, inputs},
                     deviation);
        if (bias) trial.weight(name + ".bias", {outputs});
        if (!lora) return;
        trial.weight(name + ".lora_A.weight", {lora->rank, inputs}, deviation);
        trial.weight(name + ".lora_B.weight", {outputs, lora->rank}, std::sqrt(lora->rank) / lora->alpha);
    }

    Matrix operator()(const Point& at, const Matrix& x) const {
        Matrix y = product(x, transposed ? transpose(at[name + ".weight"]) : at[name + ".weight"]);
        if (bias) y = y + at[name + ".bias"];
        if (!lora) return y;
        const Matrix change = product(product(x, at[name + ".lora_A.weight"]), at[name + ".lora_B.weight"]);
        return y + scaled(change, double{lora->alpha} / lora->rank);
    }
};

struct Layer {
    Size rows = 19;
    Size inputs = 24;
    std::vector<std::pair<std::string, Size>> projections{{"layer", 40}};
    bool bias = true;
    Activation activation = Activation::None;
    bool gated = false;
    bool norm = false;
    bool residual = false;
    bool transposed = false;
    Adapters adapters;
    std::optional<float> softCap;
};

GradientCase caseOf(std::string name, const Layer& layer) {
    const auto build = [layer](GradientTrial& trial) {
        std::vector<Stored> parts;
        std::vector<Projection> projections;
        Size outputs = 0;
        for (const auto& [part, features] : layer.projections) {
            parts.push_back({part, layer.inputs, features, layer.bias, layer.transposed});
            if (layer.adapters.contains(part)) parts.back().lora = layer.adapters.at(part);
            parts.back().store(trial);
            projections.push_back({part, features});
            outputs += features;
        }
        if (layer.gated) outputs /= 2;

        const Value x = trial.variable("x", {layer.rows, layer.inputs});
        LinearOptions options{
            .features = outputs, .bias = layer.bias, .activation = layer.activation, .transposed = layer.transposed};
        options.softCap = layer.softCap;
        if (layer.norm) {
            options.norm = {"norm"};
            trial.weight("norm.weight", {layer.inputs}, 0.3, 1);
        }
        if (layer.residual) options.residual = trial.variable("residual", {layer.rows, outputs});
        const Value y = layer.gated
                            ? gatedLinear(x, parts[0].name, parts[1].name, options)
                            : joinedLinear(x, parts.size() > 1 ? "joined" : parts[0].name, projections, options);
        const auto forward = [=](const Point& at) {
            const Matrix in = layer.norm ? normalized(at["x"], NormKind::Rms, 1e-5) * at["norm.weight"] : at["x"];
            Matrix sums{layer.rows, 0};
            for (const Stored& part : parts) sums = sideBySide(sums, part(at, in));
            Matrix result = activated(columns(sums, 0, outputs), layer.activation);
            if (layer.gated) result = result * columns(sums, outputs, outputs);
            if (layer.residual) result = result + at["residual"];
            if (!layer.softCap) return result;
            return scaled(activated(scaled(result, 1.0 / *layer.softCap), Activation::Tanh), *layer.softCap);
        };
        trial.differentiate(y, forward, Rounded::Repeatedly);
        // A gate multiplies two rounded sums, so its gradients have the errors of both.
        if (layer.gated && trial.type() != DType::F32) trial.loosen(2);
    };
    return {std::move(name), build, true, policyOf(layer.adapters)};
}

/// Past the CPU's blocks on every side. The gradients are products too, which is quicker than differences.
void large(GradientTrial& trial) {
    const Value x = trial.variable("x", {397, 271});
    trial.weight("layer.weight", {403, 271}, 0.06);
    const Matrix dy = trial.differentiate(linear(x, "layer", {403, false}),
                                          [](const Point& at) { return product(at["x"], at["layer.weight"]); });
    trial.expectGradient("x", product(dy, transpose(trial.point()["layer.weight"])));
    trial.expectGradient("layer.weight", product(transpose(dy), transpose(trial.point()["x"])));
    trial.expectRounded("x", Rounded::Once);
    trial.expectRounded("layer.weight", Rounded::LongTruncatedSum);
}

void gatedManyRows(GradientTrial& trial) {
    constexpr Size outputs = 1144;
    const Stored layer{"layer", 136, 2 * outputs};
    layer.store(trial);
    const LinearOptions options{.features = outputs, .activation = Activation::Silu};
    const Matrix x = trial.random(1301, layer.inputs);
    const Value y = gatedLinear(trial.variable("x", Array{{x.rows, x.width}, x.values}), "layer", options);
    const Matrix sums = layer(trial.point(), x);
    const Matrix gates = columns(sums, 0, outputs);
    const Matrix factors = columns(sums, outputs, outputs);
    const Matrix dy = trial.differentiate(
        y, [=](const Point&) { return activated(gates, Activation::Silu) * factors; }, Rounded::Repeatedly);

    const Matrix slopes = tabulate(x.rows, outputs, [&](Size row, Size column) {
        const double sigmoid = 1 / (1 + std::exp(-gates(row, column)));
        return sigmoid * (1 + gates(row, column) * (1 - sigmoid));
    });
    const Matrix ofSums = sideBySide(dy * factors * slopes, dy * activated(gates, Activation::Silu));
    trial.expectGradient("x", product(ofSums, transpose(trial.point()["layer.weight"])));
    trial.expectGradient("layer.weight", product(transpose(ofSums), transpose(x)));
    trial.expectGradient("layer.bias", product(transpose(ofSums), tabulate(1, x.rows, [](Size, Size) { return 1; })));
    trial.loosen(2);  // As for any gate.
}

/// Each gradient is added to an earlier one, inside its product.
void usedTwice(GradientTrial& trial) {
    const Value x = trial.variable("x", {3, 5, 16});
    const Stored layer{"layer", 16, 16};
    layer.store(trial);
    const Value once = linear(x, "layer", {.features = 16, .residual = x});
    trial.differentiate(
        linear(once, "layer", {.features = 16, .residual = x}),
        [=](const Point& at) { return layer(at, layer(at, at["x"]) + at["x"]) + at["x"]; }, Rounded::Repeatedly);
}

/// Learnt queries are such an input. What it has been given so far is fp32, whatever its own type.
void weightAsInput(GradientTrial& trial) {
    trial.weight("x", {5, 16}, 1);
    const Value x = trial.graph().weight("x", trial.type(), {5, 16});
    for (const Stored& layer : {Stored{"q", 16, 24}, Stored{"k", 16, 8}}) {
        layer.store(trial);
        trial.differentiate(linear(x, layer.name, {.features = layer.outputs}),
                            [=](const Point& at) { return layer(at, at["x"]); });
    }
}

GradientCase logits(std::string name, std::optional<Lora> lora) {
    const auto build = [=](GradientTrial& trial) {
        const Stored layer{.name = "layer", .inputs = 24, .outputs = 37, .lora = lora};
        layer.store(trial);
        const Value y = linear(trial.variable("x", {19, 24}), "layer", {.features = 37, .fp32Output = true});
        trial.differentiate(
            y, [=](const Point& at) { return layer(at, at["x"]); }, lora ? Rounded::Repeatedly : Rounded::Once);
    };
    return {std::move(name), build, true, policyOf(lora ? Adapters{{"layer", *lora}} : Adapters{})};
}

GradientCase quantized(Quantization format, Size inputs, Size outputs) {
    const auto build = [=](GradientTrial& trial) {
        const Matrix weight = trial.quantized("layer.weight", outputs, inputs, format);
        const Value x = trial.variable("x", {5, inputs});
        const Value y = linear(x, "layer", {.features = outputs, .bias = false, .quantization = format});
        // The CPU's forward product rounds x to eight bits for Int4.
        const Matrix dy =
            trial.differentiate(y, [=](const Point& at) { return product(at["x"], weight); }, Rounded::ThroughFp8);
        const Matrix other = trial.differentiate(reshape(x, x.shape()), [](const Point& at) { return at["x"]; });
        trial.expectGradient("x", product(dy, transpose(weight)) + other);
    };
    return {std::string{toString(format)} + " " + std::to_string(outputs), build, false};
}

std::vector<GradientCase> cases(DeviceType device) {
    const std::vector<std::pair<std::string, Size>> qkv{{"q", 32}, {"k", 8}, {"v", 8}};
    const std::vector<std::pair<std::string, Size>> odd{{"q", 13}, {"k", 5}, {"v", 7}};
    const std::vector<std::pair<std::string, Size>> pair{{"gate", 40}, {"up", 40}};
    const Lora lora{8, 16};
    std::vector<GradientCase> all{
        caseOf("bare", {.bias = false}),
        caseOf("one row", {.rows = 1}),
        caseOf("odd and transposed", {.inputs = 13, .projections = odd, .transposed = true}),
        caseOf("normed, with a residual",
               {.inputs = 64, .projections = {{"layer", 32}}, .norm = true, .residual = true}),
        caseOf("activated", {.rows = 4, .activation = Activation::GeluTanh, .norm = true, .residual = true}),
        caseOf("gated", {.rows = 4, .projections = pair, .activation = Activation::Silu, .gated = true, .norm = true}),
        caseOf("capped", {.residual = true, .softCap = 1.5F}),
        {"large", large},
        {"used twice", usedTwice},
        {"a weight as the input", weightAsInput},
        logits("logits", std::nullopt),
        logits("adapted logits", lora),
        caseOf("adapted", {.residual = true, .adapters = {{"layer", lora}}}),
        caseOf("adapted and activated",
               {.activation = Activation::Gelu, .residual = true, .transposed = true, .adapters = {{"layer", lora}}}),
        caseOf("adapted and gated", {.projections = pair,
                                     .activation = Activation::Silu,
                                     .gated = true,
                                     .norm = true,
                                     .adapters = {{"gate", lora}, {"up", lora}}}),
        caseOf("partly adapted", {.projections = qkv, .norm = true, .adapters = {{"q", lora}, {"v", {16, 8}}}}),
        caseOf("partly adapted, odd",
               {.inputs = 13, .projections = odd, .residual = true, .adapters = {{"k", {3, 2}}, {"v", {1, 4}}}}),
        quantized(Quantization::Fp8, 203, 72),
        quantized(Quantization::Fp8Block, 203, 72),
        quantized(Quantization::Mxfp4, 264, 37),
        quantized(Quantization::Nvfp4, 203, 72),
        quantized(Quantization::Int4, 264, 72),
        quantized(Quantization::Int4Group32, 203, 37)};
    if (device == DeviceType::Cuda) {
        // On Hopper the gated kernel takes it, and keeps the gate's input.
        all.push_back({"gated, many rows", gatedManyRows, false});
    }
    if (device == DeviceType::Cpu) all.push_back(quantized(Quantization::Int8, 520, 2100));  // In two pieces.
    return all;
}

/// A layer of one input and one output, whose weight, A and B are one. Returns it for 1,000 rows of ones.
std::vector<double> onesThrough(IExecutionContext& context, const ParameterPolicy& policy, Purpose purpose) {
    const std::vector<double> ones(1000, 1);
    HostWeights weights;
    for (const char* name : {"layer.weight", "layer.lora_A.weight", "layer.lora_B.weight"})
        weights.add(name, DType::F32, {1, 1}, std::span{ones}.first(1));
    Graph graph{context.getSpec(), [=](std::string_view) { return policy; }, purpose};
    const Value x = graph.input("x", DType::F32, {1000, 1});
    graph.input(dropoutSeedName, DType::I64, {1});
    graph.output("y", linear(x, "layer", {.features = 1, .bias = false, .residual = x}));
    Network network{context, Plan{graph}, weights};
    network.write("x", encode(DType::F32, ones));
    network.write(dropoutSeedName, std::vector<std::int64_t>{7});
    network.run();
    return download(context, network.view("y"));
}

}  // namespace

TEMPLATE_TEST_CASE("The gradients of linear layers agree with float64", "[operations][training][linear]", Cpu, Cuda) {
    runGradientCases(*contextOn(TestType::id), cases(TestType::id.type));
}

TEST_CASE("Small gradients of linear layers", "[.small][cublaslt][linear]") {
    runSmallGradientCases(cases(DeviceType::Cuda), {"odd and transposed", "partly adapted, odd", "fp8 72", "int4 72"});
}

TEMPLATE_TEST_CASE("Slices of a layer share its adapter", "[operations][training][linear]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Lora lora{4, 8};
    const Stored stored{
        .name = "fused", .inputs = 16, .outputs = 48, .transposed = GENERATE(false, true), .lora = lora};
    GradientTrial trial{*context, DType::F32, [=](std::string_view name) {
                            return ParameterPolicy{.frozen = name != "fused.lora_A.weight", .lora = lora};
                        }};
    stored.store(trial);
    const Value x = trial.variable("x", {9, 16});
    const auto third = [](Size which) { return Projection{"fused", 16, Slice{{2, 3, 8}, 1, which}}; };
    const auto exactThird = [=](const Point& at, Size which) {
        const Matrix all = stored(at, at["x"]);
        return sideBySide(columns(all, which * 8, 8), columns(all, 24 + which * 8, 8));
    };
    const LinearOptions options{.transposed = stored.transposed};
    trial.differentiate(joinedLinear(x, "two", {third(2), third(0)}, options),
                        [=](const Point& at) { return sideBySide(exactThird(at, 2), exactThird(at, 0)); });
    trial.differentiate(joinedLinear(x, "one", {third(1)}, options),
                        [=](const Point& at) { return exactThird(at, 1); });
    CHECK(trial.graph().parameters().size() == 1);
    trial.run();
}

TEMPLATE_TEST_CASE("A policy's dropouts apply only in training", "[operations][training][linear]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const auto check = [&](const ParameterPolicy& policy, double whole, double dropped, double kept) {
        const std::vector<double> y = onesThrough(*context, policy, Purpose::Training);
        CHECK(std::ranges::count(y, dropped) + std::ranges::count(y, kept) == 1000);
        CHECK(std::abs(std::ranges::count(y, dropped) - 750) < 60);
        for (const Purpose purpose : {Purpose::Validation, Purpose::Inference}) {
            CHECK(std::ranges::count(onesThrough(*context, policy, purpose), whole) == 1000);
        }
    };
    check({.dropout = 0.75F}, 2, 1, 5);
    check({.lora = Lora{1, 2, 0.75F}}, 4, 2, 10);
}

TEST_CASE("Adapters are declared as PEFT stores and draws them", "[operations][training][linear]") {
    const CpuExecutionContext cpu;
    Graph graph{cpu.getSpec(), policyOf({{"q", {4, 8}}, {"v", {2, 8}}}), Purpose::Training};
    joinedLinear(graph.input("x", DType::F32, {3, 12}), "qkv", {{"q", 8}, {"k", 6}, {"v", 6}});
    std::map<std::string, std::pair<TensorShape, float>> found;
    for (const auto& [name, value, stored] : graph.parameters()) {
        CHECK(stored.mean == 0);
        for (const WeightOptions::Part& part : stored.parts)
            found[part.name] = {{part.rows, value.shape().width()}, stored.deviation};
    }
    CHECK((found == decltype(found){{"q.lora_A.weight", {{4, 12}, 1 / 6.0F}},
                                    {"v.lora_A.weight", {{2, 12}, 1 / 6.0F}},
                                    {"q.lora_B.weight", {{8, 4}, 0.0F}},
                                    {"v.lora_B.weight", {{6, 2}, 0.0F}}}));
}

TEST_CASE("Adapters that cannot be are refused", "[operations][training][linear]") {
    const CpuExecutionContext cpu;
    const auto build = [&](const Adapters& adapters) {
        Graph graph{cpu.getSpec(), policyOf(adapters), Purpose::Training};
        joinedLinear(graph.input("x", DType::F32, {3, 12}), "qk", {{"q", 8}, {"k", 6}});
    };
    CHECK_REFUSED(build({{"q", {0}}}), std::invalid_argument, "node 'q': expected a LoRA with a rank of one or more");
    CHECK_REFUSED(build({{"k", {4, NAN}}}), std::invalid_argument, "a finite alpha");
    CHECK_REFUSED(build({{"k", {4, 4, 1}}}), std::invalid_argument, "a dropout from 0 to below 1");
    CHECK_REFUSED(build({{"q", {4, 4, 0.1F}}, {"k", {4}}}), std::invalid_argument, "they need one dropout");

    Graph graph{cpu.getSpec(), policyOf({{"q", {4}}, {"kv", {4}}}), Purpose::Training};
    const std::vector<Projection> mixed{{"q", 8}, {"kv", 8, Slice{{2, 8}, 0, 0}}};
    CHECK_REFUSED(joinedLinear(graph.input("x", DType::F32, {3, 12}), "kv", mixed), std::invalid_argument,
                  "node 'kv': it needs a name other than that of the layer that it slices");
}
