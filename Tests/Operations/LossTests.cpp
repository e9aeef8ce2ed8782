// The losses and their gradients against float64.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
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
using Targets = std::vector<std::int32_t>;

constexpr double garbage = std::numeric_limits<double>::quiet_NaN();

/// Every fifth is masked, and the first is the last class.
Targets targetsFor(Size rows, Size classes) {
    Targets targets(rows);
    for (Size row = 0; row < rows; ++row)
        targets[row] = static_cast<int>(row % 5 == 1 ? -100 : classes - 1 - row * 7919 % classes);
    return targets;
}

double countOf(const Targets& targets) {
    return static_cast<double>(std::ranges::count_if(targets, [](int target) { return target >= 0; }));
}

Matrix number(double value) {
    return {1, 1, {value}};
}

Matrix exactLoss(const Matrix& logits, const Targets& targets, double divisor) {
    const Matrix chances = probabilities(logits);
    double sum = 0;
    for (Size row = 0; row < logits.rows; ++row) sum -= targets[row] < 0 ? 0 : std::log(chances(row, targets[row]));
    return number(sum / divisor);
}

Matrix exactGradient(const Matrix& logits, const Targets& targets, double divisor) {
    const Matrix chances = probabilities(logits);
    return tabulate(logits.rows, logits.width, [&](Size row, Size column) {
        return targets[row] < 0 ? 0 : (chances(row, column) - (column == targets[row] ? 1 : 0)) / divisor;
    });
}

Matrix withMaskedRows(const Matrix& x, const Targets& targets, double filler) {
    return tabulate(x.rows, x.width, [&](Size row, Size column) { return targets[row] < 0 ? filler : x(row, column); });
}

/// Its masked rows hold NaN.
Value poisonedVariable(GradientTrial& trial, const Targets& targets, Size width, double deviation = 1) {
    const Matrix x = withMaskedRows(trial.random(std::ssize(targets), width, deviation), targets, garbage);
    return trial.variable("x", Array{{x.rows, width}, x.values});
}

GradientCase ofLogits(Size rows, Size classes) {
    const auto build = [=](GradientTrial& trial) {
        const Targets targets = targetsFor(rows, classes);
        const Value loss = crossEntropy(poisonedVariable(trial, targets, classes, 3), trial.indices(targets));
        const auto logits = [=](const Point& at) { return withMaskedRows(at["x"], targets, 0); };
        trial.differentiateLoss(loss,
                                [=](const Point& at) { return exactLoss(logits(at), targets, countOf(targets)); });
        if (classes > 1000) trial.expectGradient("x", exactGradient(logits(trial.point()), targets, countOf(targets)));
    };
    return {"logits of " + std::to_string(classes), build};
}

struct Head {
    Size rows = 21;
    Size inputs = 24;
    Size classes = 43;
    bool bias = false;
    bool norm = false;
    bool fp32Output = false;
    bool isLoss = true;  ///< Otherwise it is given a gradient other than one.
    std::optional<double> divisor;
    std::optional<float> softCap;
    ParameterPolicy policy;
};

GradientCase ofHead(std::string name, const Head& head) {
    const Quantization format = head.policy.quantization;
    const auto build = [=](GradientTrial& trial) {
        const Targets targets = targetsFor(head.rows, head.classes);
        const Value x = poisonedVariable(trial, targets, head.inputs);
        std::optional<Matrix> quantized;
        if (format != Quantization::None) quantized = trial.quantized("head.weight", head.classes, head.inputs, format);
        if (!quantized) trial.weight("head.weight", {head.classes, head.inputs}, 1 / std::sqrt(head.inputs));
        if (head.bias) trial.weight("head.bias", {head.classes});
        if (head.norm) trial.weight("norm.weight", {head.inputs}, 0.3, 1);

        LinearOptions layer{.features = head.classes, .bias = head.bias, .fp32Output = head.fp32Output};
        if (head.norm) layer.norm = {"norm"};
        layer.softCap = head.softCap;
        LossOptions options;
        if (head.divisor) options.divisor = trial.input(number(*head.divisor), DType::F32);
        const Value loss = linearCrossEntropy(x, "head", layer, trial.indices(targets), options);
        const auto forward = [=](const Point& at) {
            Matrix in = withMaskedRows(at["x"], targets, 0);
            if (head.norm) in = normalized(in, NormKind::Rms, 1e-5) * at["norm.weight"];
            Matrix logits = product(in, quantized ? *quantized : at["head.weight"]);
            if (head.bias) logits = logits + at["head.bias"];
            if (const std::optional<double> cap = head.softCap) {
                for (double& logit : logits.values) logit = *cap * std::tanh(logit / *cap);
            }
            return exactLoss(logits, targets, head.divisor.value_or(countOf(targets)));
        };
        const Rounded rounded = head.fp32Output && !head.norm && !quantized ? Rounded::Once : Rounded::Repeatedly;
        if (head.isLoss) return trial.differentiateLoss(loss, forward, rounded);
        trial.differentiate(loss, forward, rounded);
    };
    return {std::move(name), build, format == Quantization::None, [=](std::string_view) { return head.policy; }};
}

