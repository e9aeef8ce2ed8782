#include <algorithm>
#include <catch2/matchers/catch_matchers_floating_point.hpp>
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
#include <string_view>
#include <utility>
#include <vector>

#include "Operations/Arrays.h"
#include "Support/Checks.h"

#if KEEL_HAS_CUDA
#include "Devices/Cuda/CudaQueue.h"
#endif

#include "Operations/Windows.h"

import Keel.Test.GradientTrial;

using namespace keel;
using namespace keel::test;
using enum Activation;

namespace {

const BatchNorm norm{"norm", 0.1F};

void storeNorm(GradientTrial& trial, std::int64_t channels) {
    trial.weight("norm.weight", {channels}, 0.2, 1);
    trial.weight("norm.bias", {channels});
    trial.weight("norm.running_mean", {channels});
    trial.weight("norm.running_var", {channels}, 0.2, 2);
}

Matrix batchNormalized(const Matrix& x, const Point& at, bool isFrozen = false) {
    const Matrix y =
        isFrozen ? reference::tabulate(x.rows, x.width,
                                       [mean = at["norm.running_mean"], variance = at["norm.running_var"], &x](
                                           std::int64_t row, std::int64_t i) {
                                           return (x(row, i) - mean(0, i)) / std::sqrt(variance(0, i) + norm.epsilon);
                                       })
                 : reference::transpose(reference::normalized(reference::transpose(x), NormKind::Layer, norm.epsilon));
    return y * at["norm.weight"] + at["norm.bias"];
}

/// Far from zero, so that no rounding ahead of a ReLU changes what it keeps.
Value decisiveResidual(GradientTrial& trial, const TensorShape& shape) {
    std::vector<double> values = trial.random(1, shape.elements()).values;
    for (double& value : values) value += std::copysign(8, value);
    return trial.variable("residual", {{shape.extents().begin(), shape.extents().end()}, values});
}

/// A row for each pixel.
Matrix pixelsOf(const Point& at, const Images& in, bool channelsFirst) {
    if (!channelsFirst) return at["x"];
    const Matrix planes{std::int64_t{in.count} * in.channels, in.pixels(), at["x"].values};
    return reference::tabulate(in.count * in.pixels(), in.channels, [&](std::int64_t pixel, std::int64_t channel) {
        return planes(pixel / in.pixels() * in.channels + channel, pixel % in.pixels());
    });
}

/// With two `uses`, the second adds to the gradients of the first.
GradientCase convolving(std::string name, Images in, const ConvolutionOptions& given,
                        std::optional<TensorShape> shapeWithResidual = {}, int uses = 1) {
    return {std::move(name), [=](GradientTrial& trial) {
                ConvolutionOptions options = given;
                const Value x = trial.variable("x", in.shape(options.channelsFirst));
                std::vector<std::int64_t> shape{options.features, in.channels / options.groups, options.size.width};
                if (in.height) shape.insert(shape.begin() + 2, options.size.height);
                const std::int64_t depth = TensorShape{shape}.elements() / options.features;
                trial.weight("conv.weight", TensorShape{shape}, 1 / std::sqrt(depth));
                if (options.bias) trial.weight("conv.bias", {options.features});
                if (options.batchNorm) storeNorm(trial, options.features);
                if (shapeWithResidual) options.residual = decisiveResidual(trial, *shapeWithResidual);

                const auto forward = [=, windows = windowsOf(in, given)](const Point& at) {
                    Matrix y = convolved(pixelsOf(at, in, given.channelsFirst), windows,
                                         {given.features, depth, at["conv.weight"].values}, given.groups);
                    if (given.bias) y = y + at["conv.bias"];
                    if (given.batchNorm) y = batchNormalized(y, at);
                    return reference::activated(shapeWithResidual ? y + at["residual"] : y, given.activation);
                };
                for (int use = 0; use < uses; ++use)
                    trial.differentiate(convolution(x, "conv", options), forward, Rounded::Repeatedly);
            }};
}

/// What it has been given so far is fp32, whatever its own type.
void weightAsInput(GradientTrial& trial) {
    const Images in{2, 3, 4, 8};
    trial.weight("x", in.shape(), 1);
    trial.weight("conv.weight", {16, 8, 1, 1});
    const Value x = trial.graph().weight("x", trial.type(), in.shape());
    for (int use = 0; use < 2; ++use) {
        trial.differentiate(convolution(x, "conv", {.features = 16, .bias = false}), [](const Point& at) {
            return reference::product(at["x"], {16, 8, at["conv.weight"].values});
        });
    }
}

GradientCase normalizing(std::string name, const TensorShape& shape, Activation activation, bool isFrozen = false) {
    return {.name = std::move(name),
            .build =
                [=](GradientTrial& trial) {
                    const Value x = trial.variable("x", shape, 2, 1);
                    storeNorm(trial, shape.width());
                    trial.differentiate(
                        batchNorm(x, norm, activation),
                        [=](const Point& at) {
                            return reference::activated(batchNormalized(at["x"], at, isFrozen), activation);
                        },
                        Rounded::Repeatedly);
                },
            .policy = [=](std::string_view) { return ParameterPolicy{.frozen = isFrozen}; }};
}

/// No two pixels of a channel are equal, even in bf16, since a maximum has no derivative at a tie.
GradientCase pooling(std::string name, Images in, WindowOptions options) {
    return {std::move(name), [=](GradientTrial& trial) {
                Matrix planes{in.channels, in.count * in.pixels()};
                REQUIRE(planes.width <= 256);
                std::mt19937 random{1};
                for (auto plane = planes.values.begin(); plane != planes.values.end(); plane += planes.width) {
                    std::iota(plane, plane + planes.width, -256);
                    std::shuffle(plane, plane + planes.width, random);
                }
                const TensorShape shape = in.shape();
                const Value x = trial.variable(
                    "x", {{shape.extents().begin(), shape.extents().end()}, reference::transpose(planes).values});
                const Windows windows = windowsOf(in, options);
                for (const Pooling kind : {Pooling::Max, Pooling::Mean}) {
                    const auto forward = [=](const Point& at) { return pooled(at["x"], windows, kind); };
                    trial.differentiate(kind == Pooling::Max ? maxPool(x, options) : averagePool(x, options), forward);
                    if (std::ssize(windows) == in.count) trial.differentiate(globalPool(x, kind), forward);
                }
            }};
}

std::vector<GradientCase> cases() {
    return {
        convolving("one pixel", {1, 1, 1, 1}, {.features = 1}),
        convolving("pointwise", {2, 5, 7, 24}, {.features = 264, .bias = false, .activation = Relu}),
        convolving("a block's 3 x 3", {2, 5, 4, 24},
                   {.features = 16, .size = 3, .padding = 1, .bias = false, .batchNorm = norm, .activation = Relu},
                   {{2, 5, 4, 16}}),
        convolving("a norm and SiLU", {2, 4, 4, 8},
                   {.features = 8, .size = 3, .padding = 1, .bias = false, .batchNorm = norm, .activation = Silu}),
        convolving("a stem", {2, 9, 12, 3},
                   {.features = 16, .size = 7, .stride = 2, .padding = 3, .activation = Relu, .channelsFirst = true}),
        convolving("a shortcut", {2, 7, 6, 16}, {.features = 32, .stride = 2, .bias = false}),
        convolving("shared, with a stride", {2, 7, 6, 8}, {.features = 8, .size = 3, .stride = 2, .padding = 1}, {}, 2),
        convolving("shared, with no stride", {2, 4, 5, 8}, {.features = 8, .size = 3, .activation = Relu},
                   {{2, 2, 3, 8}}, 2),
        {"a weight as the input", weightAsInput},
        convolving("many places", {2, 20, 31, 8}, {.features = 16, .size = 2, .bias = false}),
        convolving("unlike axes", {2, 11, 8, 5},
                   {.features = 19,
                    .size = {2, 5},
                    .stride = {3, 1},
                    .padding = {0, 4},
                    .dilation = {4, 2},
                    .activation = Gelu}),
        convolving("a stride and a dilation with a common factor", {1, 15, 17, 2},
                   {.features = 3, .size = 3, .stride = {4, 2}, .padding = {1, 2}, .dilation = {2, 6}}),
        convolving("a stride past the side", {2, 3, 2, 4}, {.features = 4, .size = 2, .stride = 5, .padding = 2}),
        convolving("windows wholly in the padding", {1, 2, 3, 8}, {.features = 16, .size = 2, .padding = 3}),
        convolving("groups", {2, 4, 3, 16}, {.features = 144, .size = 2, .padding = 1, .groups = 2, .bias = false}),
        convolving("odd groups, channels first", {2, 6, 5, 6},
                   {.features = 34, .size = 3, .groups = 2, .channelsFirst = true}, {}, 2),
        convolving("narrow groups", {2, 6, 5, 12}, {.features = 12, .size = 3, .stride = 2, .groups = 4}),
        convolving("depthwise", {2, 5, 4, 139},
                   {.features = 139, .size = 3, .stride = 2, .padding = 1, .groups = 139, .bias = false}),
        convolving("depthwise with a multiplier", {1, 5, 5, 4}, {.features = 32, .size = 3, .groups = 4}),
        convolving("a signal", {3, {}, 20, 16},
                   {.features = 24, .size = 3, .stride = 2, .padding = 1, .activation = Tanh}),
        convolving("a long signal, depthwise", {2, {}, 400, 3},
                   {.features = 3, .size = 4, .padding = 3, .dilation = 3, .groups = 3}),
        normalizing("batch norm", {13, 70}, Relu),
        normalizing("batch norm of wide rows", {6, 520}, None),
        normalizing("batch norm of many rows", {3, 700, 24}, None),
        normalizing("batch norm with GELU", {5, 3, 8}, Gelu),
        normalizing("frozen batch norm", {9, 16}, Relu, true),
        pooling("pooling a stem", {2, 9, 12, 16}, {.size = 3, .stride = 2, .padding = 1}),
        pooling("pooling odd channels", {1, 5, 3, 267}, {}),
        pooling("pooling unlike axes", {1, 8, 9, 8}, {.size = {2, 5}, .stride = Sides{1, 3}, .padding = {0, 2}}),
        pooling("pooling a signal with gaps", {2, {}, 21, 3}, {.size = 2, .stride = 3, .padding = 1}),
        pooling("pooling whole images", {3, 4, 5, 8}, {.size = {4, 5}}),
    };
}

/// Runs a graph that has the input "x" and the fp32 output "y".
std::vector<float> resultOf(Network& network, const std::vector<float>& x) {
    network.write("x", x);
    network.run();
    return network.read<float>("y");
}

}  // namespace

