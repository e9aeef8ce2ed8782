// Pooling, patches, masked rows, Gemma's norms and scaled embeddings, and the repetition penalty, against float64.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "Operations/Reference.h"
#include "Support/Checks.h"

import Keel.Test.Trial;

using namespace keel;
using namespace keel::test;
using namespace keel::reference;

namespace {

void onEveryType(DeviceId device, const std::function<void(Trial&)>& build) {
    runCases(*contextOn(device), {{"in", build}});
}

double pooled(const Matrix& x, Pooling pooling, std::int64_t first, std::int64_t end, std::int64_t column,
              std::int64_t skipped = 0) {
    first += skipped;
    if (first >= end) return 0;
    double largest = x(first, column);
    double sum = 0;
    double weighted = 0;
    double weights = 0;
    for (std::int64_t row = first; row < end; ++row) {
        largest = std::max(largest, x(row, column));
        sum += x(row, column);
        weighted += static_cast<double>(row - first + skipped + 1) * x(row, column);
        weights += static_cast<double>(row - first + skipped + 1);
    }
    switch (pooling) {
        case Pooling::First: return x(first, column);
        case Pooling::Last: return x(end - 1, column);
        case Pooling::Max: return largest;
        case Pooling::Mean: return sum / static_cast<double>(end - first);
        case Pooling::RootMean: return sum / std::sqrt(end - first);
        default: return weighted / weights;
    }
}

}  // namespace

TEMPLATE_TEST_CASE("Pooling makes a row of each sequence", "[operations]", Cpu, Cuda) {
    const std::int64_t width = GENERATE(1, 37, 776);
    const std::vector offsets{0, 1, 1, 20, 320, 320};
    const std::vector all{Pooling::Max,  Pooling::First,    Pooling::WeightedMean,
                          Pooling::Last, Pooling::RootMean, Pooling::Mean};
    onEveryType(TestType::id, [&](Trial& trial) {
        Matrix values = trial.random(323, width, 1, -0.5);
        for (std::int64_t i = 320 * width; i < 323 * width; ++i) values.values[i] = NAN;  // Padding.
        const Value x = trial.input(values, trial.type());
        const Matrix exact = tabulate(5, 6 * width, [&](std::int64_t sequence, std::int64_t column) {
            return pooled(values, all[column / width], offsets[sequence], offsets[sequence + 1], column % width);
        });
        const Matrix lengths = product(exact, exact);
        const Matrix unit = tabulate(5, 6 * width, [&](std::int64_t row, std::int64_t column) {
            return lengths(row, row) > 0 ? exact(row, column) / std::sqrt(lengths(row, row)) : 0;
        });
        trial.expect(pool(x, trial.indices(offsets), {all}), exact);
        trial.expect(pool(x, trial.indices(offsets), {all, true, true}), unit);
        trial.expect(pool(x, trial.indices(offsets), {all, true}), unit, Rounded::Repeatedly);

        const std::vector skipped{1, 2, -4, 33, INT32_MAX};
        trial.expect(pool(x, trial.indices(offsets), {.poolings = all, .skipped = trial.indices(skipped)}),
                     tabulate(5, 6 * width, [&](std::int64_t s, std::int64_t column) {
                         return pooled(values, all[column / width], offsets[s], offsets[s + 1], column % width,
                                       std::max(skipped[s], 0));
                     }));
    });
}

TEMPLATE_TEST_CASE("Pooling stays inside its input, whatever the offsets", "[operations][small]", Cpu, Cuda) {
    onEveryType(TestType::id, [](Trial& trial) {
        const Operand x = trial.input(3, 8);
        trial.expect(pool(x.value, trial.indices({-9, 2, INT32_MAX, 1}), {}), tabulate(3, 8, [&](auto r, auto c) {
                         return r == 0 ? pooled(x.exact, Pooling::Mean, 0, 2, c) : r == 1 ? x.exact(2, c) : 0;
                     }));
    });
}

TEMPLATE_TEST_CASE("A token in a row that is masked whole has no probability", "[operations]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Graph graph{context->getSpec()};
    graph.output("y", logProbability(graph.input("logits", DType::F32, {1, 2}), graph.input("ids", DType::I32, {1})));
    Network network{*context, Plan{graph}};
    network.write("logits", std::vector(2, -HUGE_VALF));
    network.write("ids", std::vector{1});
    network.run();
    CHECK(network.read<float>("y") == std::vector{-HUGE_VALF});
}

