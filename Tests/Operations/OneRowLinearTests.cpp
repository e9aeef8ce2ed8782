// The kernel for one row and weights of four bits, against float64.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "Devices/Cuda/CudaQueue.h"
#include "Operations/Reference.h"
#include "Support/Checks.h"

import Keel.Test.Trial;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Size = std::int64_t;

/// With one multiprocessor, a block takes several rounds of tiles.
void checkLayers(Quantization format, DType type, Size inputs, Size outputs, bool beforeHopper) {
    CAPTURE(toString(format), toString(type), inputs, beforeHopper);
    const auto context = contextOn(Cuda::id);
    detail::queueOf(*context).multiprocessors = 1;
    if (beforeHopper) detail::queueOf(*context).overlapsKernels = false;
    Trial trial{*context, type};
    const Operand x = trial.input(1, inputs, 1, 0.2);
    const Operand residual = trial.input(1, outputs);
    const Matrix normed = normalized(x.exact, NormKind::Rms, 0.1) *
                          (trial.vector("norm.weight", inputs) + tabulate(1, inputs, [](Size, Size) { return 1.0; }));
    const auto layer = [&](const std::string& name) {
        return product(normed, trial.quantized(name + ".weight", outputs, inputs, format)) +
               trial.vector(name + ".bias", outputs);
    };
    LinearOptions options{.features = outputs, .norm = Norm{"norm", NormKind::Rms, 0.1F, 1}, .quantization = format};

    // For Int4 the normalized x is in fixed point, and never rounded to the type.
    const bool isFp4 = format == Quantization::Mxfp4 || format == Quantization::Nvfp4;
    options.fp32Output = true;
    trial.expect(linear(x.value, "wide", options), layer("wide"), isFp4 ? Rounded::Repeatedly : Rounded::Once);

    options.fp32Output = false;
    options.activation = Activation::Silu;
    options.residual = residual.value;
    trial.expect(gatedLinear(x.value, "gate", "up", options),
                 activated(layer("gate"), Activation::Silu) * layer("up") + residual.exact, Rounded::Repeatedly);
    trial.run();
}

}  // namespace

TEST_CASE("One row times four bits agrees with float64", "[operations][quantization][one-row][cuda]") {
    const Quantization format = GENERATE(Quantization::Int4, Quantization::Int4Group64, Quantization::Int4Group32,
                                         Quantization::Mxfp4, Quantization::Nvfp4);
    const DType type = GENERATE(DType::BF16, DType::F16);
    const Size inputs = GENERATE(264, 4608);  // Only the second is copied in bulk, and it takes two stages to a tile.
    checkLayers(format, type, inputs, 275, false);
}

TEST_CASE("Small Int4 layers on one row", "[.small][one-row]") {
    checkLayers(Quantization::Int4, DType::BF16, 4608, 139, GENERATE(false, true));
}

TEST_CASE("One row times four bits keeps fp32's precision at any magnitude",
          "[operations][quantization][one-row][cuda]") {
    const auto context = contextOn(Cuda::id);
    const Quantization format = GENERATE(Quantization::Int4, Quantization::Mxfp4);
    const int exponent = GENERATE(-90, 0, 90);
    CAPTURE(toString(format), exponent);
    constexpr Size inputs = 1024;
    constexpr Size outputs = 35;
    Trial trial{*context, DType::BF16};
    Matrix x = trial.random(1, inputs);
    std::fill_n(&x(0, 256), 256, 0);
    x(0, 700) = -4096;  // An outlier sets the step of its neighbours.
    for (double& value : x.values) value = std::ldexp(value, exponent);
    trial.expect(linear(trial.input(x, DType::BF16), "fc",
                        {.features = outputs, .bias = false, .fp32Output = true, .quantization = format}),
                 product(x, trial.quantized("fc.weight", outputs, inputs, format)));
    trial.run();
}

TEST_CASE("One row times four bits does not hide an input that is not finite",
          "[operations][quantization][one-row][cuda]") {
    const auto context = contextOn(Cuda::id);
    const Quantization format = GENERATE(Quantization::Int4, Quantization::Nvfp4);
    constexpr Size inputs = 512;
    Graph graph{context->getSpec()};
    graph.output("y",
                 linear(graph.input("x", DType::BF16, {1, inputs}), "fc", {.features = 24, .quantization = format}));
    Network network{*context, Plan{graph}, RandomWeights{}};
    std::vector<double> x(inputs, 1);
    x[300] = GENERATE(std::numeric_limits<double>::quiet_NaN(), std::numeric_limits<double>::infinity());
    network.write("x", encode(DType::BF16, x));
    network.run();
    CHECK(std::ranges::none_of(download(*context, network.view("y")), [](double y) { return std::isfinite(y); }));
}
