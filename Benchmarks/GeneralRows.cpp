// The general operations on a large bf16 matrix, beside a plain copy on the same device.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <format>
#include <functional>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Bench.h"

import Keel;

namespace keel::bench {
namespace {

using Size = std::int64_t;

constexpr Size width = 4096;
constexpr Size headSize = 128;

/// An element of a tensor of bf16, fp32 or int32.
double elementOf(IExecutionContext& context, const TensorView& tensor, Size index) {
    std::uint32_t bits = 0;
    const std::size_t size = sizeOf(tensor.type);
    context.download(std::as_writable_bytes(std::span{&bits, 1}).first(size), tensor.as<std::byte>() + index * size);
    if (tensor.type == DType::I32) return bits;
    return std::bit_cast<float>(tensor.type == DType::BF16 ? bits << 16 : bits);
}

struct Input {
    Size rows;
    std::vector<std::uint16_t> bits;

    double operator[](Size index) const { return std::bit_cast<float>(std::uint32_t{bits[index]} << 16); }
    double sum(Size first, Size step, Size count) const {
        double total = 0;
        for (Size i = 0; i < count; ++i) total += (*this)[first + i * step];
        return total;
    }
    /// The column of the element that has this place among its row's largest.
    double ranked(Size row, Size place) const {
        std::vector<Size> order(width);
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, std::greater{}, [&](Size column) { return (*this)[row * width + column]; });
        return static_cast<double>(order[place]);
    }
};

struct Row {
    std::string name;
    Value (*build)(const Value& x, Size rows);
    double (*exact)(const Input& x, Size index);
};

const std::vector<Row> everyRow{
    {"add", [](const Value& x, Size rows) { return slice(x, 0, 0, rows / 2) + slice(x, 0, rows / 2, rows / 2); },
     [](const Input& x, Size i) { return x[i] + x[i + x.rows / 2 * width]; }},
    {"broadcast", [](const Value& x, Size) { return x * slice(x, 0, 0, 1); },
     [](const Input& x, Size i) { return x[i] * x[i % width]; }},
    {"exp", [](const Value& x, Size) { return unary(x, Unary::Exp); },
     [](const Input& x, Size i) { return std::exp(x[i]); }},
    {"cast", [](const Value& x, Size) { return cast(x, DType::F32); }, [](const Input& x, Size i) { return x[i]; }},
    {"transpose", [](const Value& x, Size) { return transpose(x, {1, 0}); },
     [](const Input& x, Size i) { return x[i % x.rows * width + i / x.rows]; }},
    {"heads",
     [](const Value& x, Size rows) { return transpose(reshape(x, {rows, width / headSize, headSize}), {1, 0, 2}); },
     [](const Input& x, Size i) {
         return x[i / headSize % x.rows * width + i / headSize / x.rows * headSize + i % headSize];
     }},
    {"sum.rows", [](const Value& x, Size) { return reduce(x, Reduction::Sum, {.axes = {1}}); },
     [](const Input& x, Size i) { return x.sum(i * width, 1, width); }},
    {"sum.columns", [](const Value& x, Size) { return reduce(x, Reduction::Sum, {.axes = {0}}); },
     [](const Input& x, Size i) { return x.sum(i, width, x.rows); }},
    {"argmax", [](const Value& x, Size) { return argMax(x); }, [](const Input& x, Size i) { return x.ranked(i, 0); }},
    {"top5", [](const Value& x, Size) { return topK(x, 5).indices; },
     [](const Input& x, Size i) { return x.ranked(i / 5, i % 5); }}};

double secondsEach(IExecutionContext& context, const std::function<void()>& enqueue) {
    const int repeats = context.getSpec().type == DeviceType::Cpu ? 1 : 10;
    const double seconds = medianSeconds(7, [&] {
        for (int i = 0; i < repeats; ++i) enqueue();
        context.synchronize();
    });
    return seconds / repeats;
}

void measure(Run& run, const Row& row, IExecutionContext& context, const TensorView& source, const Input& input,
             double ceiling) {
    const std::string name = "general." + row.name;
    if (!run.wants(name)) return;
    Graph graph{context.getSpec()};
    graph.output("y", row.build(graph.input("x", source.type, source.shape), input.rows));
    Network network{context, Plan{graph}};
    network.bind("x", source);
    network.run();

    const TensorView y = network.view("y");
    for (const Size index : {Size{0}, y.shape.elements() / 3, y.shape.elements() - 1}) {
        const double exact = row.exact(input, index);
        const double tolerance = y.type == DType::BF16 ? 0x1p-7 * std::abs(exact) : 0;
        if (!(std::abs(elementOf(context, y, index) - exact) <= tolerance))
            throw std::runtime_error(name + " is wrong");
    }
    const double rate = static_cast<double>(source.bytes() + y.bytes()) / secondsEach(context, [&] { network.run(); });
    run.add({name, rate / 1e9, "GB/s",
             std::format("{:.0f}% of {:.0f} GB/s in a copy", 100 * rate / ceiling, ceiling / 1e9)});
}

}  // namespace

void measureGeneralOperations(Run& run) {
    if (!run.wantsAnyOf("general")) return;
    const auto context = makeContext(DeviceId::parse(run.device), run.threads);
    const Size rows = context->getSpec().type == DeviceType::Cpu ? 16384 : 32768;
    Input input{rows, std::vector<std::uint16_t>(rows * width)};
    const Buffer memory = context->allocate(rows * width * sizeOf(DType::BF16));
    const Buffer spare = context->allocate(memory.size());
    const TensorView source{memory.data(), DType::BF16, {rows, width}};
    context->fillNormal(source, 0.5F, 2);
    context->download(std::as_writable_bytes(std::span{input.bits}), source.data);

    const double ceiling = 2 * static_cast<double>(memory.size()) /
                           secondsEach(*context, [&] { context->copy(spare.data(), memory.data(), memory.size()); });
    for (const Row& row : everyRow) measure(run, row, *context, source, input, ceiling);
}

}  // namespace keel::bench
