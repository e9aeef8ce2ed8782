#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Kernels/Convolution/ImplicitGemm.h"
#include "Support/Checks.h"

#if KEEL_HAS_CUDA
#include "Devices/Cuda/CudaQueue.h"
#endif

#include "Operations/Windows.h"

import Keel.Test.Trial;

using namespace keel;
using namespace keel::test;

namespace {

/// Stores the parameters of a batch norm, and applies it.
Matrix batchNormalized(Trial& trial, const Matrix& x, const BatchNorm& norm) {
    const Matrix gain = trial.vector(norm.name + ".weight", x.width, 1);
    const Matrix bias = trial.vector(norm.name + ".bias", x.width);
    const Matrix mean = trial.vector(norm.name + ".running_mean", x.width);
    const Matrix variance = trial.vector(norm.name + ".running_var", x.width, 2);
    return reference::tabulate(x.rows, x.width, [&](std::int64_t row, std::int64_t i) {
        return (x(row, i) - mean(0, i)) / std::sqrt(variance(0, i) + norm.epsilon) * gain(0, i) + bias(0, i);
    });
}

Operand inputOf(Trial& trial, const Images& in, bool channelsFirst = false, double mean = 0) {
    const Matrix x = trial.random(in.count * in.pixels(), in.channels, 1, mean);
    const auto planar = [&](std::int64_t plane, std::int64_t pixel) {
        return x(plane / in.channels * in.pixels() + pixel, plane % in.channels);
    };
    const Matrix stored =
        channelsFirst ? reference::tabulate(std::int64_t{in.count} * in.channels, in.pixels(), planar) : x;
    return {reshape(trial.input(stored, trial.type()), in.shape(channelsFirst)), x};
}

/// `shapeWithResidual` is that of the result, if it is to have one.
Case convolving(std::string name, Images in, const ConvolutionOptions& given,
                std::optional<TensorShape> shapeWithResidual = {}) {
    return {std::move(name), [=](Trial& trial) {
                ConvolutionOptions options = given;
                const auto [x, exactX] = inputOf(trial, in, options.channelsFirst);
                const std::int64_t depth = std::int64_t{in.height ? options.size.height : 1} * options.size.width *
                                           in.channels / options.groups;
                const Matrix weight = trial.matrix("conv.weight", options.features, depth, 1 / std::sqrt(depth));
                Matrix y = convolved(exactX, windowsOf(in, options), weight, options.groups);
                if (options.bias) y = y + trial.vector("conv.bias", options.features);
                if (options.batchNorm) y = batchNormalized(trial, y, *options.batchNorm);
                if (shapeWithResidual) {
                    const Operand residual = trial.input(y.rows, y.width);
                    options.residual = reshape(residual.value, *shapeWithResidual);
                    y = y + residual.exact;
                }
                trial.expect(convolution(x, "conv", options), reference::activated(y, options.activation),
                             options.batchNorm ? Rounded::Repeatedly : Rounded::Once);
            }};
}

Case pooling(std::string name, Images in, WindowOptions options) {
    return {std::move(name), [=](Trial& trial) {
                const Operand x = inputOf(trial, in, false, -2);  // Padding would win if it counted as zero.
                const Matrix largest = pooled(x.exact, windowsOf(in, options), Pooling::Max);
                const Matrix mean = pooled(x.exact, windowsOf(in, options), Pooling::Mean);
                trial.expect(maxPool(x.value, options), largest);
                trial.expect(averagePool(x.value, options), mean);
                if (mean.rows > in.count) return;
                trial.expect(globalPool(x.value), mean);
                trial.expect(globalPool(x.value, Pooling::Max), largest);
            }};
}

std::vector<Case> cases() {
    using enum Activation;
    const BatchNorm norm{"norm", 0.1F};
    return {
        convolving("one pixel", {1, 1, 1, 1}, {.features = 1}),
        convolving("pointwise", {2, 5, 7, 64}, {.features = 136, .activation = Relu}, {{2, 5, 7, 136}}),
        convolving("a block's 3 x 3", {3, 9, 8, 24},
                   {.features = 40, .size = 3, .padding = 1, .bias = false, .batchNorm = norm, .activation = Relu},
                   {{3, 9, 8, 40}}),
        convolving("a stem", {2, 23, 30, 3},
                   {.features = 64,
                    .size = 7,
                    .stride = 2,
                    .padding = 3,
                    .batchNorm = norm,
                    .activation = Relu,
                    .channelsFirst = true}),
        convolving("a shortcut", {2, 7, 6, 16}, {.features = 32, .stride = 2, .bias = false}),
        convolving("deep sums", {1, 4, 4, 200}, {.features = 72, .size = 3, .padding = 1, .activation = Silu}),
        convolving("many places", {2, 20, 31, 8}, {.features = 8, .size = 2, .activation = Tanh}),
        convolving("unlike axes", {2, 11, 13, 5},
                   {.features = 19,
                    .size = {2, 5},
                    .stride = {3, 1},
                    .padding = {0, 4},
                    .dilation = {4, 2},
                    .activation = Gelu},
                   {{2, 3, 13, 19}}),
        convolving("odd channels", {2, 6, 6, 7}, {.features = 24, .size = 3, .dilation = 2, .activation = GeluTanh}),
        convolving("windows wholly in the padding", {1, 2, 3, 8}, {.features = 16, .size = 2, .padding = 3}),
        convolving("groups", {2, 6, 5, 48}, {.features = 216, .size = 3, .padding = 1, .groups = 3}, {{2, 6, 5, 216}}),
        convolving("odd groups, channels first", {2, 6, 5, 6},
                   {.features = 34, .size = 3, .groups = 2, .channelsFirst = true}),
        convolving("narrow groups", {2, 6, 5, 12}, {.features = 12, .size = 3, .stride = 2, .groups = 4}),
        convolving(
            "depthwise", {2, 9, 7, 75},
            {.features = 75, .size = 5, .stride = 2, .padding = 2, .groups = 75, .batchNorm = norm, .activation = Silu},
            {{2, 5, 4, 75}}),
        convolving("depthwise with a multiplier", {1, 5, 5, 4}, {.features = 32, .size = 3, .groups = 4}),
        convolving("a signal", {3, {}, 50, 16},
                   {.features = 24, .size = 3, .stride = 2, .padding = 1, .activation = Gelu}, {{3, 25, 24}}),
        convolving("a waveform", {2, {}, 400, 1}, {.features = 16, .size = 10, .stride = 5, .channelsFirst = true}),
        convolving("a dilated signal, depthwise", {2, {}, 40, 9},
                   {.features = 9, .size = 4, .padding = 3, .dilation = 3, .groups = 9}),
        convolving("no images", {0, 4, 4, 8}, {.features = 8, .size = 3}),
        {"batch norm alone",
         [=](Trial& trial) {
             const Operand x = trial.input(13, 70);
             trial.expect(batchNorm(x.value, norm, Relu),
                          reference::activated(batchNormalized(trial, x.exact, norm), Relu), Rounded::Repeatedly);
         }},
        pooling("pooling a stem", {2, 9, 12, 64}, {.size = 3, .stride = 2, .padding = 1}),
        pooling("pooling odd channels", {3, 7, 5, 11}, {}),
        pooling("pooling unlike axes", {1, 8, 9, 8}, {.size = {2, 5}, .stride = Sides{1, 3}, .padding = {0, 2}}),
        pooling("pooling a signal", {2, {}, 21, 3}, {.size = 4, .stride = 3, .padding = 2}),
        pooling("pooling whole images", {3, 7, 5, 40}, {.size = {7, 5}}),
    };
}

}  // namespace

