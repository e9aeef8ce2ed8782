// One table of cases drives both devices and every type against the float64 reference.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "Devices/Cuda/CudaQueue.h"
#include "Kernels/Linear/Linear.h"
#include "Operations/Reference.h"
#include "Support/Checks.h"
#include "Support/OtherCard.h"

import Keel.Test.Trial;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using Size = std::int64_t;

Matrix expectedNorm(Trial& trial, const Matrix& x, const Norm& norm) {
    const Matrix y = normalized(x, norm.kind, norm.epsilon) * trial.vector(norm.name + ".weight", x.width, 1);
    return norm.kind == NormKind::Layer ? y + trial.vector(norm.name + ".bias", x.width) : y;
}

void norms(Trial& trial, Size rows, Size width) {
    for (const NormKind kind : {NormKind::Rms, NormKind::Layer}) {
        const Operand x = trial.input(rows, width, 1, 3);
        const Operand residual = trial.input(rows, width);
        const Norm plain{"plain" + std::to_string(static_cast<int>(kind)), kind, 0.01F};
        trial.expect(normalize(x.value, plain), expectedNorm(trial, x.exact, plain));

        const Norm fused{plain.name + ".fused", kind, 0.1F};
        Matrix sum = x.exact + residual.exact;
        sum.values = decode(trial.type(), encode(trial.type(), sum.values));
        const NormalizedSum result = addAndNormalize(x.value, residual.value, fused);
        trial.expect(result.sum, sum);
        trial.expect(result.normalized, expectedNorm(trial, sum, fused));
    }
}

void pointwise(Trial& trial, Size rows, Size width) {
    const Operand x = trial.input(rows, width, 3);
    const Operand both = trial.input(rows, 2 * width, 3);
    const Operand addend = trial.input(rows, width);
    trial.expect(add(x.value, addend.value), x.exact + addend.exact);
    for (const Activation kind : {Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu}) {
        trial.expect(activate(x.value, kind), activated(x.exact, kind));
        trial.expect(gate(both.value, kind),
                     activated(columns(both.exact, 0, width), kind) * columns(both.exact, width, width));
    }
}

/// Ids that stray one past each end of the range.
Ids strayingIds(Size count, Size range) {
    Ids ids(count);
    for (Size i = 0; i < count; ++i) ids[i] = static_cast<std::int32_t>((i * 7919 + 1) % (range + 2) - 1);
    return ids;
}

void gathers(Trial& trial, Size rows, Size width) {
    constexpr Size entries = 11;
    const Ids ids = strayingIds(rows, entries);
    const auto picked = [&](const Matrix& table) {
        return tabulate(rows, width,
                        [&](Size r, Size c) { return ids[r] < 0 || ids[r] >= entries ? 0 : table(ids[r], c); });
    };
    const Operand addend = trial.input(rows, width);
    const Operand x = trial.input(entries, width);
    trial.expect(embedding(trial.indices(ids), "table", {entries, width, trial.type(), addend.value}),
                 picked(trial.matrix("table.weight", entries, width, 1)) + addend.exact);
    trial.expect(pickRows(x.value, trial.indices(ids)), picked(x.exact));
}

void softmaxes(Trial& trial, Size rows, Size width) {
    const Operand x = trial.input(rows, width, 2, 90);  // The exponent would overflow without its shift.
    const Matrix exact = probabilities(x.exact);
    const Ids ids = strayingIds(rows, width);
    trial.expect(logProbability(x.value, trial.indices(ids)), tabulate(rows, 1, [&](Size r, Size) {
                     return ids[r] < 0 || ids[r] >= width ? 0 : std::log(exact(r, ids[r]));
                 }));

    const Matrix masked = tabulate(rows, width, [&](Size r, Size c) {
        return r == 1 || c % 3 == 2 ? -std::numeric_limits<double>::infinity() : x.exact(r, c);
    });
    trial.expect(softmax(trial.input(masked, trial.type())), probabilities(masked));
}

