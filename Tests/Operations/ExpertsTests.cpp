// Mixtures of experts and their gradients, against float64.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Devices/Cuda/CudaQueue.h"
#include "Operations/Arrays.h"
#include "Operations/Reference.h"
#include "Support/Checks.h"

import Keel.Test.GradientTrial;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Size = std::int64_t;

enum class Scores : std::uint8_t {
    Distinct,
    Tied,
    Lopsided,  ///< Every row has the same, so a few experts take all the rows and the others none.
};

struct Layer {
    Size rows = 1;
    Size inputs = 136;
    Size experts = 6;
    ExpertsOptions options{.chosen = 2, .width = 24};
    Scores scores = Scores::Distinct;
    bool hasResidual = false;
    Quantization gateUpFormat = Quantization::None;
    Quantization downFormat = gateUpFormat;

    PolicyByName policy() const {
        return [gateUp = gateUpFormat, down = downFormat](std::string_view name) {
            return ParameterPolicy{.quantization = name.ends_with("down_proj") ? down : gateUp, .frozen = true};
        };
    }
};

/// Every option, on sizes that leave a part of each tile and slab empty.
Layer withEverything(Size rows, Size width = 152) {
    return {.rows = rows,
            .inputs = 272,
            .experts = 19,
            .options = {.chosen = 3,
                        .width = width,
                        .clampedGate = ClampedGate{1.5F, 1.3F},
                        .bias = true,
                        .normalizesChosen = false,
                        .shareScales = "scales",
                        .norm = Norm{"norm", NormKind::Rms, 0.1F, 1}},
            .hasResidual = true};
}

Layer inFormat(Layer layer, Quantization format) {
    layer.gateUpFormat = layer.downFormat = format;
    return layer;
}

/// They are exact in every type.
Matrix scoresOf(const Layer& layer) {
    Matrix scores{layer.rows, layer.experts};
    std::mt19937 bits{static_cast<unsigned>(layer.experts)};
    std::vector<int> order(layer.experts);
    std::ranges::generate(order, [next = -static_cast<int>(layer.experts) / 2]() mutable { return next++; });
    const double step = layer.experts > 32 ? 0x1p-6 : 0x1p-2;
    for (Size row = 0; row < layer.rows; ++row) {
        if (row == 0 || layer.scores != Scores::Lopsided) std::ranges::shuffle(order, bits);
        for (Size i = 0; i < layer.experts; ++i)
            scores(row, i) = layer.scores == Scores::Tied ? order[i] % 2 : order[i] * step;
    }
    return scores;
}

Matrix rowsOf(const Matrix& x, Size first, Size count) {
    return {count, x.width, {x.values.begin() + first * x.width, x.values.begin() + (first + count) * x.width}};
}

/// A layer's weights, which it stores in the trial, and its definition.
class Mixture {
public:
    Mixture(Trial& trial, const Layer& layer) : options_(layer.options) {
        const auto declare = [&](const std::string& name, Size rows, Size inputs, Quantization format) {
            const Size all = layer.experts * rows;
            const Matrix weight = format == Quantization::None
                                      ? trial.matrix(name, all, inputs, 1 / std::sqrt(static_cast<double>(inputs)))
                                      : trial.quantized(name, all, inputs, format);
            const Matrix bias = options_.bias ? trial.vector(name + "_bias", all) : Matrix{1, all};
            std::vector<Affine> experts;
            for (Size first = 0; first < all; first += rows)
                experts.push_back({rowsOf(weight, first, rows), columns(bias, first, rows)});
            return experts;
        };
        gateUp_ = declare("layer.gate_up_proj", 2 * options_.width, layer.inputs, layer.gateUpFormat);
        down_ = declare("layer.down_proj", layer.inputs, options_.width, layer.downFormat);
        if (options_.shareScales) scales_ = trial.vector(*options_.shareScales, layer.experts, 2);
        if (!options_.norm) return;
        norm_ = {
            trial.vector("norm.weight", layer.inputs, 1 - options_.norm->gainOffset),
            options_.norm->kind == NormKind::Layer ? trial.vector("norm.bias", layer.inputs) : Matrix{1, layer.inputs}};
        for (double& gain : norm_.weight.values) gain += options_.norm->gainOffset;
    }

