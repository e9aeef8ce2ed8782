// The CPU's products with Int4 and Int8 weights, which round their input to integers too.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "Operations/Reference.h"
#include "Support/Checks.h"
#include "Support/HiddenTargets.h"

import Keel.Test.Trial;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Size = std::int64_t;

constexpr Size features = 24;

/// Values that the format's rounding keeps. For Int4, each run of 32 is up to 127 steps of its own power of two. For
/// Int8 a row is up to 32,767 steps, which bf16 cannot hold, so it takes only the ends of that range and zero.
Matrix wholeSteps(Trial& trial, Size rows, Size inputs, Quantization format) {
    const Matrix noise = trial.random(rows, inputs);
    return tabulate(rows, inputs, [&](Size r, Size c) {
        const double sine = c % 32 == 0 ? 1 - 2 * static_cast<double>(r % 2) : std::sin(noise(r, c) * 3);
        if (format == Quantization::Int8) return std::round(sine) * static_cast<double>(r % 7);
        return std::ldexp(std::round(127 * sine), -4 - static_cast<int>((r + c / 32) % 7));
    });
}

/// The fp32 results of one layer, whose weights are the same at every call.
std::vector<double> resultsOf(const Matrix& x, Quantization format, int threads = 2) {
    CpuExecutionContext context{DeviceId::cpu(), threads};
    Graph graph{context.getSpec()};
    graph.output("y", linear(graph.input("x", DType::BF16, {x.rows, x.width}), "layer",
                             {.features = features, .bias = false, .fp32Output = true, .quantization = format}));
    HostWeights weights;
    weights.add("layer.weight", DType::BF16, {features, x.width},
                Trial{context, DType::BF16}.random(features, x.width).values);
    Network network{context, Plan{graph, Placement::Guarded}, weights};
    network.write("x", encode(DType::BF16, x.values));
    network.run();
    return download(context, network.view("y"));
}

Matrix randomRows(Size rows, Size inputs) {
    CpuExecutionContext context;
    Trial trial{context, DType::BF16};
    trial.random(1, 1);  // So that they are unlike the weights.
    return trial.random(rows, inputs, 1, 0.2);
}

Quantization anyIntegerFormat() {
    return GENERATE(Quantization::Int8, Quantization::Int4, Quantization::Int4Group64, Quantization::Int4Group32);
}

}  // namespace

TEST_CASE("Integer products agree with float64 on inputs that need no rounding", "[operations][quantization]") {
    const HiddenTargets hidden{GENERATE(std::int64_t{0}, fromAvx512, fromAvx2)};
    const Quantization format = anyIntegerFormat();
    const DType type = GENERATE(DType::BF16, DType::F16);
    CpuExecutionContext context;
    for (const auto& [rows, inputs, outputs] : {std::tuple{1, 7, 35},
                                                {1, 64, 4501},
                                                {2, 2056, 40},
                                                {3, 160, 19},
                                                {4, 4200, 67},
                                                {9, 576, 130},
                                                {70, 131, 17}}) {
        CAPTURE(format, rows, inputs, outputs);
        Trial trial{context, type};
        const Matrix x = wholeSteps(trial, rows, inputs, format);
        trial.expect(
            linear(trial.input(x, type), "layer", {.features = outputs, .fp32Output = true, .quantization = format}),
            product(x, trial.quantized("layer.weight", outputs, inputs, format)) + trial.vector("layer.bias", outputs));
        trial.run();
    }
}

