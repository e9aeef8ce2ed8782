#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <random>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

/// Row 1 is zero, and row 2 has one large outlier.
std::vector<double> awkwardValues(std::int64_t rows, std::int64_t columns) {
    std::mt19937 bits{3};
    std::normal_distribution normal{0.0, 0.05};
    std::vector<double> values(rows * columns);
    for (double& value : values) value = normal(bits);
    std::fill_n(values.begin() + columns, columns, 0);
    values[3 * columns - 1] = -3e4;
    return decode(DType::BF16, encode(DType::BF16, values));
}

Plan planFor(const IExecutionContext& context, const TensorShape& shape, const WeightOptions& options) {
    Graph graph{context.getSpec()};
    graph.weight("w", DType::BF16, shape, options);
    return Plan{graph};
}

std::int64_t groupSizeOf(Quantization format) {
    return format == Quantization::Int4Group32 ? 32 : format == Quantization::Int4Group64 ? 64 : 128;
}

/// The E4M3 value nearest to x, found by trying them all.
double nearestFp8(double x) {
    double best = 0;
    for (int code = 1; code < 127; ++code) {
        const double value = code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
        if (std::abs(value - std::abs(x)) < std::abs(best - std::abs(x))) best = value;
    }
    return std::copysign(best, x);
}

/// The same among E2M1's.
double nearestFp4(double x) {
    const auto distance = [&](double value) { return std::abs(value - std::abs(x)); };
    return std::copysign(std::ranges::min({0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}, {}, distance), x);
}

/// Scales are kept to the eight bits of a bf16.
double inEightBits(double scale) {
    int exponent = 0;
    const double fraction = std::frexp(scale, &exponent);
    return std::ldexp(std::round(fraction * 256), exponent - 8);
}

double largestMagnitude(std::span<const double> values) {
    return std::max(-std::ranges::min(values), std::ranges::max(values));
}

}  // namespace

TEMPLATE_TEST_CASE("Quantized weights are near their originals, with zeros kept", "[quantization][small]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Quantization format =
        GENERATE(Quantization::Fp8, Quantization::Int4, Quantization::Int4Group64, Quantization::Int4Group32);
    const std::int64_t columns = GENERATE(1, 127, 128, 300);
    constexpr std::int64_t rows = 9;
    const std::vector<double> values = awkwardValues(rows, columns);
    HostWeights weights;
    weights.add("w", DType::BF16, {rows, columns}, values);
    const Network network{*context, planFor(*context, {rows, columns}, {.quantization = format}), weights};
    std::vector<float> found(values.size());
    network.storedWeights()->read("w", 0, std::as_writable_bytes(std::span{found}));

    const std::int64_t span = format == Quantization::Fp8 ? columns : groupSizeOf(format);
    for (std::int64_t first = 0, end = 0; first < rows * columns; first = end) {
        end = std::min(first + span, (first / columns + 1) * columns);
        const auto [lowest, highest] = std::minmax_element(&values[first], &values[end - 1] + 1);
        const double fp8Scale = inEightBits(std::max(-*lowest, *highest) / 448);
        const double step = inEightBits((std::max(*highest, 0.0) - std::min(*lowest, 0.0)) / 15);
        double squares = 0;
        double nearestSquares = 0;
        for (std::int64_t i = first; i < end; ++i) {
            if (values[i] == 0) REQUIRE(found[i] == 0);
            if (step == 0) continue;
            const double zero = std::round(-std::min(*lowest, 0.0) / step);
            const double nearest = format == Quantization::Fp8
                                       ? nearestFp8(values[i] / fp8Scale) * fp8Scale
                                       : std::clamp(std::round(values[i] / step), -zero, 15 - zero) * step;
            squares += std::pow(found[i] - values[i], 2);
            nearestSquares += std::pow(nearest - values[i], 2);
        }
        CHECK(std::sqrt(squares) <= std::sqrt(nearestSquares) * 1.001 + 1e-4 * step);
    }
}

TEMPLATE_TEST_CASE("Blocks of floating codes are the nearest under their scales", "[quantization][small]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const auto [format, size] = GENERATE(std::pair{Quantization::Fp8Block, 128}, std::pair{Quantization::Mxfp4, 32},
                                         std::pair{Quantization::Nvfp4, 16});
    constexpr std::int64_t rows = 9;
    constexpr std::int64_t columns = 300;
    const std::vector<double> values = awkwardValues(rows, columns);
    HostWeights weights;
    weights.add("w", DType::BF16, {rows, columns}, values);
    const Network network{*context, planFor(*context, {rows, columns}, {.quantization = format}), weights};
    std::vector<float> found(values.size());
    network.storedWeights()->read("w", 0, std::as_writable_bytes(std::span{found}));

    for (std::int64_t i = 0; i < rows * columns; ++i) {
        const auto row = std::span{values}.subspan(i / columns * columns, columns);
        const std::int64_t first = i % columns / size * size;
        const double largest = largestMagnitude(row.subspan(first, std::min<std::int64_t>(size, columns - first)));
        const double factor = largestMagnitude(row) / 6 / 448;
        const double scale = largest == 0                       ? 0
                             : format == Quantization::Fp8Block ? largest / 448
                             : format == Quantization::Mxfp4    ? std::exp2(std::floor(std::log2(largest / 3.5)))
                                                                : nearestFp8(largest / 6 / factor) * factor;
        const auto nearestCode = format == Quantization::Fp8Block ? nearestFp8 : nearestFp4;
        const double nearest = scale > 0 ? nearestCode(values[i] / scale) * scale : 0;
        CAPTURE(toString(format), i);
        REQUIRE(std::abs(std::abs(found[i] - values[i]) - std::abs(nearest - values[i])) <= 1e-6 * largest);
    }
}

