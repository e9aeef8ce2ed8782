#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <format>
#include <functional>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Bench.h"
#include "Ceilings.h"

import Keel;

namespace keel::bench {
namespace {

using Size = std::int64_t;
using Doubles = std::vector<double>;

/// Part of a bf16 tensor.
Doubles elementsOf(const Network& network, const std::string& name, Size first, Size count) {
    std::vector<std::uint16_t> bits(count);
    network.context().download(std::as_writable_bytes(std::span{bits}),
                               static_cast<const std::uint16_t*>(network.view(name).data) + first);
    Doubles values(count);
    std::ranges::transform(bits, values.begin(), [](std::uint32_t high) { return std::bit_cast<float>(high << 16); });
    return values;
}

void checkClose(const std::string& name, const Doubles& found, const Doubles& exact) {
    double errors = 0;
    double squares = 0;
    for (std::size_t i = 0; i < exact.size(); ++i) {
        errors += std::pow(found[i] - exact[i], 2);
        squares += std::pow(exact[i], 2);
    }
    if (!(std::sqrt(errors / squares) < 0x1p-7)) throw std::runtime_error(std::format("{} is wrong", name));
}

Doubles probabilities(Doubles x) {
    for (double& value : x) value = std::exp(value);
    const double total = std::reduce(x.begin(), x.end());
    for (double& value : x) value /= total;
    return x;
}

Doubles normalized(Doubles x, const Network& network, const Norm& norm) {
    const Size width = std::ssize(x);
    const bool centres = norm.kind == NormKind::Layer;
    const Doubles gain = elementsOf(network, norm.name + ".weight", 0, width);
    const Doubles bias = centres ? elementsOf(network, norm.name + ".bias", 0, width) : Doubles(width);
    const double mean = centres ? std::reduce(x.begin(), x.end()) / static_cast<double>(width) : 0;
    for (double& value : x) value -= mean;
    const double variance = std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(width);
    for (Size i = 0; i < width; ++i) x[i] = x[i] / std::sqrt(variance + norm.epsilon) * gain[i] + bias[i];
    return x;
}

/// The seconds that `enqueue` takes in a run of them, long enough to hide the launch and the wait.
double secondsEach(IExecutionContext& context, const std::function<void()>& enqueue) {
    constexpr int repeats = 10;
    const double seconds = medianSeconds(7, [&] {
        for (int i = 0; i < repeats; ++i) enqueue();
        context.synchronize();
    });
    return seconds / repeats;
}

void measureRowwise(Run& run, const std::string& name, const std::function<Value(const Value&)>& operation,
                    const std::function<Doubles(const Doubles&, const Network&)>& reference) {
    if (!run.wants(name)) return;
    constexpr Size rows = 32768;
    constexpr Size width = 4096;
    CudaExecutionContext context{DeviceId::parse(run.device)};
    Graph graph{context.getSpec()};
    graph.output("y", operation(graph.input("x", DType::BF16, {rows, width})));
    Network network{context, Plan{graph}, RandomWeights{}};
    const TensorView x = network.view("x");
    context.fillNormal(x, 0.5F, 2);

    network.run();
    for (const Size row : {Size{0}, rows / 3, rows - 1}) {
        checkClose(name, elementsOf(network, "y", row * width, width),
                   reference(elementsOf(network, "x", row * width, width), network));
    }

    const auto moved = static_cast<double>(2 * x.bytes());
    const double rate = moved / secondsEach(context, [&] { network.run(); });
    const double ceiling =
        moved / secondsEach(context, [&] { context.copy(network.view("y").data, x.data, x.bytes()); });
    run.add({name, rate / 1e9, "GB/s", shareOfBandwidth(rate, ceiling) + " in a copy"});
}

void measureNorm(Run& run, const Norm& norm) {
    measureRowwise(
        run, norm.name, [&](const Value& x) { return normalize(x, norm); },
        [&](const Doubles& x, const Network& network) { return normalized(x, network, norm); });
}

/// Checks every head at one position of the sequence that starts at this row.
void checkAttention(const std::string& name, const Network& network, const AttentionOptions& options, Size firstRow,
                    Size position) {
    const Size size = options.headSize;
    const Size width = (options.heads + Size{2} * options.kvHeads) * size;
    const Doubles qkv = elementsOf(network, "qkv", firstRow * width, (position + 1) * width);
    Doubles exact(options.heads * size);
    for (Size head = 0; head < options.heads; ++head) {
        const double* const query = &qkv[position * width + head * size];
        const double* const keys = &qkv[(options.heads + head * options.kvHeads / options.heads) * size];
        const double* const values = keys + options.kvHeads * size;
        Doubles scores(position + 1);
        for (Size key = 0; key <= position; ++key) {
            scores[key] = std::inner_product(query, query + size, keys + key * width, 0.0) / std::sqrt(size);
        }
        const Doubles weights = probabilities(scores);
        for (Size key = 0; key <= position; ++key) {
            for (Size e = 0; e < size; ++e) exact[head * size + e] += weights[key] * values[key * width + e];
        }
    }
    checkClose(name, elementsOf(network, "y", (firstRow + position) * std::ssize(exact), std::ssize(exact)), exact);
}

void addProductRate(Run& run, const std::string& name, const IExecutionContext& context, double rate) {
    const double ceiling = matrixProductRate(context.getDeviceId().index);
    run.add({name, rate / 1e12, "TFLOP/s",
             std::format("{:.0f}% of the card's {:.0f} TFLOP/s", 100 * rate / ceiling, ceiling / 1e12)});
}

/// The time includes storing the keys and values in a cache of shuffled pages.
void measureAttention(Run& run, int headSize, int length) {
    const std::string name = std::format("attention.d{}.t{}", headSize, length);
    if (!run.wants(name)) return;
    constexpr int rows = 16384;
    const AttentionOptions options{.heads = 32, .kvHeads = 8, .headSize = headSize};
    const int count = rows / length;
    std::vector<std::int32_t> positions(rows);
    std::vector<std::int32_t> offsets(count + 1);
    std::vector<std::int32_t> pages(rows / cachePageTokens);
    for (int row = 0; row < rows; ++row) positions[row] = row % length;
    for (int sequence = 0; sequence <= count; ++sequence) offsets[sequence] = sequence * length;
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, std::mt19937{1});