TEMPLATE_TEST_CASE("Patches lie as a convolution's weights do", "[operations]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::int64_t patchWidth = GENERATE(3, 8);
    const TensorShape shape{2, 3, 5, 16};
    const std::int64_t across = 16 / patchWidth;
    for (const DType type : {DType::F32, DType::F16}) {
        Graph graph{context->getSpec()};
        graph.output("y", patches(graph.input("x", type, shape), 2, static_cast<int>(patchWidth)));
        Network network{*context, Plan{graph, Placement::Guarded}};
        network.write("x", encode(type, tabulate(1, shape.elements(), [](auto, auto i) { return i; }).values));
        network.run();
        const Matrix expected = tabulate(4 * across, 6 * patchWidth, [&](std::int64_t patch, std::int64_t i) {
            const std::int64_t plane = patch / (2 * across) * 3 + i / (2 * patchWidth);
            const std::int64_t row = patch / across % 2 * 2 + i / patchWidth % 2;
            return (plane * 5 + row) * 16 + patch % across * patchWidth + i % patchWidth;
        });
        CHECK(download(*context, network.view("y")) == expected.values);
    }
}

TEMPLATE_TEST_CASE("A norm can offset its gain and add afterwards", "[operations]", Cpu, Cuda) {
    const std::int64_t rows = GENERATE(1, 19);
    const std::int64_t width = GENERATE(37, 1152);
    onEveryType(TestType::id, [&](Trial& trial) {
        const Operand x = trial.input(rows, width);
        const Operand addend = trial.input(rows, width);
        const Norm norm{"norm", NormKind::Rms, 1e-6F, 1};
        const Matrix gain = trial.vector("norm.weight", width) + tabulate(1, width, [](auto, auto) { return 1; });
        const Matrix normed = normalized(x.exact, NormKind::Rms, 1e-6) * gain;
        trial.expect(normalizeAndAdd(x.value, norm, addend.value), normed + addend.exact);
        trial.expect(
            linear(x.value, "layer", {.features = 24, .bias = false, .activation = Activation::Tanh, .norm = norm}),
            activated(product(normed, trial.matrix("layer.weight", 24, width, 0.5 / std::sqrt(width))),
                      Activation::Tanh),
            Rounded::Repeatedly);
    });
}

TEMPLATE_TEST_CASE("An embedding's scale is rounded to its type", "[operations]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Graph graph{context->getSpec()};
    const EmbeddingOptions options{.entries = 1, .width = 2, .type = DType::BF16, .scale = std::sqrt(1152.0F)};
    graph.output("y", embedding(graph.input("ids", DType::I32, {1}), "table", options));
    HostWeights weights;
    weights.add("table.weight", DType::F32, {1, 2}, std::vector{1.0, 7.40625});
    Network network{*context, Plan{graph}, weights};
    network.run();
    // The root is 33.94, which would make the second 251.
    CHECK(download(*context, network.view("y")) == std::vector{34.0, 252.0});
}

TEMPLATE_TEST_CASE("The repetition penalty remembers each row's tokens", "[operations]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::int64_t width = GENERATE(11, 4096);
    const DType type = GENERATE(DType::F32, DType::BF16);
    Graph graph{context->getSpec()};
    graph.output("y", penalizeRepeats(graph.input("logits", type, {2, width}), samplingInput(graph, "settings", 2),
                                      graph.state("seen", DType::U8, {2, (width + 7) / 8}),
                                      graph.input("tokens", DType::I32, {2})));
    Network network{*context, Plan{graph, Placement::Guarded}};
    Matrix logits = tabulate(2, width, [](auto, auto token) { return token % 2 == 0 ? 8 : -8; });
    network.write("logits", encode(type, logits.values));
    network.write("settings", std::vector<Sampling>{{}, {.repetitionPenalty = 2}});
    for (const int token : {10, 3, 10, -1, static_cast<int>(width)}) {
        network.write("tokens", std::vector{token, token});
        network.run();
    }
    logits(1, 10) = 4;
    logits(1, 3) = -16;
    CHECK(download(*context, network.view("y")) == logits.values);
}

TEST_CASE("Pooling and patches refuse operands that do not fit", "[operations]") {
    Graph graph{describeDevice(DeviceId::cpu())};
    const Value x = graph.input("x", DType::F32, {1, 3, 4, 4});
    CHECK_REFUSED(pool(x, graph.input("one", DType::I32, {1}), {}), std::invalid_argument, "the offsets");
    CHECK_REFUSED(pool(x, graph.input("two", DType::I32, {2}), {.poolings = {}}), std::invalid_argument,
                  "1 to 6 poolings");
    CHECK_REFUSED(patches(x, 5, 2), std::invalid_argument, "a patch of 5 by 2");
}
