// Pointwise functions, casts, reductions, selection and batched products, against float64.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Operations/Arrays.h"
#include "Support/Checks.h"
#include "Support/HiddenTargets.h"

import Keel.Test.Trial;

using namespace keel;
using namespace keel::test;
using namespace keel::reference;

namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double notANumber = std::numeric_limits<double>::quiet_NaN();

template <class Enum>
std::vector<Enum> upTo(Enum last) {
    std::vector<Enum> all;
    for (int i = 0; i <= static_cast<int>(last); ++i) all.push_back(static_cast<Enum>(i));
    return all;
}

struct Shaped {
    Value value;
    Array exact;
};

Shaped inputOf(Trial& trial, const Array& exact) {
    return {reshape(trial.input(exact.flat(), trial.type()), TensorShape{exact.shape}), exact};
}

Shaped inputOf(Trial& trial, const Index& shape, double deviation = 1, double mean = 0) {
    return inputOf(trial, {shape, trial.random(1, countOf(shape), deviation, mean).values});
}

void expect(Trial& trial, const Value& result, const Array& exact, Rounded rounded = Rounded::Once) {
    REQUIRE(result.shape() == TensorShape{exact.shape});
    trial.expect(result, exact.flat(), rounded);
}

void unaryFunctions(Trial& trial, std::int64_t count) {
    const Shaped any = inputOf(trial, {count}, 2);
    const Shaped positive = inputOf(trial, arrayOf({count}, [&](auto& at) { return std::abs(any.exact[at]); }));
    for (const Unary function : upTo(Unary::Silu)) {
        const Shaped& x =
            function == Unary::Sqrt || function == Unary::Rsqrt || function == Unary::Log ? positive : any;
        expect(trial, unary(x.value, function),
               arrayOf({count}, [&](auto& at) { return applied(function, x.exact[at]); }));
    }
}

void binaryFunctions(Trial& trial, const Index& first, const Index& second, const Index& shape) {
    const Shaped a = inputOf(trial, first, 0.25, 2);
    const Shaped b = inputOf(trial, second, 0.25, 2);
    for (const Binary function : upTo(Binary::GreaterOrEqual)) {
        expect(trial, binary(a.value, function, b.value),
               arrayOf(shape, [&](auto& at) { return applied(a.exact[at], function, b.exact[at]); }));
    }
    expect(trial, where(binary(a.value, Binary::Less, 2), -0.1, b.value),
           arrayOf(shape, [&](auto& at) { return a.exact[at] < 2 ? -0.1 : b.exact[at]; }));
}

void numbers(Trial& trial) {
    const Shaped x = inputOf(trial, {300, 1}, 0.25, 2);
    const auto each = [&](auto of) { return arrayOf(x.exact.shape, [&](auto& at) { return of(x.exact[at]); }); };
    expect(trial, x.value * 0.1, each([](double v) { return v * 0.1; }));
    expect(trial, x.value + 1e-3, each([](double v) { return v + 1e-3; }));
    expect(trial, 1 - x.value, each([](double v) { return 1 - v; }));
    expect(trial, 3 / -x.value, each([](double v) { return 3 / -v; }));
    expect(trial, binary(x.value, Binary::Power, 2), each([](double v) { return v * v; }));
    expect(trial, binary(2, Binary::Power, x.value), each([](double v) { return std::exp2(v); }));
}

void reductions(Trial& trial, const Index& shape, const std::vector<int>& axes) {
    const Shaped x = inputOf(trial, shape, 0.1, 0.1);
    for (const Reduction reduction : upTo(Reduction::Max)) {
        const ReduceOptions options{axes, true, reduction == Reduction::Sum};
        expect(trial, reduce(x.value, reduction, options), reduced(x.exact, reduction, axes));
    }
}