TEMPLATE_TEST_CASE("Scales are exact in the weight's own 16 bits", "[quantization]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const DType type = GENERATE(DType::BF16, DType::F16);
    const Quantization format = GENERATE(Quantization::Fp8, Quantization::Int4);
    constexpr std::int64_t rows = 24;
    std::vector<double> values = awkwardValues(rows, 128);
    for (std::int64_t i = 0; i < rows * 128; ++i) values[i] = std::ldexp(values[i], static_cast<int>(-i / 128));
    HostWeights weights;
    weights.add("w", type, {rows, 128}, values);
    const Network network{*context, planFor(*context, {rows, 128}, {.quantization = format}), weights};

    const std::vector<std::byte> bytes = network.read<std::byte>("w");
    std::vector<std::byte> scaleBytes(bytes.end() - rows * 4, bytes.end());
    for (std::int64_t row = 0; row < rows && format == Quantization::Int4; ++row)
        scaleBytes[row * 4] &= std::byte{0xf0};
    const std::vector<double> scales = decode(DType::F32, scaleBytes);
    CHECK(std::ranges::min(scales) > 0);
    CHECK(decode(type, encode(type, scales)) == scales);
}

TEMPLATE_TEST_CASE("A quantized layer keeps zeros, and stays finite, in its input too", "[quantization]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Quantization format = GENERATE(Quantization::Fp8, Quantization::Int4);
    const std::int64_t rows = GENERATE(3, 70, 260);  // Hopper rounds many rows to FP8, if they are this long.
    constexpr std::int64_t inputs = 2048;
    constexpr std::int64_t features = 16;
    Graph graph{context->getSpec()};
    graph.output("y", linear(graph.input("x", DType::BF16, {rows, inputs}), "layer",
                             {.features = features, .bias = false, .quantization = format}));
    HostWeights weights;
    weights.add("layer.weight", DType::BF16, {features, inputs}, awkwardValues(features, inputs));
    Network network{*context, Plan{graph, Placement::Guarded}, weights};
    network.write("x", encode(DType::BF16, awkwardValues(rows, inputs)));
    network.run();

    const std::vector<double> y = download(*context, network.view("y"));
    for (std::int64_t i = 0; i < rows * features; ++i) {
        REQUIRE(std::isfinite(y[i]));
        if (i / features == 1 || i % features == 1) REQUIRE(y[i] == 0);
    }
    CHECK(std::abs(y[2 * features + 2] / 9e8 - 1) < 0.05);  // The outliers meet.
}

TEMPLATE_TEST_CASE("Quantizing gives the same bits in any blocks and on either device", "[quantization]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const auto [format, bytesOfRow] =
        GENERATE(std::pair{Quantization::Fp8, 144 + 4}, std::pair{Quantization::Int4, 128 + 8},
                 std::pair{Quantization::Int4Group64, 128 + 16}, std::pair{Quantization::Int4Group32, 128 + 32},
                 std::pair{Quantization::Fp8Block, 256 + 8}, std::pair{Quantization::Mxfp4, 128 + 8},
                 std::pair{Quantization::Nvfp4, 128 + 16 + 4});
    constexpr std::int64_t rows = 50257;  // In fp32 this takes two blocks of staging, and in bf16 one.
    constexpr std::int64_t columns = 131;
    const std::vector<double> values = awkwardValues(rows, columns);
    std::vector<double> turned(values.size());
    for (std::int64_t i = 0; i < rows * columns; ++i) turned[i % columns * rows + i / columns] = values[i];

    const auto bitsOf = [&](IExecutionContext& on, DType storedType, bool transposed) {
        HostWeights weights;
        weights.add("w", storedType, transposed ? TensorShape{columns, rows} : TensorShape{rows, columns},
                    transposed ? turned : values);
        const Plan plan = planFor(on, {rows, columns}, {.transposed = transposed, .quantization = format});
        const Network network{on, plan, weights};
        CHECK(on.getMemoryUse().deviceBytes == plan.footprint().total());
        CHECK(on.getMemoryUse().peakDeviceBytes == plan.footprint().peak());
        return network.read<std::byte>("w");
    };
    CpuExecutionContext cpu;
    const std::vector<std::byte> expected = bitsOf(cpu, DType::BF16, false);
    CHECK(std::ssize(expected) == rows * bytesOfRow);
    CHECK((bitsOf(*context, DType::F32, false) == expected));
    CHECK((bitsOf(*context, DType::F32, true) == expected));
}