TEMPLATE_TEST_CASE("Convolution and pooling agree with float64", "[operations][convolution]", Cpu, Cuda) {
    runCases(*contextOn(TestType::id), cases());
}

TEST_CASE("Small convolutions", "[.small]") {
    runSmallCases(cases(), {"a block's 3 x 3", "a stem", "deep sums", "unlike axes", "depthwise", "pooling a stem"});
}

#if KEEL_HAS_CUDA
TEST_CASE("Every tiling of a convolution agrees with float64", "[operations][convolution]") {
    namespace implicit = kernels::implicit;
    const auto context = contextOn(Cuda::id);
    const bool isHopper = context->getSpec().architecture == 90 && detail::queueOf(*context).overlapsKernels;
    // Its sums go round the longest ring, and every axis ends within a tile.
    const auto build = [isHopper](Trial& trial) {
        const Images in{2, 9, 9, 2 * 56};
        kernels::ConvolutionProblem sizes{.type = trial.type(),
                                          .groups = 2,
                                          .groupChannels = 56,
                                          .groupFeatures = 264,
                                          .activation = Activation::Silu};
        sizes.window = {in.count, in.channels, {9, 9, 3, 1, 1}, {9, 9, 3, 1, 1}};
        const Operand x = inputOf(trial, in);
        const Matrix weight = trial.random(sizes.features(), sizes.depth(), 0.05);
        const auto channelsLast = [&](std::int64_t row, std::int64_t k) { return weight(row, k % 56 * 9 + k / 56); };
        const Value filters = trial.input(reference::tabulate(weight.rows, weight.width, channelsLast), trial.type());
        const Matrix bias = trial.random(1, weight.rows);
        const Value biasInput = trial.input(bias, DType::F32);
        const Operand residual = trial.input(sizes.window.places(), weight.rows);
        const Matrix sums =
            convolved(x.exact, windowsOf(in, ConvolutionOptions{.size = 3, .padding = 1}), weight, sizes.groups);

        const auto expectOf = [&](auto launch, implicit::Choice choice) {
            const auto setup = [&](NodeSetup& node) -> Launch {
                return [=, slots = std::vector{
                               node.read(x.value), node.read(filters), node.read(biasInput), node.read(residual.value),
                               node.output(sizes.type, residual.value.shape())}](const LaunchContext& at) {
                    kernels::ConvolutionProblem problem = sizes;
                    problem.x = at[slots[0]];
                    problem.filters = at[slots[1]];
                    problem.bias = at.as<float>(slots[2]);
                    problem.residual = at[slots[3]];
                    problem.y = at[slots[4]];
                    launch(detail::queueOf(at.context()), problem, choice);
                };
            };
            trial.expect(filters.graph().add("conv", setup).front(),
                         reference::activated(sums + bias + residual.exact, sizes.activation));
        };
        for (int tiling = 0; tiling < implicit::tilingCount; ++tiling) expectOf(implicit::launchOnWarps, {tiling});
        for (int tiling = 0; isHopper && tiling < implicit::tilingCount; ++tiling) {
            for (int splits = 1; splits <= implicit::tilings[tiling].mostSplits; splits *= 2)
                expectOf(implicit::launchOnWarpgroups, {tiling, splits});
        }
    };
    runCases(*context, {{"3 x 3 in two groups", build, false}});
}