    Matrix operator()(const Matrix& x, const Matrix& scores) const {
        const std::optional<Norm>& norm = options_.norm;
        const Matrix input = norm ? normalized(x, norm->kind, norm->epsilon) * norm_.weight + norm_.bias : x;
        const Array ranked = rankedIndices({{scores.rows, scores.width}, scores.values}, options_.chosen);
        const Matrix likelihoods = probabilities(scores);
        Matrix y{x.rows, x.width};
        for (Size row = 0; row < x.rows; ++row) {
            std::vector<Size> chosen(options_.chosen);
            double total = 0;
            for (Size rank = 0; rank < options_.chosen; ++rank) {
                chosen[rank] = static_cast<Size>(ranked[{row, rank}]);
                total += likelihoods(row, chosen[rank]);
            }
            for (const Size expert : chosen) {
                const Matrix result = down_[expert](gated(gateUp_[expert](rowsOf(input, row, 1))));
                const double share = likelihoods(row, expert) / (options_.normalizesChosen ? total : 1) *
                                     (options_.shareScales ? scales_(0, expert) : 1);
                for (Size i = 0; i < x.width; ++i) y(row, i) += share * result(0, i);
            }
        }
        return y;
    }

private:
    struct Affine {
        Matrix weight;
        Matrix bias;

        Matrix operator()(const Matrix& x) const { return product(x, weight) + bias; }
    };

    Matrix gated(const Matrix& sums) const {
        const Size width = options_.width;
        if (!options_.clampedGate)
            return activated(columns(sums, 0, width), options_.activation) * columns(sums, width, width);
        const double limit = options_.clampedGate->limit;
        const double slope = options_.clampedGate->slope;
        return tabulate(1, width, [&](Size, Size i) {
            const double g = std::min(sums(0, i), limit);
            return g / (1 + std::exp(-slope * g)) * (std::clamp(sums(0, width + i), -limit, limit) + 1);
        });
    }

    ExpertsOptions options_;
    std::vector<Affine> gateUp_;
    std::vector<Affine> down_;
    Matrix scales_;
    Affine norm_;
};

/// For Int4, the CPU rounds x to eight bits.
Rounded roundingOf(const Trial& trial, const Layer& layer) {
    const bool isCoarse = trial.target().type == DeviceType::Cpu && toString(layer.gateUpFormat).starts_with("int4");
    return isCoarse ? Rounded::ThroughFp8 : Rounded::Repeatedly;
}

void check(IExecutionContext& context, DType type, Layer layer) {
    CAPTURE(toString(type), layer.rows, layer.inputs, layer.experts, layer.options.chosen, layer.options.width,
            toString(layer.gateUpFormat));
    Trial trial{context, type, Purpose::Inference, layer.policy()};
    const Operand x = trial.input(layer.rows, layer.inputs, 1, 0.2);
    const Matrix scores = scoresOf(layer);
    Matrix exact = Mixture{trial, layer}(x.exact, scores);
    if (layer.hasResidual) {
        const Operand residual = trial.input(layer.rows, layer.inputs, 0.3);
        layer.options.residual = residual.value;
        exact = exact + residual.exact;
    }
    trial.expect(mixtureOfExperts(x.value, trial.input(scores, DType::F32), "layer", layer.options), exact,
                 roundingOf(trial, layer));
    trial.run();
}

void checkGradients(IExecutionContext& context, DType type, Layer layer) {
    CAPTURE(toString(type), layer.rows, layer.inputs, layer.options.width, toString(layer.gateUpFormat));
    // A sum that rounds to the other side of the limit has another slope altogether.
    if (type != DType::F32 && layer.options.clampedGate) layer.options.clampedGate->limit = 20;
    GradientTrial trial{context, type, layer.policy()};
    const Mixture mixture{trial, layer};
    const Value x = trial.variable("x", {layer.rows, layer.inputs});
    const Value scores = trial.variable("scores", Array{{layer.rows, layer.experts}, scoresOf(layer).values});
    if (layer.hasResidual) layer.options.residual = x;
    const auto forward = [&](const Point& at) {
        const Matrix y = mixture(at["x"], at["scores"]);
        return layer.hasResidual ? y + at["x"] : y;
    };
    trial.differentiate(mixtureOfExperts(x, cast(scores, DType::F32), "layer", layer.options), forward,
                        roundingOf(trial, layer));
    trial.loosen(2);  // A score's gradient is a difference of long sums, and most scores have almost none.
    trial.run();
}

