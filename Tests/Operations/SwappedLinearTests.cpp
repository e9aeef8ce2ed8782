// Hopper's swapped kernel against float64, in each of its tilings.

#include <algorithm>
#include <array>
#include <catch2/generators/catch_generators_range.hpp>
#include <cmath>
#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "Devices/Cuda/CudaQueue.h"
#include "Kernels/Linear/SwappedTiling.h"
#include "Operations/Reference.h"
#include "Support/Checks.h"

#include "Operations/HopperProduct.h"

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Size = std::int64_t;
using kernels::LinearPath;

/// Ragged on every side, and most go round their rings.
constexpr auto cases = std::to_array<Product>({
    {Quantization::Int4, 9, 3208, 72, 132},        {Quantization::Int4, 31, 1160, 200, 1},
    {Quantization::Int4Group64, 61, 1160, 136, 1}, {Quantization::Int4Group32, 93, 1160, 72, 1},
    {Quantization::Int4Group64, 125, 1160, 72, 1}, {Quantization::Int4Group32, 189, 776, 72, 1},
    {Quantization::Int4, 509, 1032, 72, 1},        {Quantization::Int4Group32, 13, 2056, 120, 6},
    {Quantization::Fp8, 15, 2056, 200, 4},         {Quantization::Fp8, 29, 1160, 136, 1},
    {Quantization::Fp8, 64, 2056, 56, 2},          {Quantization::Fp8, 95, 1160, 72, 1},
    {Quantization::Fp8, 127, 776, 72, 1},          {Quantization::Fp8, 191, 776, 72, 1},
    {Quantization::Fp8, 253, 776, 72, 1},          {Quantization::Fp8, 65, 2056, 200, 1},
    {Quantization::Fp8, 121, 2056, 200, 1},        {Quantization::Fp8, 185, 2056, 72, 1},
    {Quantization::Fp8, 251, 2056, 72, 1},         {Quantization::Fp8, 70, 4104, 72, 4},
    {Quantization::None, 11, 2056, 2056, 132},     {Quantization::None, 49, 2056, 2056, 9},
    {Quantization::None, 131, 2056, 2056, 66},     {Quantization::None, 251, 2056, 2056, 1},
    {Quantization::Int4, 12, 3208, 248, 8},        {Quantization::Fp8, 11, 3208, 264, 16},
    {Quantization::Fp8Block, 15, 2056, 200, 4},    {Quantization::Fp8Block, 253, 776, 72, 1},
    {Quantization::Mxfp4, 13, 2056, 120, 6},       {Quantization::Nvfp4, 61, 1160, 136, 1},
    {Quantization::Fp8Block, 70, 4104, 72, 4},     {Quantization::Fp8Block, 251, 2056, 72, 1},
});

/// Checks a layer that is bare, one with a residual, one that is gated behind a norm, and one with fp32 results.
void expectLayers(Trial& trial, const Product& each) {
    const Operand x = trial.input(each.rows, each.inputs, 1, 0.2);
    const Operand residual = trial.input(each.rows, each.outputs);
    const bool roundsInput = kernels::roundsInputToFp8(each.onHopper());
    const Rounded often = roundsInput ? Rounded::ThroughFp8 : Rounded::Repeatedly;
    const bool roundsOperand = roundsInput || each.onHopper().quantized().hasGroups();

    trial.expect(linear(x.value, "bare", {.features = each.outputs, .bias = false, .quantization = each.format}),
                 each.layer(trial, "bare", x.exact, false), roundsOperand ? often : Rounded::LongTruncatedSum);
    LinearOptions options{.features = each.outputs, .residual = residual.value, .quantization = each.format};
    trial.expect(linear(x.value, "sum", options), each.layer(trial, "sum", x.exact) + residual.exact, often);

    options.activation = Activation::Silu;
    options.norm = Norm{"norm", NormKind::Layer};
    const Matrix scaled = normalized(x.exact, NormKind::Layer, 1e-5) * trial.vector("norm.weight", each.inputs, 1);
    const Matrix normed = scaled + trial.vector("norm.bias", each.inputs);
    trial.expect(gatedLinear(x.value, "gate", "up", options),
                 activated(each.layer(trial, "gate", normed), Activation::Silu) * each.layer(trial, "up", normed) +
                     residual.exact,
                 often);

    if (each.format != Quantization::Fp8) return;
    trial.expect(linear(x.value, "wide", {.features = each.outputs, .fp32Output = true, .quantization = each.format}),
                 each.layer(trial, "wide", x.exact), Rounded::LongTruncatedSum);
}