/// In 16 bits a long row has many ties.
void selection(Trial& trial, std::int64_t rows, std::int64_t width, std::int64_t k) {
    const Shaped x = inputOf(trial, {rows, width});
    const Array indices = rankedIndices(x.exact, k);
    const TopK top = topK(x.value, k);
    const auto expectIndices = [&](const Value& found, const Array& exact) {
        const Value wanted = trial.input(exact.flat(), DType::F32);
        expect(trial, cast(found, DType::F32) - reshape(wanted, found.shape()),
               {exact.shape, std::vector<double>(exact.values.size())});
    };
    expectIndices(top.indices, indices);
    expectIndices(argMax(x.value), {{rows}, sliced(indices, 1, 0, 1).values});
    expectIndices(argMax(x.value, 0), {{width}, rankedIndices(transposed(x.exact, {1, 0}), 1).values});
    expect(trial, top.values,
           arrayOf({rows, k}, [&](auto& at) { return x.exact[{at[0], static_cast<std::int64_t>(indices[at])}]; }));
}

void batchedProducts(Trial& trial, const Index& first, const Index& second, const Index& batch) {
    const auto turned = [&](const Shaped& x) {
        std::vector<int> order(x.exact.shape.size());
        std::iota(order.begin(), order.end(), 0);
        std::swap(order.end()[-2], order.back());
        return inputOf(trial, transposed(x.exact, order)).value;
    };
    const Shaped a = inputOf(trial, first);
    const Shaped b = inputOf(trial, second, 0.25);
    const Array exact = products(a.exact, b.exact, batch);
    expect(trial, batchedMatmul(a.value, b.value), exact);
    expect(trial, batchedMatmul(turned(a), b.value, {.transposeA = true}), exact);
    expect(trial, batchedMatmul(a.value, turned(b), {.transposeB = true}), exact);
    expect(trial, batchedMatmul(turned(a), turned(b), {true, true, true}), exact, Rounded::LongTruncatedSum);
}