std::vector<Quantization> formatsOf(DeviceType device) {
    using enum Quantization;
    std::vector formats{None, Fp8, Fp8Block, Int4, Int4Group64, Int4Group32, Mxfp4, Nvfp4};
    if (device == DeviceType::Cpu) formats.push_back(Int8);
    return formats;
}

Value mixtureIn(Graph graph, Size rows, Size experts, const ExpertsOptions& options, DType type = DType::BF16) {
    return mixtureOfExperts(graph.input("x", type, {rows, 128}), graph.input("scores", DType::F32, {rows, experts}),
                            "layer", options);
}

}  // namespace

// On CUDA, one row and three take the few-row kernel.
TEMPLATE_TEST_CASE("Experts honour each option", "[operations][experts]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const DType type = GENERATE(DType::F32, DType::BF16, DType::F16);
    const Size rows = GENERATE(1, 3, 21);
    check(*context, type, withEverything(rows, 40));
    for (const Activation activation : {Activation::Silu, Activation::GeluTanh, Activation::Gelu})
        check(*context, type, {rows, 144, 12, {.chosen = 2, .width = 24, .activation = activation}});
    check(*context, type, {rows, 64, 5, {.chosen = 1, .width = 8, .norm = Norm{"norm", NormKind::Layer}}});
    check(*context, type, {rows, 37, 4, {.chosen = 4, .width = 13, .bias = true}, Scores::Distinct, true});
    check(*context, type, {rows, 16, 40, {.chosen = 5, .width = 16}, Scores::Tied});
    check(*context, type, {rows, 16, 200, {.chosen = 7, .width = 8, .normalizesChosen = false}});
    check(*context, type, {rows, 16, 512, {.chosen = 32, .width = 8}});
}

TEMPLATE_TEST_CASE("Experts take every format", "[operations][experts][quantization]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const DType type = GENERATE(DType::BF16, DType::F16);
    for (const Quantization format : formatsOf(TestType::id.type)) {
        Layer layer = inFormat(withEverything(1), format);
        layer.experts = 3;
        check(*context, type, layer);
        for (const Size rows : {19, 33}) {
            layer.rows = rows;
            check(*context, type, layer);
        }
        check(*context, type, inFormat({5, 37, 3, {.chosen = 2, .width = 13}}, format));
    }
    for (const Size rows : {1, 9})
        check(*context, type, {.rows = rows, .gateUpFormat = Quantization::Fp8, .downFormat = Quantization::Mxfp4});
    check(*context, type, {.gateUpFormat = Quantization::None, .downFormat = Quantization::Fp8});
    check(*context, type, {.gateUpFormat = Quantization::Fp8, .downFormat = Quantization::None});
    // On CUDA these fill a block, and then take two and four packs to a thread.
    for (const Size width : {1016, 1032, 2056}) check(*context, type, {1, 16, 4, {.chosen = 4, .width = width}});
    check(*context, type, {1, 4104, 2, {.chosen = 1, .width = 8, .norm = Norm{"norm"}}});
}

// These fill each height of tile, and then spill into more.
TEMPLATE_TEST_CASE("Experts take all the rows, or none", "[operations][experts]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const bool onCuda = TestType::id.type == DeviceType::Cuda;
    for (const Quantization format : onCuda ? formatsOf(DeviceType::Cuda) : std::vector{Quantization::None}) {
        for (const Size rows : {50, 100, 401})
            check(*context, DType::BF16,
                  inFormat({rows, 128, 3, {.chosen = 2, .width = 128}, Scores::Lopsided}, format));
    }
    check(*context, DType::BF16, {300, 128, 64, {.chosen = 1, .width = 8}, Scores::Lopsided});
}

#if KEEL_HAS_CUDA
TEST_CASE("Experts give each block several jobs", "[operations][experts][cuda]") {
    const auto context = contextOn(Cuda::id);
    detail::queueOf(*context).multiprocessors = 2;
    const Quantization format = GENERATE(Quantization::None, Quantization::Mxfp4);
    const Size rows = GENERATE(1, 6, 130);
    check(*context, DType::BF16, inFormat({rows, 592, 4, {.chosen = 3, .width = 200, .bias = true}}, format));
}
#endif