void tied(GradientTrial& trial) {
    const Targets ids{3, 9, 3, 0, 18, 7};
    const Targets targets = targetsFor(6, 19);
    trial.weight("table.weight", {19, 16});
    const Value x = embedding(trial.indices(ids), "table", {19, 16, trial.type()});
    trial.differentiateLoss(
        linearCrossEntropy(x, "table", {19, false}, trial.indices(targets)),
        [=](const Point& at) {
            const Matrix table = at["table.weight"];
            const Matrix rows = tabulate(6, 16, [&](Size row, Size column) { return table(ids[row], column); });
            return exactLoss(product(rows, table), targets, countOf(targets));
        },
        Rounded::Repeatedly);
}

using Loss = Value (*)(const Value&, const Value&, const LossOptions&, std::string_view);

GradientCase ofElements(std::string name, Loss loss, double (*term)(double, double), std::optional<double> divisor) {
    const auto build = [=](GradientTrial& trial) {
        Matrix values = trial.random(6, 7, 3);
        std::ranges::copy(std::vector{0.0, 20.0, -20.0}, values.values.begin());
        const Value x = trial.variable("x", Array{{2, 3, 7}, values.values});
        const Value targets = trial.variable("targets", {2, 3, 7}, 0.15, 0.5);
        LossOptions options;
        if (divisor) options.divisor = trial.input(number(*divisor), DType::F32);
        trial.differentiateLoss(loss(x, targets, options, "loss"), [=](const Point& at) {
            const std::vector<double>& all = at.array("x").values;
            const double sum =
                std::inner_product(all.begin(), all.end(), at.array("targets").values.begin(), 0.0, std::plus{}, term);
            return number(divisor == 0 ? 0 : sum / divisor.value_or(42));
        });
    };
    return {std::move(name), build};
}