TEST_CASE("A quantized weight is bytes to any other operation", "[quantization]") {
    Graph graph{DeviceSpec::named("h100")};
    const Value packed = graph.weight("w", DType::BF16, {4, 128}, {.quantization = Quantization::Fp8});
    CHECK_REFUSED(softmax(packed), std::invalid_argument, "found uint8 [528]");
}

TEMPLATE_TEST_CASE("A weight that is not finite is refused by name", "[quantization]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Quantization format = GENERATE(Quantization::Fp8, Quantization::Int4, Quantization::Nvfp4);
    HostWeights weights;
    weights.add("bad", DType::F32, {1, 2}, std::vector{1.0, GENERATE(std::nan(""), HUGE_VAL)});
    weights.add("good", DType::F32, {1, 2}, std::vector{1.0, 2.0});
    const Plan plan = planFor(*context, {2, 2}, {.parts = {{"bad", 1}, {"good", 1}}, .quantization = format});
    CHECK_REFUSED((Network{*context, plan, weights}), std::runtime_error, "'bad' cannot be quantized");
    CHECK(context->getMemoryUse().deviceBytes == context->getSpec().workspaceBytes);
}

TEMPLATE_TEST_CASE("A first pass that does not fill its chunk stays in the planned scratch",
                   "[quantization][small][cublaslt]", Cpu, Cuda) {
    const std::filesystem::path folder = sourcePath("Models/keel-tiny");
    const GeneratorOptions options{.chunk = 512, .quantization = GENERATE(Quantization::Fp8, Quantization::Int4)};
    std::vector<std::int32_t> ids(300);
    for (int i = 0; i < std::ssize(ids); ++i) ids[i] = (i * i + 40) % 80;

    const auto context = contextOn(TestType::id);
    const Footprint planned = Generator::footprint(context->getSpec(), ModelConfig::read(folder), options);
    context->reserveScratch(planned.scratch);
    Generator generator{*context, folder, options};
    const std::vector<float> first = generator.score(ids);
    CHECK(context->getMemoryUse().deviceBytes == planned.total());
    CHECK(std::ranges::all_of(first, [](float logProb) { return std::isfinite(logProb); }));

    const auto spacious = contextOn(TestType::id);
    const std::size_t spare = 2 * planned.scratch + 4096;
    spacious->reserveScratch(spare);
    auto* const scratch = static_cast<std::byte*>(spacious->getDeviceScratchBuffer(spare));
    spacious->fillBytes(scratch, 0xff, spare);
    CHECK(Generator{*spacious, folder, options}.score(ids) == first);
    std::vector<std::byte> beyond(spare - planned.scratch);
    spacious->download(beyond, scratch + planned.scratch);
    CHECK(std::ranges::count(beyond, std::byte{0xff}) == std::ssize(beyond));
}

TEMPLATE_TEST_CASE("A quantized model scores alike however it is run, in its planned memory", "[quantization]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const Quantization format = GENERATE(Quantization::Fp8, Quantization::Int4);
    const std::filesystem::path folder = sourcePath(GENERATE("Models/keel-tiny", "Tests/Data/Models/gpt2"));
    std::vector<std::int32_t> ids(250);
    for (int i = 0; i < std::ssize(ids); ++i) ids[i] = (i * i + 40) % 80;

    const auto scores = [&](GeneratorOptions options, std::uint8_t fill) {
        options.quantization = format;
        const Footprint planned = Generator::footprint(context->getSpec(), ModelConfig::read(folder), options);
        const Buffer memory = context->allocate(planned.networkBytes());
        context->fillBytes(memory.data(), fill, memory.size());
        options.memory = {memory.data(), memory.size()};
        Generator generator{*context, folder, options};
        CHECK(context->getMemoryUse().deviceBytes == planned.total());
        CHECK(generator.generate({.prompt = ids, .maxTokens = 3, .stopIds = std::vector<std::int32_t>{}}).ids.size() ==
              3);
        return generator.score(ids);
    };
    const auto distance = [](const std::vector<float>& a, const std::vector<float>& b) {
        double squares = 0;
        for (std::size_t i = 0; i < a.size(); ++i) squares += std::pow(a[i] - b[i], 2);
        return std::sqrt(squares / a.size());
    };

    const std::vector<float> stepped = scores({.chunk = 1}, 0);
    CHECK(scores({.chunk = 1, .replay = false}, 0xff) == stepped);
    CHECK(distance(scores({.chunk = 40}, 0xff), stepped) < 0.06);
    // A whole chunk of FP8 also rounds its activations on Hopper.
    CHECK(distance(scores({}, 0xff), stepped) < (format == Quantization::Fp8 ? 0.3 : 0.06));
}