TEMPLATE_TEST_CASE("Experts pass gradients to their input and scores", "[operations][experts][training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    for (const DType type : {DType::F32, DType::BF16, DType::F16}) {
        Layer everything = withEverything(5, 16);
        everything.inputs = 32;
        checkGradients(*context, type, everything);
        checkGradients(*context, type, {3, 13, 4, {.chosen = 3, .width = 5, .activation = Activation::GeluTanh}});
        checkGradients(*context, type, {1, 16, 4, {.chosen = 2, .width = 8, .norm = Norm{"norm"}}});
    }
    for (const Quantization format : formatsOf(TestType::id.type))
        checkGradients(*context, DType::BF16, inFormat({3, 144, 3, {.chosen = 2, .width = 16}}, format));
    // The CPU transposes these matrices two at a time.
    checkGradients(*context, DType::BF16, {1, 1024, 3, {.chosen = 3, .width = 192}});
}

TEST_CASE("Small mixtures of experts", "[.small][experts]") {
    const auto context = contextForSmallCases();
    for (const Quantization format : {Quantization::None, Quantization::Mxfp4}) {
        Layer layer = inFormat(withEverything(1, 136), format);
        layer.experts = 3;
        for (const Size rows : {1, 9, 40}) {
            layer.rows = rows;
            check(*context, DType::BF16, layer);
        }
    }
    checkGradients(*context, DType::BF16, {3, 13, 4, {.chosen = 3, .width = 5, .bias = true}});
}

TEMPLATE_TEST_CASE("Scores that are not finite spoil only their own rows", "[operations][experts]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Size rows = GENERATE(4, 40);
    constexpr Size experts = 16;
    Graph graph{context->getSpec()};
    graph.output("y", mixtureIn(graph, rows, experts, {.chosen = 2, .width = 16}));
    Network network{*context, Plan{graph, Placement::Guarded}, RandomWeights{}, {.replay = false}};
    std::vector<float> scores(rows * experts);
    std::fill_n(scores.begin(), experts, std::numeric_limits<float>::quiet_NaN());
    std::fill_n(scores.begin() + experts, experts, -std::numeric_limits<float>::infinity());
    scores[3 * experts - 1] = std::numeric_limits<float>::quiet_NaN();
    network.write("scores", scores);
    network.write("x", encode(DType::BF16, std::vector<double>(rows * 128, 1)));
    network.run();
    const std::vector<double> y = download(*context, network.view("y"));
    const auto sound = y.begin() + Size{3} * 128;
    CHECK(std::all_of(y.begin(), sound, [](double value) { return std::isnan(value); }));
    CHECK(std::all_of(sound, y.end(), [](double value) { return std::isfinite(value); }));
}

TEST_CASE("A mixture of experts refuses what it cannot do", "[operations][experts]") {
    const DeviceSpec target = DeviceSpec::named("h100");
    const auto refuses = [&](Size experts, const ExpertsOptions& options, const std::string& words,
                             const ParameterPolicy& policy = {}, Purpose purpose = Purpose::Inference) {
        const Graph graph{target, [=](std::string_view) { return policy; }, purpose};
        CHECK_REFUSED(mixtureIn(graph, 2, experts, options, DType::F32), std::invalid_argument, words);
        CHECK(graph.keptTensors().empty());
    };
    const ExpertsOptions usual{.chosen = 2, .width = 8};
    refuses(513, usual, "from 1 to 512 experts");
    refuses(1, usual, "from 1 to 1 chosen");
    refuses(64, {.chosen = 33, .width = 8}, "from 1 to 32 chosen");
    refuses(4, {.chosen = 2}, "a width of one or more");
    refuses(4, {.chosen = 2, .width = Size{1} << 27}, "past 2^28");
    refuses(4, {.chosen = 2, .width = 8, .clampedGate = ClampedGate{0}}, "limit and slope above zero");
    refuses(4, usual, "need an input of bf16 or fp16", {.quantization = Quantization::Fp8});
    refuses(4, usual, "activation order", {.reordersInputs = true});
    refuses(4, usual, "leave 'layer.gate_up_proj' out", {.frozen = true, .lora = Lora{}});
    refuses(4, usual, "freeze 'layer.gate_up_proj'", {}, Purpose::Training);

    Graph graph{target};
    const Value x = graph.input("x", DType::BF16, {2, 8});
    CHECK_REFUSED(mixtureOfExperts(x, x, "layer", usual), std::invalid_argument, "a row of fp32 scores");
    const Value scores = graph.input("scores", DType::F32, {2, 4});
    CHECK_REFUSED(mixtureOfExperts(x, scores, "layer", {.chosen = 2, .width = 8, .residual = scores}),
                  std::invalid_argument, "the residual");
}