    CudaExecutionContext context{DeviceId::parse(run.device)};
    Graph graph{context.getSpec()};
    const Sequences sequences{graph.input("positions", DType::I32, {rows}),
                              graph.input("offsets", DType::I32, {count + 1}),
                              graph.input("pages", DType::I32, {count, length / cachePageTokens}), std::ssize(pages)};
    const Value qkv = graph.input("qkv", DType::BF16, {rows, (options.heads + Size{2} * options.kvHeads) * headSize});
    graph.output("y", attention(qkv, "self", sequences, options));
    Network network{context, Plan{graph}};
    network.write("positions", positions);
    network.write("offsets", offsets);
    network.write("pages", pages);
    context.fillNormal(network.view("qkv"), 0, 1);

    network.run();
    checkAttention(name, network, options, 0, 333);
    checkAttention(name, network, options, rows - length, length - 1);

    // Two products, over the causal half of each square.
    const double operations = 2.0 * rows * length * options.heads * headSize;
    addProductRate(run, name, context, operations / secondsEach(context, [&] { network.run(); }));
}

/// Checks the last key head and its queries over the last few rows of a sequence, whose keys no other row sees. Then it
/// checks all of that head's values at once: each row's weights add up to one, so their gradients add up to dy.
void checkAttentionGradient(const std::string& name, const Network& network, const AttentionOptions& options,
                            Size firstRow, Size length) {
    constexpr Size lastRows = 24;
    const Size size = options.headSize;
    const Size group = options.heads / options.kvHeads;
    const Size yWidth = options.heads * size;
    const Size width = yWidth + 2 * size * options.kvHeads;
    const Size queries = yWidth - group * size;
    const Size keys = yWidth + (options.kvHeads - 1) * size;
    const Size values = width - size;
    const Doubles qkv = elementsOf(network, "qkv", firstRow * width, length * width);
    const Doubles dy = elementsOf(network, "dy", firstRow * yWidth, length * yWidth);
    const Doubles found = elementsOf(network, "dqkv", firstRow * width, length * width);
    const auto dot = [&](const double* a, const double* b) { return std::inner_product(a, a + size, b, 0.0); };

    Doubles exact(qkv.size());
    for (Size i = 0; i < lastRows * group; ++i) {
        const Size row = length - 1 - i / group;
        const Size query = row * width + queries + i % group * size;
        const double* const given = &dy[row * yWidth + queries + i % group * size];
        Doubles scores(row + 1);
        Doubles dWeights(row + 1);
        for (Size key = 0; key <= row; ++key) {
            scores[key] = dot(&qkv[query], &qkv[key * width + keys]) / std::sqrt(size);
            dWeights[key] = dot(given, &qkv[key * width + values]);
        }
        const Doubles weights = probabilities(scores);
        const double mean = std::inner_product(weights.begin(), weights.end(), dWeights.begin(), 0.0);
        for (Size key = 0; key <= row; ++key) {
            const double dScore = weights[key] * (dWeights[key] - mean) / std::sqrt(size);
            for (Size e = 0; e < size; ++e) {
                exact[query + e] += dScore * qkv[key * width + keys + e];
                exact[key * width + keys + e] += dScore * qkv[query + e];
                exact[key * width + values + e] += weights[key] * given[e];
            }
        }
    }
    for (const Size column : {queries, keys, values}) {
        const auto lastOf = [&](const Doubles& all) {
            Doubles some(lastRows * size);
            for (Size i = 0; i < lastRows * size; ++i)
                some[i] = all[(length - 1 - i / size) * width + column + i % size];
            return some;
        };
        checkClose(name, lastOf(found), lastOf(exact));
    }

    Doubles ofValues(size);
    Doubles ofResults(size);
    for (Size row = 0; row < length; ++row) {
        for (Size e = 0; e < size; ++e) ofValues[e] += found[row * width + values + e];
        for (Size e = 0; e < group * size; ++e) ofResults[e % size] += dy[row * yWidth + queries + e];
    }
    checkClose(name, ofValues, ofResults);
}

/// The time is that of every kernel from dy to the gradient of qkv.
void measureAttentionGradient(Run& run, const AttentionOptions& options, int length) {
    const std::string name = std::format("attention.backward.d{}.t{}", options.headSize, length);
    if (!run.wants(name)) return;
    constexpr int rows = 16384;
    const Size size = options.headSize;
    std::vector<std::int32_t> offsets;
    for (int row = 0; row <= rows; row += length) offsets.push_back(row);

    CudaExecutionContext context{DeviceId::parse(run.device)};
    Graph graph{context.getSpec(), {}, Purpose::Training};
    const Value qkv = graph.input("qkv", DType::BF16, {rows, (options.heads + Size{2} * options.kvHeads) * size});
    graph.requireGradient(qkv);
    const Value y = causalAttention(qkv, "self", graph.input("positions", DType::I32, {rows}),
                                    graph.input("offsets", DType::I32, {std::ssize(offsets)}), options);
    graph.output("dqkv", gradients(y, {qkv}, {.upstream = graph.input("dy", y.type(), y.shape())}).front());
    Network network{context, Plan{graph}};
    network.write("offsets", offsets);
    context.fillNormal(network.view("qkv"), 0, 1);
    context.fillNormal(network.view("dy"), 0, 1);

    network.run();
    checkAttentionGradient(name, network, options, rows - length, length);

    const double seconds = median(7, [&] {
        double sum = 0;
        for (const NodeProfile& node : network.profile()) sum += node.name == "self" ? 0 : node.seconds;
        return sum;
    });
    // Five products, as FlashAttention counts them, although Keel takes seven.
    addProductRate(run, name, context, 5.0 * rows * length * options.heads * options.headSize / seconds);
}

}  // namespace

void measureKernels(Run& run) {
    measureAttention(run, 128, 8192);
    measureAttention(run, 64, 2048);
    measureAttentionGradient(run, {.heads = 32, .kvHeads = 8, .headSize = 128}, 8192);
    measureAttentionGradient(run, {.heads = 32, .kvHeads = 32, .headSize = 64}, 1024);
    measureNorm(run, {"rmsnorm", NormKind::Rms});
    measureNorm(run, {"layernorm", NormKind::Layer});
    measureRowwise(
        run, "softmax", [](const Value& x) { return softmax(x); },
        [](const Doubles& x, const Network& /*network*/) { return probabilities(x); });
}

}  // namespace keel::bench