void runCase(const Product& each, DType type) {
    const auto context = contextOn(Cuda::id);
    CAPTURE(toString(each.format), each.rows, each.inputs, each.outputs, toString(type));
    if (context->getSpec().architecture != 90) SKIP("this card has no swapped kernel");
    detail::queueOf(*context).multiprocessors = each.multiprocessors;
    Trial trial{*context, type};
    expectLayers(trial, each);
    trial.run();
}

}  // namespace

TEST_CASE("The swapped kernel's cases reach every height, width and split", "[operations][swapped]") {
    std::set<std::pair<int, int>> heights;
    std::set<int> consumers;
    std::set<int> splits;
    for (const Product& each : cases) {
        const kernels::LinearProblem problem = each.onHopper();
        CHECK(kernels::cudaPathFor(problem) == LinearPath::Swapped);
        const auto tiling = kernels::swapped::chooseTiling(problem, each.multiprocessors);
        if (each.format != Quantization::None) {
            heights.insert({problem.quantized().hasFourBits()    ? 0
                            : kernels::roundsInputToFp8(problem) ? 1
                                                                 : 2,
                            tiling.rows});
        }
        consumers.insert(tiling.consumers);
        splits.insert(tiling.splits);
        CHECK(kernels::swapped::chooseTiling(each.onHopper(true), each.multiprocessors).splits == 1);
    }
    CHECK(heights.size() == 7 + 4 + 7);
    CHECK(consumers == std::set{1, 2, 3, 4});
    CHECK(splits == std::set{1, 2, 3, 4, 6});
}

TEST_CASE("Other cards and sizes leave the swapped kernel", "[operations][swapped]") {
    kernels::LinearProblem problem = Product{Quantization::Int4, 16, 4096, 4096, 132}.onHopper();
    CHECK(kernels::cudaPathFor(problem) == LinearPath::Swapped);
    LinearPath expected = LinearPath::Tiled;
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
        problem.outputs += 4;
    }
    SECTION("one row") {
        problem.rows = 1;
        expected = LinearPath::FewRows;
    }
    SECTION("very many rows") {
        problem.rows = 8192;
        expected = LinearPath::Expanded;
    }
    CHECK(kernels::cudaPathFor(problem) == expected);
}

TEST_CASE("Swapped layers agree with float64", "[operations][swapped][cuda]") {
    const Product each = GENERATE(from_range(cases));
    runCase(each, GENERATE(DType::BF16, DType::F16));
}

TEST_CASE("Small swapped layers", "[.small][swapped]") {
    const int index = GENERATE(0, 3, 8, 19, 24);
    runCase(cases.at(index), DType::BF16);
}

// Int4's kernels for few rows, for tiles and for expanding, which a layer of this width takes on any card.
TEST_CASE("Each size of group agrees with float64 in the other kernels", "[operations][quantization][cuda]") {
    const auto context = contextOn(Cuda::id);
    const Quantization format = GENERATE(Quantization::Int4, Quantization::Int4Group64, Quantization::Int4Group32);
    const auto [rows, inputs] = GENERATE(std::pair{1, 4608}, std::pair{3, 1160}, std::pair{8, 2048},
                                         std::pair{20, 1160}, std::pair{64, 131}, std::pair{260, 300});
    const DType type = GENERATE(DType::BF16, DType::F16);
    CAPTURE(toString(format), rows, inputs, toString(type));
    constexpr Size outputs = 35;
    Trial trial{*context, type};
    const Operand x = trial.input(rows, inputs, 1, 0.2);
    trial.expect(linear(x.value, "fc", {.features = outputs, .bias = false, .quantization = format}),
                 product(x.exact, trial.quantized("fc.weight", outputs, inputs, format)),
                 rows > 256 ? Rounded::Repeatedly : Rounded::Once);
    trial.run();
}