TEMPLATE_TEST_CASE("Gradients of convolution, batch norm and pooling agree with float64",
                   "[operations][convolution][training]", Cpu, Cuda) {
    runGradientCases(*contextOn(TestType::id), cases());
}

TEST_CASE("Small gradients of convolutions", "[.small]") {
    runSmallGradientCases(cases(), {"a block's 3 x 3", "a stem", "shared, with a stride", "unlike axes", "groups",
                                    "depthwise", "batch norm", "pooling a stem"});
}

#if KEEL_HAS_CUDA
TEST_CASE("Gradients of convolution agree with float64 on cards before Hopper", "[operations][convolution][training]") {
    const auto context = contextOn(Cuda::id);
    detail::queueOf(*context).overlapsKernels = false;
    runGradientCases(*context, cases());
}

TEST_CASE("An input's gradient can take the persistent kernel", "[operations][convolution][training]") {
    const auto context = contextOn(Cuda::id);
    detail::queueOf(*context).multiprocessors = 2;
    GradientCase strided =
        convolving("strided", {5, 30, 29, 64}, {.features = 64, .size = 2, .stride = 2, .padding = 1, .bias = false});
    GradientTrial trial{*context, DType::F16};
    strided.build(trial);
    trial.run();
}
#endif

TEMPLATE_TEST_CASE("A maximum's gradient goes to the first of its equals, or its last NaN",
                   "[operations][convolution][training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Graph graph{context->getSpec()};
    const Value x = graph.input("x", DType::F32, {1, 6, 1});
    graph.requireGradient(x);
    graph.output("y", gradients(reduce(maxPool(x), Reduction::Sum), {x}).front());
    Network network{*context, Plan{graph}};
    CHECK(resultOf(network, {2, 2, NAN, NAN, -INFINITY, -INFINITY}) == std::vector<float>{1, 0, 0, 1, 1, 0});
}

