// Hopper's gated kernel against float64, in each of its tilings.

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
#include "Kernels/Linear/GatedTiling.h"
#include "Operations/Reference.h"
#include "Support/Checks.h"

#include "Operations/HopperProduct.h"

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Size = std::int64_t;

/// Ragged on every side. In some, consumers or whole blocks lie past the last row.
constexpr auto cases = std::to_array<Product>({
    {Quantization::None, 203, 136, 6264, 14, Activation::Silu},
    {Quantization::None, 451, 328, 3080, 8, Activation::GeluTanh},
    {Quantization::None, 1301, 200, 1144, 2, Activation::Gelu},
    {Quantization::None, 771, 136, 1544, 132, Activation::Silu},
    {Quantization::Fp8, 6001, 2056, 264, 4, Activation::Silu},
    {Quantization::Fp8, 259, 2056, 3192, 50, Activation::GeluTanh},
});

/// Rounds each row to E4M3 with its largest magnitude at the top of the range. A gate multiplies that error, so among
/// millions of results some would lie far from those of the exact input.
Matrix throughFp8(const Matrix& x) {
    std::vector<double> scales(x.rows);
    for (Size i = 0; i < std::ssize(x.values); ++i)
        scales[i / x.width] = std::max(scales[i / x.width], std::abs(x.values[i]) / 447.999999);
    const Matrix codes =
        roundedToFp8(tabulate(x.rows, x.width, [&](Size row, Size column) { return x(row, column) / scales[row]; }),
                     static_cast<int>(x.width));
    return tabulate(x.rows, x.width, [&](Size row, Size column) { return codes(row, column) * scales[row]; });
}

/// Checks a bare layer, and one with a norm, a bias and a residual.
void runCase(const Product& each, DType type) {
    const auto context = contextOn(Cuda::id);
    CAPTURE(toString(each.format), each.rows, each.inputs, each.outputs, toString(type));
    if (context->getSpec().architecture != 90) SKIP("this card has no gated kernel");
    detail::queueOf(*context).multiprocessors = each.multiprocessors;
    Trial trial{*context, type};
    const Operand x = trial.input(each.rows, each.inputs, 1, 0.2);
    const bool isFp8 = each.format == Quantization::Fp8;

    LinearOptions options{
        .features = each.outputs, .bias = false, .activation = each.activation, .quantization = each.format};
    if (!isFp8) {
        trial.expect(gatedLinear(x.value, "bareGate", "bareUp", options),
                     activated(each.layer(trial, "bareGate", x.exact, false), each.activation) *
                         each.layer(trial, "bareUp", x.exact, false),
                     Rounded::Repeatedly);
    }

    const Operand residual = trial.input(each.rows, each.outputs);
    options.bias = true;
    options.residual = residual.value;
    options.norm = Norm{"norm", NormKind::Rms};
    const Matrix normed = normalized(x.exact, NormKind::Rms, 1e-5) * trial.vector("norm.weight", each.inputs, 1);
    const Matrix in = isFp8 ? throughFp8(normed) : normed;
    trial.expect(
        gatedLinear(x.value, "gate", "up", options),
        activated(each.layer(trial, "gate", in), each.activation) * each.layer(trial, "up", in) + residual.exact,
        isFp8 ? Rounded::ThroughFp8 : Rounded::Repeatedly);
    trial.run();
}

}  // namespace

TEST_CASE("The gated kernel's cases reach every tiling", "[operations][gated]") {
    std::set<std::pair<Quantization, int>> tilings;
    for (const Product& each : cases) {
        CHECK(kernels::cudaPathFor(each.onHopper(true)) == kernels::LinearPath::Gated);
        tilings.emplace(each.format, kernels::gated::chooseTileOutputs(each.onHopper(true), each.multiprocessors));
    }
    CHECK(tilings.size() == 4);
}

TEST_CASE("Gated layers of many rows agree with float64", "[operations][gated][cuda]") {
    const Product each = GENERATE(from_range(cases));
    runCase(each, GENERATE(DType::BF16, DType::F16));
}

TEST_CASE("Small gated layers of many rows", "[.small][gated]") {
    runCase(cases.at(1), DType::BF16);
}