void linears(Trial& trial, Size rows, Size inputs, Size features) {
    const Operand x = trial.input(rows, inputs, 1, 0.2);
    const Operand residual = trial.input(rows, features);
    const double deviation = 1 / std::sqrt(static_cast<double>(inputs));
    const auto layer = [&](const std::string& name, const Matrix& in, bool bias = true) {
        const Matrix y = product(in, trial.matrix(name + ".weight", features, inputs, deviation));
        return bias ? y + trial.vector(name + ".bias", features) : y;
    };

    // The few-row kernel shares a sum among its warps, but where x is too large for it cuBLASLt makes the sum whole.
    const bool isHeld = 2 * rows * inputs <= kernels::mostHeldBytes(trial.target().architecture);
    const bool isLongSum = inputs > 4096 || (inputs == 4096 && trial.target().type == DeviceType::Cuda && !isHeld);

    trial.expect(linear(x.value, "bare", {.features = features, .bias = false}), layer("bare", x.exact, false));
    trial.expect(linear(x.value, "wide", {.features = features, .fp32Output = true}), layer("wide", x.exact),
                 isLongSum && trial.type() != DType::F32 ? Rounded::LongTruncatedSum : Rounded::Once);
    trial.expect(linear(x.value, "turned", {.features = features, .bias = false, .transposed = true}),
                 product(x.exact, transpose(trial.matrix("turned.weight", inputs, features, deviation))));
    trial.expect(linear(x.value, "sum", {.features = features, .residual = residual.value}),
                 layer("sum", x.exact) + residual.exact, Rounded::Repeatedly);
    for (const Activation kind : {Activation::Relu, Activation::Gelu, Activation::GeluTanh}) {
        const std::string name = "active" + std::to_string(static_cast<int>(kind));
        trial.expect(linear(x.value, name, {.features = features, .activation = kind}),
                     activated(layer(name, x.exact), kind), Rounded::Repeatedly);
    }

    const Norm layerNorm{"layerNorm", NormKind::Layer};
    trial.expect(linear(x.value, "all", {features, true, Activation::Relu, layerNorm, residual.value}),
                 activated(layer("all", expectedNorm(trial, x.exact, layerNorm)), Activation::Relu) + residual.exact,
                 Rounded::Repeatedly);

    const Norm rmsNorm{"rmsNorm"};
    const Matrix normed = expectedNorm(trial, x.exact, rmsNorm);
    trial.expect(gatedLinear(x.value, "gate", "up", {features, true, Activation::Silu, rmsNorm, residual.value}),
                 activated(layer("gate", normed), Activation::Silu) * layer("up", normed) + residual.exact,
                 Rounded::Repeatedly);

    const Matrix left = layer("left", x.exact);
    const Matrix right = layer("right", x.exact);
    trial.expect(
        joinedLinear(x.value, "joined", {{"left", features}, {"right", features}}),
        tabulate(rows, 2 * features, [&](Size r, Size c) { return (c < features ? left : right)(r, c % features); }),
        Rounded::Repeatedly);
}

void quantizedLinears(Trial& trial, Size rows, Size inputs, Size features) {
    Matrix values = trial.random(rows, inputs, 1, 0.2);
    if (rows > 1) std::fill_n(&values(1, 0), inputs, 0);
    const Value x = trial.input(values, trial.type());
    const Operand residual = trial.input(rows, features);
    const Norm norm{"norm"};
    const Matrix normed = expectedNorm(trial, values, norm);

    for (const Quantization format : {Quantization::Fp8, Quantization::Int4}) {
        const std::string prefix = format == Quantization::Fp8 ? "fp8." : "int4.";
        const auto layer = [&](const std::string& name, const Matrix& in) {
            return product(in, trial.quantized(prefix + name + ".weight", features, inputs, format)) +
                   trial.vector(prefix + name + ".bias", features);
        };
        // With many rows, x is rounded to FP8 or the weights are rounded to the type.
        const bool onGpu = trial.target().type == DeviceType::Cuda;
        // The CPU rounds x to eight bits for Int4, and IntegerLinearTests.cpp holds that to closer bounds.
        const bool alwaysRounds = !onGpu && format != Quantization::Fp8;
        const bool roundsInput =
            alwaysRounds || (onGpu && format == Quantization::Fp8 && rows > 64 && features % 8 == 0 && inputs >= 2048);
        const Rounded often = roundsInput ? Rounded::ThroughFp8 : Rounded::Repeatedly;
        const bool isSwapped =
            trial.target().architecture == 90 && rows > 8 && inputs >= 128 && (inputs | features) % 8 == 0;
        const bool roundsWeights = (onGpu && rows > 256) || (isSwapped && format != Quantization::Fp8);
        const Rounded least = roundsInput || roundsWeights ? often : Rounded::Once;

        trial.expect(linear(x, prefix + "plain", {.features = features, .quantization = format}),
                     layer("plain", values), least);
        trial.expect(linear(x, prefix + "wide", {.features = features, .fp32Output = true, .quantization = format}),
                     layer("wide", values), alwaysRounds ? least : Rounded::Once);
        LinearOptions all{features, true, Activation::Silu, norm, residual.value};
        all.quantization = format;
        trial.expect(linear(x, prefix + "all", all), activated(layer("all", normed), Activation::Silu) + residual.exact,
                     often);
        trial.expect(gatedLinear(x, prefix + "gate", prefix + "up", all),
                     activated(layer("gate", normed), Activation::Silu) * layer("up", normed) + residual.exact, often);
    }
}