TEMPLATE_TEST_CASE("A gradient flows back through folded weights", "[operations][convolution][training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Graph graph{context->getSpec()};
    const Value x = graph.input("x", DType::F32, {1, 3, 2});
    graph.requireGradient(x);
    const Value y = batchNorm(convolution(x, "conv", {.features = 1, .size = 2, .bias = false}), {"norm", 1});
    graph.output("y", gradients(reduce(y, Reduction::Sum), {x}).front());
    HostWeights weights;
    weights.add("conv.weight", DType::F32, {1, 2, 2}, std::vector<double>{1, 2, 3, 4});
    for (const auto& [name, value] : {std::pair{"weight", 20.0}, {"bias", 8}, {"running_mean", 7}, {"running_var", 3}})
        weights.add(std::string{"norm."} + name, DType::F32, {1}, std::vector{value});
    Network network{*context, Plan{graph}, weights};
    CHECK(resultOf(network, std::vector<float>(6)) == std::vector<float>{10, 30, 30, 70, 20, 40});
}

TEMPLATE_TEST_CASE("Running statistics survive a large mean, and ignore a batch that is not finite",
                   "[operations][convolution][training]", Cpu, Cuda) {
    using Catch::Matchers::WithinRel;
    constexpr std::int64_t rows = 50000;
    const auto context = contextOn(TestType::id);
    Graph graph{context->getSpec(), {}, Purpose::Training};
    graph.output("y", batchNorm(graph.input("x", DType::F32, {rows, 2}), {"norm", 0, 0.25F}));
    Network network{*context, Plan{graph}, RandomWeights{}};

    // The first channel is 10,000 give or take 2, whose squares fp32 could not tell apart.
    std::vector<float> x;
    for (int row = 0; row < rows; ++row)
        x.insert(x.end(), {row % 2 == 0 ? 9998.0F : 10002.0F, row < rows / 2 ? 1.0F : 3.0F});
    CHECK_THAT(resultOf(network, x).front(), WithinRel(-1, 2e-3));
    const std::vector<float> means = network.read<float>("norm.running_mean");
    const std::vector<float> variances = network.read<float>("norm.running_var");
    CHECK_THAT(means[0], WithinRel(2500, 1e-6));
    CHECK_THAT(variances[0], WithinRel(0.75 + 0.25 * 4 * rows / (rows - 1), 1e-3));
    CHECK_THAT(variances[1], WithinRel(0.75 + 0.25 * rows / (rows - 1), 2e-6));

    for (const float bad : {NAN, INFINITY, 1e30F}) {
        x[777] = bad;
        resultOf(network, x);
        CHECK(network.read<float>("norm.running_mean") == means);
        CHECK(network.read<float>("norm.running_var") == variances);
    }
}