TEST_CASE("Integer products round their input by no more than its steps explain", "[operations][quantization]") {
    const Quantization format = anyIntegerFormat();
    constexpr Size inputs = 256;
    Matrix x = randomRows(40, inputs);
    for (Size r = 0; r < x.rows; ++r) {
        for (Size c = 0; c < 32; ++c)
            x(r, c) = c == 5 ? 512 : 0;  // With Int4, an outlier may coarsen only its own run.
    }

    const Matrix identity = tabulate(inputs, inputs, [](Size r, Size c) { return r == c ? 1.0 : 0.0; });
    const Matrix exact = product(x, transpose({inputs, features, resultsOf(identity, format)}));
    const std::vector<double> found = resultsOf(x, format);
    double squares = 0;
    for (std::size_t i = 0; i < found.size(); ++i) squares += std::pow(found[i] - exact.values[i], 2);

    // Each input adds a twelfth of its step's square, since the weights' variance is one. A run reaches about 2.5.
    const double steps = (inputs - 32) * std::pow(format == Quantization::Int8 ? 512.0 / 32767 : 2.5 / 127, 2);
    CHECK(squares / static_cast<double>(found.size()) < 1.2 * steps / 12);
}

TEST_CASE("A row's bits depend on neither its batch nor the threads", "[operations][quantization]") {
    const Quantization format = GENERATE(Quantization::None, Quantization::Fp8, Quantization::Int8, Quantization::Int4,
                                         Quantization::Fp8Block, Quantization::Nvfp4);
    const Matrix x = randomRows(GENERATE(2, 7, 16), 600);
    const std::vector<double> together = resultsOf(x, format, 3);
    const Matrix last = tabulate(1, x.width, [&](Size, Size c) { return x(x.rows - 1, c); });
    CHECK(resultsOf(last, format, 1) == std::vector(together.end() - features, together.end()));
}

TEST_CASE("An input that is not finite spoils its own row of an integer product", "[operations][quantization]") {
    const Quantization format =
        GENERATE(Quantization::Int8, Quantization::Int4, Quantization::Int4Group32, Quantization::Mxfp4);
    Matrix x = randomRows(3, 200);
    x(1, 77) = GENERATE(std::nan(""), -HUGE_VAL);
    const std::vector<double> y = resultsOf(x, format);
    for (Size i = 0; i < std::ssize(y); ++i) REQUIRE(std::isfinite(y[i]) == (i / features != 1));
}

TEST_CASE("An embedding takes Int8 from the policy, and no other format", "[operations][quantization]") {
    const auto tableOf = [](const DeviceSpec& target, Quantization format, bool mayQuantize) {
        Graph graph{target, [=](auto) { return ParameterPolicy{format}; }};
        graph.output("y", embedding(graph.input("ids", DType::I32, {4}), "table",
                                    {.entries = 3, .width = 37, .scale = 2, .mayQuantize = mayQuantize}));
        return Plan{graph};
    };
    CpuExecutionContext context;
    const Matrix table = randomRows(3, 37);
    HostWeights weights;
    weights.add("table.weight", DType::F32, {3, 37}, table.values);
    const std::vector<std::int32_t> ids{2, -1, 0, 3};
    for (const auto& [format, mayQuantize, isRounded] : {std::tuple{Quantization::Int8, true, true},
                                                         {Quantization::Int8, false, false},
                                                         {Quantization::Int4, true, false}}) {
        Network network{context, tableOf(context.getSpec(), format, mayQuantize), weights};
        network.write("ids", ids);
        network.run();
        const Matrix found{4, 37, download(context, network.view("y"))};
        for (Size r = 0; r < found.rows; ++r) {
            const auto entry = [&](Size c) { return r % 2 == 0 ? 2 * table(ids[r], c) : 0; };
            double step = 1e-30;
            for (Size c = 0; c < found.width; ++c) step = std::fmax(step, std::abs(entry(c)) / 127);
            for (Size c = 0; c < found.width; ++c) {
                REQUIRE(std::abs(found(r, c) - (isRounded ? std::rint(entry(c) / step) * step : entry(c))) < 1e-5);
            }
        }
    }
    CHECK_REFUSED(tableOf(DeviceSpec::named("h100"), Quantization::Int8, true), std::invalid_argument,
                  "'table.weight': int8 is only for the CPU");
}