std::vector<Case> operatorCases() {
    std::vector<Case> cases;
    const auto addSized = [&](const std::string& name, const auto& build, auto... sizes) {
        cases.push_back({(name + ... + (" " + std::to_string(sizes))), [=](Trial& trial) { build(trial, sizes...); }});
    };
    for (const auto& [rows, width] :
         {std::pair{0, 8}, {1, 1}, {3, 7}, {5, 64}, {33, 1000}, {2, 4099}, {3, 50256}, {65537, 8}}) {
        addSized("norms", norms, rows, width);
        addSized("pointwise", pointwise, rows, width);
        addSized("gathers", gathers, rows, width);
        addSized("softmaxes", softmaxes, rows, width);
    }
    for (const auto& [rows, inputs, features] : {std::tuple{0, 8, 8},
                                                 {1, 7, 35},
                                                 {1, 64, 4501},
                                                 {1, 4200, 67},
                                                 {1, 8456, 35},
                                                 {2, 2056, 40},
                                                 {3, 264, 131},
                                                 {8, 4096, 9},
                                                 {8, 4104, 9},
                                                 {5, 72, 24},
                                                 {9, 72, 24},
                                                 {17, 33, 19},
                                                 {130, 520, 200},
                                                 {65537, 8, 3}}) {
        addSized("linears", linears, rows, inputs, features);
    }

    for (const auto& [rows, inputs, features] : {std::tuple{0, 8, 8},
                                                 {1, 7, 35},
                                                 {1, 64, 4501},
                                                 {1, 4200, 67},
                                                 {2, 2056, 40},
                                                 {1, 512, 9001},
                                                 {2, 4608, 67},
                                                 {8, 264, 131},
                                                 {8, 4104, 9},
                                                 {9, 1160, 130},
                                                 {31, 131, 19},
                                                 {64, 1024, 48},
                                                 {130, 520, 208},
                                                 {70, 2056, 48},
                                                 {130, 77, 21},
                                                 {300, 264, 32},
                                                 {260, 131, 17}}) {
        addSized("quantized", quantizedLinears, rows, inputs, features);
        cases.back().takesFp32 = false;
    }
    return cases;
}

}  // namespace

TEMPLATE_TEST_CASE("Operations agree with float64", "[operations]", Cpu, Cuda) {
    runCases(*contextOn(TestType::id), operatorCases());
}

#if KEEL_HAS_CUDA
TEST_CASE("The kernels for cards before Hopper agree with float64", "[operations][cuda]") {
    const auto context = contextOn(Cuda::id);
    detail::queueOf(*context).overlapsKernels = false;
    runCases(*context, operatorCases());
}

// From the deepest ring that each card has room for to the shallowest, and just past that.
TEST_CASE("Linear layers agree with float64 in the shared memory of other cards", "[operations][cards][cuda]") {
    const char* const name = GENERATE("a100", "rtx4090", "rtx5090", "b200");
    const OtherCard card{name};
    const auto context = contextOn(Cuda::id);
    const auto [rows, inputs] = GENERATE(std::pair{1, 2048}, std::pair{1, 8192}, std::pair{8, 2560}, std::pair{8, 4096},
                                         std::pair{9, 4096}, std::pair{64, 1024});
    const auto build = GENERATE(&linears, &quantizedLinears);
    CAPTURE(name, rows, inputs);
    Trial trial{*context, DType::BF16};
    build(trial, rows, inputs, 35);
    trial.run();
}