std::vector<GradientCase> cases() {
    const auto square = [](double x, double target) { return (x - target) * (x - target); };
    const auto surprise = [](double x, double target) {
        return target * std::log1p(std::exp(-x)) + (1 - target) * std::log1p(std::exp(x));
    };
    return {
        ofLogits(7, 1),
        ofLogits(7, 13),
        ofLogits(11, 520),
        ofLogits(3, 50'257),
        ofLogits(3, 128'256),  // More than shared memory holds.
        ofHead("head", {}),
        ofHead("head of three classes", {.classes = 3, .bias = true}),
        ofHead("head of fp32 logits", {.bias = true, .fp32Output = true}),
        ofHead("normed head", {.inputs = 13, .classes = 64, .norm = true, .divisor = 5}),
        ofHead("capped head", {.softCap = 1.5F}),
        ofHead("capped head of fp32 logits", {.bias = true, .fp32Output = true, .softCap = 0.8F}),
        ofHead("weighted head", {.bias = true, .isLoss = false}),
        ofHead("head in chunks", {.rows = 1100, .inputs = 8, .classes = 19, .bias = true, .divisor = 64}),
        ofHead("frozen head", {.norm = true, .policy = {.frozen = true}}),
        ofHead("fp8 head", {.inputs = 40, .policy = {Quantization::Fp8}}),
        ofHead("int4 head", {.inputs = 136, .bias = true, .fp32Output = true, .policy = {Quantization::Int4Group64}}),
        // The CPU expands it in two pieces.
        ofHead("large fp8 head", {.rows = 3, .inputs = 520, .classes = 2101, .policy = {Quantization::Fp8}}),
        {"tied head", tied},
        ofElements("squared error", squaredError, square, std::nullopt),
        ofElements("squared error over zero", squaredError, square, 0),
        ofElements("binary", binaryCrossEntropy, surprise, std::nullopt),
        ofElements("binary with a divisor", binaryCrossEntropy, surprise, 5)};
}

/// The loss of a head of five classes, and then its weight's gradient.
std::pair<double, std::vector<double>> stepOn(IExecutionContext& context, const Targets& targets) {
    Graph graph{context.getSpec(), {}, Purpose::Training};
    const Size rows = std::ssize(targets);
    const Value loss = linearCrossEntropy(graph.input("x", DType::F32, {rows, 8}), "head", {5},
                                          graph.input("targets", DType::I32, {rows}));
    graph.output("gradient", gradients(loss, {graph.parameters().front().value}).front());
    graph.output("loss", loss);
    Network network{context, Plan{graph, Placement::Guarded}, RandomWeights{}};
    network.write("x", std::vector<float>(rows * 8, 1));
    network.write("targets", targets);
    network.run();
    return {download(context, network.view("loss")).front(), download(context, network.view("gradient"))};
}

}  // namespace

TEMPLATE_TEST_CASE("Losses and their gradients agree with float64", "[operations][training][loss]", Cpu, Cuda) {
    runGradientCases(*contextOn(TestType::id), cases());
}

TEST_CASE("Small cross-entropies", "[.small][loss]") {
    runSmallGradientCases(cases(), {"logits of 13", "logits of 520", "logits of 128256"});
}

TEST_CASE("Small heads with their losses", "[.small][cublaslt][loss]") {
    runSmallGradientCases(cases(), {"head of fp32 logits", "head in chunks", "int4 head"});
}

TEMPLATE_TEST_CASE("A loss needs no gradient", "[operations][training][loss]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Trial trial{*context, DType::BF16, Purpose::Validation};
    const Targets targets = targetsFor(9, 43);
    const Matrix x = trial.random(9, 24);
    // Like GPT-2's, these logits lie where bf16 has steps of one half.
    const Matrix logits = product(x, trial.matrix("head.weight", 43, 24, 0.3)) + trial.vector("head.bias", 43, -100);
    const Value in = trial.input(withMaskedRows(x, targets, garbage), DType::BF16);
    trial.expect(linearCrossEntropy(in, "head", {.features = 43, .fp32Output = true}, trial.indices(targets)),
                 exactLoss(logits, targets, countOf(targets)));

    Matrix masked = trial.random(9, 43);
    for (Size row = 0; row < 9; ++row) masked(row, (std::max(targets[row], 0) + 1) % 43) = -INFINITY;
    trial.expect(crossEntropy(trial.input(masked, DType::BF16), trial.indices(targets)),
                 exactLoss(masked, targets, countOf(targets)));
    trial.run();
}

TEMPLATE_TEST_CASE("No targets give zeros, and one past the row gives NaN", "[operations][training][loss]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    for (const Targets& none : {Targets{}, Targets{-1, -100}})
        CHECK(stepOn(*context, none) == std::pair{0.0, std::vector<double>(40)});
    const auto [loss, gradient] = stepOn(*context, {2, GENERATE(5, INT32_MAX)});
    CHECK(std::isnan(loss));
    CHECK(std::isnan(gradient.front()));
}

TEST_CASE("A head's logits are never whole", "[operations][training][loss]") {
    const auto scratchFor = [](const ParameterPolicy& policy) {
        Graph graph{DeviceSpec{.type = DeviceType::Cuda, .architecture = 90, .multiprocessors = 132},
                    [=](std::string_view) { return policy; }, Purpose::Training};
        const Value x = graph.input("x", DType::BF16, {16'384, 4096});
        graph.requireGradient(x);
        linearCrossEntropy(x, "head", {128'256, false}, graph.input("targets", DType::I32, {16'384}));
        return Plan{graph}.footprint().scratch >> 20;
    };
    CHECK(scratchFor({}) <= 1024);
    CHECK(scratchFor({.frozen = true}) <= 256);
    CHECK(scratchFor({Quantization::Int4}) <= 256 + 128);
}

TEST_CASE("Losses refuse what they cannot take", "[operations][training][loss]") {
    const CpuExecutionContext cpu;
    Graph graph{cpu.getSpec(), [](std::string_view name) {
                    return name == "adapted.weight" ? ParameterPolicy{.lora = Lora{}} : ParameterPolicy{};
                }};
    const Value x = graph.input("x", DType::F32, {3, 8});
    const Value ids = graph.input("ids", DType::I32, {3});
    CHECK_REFUSED(crossEntropy(x, x), std::invalid_argument, "expected the targets to be int32 [3], found fp32 [3, 8]");
    CHECK_REFUSED(crossEntropy(x, ids, {x}), std::invalid_argument, "expected the divisor to be one fp32 number");
    CHECK_REFUSED(squaredError(x, slice(x, 0, 0, 1)), std::invalid_argument, "of one shape and one floating type");
    CHECK_REFUSED(binaryCrossEntropy(x, x, {ids}), std::invalid_argument, "expected the divisor");
    CHECK_REFUSED(linearCrossEntropy(x, "head", {8, true, Activation::Relu}, ids), std::invalid_argument,
                  "no activation");
    CHECK_REFUSED(linearCrossEntropy(x, "adapted", {8}, ids), std::invalid_argument, "no LoRA");
    CHECK_REFUSED(linearCrossEntropy(x, "head", {.features = 8, .quantization = Quantization::Fp8}, ids),
                  std::invalid_argument, "need an input of bf16 or fp16");
}