namespace {

/// On two multiprocessors these are enough for the kernels whose blocks persist, and each block takes many tiles.
std::vector<Case> persistentCases() {
    std::vector<Case> all{
        convolving("pointwise", {5, 15, 14, 64}, {.features = 160, .activation = Activation::Relu}, {{5, 15, 14, 160}}),
        convolving("narrow", {7, 19, 18, 64}, {.features = 32, .size = 3, .padding = 1}, {{7, 19, 18, 32}}),
        convolving("unlike axes", {5, 21, 17, 128},
                   {.features = 96, .size = {2, 3}, .stride = {2, 1}, .padding = {1, 3}, .dilation = {3, 2}}),
        convolving("a signal", {3, {}, 801, 64}, {.features = 64, .size = 3, .stride = 2}),
        convolving("a stem of several patches", {3, 20, 37, 2},
                   {.features = 72, .size = {3, 2}, .stride = {1, 2}, .padding = {2, 0}, .dilation = {1, 3}}),
        convolving("a stem", {3, 39, 44, 3},
                   {.features = 64,
                    .size = 7,
                    .stride = 2,
                    .padding = 3,
                    .activation = Activation::Relu,
                    .channelsFirst = true}),
    };
    for (Case& each : all) each.takesFp32 = false;
    return all;
}

}  // namespace

TEST_CASE("Convolutions whose blocks persist agree with float64", "[operations][convolution][training]") {
    const auto context = contextOn(Cuda::id);
    detail::queueOf(*context).multiprocessors = 2;
    runCases(*context, persistentCases());
}

TEST_CASE("Small convolutions whose blocks persist", "[.small]") {
    const auto context = contextOn(Cuda::id);
    detail::queueOf(*context).multiprocessors = 2;
    runCases(*context, {persistentCases().front(), persistentCases().back()});
}
#endif

TEMPLATE_TEST_CASE("A window's largest value is NaN if any is", "[operations][convolution]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Graph graph{context->getSpec()};
    graph.output("y", maxPool(graph.input("x", DType::F32, {1, 6, 1})));
    Network network{*context, Plan{graph}, {}};
    const float nan = std::numeric_limits<float>::quiet_NaN();
    network.write("x", std::vector<float>{nan, 1, 2, nan, 3, 4});
    network.run();
    const std::vector<float> y = network.read<float>("y");
    CHECK((std::isnan(y.at(0)) && std::isnan(y.at(1)) && y.at(2) == 4));
}

