// Hopper's dense kernel against float64. On other cards the same cases go to cuBLASLt.

#include <algorithm>
#include <array>
#include <catch2/generators/catch_generators_range.hpp>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "Devices/Cuda/CudaQueue.h"
#include "Kernels/Linear/DenseTiling.h"
#include "Operations/Reference.h"
#include "Support/Checks.h"

import Keel.Test.Trial;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Size = std::int64_t;

struct Product {
    Size rows;
    Size inputs;
    Size outputs;
    int multiprocessors;  ///< With only a few, a small product takes the tiling of a large one.

    kernels::LinearProblem onHopper() const {
        return {.type = DType::BF16,
                .outputType = DType::BF16,
                .rows = rows,
                .inputs = inputs,
                .outputs = outputs,
                .architecture = 90};
    }
};

/// The first of each tiling is ragged on every side and goes round its ring.
constexpr auto cases = std::to_array<Product>({{71, 2376, 96, 132},
                                               {71, 1160, 96, 16},
                                               {71, 1160, 96, 8},
                                               {71, 584, 96, 4},
                                               {71, 584, 160, 4},
                                               {263, 200, 352, 4},
                                               {263, 200, 800, 4},
                                               {263, 456, 800, 4},
                                               {9, 64, 32, 132},
                                               {9, 72, 1568, 2},
                                               {1, 33000, 32, 132},
                                               {256, 64, 384, 2},
                                               {1025, 72, 192, 2},
                                               {128, 384, 384, 132}});

/// Stores a layer's random parameters, and gives its exact result.
Matrix layer(Trial& trial, const std::string& name, const Matrix& x, Size outputs, bool bias = true) {
    const double deviation = 1 / std::sqrt(static_cast<double>(x.width));
    const Matrix y = product(x, trial.matrix(name + ".weight", outputs, x.width, deviation));
    return bias ? y + trial.vector(name + ".bias", outputs) : y;
}

bool runsDenseKernel(IExecutionContext& context) {
    return context.getSpec().architecture == 90 && detail::queueOf(context).overlapsKernels;
}

}  // namespace

TEST_CASE("The dense kernel's cases reach every tiling", "[operations]") {
    std::set<std::size_t> reached;
    for (const Product& each : cases) {
        CHECK(kernels::cudaPathFor(each.onHopper()) == kernels::LinearPath::Dense);
        reached.insert(kernels::dense::chooseTiling(each.onHopper(), each.multiprocessors));
    }
    CHECK(reached.size() == std::size(kernels::dense::tilings));
}

TEST_CASE("Other cards, types and sizes keep the library", "[operations]") {
    kernels::LinearProblem problem = cases.back().onHopper();
    SECTION("an earlier card") {
        problem.architecture = 89;
    }
    SECTION("a later card") {
        problem.architecture = 100;
    }
    SECTION("fp32 results") {
        problem.outputType = DType::F32;
    }
    SECTION("odd inputs") {
        problem.inputs += 4;
    }
    SECTION("odd outputs") {
        problem.outputs += 8;
    }
    SECTION("the tanh form") {
        problem.activation = Activation::GeluTanh;
    }
    CHECK(kernels::cudaPathFor(problem) == kernels::LinearPath::Library);
}

TEST_CASE("Dense layers agree with float64", "[operations][dense][cuda]") {
    const auto context = contextOn(Cuda::id);
    const auto [rows, inputs, outputs, multiprocessors] = GENERATE(from_range(cases));
    const DType type = GENERATE(DType::BF16, DType::F16);
    CAPTURE(rows, inputs, outputs, toString(type));
    detail::queueOf(*context).multiprocessors = multiprocessors;
    const Rounded fused = runsDenseKernel(*context) ? Rounded::LongTruncatedSum : Rounded::Repeatedly;

    Trial trial{*context, type};
    const Operand x = trial.input(rows, inputs, 1, 0.2);
    const Operand residual = trial.input(rows, outputs);
    trial.expect(linear(x.value, "bare", {.features = outputs, .bias = false}),
                 layer(trial, "bare", x.exact, outputs, false), fused);
    trial.expect(linear(x.value, "sum", {.features = outputs, .residual = residual.value}),
                 layer(trial, "sum", x.exact, outputs) + residual.exact, fused);
    trial.expect(linear(x.value, "gelu", {.features = outputs, .activation = Activation::Gelu}),
                 activated(layer(trial, "gelu", x.exact, outputs), Activation::Gelu), fused);
    trial.expect(
        linear(x.value, "both", {.features = outputs, .activation = Activation::Gelu, .residual = residual.value}),
        activated(layer(trial, "both", x.exact, outputs), Activation::Gelu) + residual.exact, Rounded::Repeatedly);
    trial.run();
}