TEST_CASE("A linear layer that has no room for its ring says so", "[operations][cards][cuda]") {
    const auto context = contextOn(Cuda::id);
    detail::queueOf(*context).sharedBytesLimit = 48 << 10;
    Graph graph{context->getSpec()};
    linear(graph.input("x", DType::BF16, {2, 2048}), "fc", {.features = 8});
    CHECK_REFUSED((Network{*context, Plan{graph}, RandomWeights{}}), std::runtime_error, "gives a block 49152");
}
#endif

TEST_CASE("Small operations on rows", "[.small]") {
    runSmallCases(operatorCases(), {"norms 3 7", "norms 5 64", "norms 2 4099", "pointwise 3 7", "gathers 3 7",
                                    "softmaxes 3 7", "softmaxes 2 4099"});
}

TEST_CASE("Small linear layers", "[.small]") {
    runSmallCases(operatorCases(), {"linears 1 7 35", "linears 3 264 131", "linears 1 4200 67"});
}

TEST_CASE("Small quantized layers on few rows", "[.small]") {
    runSmallCases(operatorCases(), {"quantized 2 2056 40", "quantized 2 4608 67"});
}

TEST_CASE("Small quantized layers on many rows", "[.small]") {
    runSmallCases(operatorCases(), {"quantized 9 1160 130"});
}

TEST_CASE("Small quantized layers that are repacked for cuBLASLt", "[.small][cublaslt]") {
    runSmallCases(operatorCases(), {"quantized 70 2056 48", "quantized 260 131 17"});
}

TEMPLATE_TEST_CASE("A linear layer runs with any operand moved by one element", "[operations][small][cublaslt]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    constexpr DType type = DType::BF16;
    const Size rows = GENERATE(1, 24);
    const Size outputs = GENERATE(32, 40);  // On Hopper, the dense kernel takes only the first.
    const auto small = [](Size r, Size c) { return static_cast<double>((r * 5 + c * c) % 3 - 1); };
    const std::array operands{tabulate(rows, 64, small), tabulate(outputs, 64, small), tabulate(1, outputs, small),
                              tabulate(rows, outputs, small), Matrix{rows, outputs}};
    const Matrix expected = product(operands[0], operands[1]) + operands[2] + operands[3];

    constexpr std::size_t room = 8192;
    const Buffer memory = context->allocate(operands.size() * room);
    const Buffer staged = context->allocate(room);
    for (int shifted = -1; shifted < std::ssize(operands); ++shifted) {  // Aligned first, so that its plan is cached.
        std::array<std::byte*, 5> at{};
        for (int i = 0; i < std::ssize(operands); ++i) {
            at[i] = memory.data() + i * room + (i == shifted ? sizeOf(type) : 0);
            context->upload(at[i], encode(type, operands[i].values));
        }
        kernels::LinearProblem problem{type,  type,  rows,  64,    outputs, Activation::None,
                                       at[0], at[1], at[2], at[3], at[4]};
        problem.architecture = context->getSpec().architecture;
        problem.scratch = staged.data();
        context->enqueue("shifted", [&] { launchOn(*context, problem); });
        CHECK(download(*context, {at[4], type, {rows, outputs}}) == expected.values);
    }
}

TEST_CASE("The last row of logits past 2^31 elements equals that row alone", "[operations][cuda]") {
    const auto context = contextOn(Cuda::id);
    constexpr Size rows = 14'200;
    constexpr Size vocabulary = 151'936;
    Trial trial{*context, DType::BF16};
    const Operand few = trial.input(2, 16);
    Ids picks(rows);
    picks.back() = 1;
    const Value logits =
        linear(pickRows(few.value, trial.indices(picks)), "head", {.features = vocabulary, .bias = false});
    const Matrix exact = product(few.exact, trial.matrix("head.weight", vocabulary, 16, 0.25));
    trial.expect(pickRows(activate(logits, Activation::Relu), trial.indices({0, rows - 1})),
                 activated(exact, Activation::Relu));
    const Matrix shares = probabilities(exact);
    trial.expect(logProbability(logits, trial.indices(Ids(rows, vocabulary - 1))),
                 tabulate(rows, 1, [&](Size r, Size) { return std::log(shares(picks[r], vocabulary - 1)); }),
                 Rounded::Repeatedly);
    trial.run();
}
