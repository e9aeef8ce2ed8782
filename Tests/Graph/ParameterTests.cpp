// Weights apart from the layers that use them: their slices, their policy and their owners.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

using Numbers = std::vector<double>;

/// Small integers, which every type holds exactly.
Numbers counting(std::int64_t count) {
    Numbers values(count);
    for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<double>(i % 251);
    return values;
}

HostWeights countingTensor(const std::string& name, const TensorShape& shape) {
    HostWeights weights;
    weights.add(name, DType::F32, shape, counting(shape.elements()));
    return weights;
}

Numbers storedValues(const WeightSource& source, const std::string& name) {
    const auto [type, shape, byteFormat] = source.describe(name);
    std::vector<std::byte> bytes(shape.elements() * sizeOf(type));
    source.read(name, 0, bytes);
    return decode(type, bytes);
}

Numbers resultOf(Network& network) {
    network.run();
    return download(network.context(), network.view("y"));
}

}  // namespace

TEMPLATE_TEST_CASE("Any slice loads as the elements that it names", "[parameters]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    std::mt19937 random{14};
    const auto upTo = [&](std::int64_t most) { return static_cast<std::int64_t>(1 + random() % most); };
    for (int trial = 0; trial < 60; ++trial) {
        const TensorShape whole{upTo(5), upTo(5), upTo(200)};
        const auto axis = static_cast<int>(random() % 3);
        const std::int64_t first = upTo(whole[axis]) - 1;
        std::vector taken{whole[0], whole[1], whole[2]};
        taken[axis] = upTo(whole[axis] - first);
        const bool transposed = random() % 2 == 0;
        const DType type = random() % 2 == 0 ? DType::F32 : DType::BF16;
        const Quantization format = trial % 4 == 0 ? Quantization::Fp8 : Quantization::None;
        CAPTURE(toString(whole), axis, first, taken, transposed, toString(type), format);

        // The same elements, cut out here and stored as a tensor of their own.
        const Numbers all = counting(whole.elements());
        Numbers cut;
        for (std::int64_t i = 0; i < whole.elements(); ++i) {
            const std::vector index{i / whole[2] / whole[1], i / whole[2] % whole[1], i % whole[2]};
            if (index[axis] >= first && index[axis] < first + taken[axis]) cut.push_back(all[i]);
        }
        HostWeights weights = countingTensor("whole", {whole[0] * whole[1], whole[2]});
        const TensorShape matrix{taken[0] * taken[1], taken[2]};
        weights.add("cut", DType::F32, matrix, cut);

        Graph graph{context->getSpec()};
        const TensorShape shape = transposed ? TensorShape{matrix[1], matrix[0]} : matrix;
        graph.weight("cut", type, shape, {.transposed = transposed, .quantization = format});
        graph.weight("sliced", type, shape,
                     {.parts = {{"whole", shape[0], Slice{whole, axis, first}}},
                      .transposed = transposed,
                      .quantization = format});
        const Plan plan{graph};
        const Network network{*context, plan, weights};
        CHECK(network.read<std::uint8_t>("sliced") == network.read<std::uint8_t>("cut"));
        if (format != Quantization::None) continue;
        CHECK(storedValues(*network.storedWeights(), "cut") == cut);
        CHECK(Network{*context, plan, *network.storedWeights()}.read<std::uint8_t>("sliced") ==
              network.read<std::uint8_t>("cut"));
    }
}

TEMPLATE_TEST_CASE("A stored convolution feeds patches and a linear layer", "[parameters]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    constexpr std::int64_t features = 384;
    constexpr std::int64_t side = 14;
    Graph graph{context->getSpec()};
    const Value image = graph.input("image", DType::F32, {1, 3, side, 2 * side});
    graph.output("y", linear(patches(image, side, side), "conv", {.features = features, .bias = false}));
    Network network{*context, Plan{graph}, countingTensor("conv.weight", {features, 3, side, side})};

    std::vector<float> pixels(image.shape().elements());
    for (std::size_t i = 0; i < pixels.size(); ++i) pixels[i] = static_cast<float>(i % 5);
    network.write("image", pixels);
    const Numbers filters = counting(features * 3 * side * side);
    Numbers expected(2 * features);
    for (std::int64_t out = 0; out < std::ssize(expected); ++out) {
        for (std::int64_t tap = 0; tap < 3 * side * side; ++tap) {
            expected[out] += filters[out % features * 3 * side * side + tap] *
                             pixels[tap / side * 2 * side + out / features * side + tap % side];
        }
    }
    CHECK(resultOf(network) == expected);
}

TEMPLATE_TEST_CASE("A layer with interleaved heads is taken apart, and saved whole", "[parameters]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const bool transposed = GENERATE(false, true);
    HostWeights weights = countingTensor("qkv.weight", transposed ? TensorShape{1, 12} : TensorShape{12, 1});
    weights.add("qkv.bias", DType::F32, {12}, counting(12));
    Graph graph{context->getSpec()};
    const auto third = [](std::int64_t which) { return Projection{"qkv", 4, Slice{{2, 3, 2}, 1, which}}; };
    graph.output("y", joinedLinear(graph.input("x", DType::F32, {1, 1}), "joined", {third(0), third(1), third(2)},
                                   {.transposed = transposed}));
    Network network{*context, Plan{graph}, weights};
    network.write("x", std::vector{9.0F});
    CHECK(resultOf(network) == Numbers{0, 10, 60, 70, 20, 30, 80, 90, 40, 50, 100, 110});
    for (const char* name : {"qkv.weight", "qkv.bias"})
        CHECK(storedValues(*network.storedWeights(), name) == counting(12));
}