TEMPLATE_TEST_CASE("With no images, a convolution's gradients are zero", "[operations][convolution][training]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    Graph graph{context->getSpec(), {}, Purpose::Training};
    const Value x = graph.input("x", GENERATE(DType::F32, DType::BF16), {0, 4, 4, 8});
    graph.requireGradient(x);
    const Value y = convolution(x, "conv", {.features = 8, .size = 3, .stride = 2});
    graph.output("y", gradients(reduce(y, Reduction::Sum), {graph.parameters().front().value, x}).front());
    Network network{*context, Plan{graph, Placement::Guarded}, RandomWeights{}};
    network.run();
    CHECK(network.read<float>("y") == std::vector<float>(576));
}

TEST_CASE("A batch norm that cannot train is refused by name", "[operations][convolution][training]") {
    Graph graph{DeviceSpec::named("h100"), {}, Purpose::Training};
    const Value x = graph.input("x", DType::BF16, {1, 3, 3, 8});
    CHECK_REFUSED(convolution(x, "conv", {.features = 8, .size = 3, .batchNorm = norm}), std::invalid_argument,
                  "node 'norm.statistics': a variance needs two values");
    CHECK_REFUSED(convolution(x, "conv", {.features = 4, .batchNorm = norm, .residual = x}), std::invalid_argument,
                  "the residual to be bf16 [1, 3, 3, 4]");
    CHECK_REFUSED(batchNorm(x, {"norm", 1e-5F, 1.5F}), std::invalid_argument, "a momentum from zero to one");
    CHECK(graph.parameters().empty());
}