TEST_CASE("Small dense layers", "[.small]") {
    const auto context = contextOn(Cuda::id);
    for (const auto& [rows, inputs, outputs, multiprocessors] :
         std::span{cases}.first(std::size(kernels::dense::tilings))) {
        detail::queueOf(*context).multiprocessors = multiprocessors;
        Trial trial{*context, DType::BF16};
        const Operand x = trial.input(rows, inputs);
        const Operand residual = trial.input(rows, outputs);
        trial.expect(linear(x.value, "sum", {.features = outputs, .residual = residual.value}),
                     layer(trial, "sum", x.exact, outputs) + residual.exact, Rounded::Repeatedly);
        trial.run();
    }
}

TEST_CASE("Dense layers and norms wait for each other's results", "[operations][dense][cuda]") {
    const auto context = contextOn(Cuda::id);
    const Size width = GENERATE(384, 768);
    Trial trial{*context, DType::F16};
    const Operand x = trial.input(37, width);

    const Value up = linear(x.value, "up", {.features = 256, .activation = Activation::Gelu});
    const Value down = linear(up, "down", {.features = width, .residual = x.value});
    const Value normed = normalize(down, {"norm", NormKind::Layer});
    const Value last = linear(normed, "last", {.features = width, .residual = normed});

    Matrix exact = activated(layer(trial, "up", x.exact, 256), Activation::Gelu);
    exact = normalized(layer(trial, "down", exact, width) + x.exact, NormKind::Layer, 1e-5);
    exact = exact * trial.vector("norm.weight", width, 1);
    exact = exact + trial.vector("norm.bias", width);
    trial.expect(last, layer(trial, "last", exact, width) + exact, Rounded::Repeatedly);
    trial.run();
}

TEST_CASE("The fused GELU is within a rounding of the erf form at every finite value", "[operations][dense][cuda]") {
    const auto context = contextOn(Cuda::id);
    if (!runsDenseKernel(*context)) SKIP("this card has no dense kernel");
    const DType type = GENERATE(DType::BF16, DType::F16);
    constexpr Size width = 64;
    std::vector<std::uint16_t> bits(1 << 16);
    std::iota(bits.begin(), bits.end(), 0);
    Matrix x{std::ssize(bits) / width, width, decode(type, std::as_bytes(std::span{bits}))};
    std::ranges::replace_if(x.values, [](double value) { return !std::isfinite(value); }, 0);

    HostWeights weights;
    weights.add("same.weight", type, {width, width},
                tabulate(width, width, [](Size r, Size c) { return r == c; }).values);
    Graph graph{context->getSpec()};
    graph.output("y", linear(graph.input("x", type, {x.rows, width}), "same",
                             {.features = width, .bias = false, .activation = Activation::Gelu}));
    Network network{*context, Plan{graph}, weights};
    network.write("x", encode(type, x.values));
    network.run();

    const std::vector<double> found = download(*context, network.view("y"));
    const Matrix exact = activated(x, Activation::Gelu);
    const double relative = 1.05 * (type == DType::F16 ? 0x1p-11 : 0x1p-8);
    const double underflow = type == DType::F16 ? 0x1p-25 : 0x1p-122;
    for (std::size_t i = 0; i < found.size(); ++i) {
        if (!(std::abs(found[i] - exact.values[i]) <= relative * std::abs(exact.values[i]) + underflow)) {
            FAIL("at " << x.values[i] << ": " << found[i] << ", not " << exact.values[i]);
        }
    }
    CHECK(found.size() == bits.size());
}