std::vector<Case> generalCases() {
    std::vector<Case> all{{"numbers", numbers}};
    const auto addCase = [&](const std::string& name, auto build, const auto&... sizes) {
        all.push_back({name, [=](Trial& trial) { build(trial, sizes...); }});
    };
    for (const int count : {1, 263, 10'243}) addCase("unary " + std::to_string(count), unaryFunctions, count);

    using Axes = std::vector<int>;
    addCase("binary scalars", binaryFunctions, Index{}, Index{}, Index{});
    addCase("binary alike", binaryFunctions, Index{33, 520}, Index{33, 520}, Index{33, 520});
    addCase("binary row", binaryFunctions, Index{5, 7, 264}, Index{264}, Index{5, 7, 264});
    addCase("binary column", binaryFunctions, Index{9, 1}, Index{9, 301}, Index{9, 301});
    addCase("binary channels", binaryFunctions, Index{2, 5, 4, 6}, Index{5, 1, 1}, Index{2, 5, 4, 6});
    addCase("binary both", binaryFunctions, Index{3, 1, 5, 1, 3}, Index{4, 1, 2, 1}, Index{3, 4, 5, 2, 3});

    addCase("reduce short rows", reductions, Index{301, 3}, Axes{1});
    addCase("reduce rows", reductions, Index{37, 264}, Axes{1});
    addCase("reduce long rows", reductions, Index{2, 50'008}, Axes{1});
    addCase("reduce all", reductions, Index{257, 257}, Axes{0, 1});
    addCase("reduce columns", reductions, Index{300, 136}, Axes{0});
    addCase("reduce wide columns", reductions, Index{3, 5, 2059}, Axes{1});
    addCase("reduce narrow columns", reductions, Index{2, 11'003, 3}, Axes{1});
    addCase("reduce apart", reductions, Index{6, 5, 1, 7, 4, 8}, Axes{5, 0, 2, 3});
    addCase("reduce ones", reductions, Index{4, 1, 9}, Axes{1});

    addCase("top of one", selection, 3, 1, 1);
    addCase("top of short rows", selection, 70, 10, 10);
    addCase("top of rows", selection, 9, 1000, 5);
    addCase("top of odd rows", selection, 5, 301, 301);
    addCase("top of long rows", selection, 2, 40'008, 50);

    addCase("products of one", batchedProducts, Index{1, 1}, Index{1, 1}, Index{});
    addCase("products of heads", batchedProducts, Index{2, 3, 24, 32}, Index{2, 3, 32, 40}, Index{2, 3});
    addCase("products of odd sizes", batchedProducts, Index{3, 7, 13}, Index{3, 13, 67}, Index{3});
    addCase("products with one second", batchedProducts, Index{3, 89, 9}, Index{9, 5}, Index{3});
    addCase("products with one first", batchedProducts, Index{1, 5, 530}, Index{2, 530, 9}, Index{2});
    addCase("products that broadcast", batchedProducts, Index{2, 1, 4, 8}, Index{3, 8, 8}, Index{2, 3});
    addCase("products of no depth", batchedProducts, Index{2, 3, 0}, Index{2, 0, 4}, Index{2});
    return all;
}

/// For results that need not be finite.
std::vector<double> resultOf(IExecutionContext& context, DType type, const Array& x,
                             const std::function<Value(const Value&)>& build) {
    Graph graph{context.getSpec()};
    graph.output("y", cast(build(graph.input("x", type, TensorShape{x.shape})), DType::F32));
    Network network{context, Plan{graph, Placement::Guarded}};
    network.write("x", encode(type, x.values));
    network.run();
    return download(context, network.view("y"));
}

void checkClose(const std::vector<double>& found, const Array& exact, double tolerance = 0) {
    REQUIRE(found.size() == exact.values.size());
    for (std::size_t i = 0; i < found.size(); ++i) {
        const double wanted = static_cast<float>(exact.values[i]);
        const bool isClose = std::isfinite(wanted) && std::abs(found[i] - wanted) <= tolerance * std::abs(wanted);
        if (!isClose && found[i] != wanted && !(std::isnan(found[i]) && std::isnan(wanted))) {
            FAIL_CHECK("element " << i << ": " << found[i] << ", not " << wanted);
        }
    }
}

}  // namespace

TEMPLATE_TEST_CASE("General operations match float64", "[operations][general]", Cpu, Cuda) {
    runCases(*contextOn(TestType::id), generalCases());
}

TEST_CASE("General operations match float64 on older processors", "[operations][general]") {
    const HiddenTargets hidden{GENERATE(fromAvx512, fromAvx2)};
    runCases(*contextOn(Cpu::id), generalCases());
}

TEST_CASE("Small general operations", "[.small]") {
    runSmallCases(generalCases(), {"unary 263", "binary row", "reduce rows", "reduce columns", "top of rows"});
}

TEMPLATE_TEST_CASE("Long runs and many products go in several launches", "[operations][general]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Trial trial{*context, DType::BF16};
    const Shaped x = inputOf(trial, {70'001, 2, 2});
    expect(trial, x.value * 3, arrayOf(x.exact.shape, [&](auto& at) { return 3 * x.exact[at]; }));
    expect(trial, batchedMatmul(x.value, x.value), products(x.exact, x.exact, {70'001}));
    trial.run();
}

TEMPLATE_TEST_CASE("General operations keep IEEE's rules at the extremes", "[operations][general]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Array x{{14},
                  {0, 1, -1, 0.5, 2.5, -1.5, 0x1p-20, 0x1p-100, 200, -200, 0x1p40, infinity, -infinity, notANumber}};
    for (const Unary function : upTo(Unary::Relu)) {
        CAPTURE(function);
        checkClose(resultOf(*context, DType::F32, x, [&](const Value& v) { return unary(v, function); }),
                   arrayOf(x.shape, [&](auto& at) { return applied(function, x[at]); }), 1e-6);
    }
    for (const Binary function : upTo(Binary::GreaterOrEqual)) {
        CAPTURE(function);
        const auto pairs = [&](const Value& v) { return binary(reshape(v, {14, 1}), function, v); };
        checkClose(resultOf(*context, DType::F32, x, pairs),
                   arrayOf({14, 14}, [&](auto& at) { return applied(x.values[at[0]], function, x[at]); }), 1e-6);
    }
    const auto masked = [](const Value& v) { return where(binary(v, Binary::Equal, 1), v, -infinity); };
    checkClose(resultOf(*context, DType::F32, x, masked),
               arrayOf(x.shape, [&](auto& at) { return x[at] == 1 ? 1 : -infinity; }));

    const Array rows{{4, 4},
                     {1, notANumber, 2, notANumber, -infinity, -infinity, -infinity, -infinity, -0.0, 0, -1, -0.0, 1,
                      infinity, 3, 3}};
    for (const DType type : {DType::F32, DType::BF16, DType::F16}) {
        for (const Reduction reduction : upTo(Reduction::Max)) {
            for (const int axis : {0, 1}) {
                checkClose(resultOf(*context, type, rows, [&](auto& v) { return reduce(v, reduction, {{axis}}); }),
                           reduced(rows, reduction, {axis}));
            }
        }
        checkClose(resultOf(*context, type, rows, [](auto& v) { return topK(v, 4).indices; }), rankedIndices(rows, 4));
        const Array wide{{2, 8}, rows.values};  // Whole packs in every type.
        checkClose(resultOf(*context, type, wide, [](auto& v) { return topK(v, 8).indices; }), rankedIndices(wide, 8));
        checkClose(resultOf(*context, type, {{0, 2}}, [](auto& v) { return reduce(v, Reduction::Sum, {{0}}); }),
                   {{2}, {0, 0}});
    }
}

TEMPLATE_TEST_CASE("A cast rounds to a floating type, and truncates to an integer", "[operations][general]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const Index many{400, 9};  // Whole blocks and a remainder.
    const auto check = [&](const std::vector<double>& from, DType through, const std::vector<double>& to) {
        CAPTURE(toString(through));
        checkClose(resultOf(*context, DType::F32, repeated({{9}, from}, many),
                            [&](const Value& x) { return cast(x, through); }),
                   repeated({{9}, to}, many));
    };
    const std::vector<double> x{0.9, -1.9, 254.5, 300, -3e9, 3e9, infinity, -infinity, notANumber};
    check(x, DType::I32, {0, -1, 254, 300, -0x1p31, 0x1p31, 0x1p31, -0x1p31, 0});
    check(x, DType::U8, {0, 0, 254, 255, 0, 255, 255, 0, 0});
    const std::vector<double> ties{257, 259, 2049, 2051, 65'520, -3e9, 0x1p-30, infinity, notANumber};
    check(ties, DType::BF16, {256, 260, 2048, 2048, 65'536, -179 * 0x1p24, 0x1p-30, infinity, notANumber});
    check(ties, DType::F16, {257, 259, 2048, 2052, infinity, -infinity, 0, infinity, notANumber});
}

TEST_CASE("General operations refuse what does not fit, and leave the graph as it was", "[operations][general]") {
    Graph graph{DeviceSpec::named("h100")};
    const Value x = graph.input("x", DType::F32, {2, 3});
    const Value half = graph.input("half", DType::F16, {2, 3});
    const Value ids = graph.input("ids", DType::I64, {2, 3});
    const Value none = graph.input("none", DType::F32, {2, 0});
    const Value row = graph.input("row", DType::F32, {2});
    const Value deep = graph.input("deep", DType::F32, {3, 1, 3, 2});
    const Value other = graph.input("other", DType::F32, {2, 2, 2, 3});
    const Value packed = graph.weight("packed", DType::F16, {2, 3}, {.quantization = Quantization::Fp8});
    const Footprint before = Plan{graph}.footprint();

    using Refusal = std::invalid_argument;
    CHECK_REFUSED(x + row, Refusal, "node 'add': the shapes [2, 3] and [2] do not broadcast");
    CHECK_REFUSED(x * half, Refusal, "one type, found fp32 and fp16");
    CHECK_REFUSED(binary(1, Binary::Max, 2), Refusal, "only numbers");
    CHECK_REFUSED(where(ids, x, 0), Refusal, "fp32, bf16 or fp16, found int64");
    CHECK_REFUSED(unary(ids, Unary::Abs), Refusal, "fp32, bf16 or fp16, found int64");
    CHECK_REFUSED(cast(ids, DType::F32), Refusal, "int32 or uint8, found int64");
    CHECK_REFUSED(cast(packed, DType::F32), Refusal, "a quantized weight");
    CHECK_REFUSED(reshape(x, {5}), Refusal, "[2, 3] has 6 elements, and [5] would have 5");
    CHECK_REFUSED(transpose(x, {0}), Refusal, "an order of the 2 axes");
    CHECK_REFUSED(transpose(x, {1, -1}), Refusal, "axis 1 twice");
    CHECK_REFUSED(slice(x, -3, 0, 1), Refusal, "[2, 3] has no axis -3");
    CHECK_REFUSED(slice(x, 1, 2, 2), Refusal, "has no 2 places from 2 on");
    CHECK_REFUSED(slice(x, 1, 1, INT64_MAX), Refusal, "places from 1 on");
    CHECK_REFUSED(concatenate({}, 0), Refusal, "at least one part");
    CHECK_REFUSED(concatenate({x, none}, 0), Refusal, "only along axis 0, found fp32 [2, 3] and fp32 [2, 0]");
    CHECK_REFUSED(concatenate({x, half}, 0), Refusal, "fp16 [2, 3]");
    CHECK_REFUSED(broadcast(x, {3}), Refusal, "[2, 3] does not broadcast to [3]");
    CHECK_REFUSED(reduce(x, Reduction::Sum, {{1, -1}}), Refusal, "axis 1 is named twice");
    CHECK_REFUSED(reduce(none, Reduction::Max), Refusal, "an empty axis");
    CHECK_REFUSED(topK(x, 4), Refusal, "a k from 1 to 3, found 4");
    CHECK_REFUSED(argMax(none), Refusal, "elements along axis 1");
    CHECK_REFUSED(batchedMatmul(x, x), Refusal, "[..., depth, columns], found fp32 [2, 3] and fp32 [2, 3]");
    CHECK_REFUSED(batchedMatmul(x, row), Refusal, "two axes or more");
    CHECK_REFUSED(batchedMatmul(x, half, {.transposeB = true}), Refusal, "one floating type");
    CHECK_REFUSED(batchedMatmul(other, deep), Refusal, "leading axes that broadcast");

    Graph elsewhere{graph.target()};
    const Value foreign = elsewhere.input("x", DType::F32, {2, 1, 3, 2});
    CHECK_REFUSED(batchedMatmul(other, foreign), Refusal, "another graph");
    CHECK(Plan{graph}.footprint() == before);
}

TEST_CASE("Elements past 2^31 are reached", "[operations][general][cuda]") {
    const auto context = contextOn(Cuda::id);
    constexpr std::int64_t rows = 46'400;
    constexpr std::int64_t width = 46'401;
    Trial trial{*context, DType::BF16};
    const Shaped column = inputOf(trial, {rows, 1});
    const Value large = -transpose(broadcast(column.value, {rows, width}) * 2, {1, 0});
    const Array exact = arrayOf({1, rows}, [&](auto& at) { return -2 * column.exact.values[at[1]]; });
    expect(trial, slice(large, 0, width - 1, 1), exact);
    expect(trial, reduce(large, Reduction::Min, {{0}, true}), exact);
    trial.run();
}