TEMPLATE_TEST_CASE("A folded convolution takes its planned memory, and loads what it saves",
                   "[operations][convolution]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Graph graph{context->getSpec()};
    const Value x = graph.input("x", DType::F32, {1, 1, 2, 2});
    graph.output("y", convolution(x, "conv", {.features = 1, .size = {1, 2}, .batchNorm = BatchNorm{"norm", 1}}));
    const Plan plan{graph};
    HostWeights weights;
    weights.add("conv.weight", DType::F16, {1, 2, 1, 2}, std::vector<double>{1, 2, 3, 4});
    for (const auto& [name, value] :
         {std::pair{"conv.bias", 5.0}, {"norm.running_mean", 7}, {"norm.weight", 6}, {"norm.bias", 8}})
        weights.add(name, DType::BF16, {1}, std::vector{value});
    CHECK_REFUSED(Network(*context, plan, weights), std::runtime_error, "norm.running_var");
    weights.add("norm.running_var", DType::F32, {1}, std::vector{3.0});
    weights.add("conv.shift", DType::F32, {1}, std::vector{99.0});  // A model's own, and nothing to do with the norm.
    CHECK_REFUSED(convolution(x, "conv", {.features = 1, .size = {1, 2}, .batchNorm = BatchNorm{"norm", 2}}),
                  std::invalid_argument, "conv.filters");

    const auto resultOf = [](Network& network) {
        network.write("x", std::vector<float>{1, 10, 100, 1000});
        network.run();
        return network.read<float>("y").at(0);
    };
    Network network{*context, plan, weights};
    CHECK(resultOf(network) == (1 * 1 + 10 * 3 + 100 * 2 + 1000 * 4 + 5 - 7) / 2.0 * 6 + 8);
    CHECK(context->getMemoryUse().deviceBytes == plan.footprint().total());
    Network reloaded{*context, plan, HostWeights{*network.storedWeights()}};
    CHECK(resultOf(reloaded) == resultOf(network));

    for (const TensorShape& wrong : {TensorShape{1, 3, 1, 2}, TensorShape{1, 2, 2, 1}, TensorShape{1, 4, 1, 1}}) {
        weights.remove("conv.weight");
        weights.add("conv.weight", DType::F32, wrong, std::vector<double>(wrong.elements()));
        CHECK_REFUSED(Network(*context, plan, weights), std::runtime_error,
                      "'conv.weight' to be floating-point [1, 2, 1, 2]");
    }
}

TEST_CASE("A window that cannot slide is refused by name", "[operations][convolution]") {
    Graph graph{DeviceSpec::named("h100")};
    const Value images = graph.input("images", DType::F16, {2, 5, 6, 4});
    const auto refuses = [&](const Value& x, const ConvolutionOptions& options, const std::string& words) {
        CHECK_REFUSED(convolution(x, "conv", options), std::invalid_argument, words);
    };
    refuses(images, {}, "node 'conv': expected one feature or more");
    refuses(images, {.features = 6, .groups = 4}, "4 groups cannot have equal shares of 4 channels and 6 features");
    refuses(images, {.features = 4, .groups = 0}, "0 groups");
    refuses(images, {.features = 4, .size = 3, .dilation = 3}, "spans 7 does not fit a side of 5");
    refuses(images, {.features = 4, .stride = {1, 0}}, "a stride");
    refuses(images, {.features = 4, .padding = -1}, "negative padding");
    refuses(images, {.features = 4, .padding = std::numeric_limits<int>::max()}, "past 2^30");
    refuses(images, {.features = 4, .padding = 1 << 15}, "more than 2^30 elements");
    refuses(images, {.features = 4, .size = 2, .residual = images}, "the residual to be fp16 [2, 4, 5, 4]");
    refuses(images, {.features = 4, .batchNorm = BatchNorm{"norm", -1}}, "epsilon");
    refuses(graph.input("many", DType::F16, {1 << 20, 64, 64, 1}), {.features = 4}, "more than 2^30 pixels");
    refuses(graph.input("rows", DType::F16, {2, 4}), {.features = 4}, "found fp16 [2, 4]");
    refuses(graph.input("bytes", DType::U8, {2, 4, 4}), {.features = 4}, "found uint8");
    refuses(graph.input("signals", DType::F16, {2, 9, 4}), {.features = 4, .size = {1, 3}}, "a signal has one axis");
    CHECK_REFUSED(maxPool(images, {.size = 3, .padding = 2}), std::invalid_argument, "more than half");
    CHECK(Plan{graph}.footprint().weights == 0);
}