TEST_CASE("A slice or a shape that does not fit is refused", "[parameters]") {
    CpuExecutionContext context;
    Graph graph{context.getSpec()};
    const auto declare = [&](const Slice& slice) {
        graph.weight("w", DType::F32, {2, 6}, {.parts = {{"s", 2, slice}}});
    };
    CHECK_REFUSED(declare({{4, 6}, 2}), std::invalid_argument, "has no axis 2");
    CHECK_REFUSED(declare({{0, 6}}), std::invalid_argument, "has no axis 0");
    for (const Slice& slice : {Slice{{4, 6}, 0, 3}, Slice{{4, 6}, 0, -1}, Slice{{4, 6}, 0, INT64_MAX}, Slice{{6, 4}, 1},
                               Slice{{4, 5}}, Slice{{4, 50}}}) {
        CHECK_REFUSED(declare(slice), std::invalid_argument, "gives [2, 6]");
    }
    declare({{4, 6}, 0, 2});
    for (const TensorShape& shape : {TensorShape{6, 4}, TensorShape{2, 6}}) {
        CHECK_REFUSED((Network{context, Plan{graph}, countingTensor("s", shape)}), std::runtime_error,
                      "floating-point [4, 6]");
    }

    Graph unsliced{context.getSpec()};
    unsliced.weight("w", DType::F32, {2, 6});
    for (const TensorShape& shape : {TensorShape{12}, TensorShape{3, 2, 2}, TensorShape{2, 3, 3}}) {
        CHECK_REFUSED((Network{context, Plan{unsliced}, countingTensor("w", shape)}), std::runtime_error,
                      "floating-point [2, 6]");
    }
}

TEST_CASE("A policy gives each linear layer its layout by name", "[parameters]") {
    const auto policy = [](std::string_view name) {
        return ParameterPolicy{name.starts_with("small") ? Quantization::Int4 : Quantization::None};
    };
    CpuExecutionContext context;
    Graph graph{context.getSpec(), policy};
    const Value x = graph.input("x", DType::BF16, {1, 256});
    linear(x, "small", {.features = 8});
    linear(x, "exact", {.features = 8});
    linear(x, "smallButFixed", {.features = 8, .quantization = Quantization::None});
    gatedLinear(x, "smallGate", "up", {.features = 8});

    const Network network{context, Plan{graph}, RandomWeights{}};
    CHECK(network.view("small.weight").bytes() == 8 * (128 + 2 * 4));
    CHECK(network.view("small.bias").type == DType::BF16);
    CHECK(network.view("exact.weight").bytes() == 8 * 256 * 2);
    CHECK(network.view("smallButFixed.weight").bytes() == 8 * 256 * 2);
    CHECK(network.view("smallGate.0.weight").bytes() == 8 * (128 + 2 * 4));
    CHECK(network.view("smallGate.1.weight").bytes() == 8 * 256 * 2);
}

TEMPLATE_TEST_CASE("A product takes a matrix that was declared apart", "[parameters]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Graph graph{context->getSpec()};
    const Value x = graph.input("x", DType::F32, {1, 2});
    const Value matrix = graph.weight("m", DType::F32, {4, 2});
    const std::vector biases{1.0F, -9.0F, 0.0F, 1.0F};
    const Value bias = graph.constant("b", DType::F32, {4}, std::as_bytes(std::span{biases}));
    graph.output("y", matmul(x, matrix, {.bias = bias, .activation = Activation::Relu, .gated = true}));

    using Refusal = std::invalid_argument;
    CHECK_REFUSED(matmul(x, x), Refusal, "the matrix to be a weight or a constant");
    CHECK_REFUSED(matmul(x, matrix, {.bias = x}), Refusal, "the bias to be a weight or a constant");
    CHECK_REFUSED(matmul(x, matrix, {.bias = matrix}), Refusal, "a bias of [4], found [4, 2]");
    CHECK_REFUSED(matmul(x, bias), Refusal, "a matrix of [outputs, 2], found [4]");
    CHECK_REFUSED(matmul(graph.input("half", DType::F16, {1, 2}), matrix), Refusal, "to be fp16, found fp32");

    Network network{*context, Plan{graph}, countingTensor("m", {4, 2})};
    network.write("x", std::vector{1.0F, 2.0F});
    CHECK(resultOf(network) == Numbers{3 * 14, 0});
}

TEMPLATE_TEST_CASE("Weights outlive what they were made from", "[parameters]", Cpu, Cuda) {
    const auto planOn = [](const IExecutionContext& context, float constant) {
        Graph graph{context.getSpec()};
        const std::vector values(3, constant);
        graph.output("y", add(graph.weight("w", DType::F32, {3}),
                              graph.constant("c", DType::F32, {3}, std::as_bytes(std::span{values}))));
        return Plan{graph};
    };
    const TemporaryFolder folder;
    SafeTensors::write(folder / "model.safetensors", countingTensor("w", {3}));
    const Weights opened = SafeTensors{folder.path()};
    const Weights loaded = [&] {
        const auto context = contextOn(TestType::id);
        return Network{*context, planOn(*context, 1), opened}.weights();
    }();

    const auto context = contextOn(TestType::id);
    Network sharer{*context, planOn(*context, 10), loaded};
    CHECK(resultOf(sharer) == Numbers{10, 11, 12});
    const auto stored = Network{*context, planOn(*context, 1), opened}.storedWeights();
    CHECK(storedValues(*stored, "w") == counting(3));
}
