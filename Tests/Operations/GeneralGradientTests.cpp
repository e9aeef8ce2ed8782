// The gradients of the general operations, against central differences in float64.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "Operations/Arrays.h"
#include "Support/Checks.h"

import Keel.Test.GradientTrial;

using namespace keel;
using namespace keel::test;
using namespace keel::reference;

namespace {

using Axes = std::vector<int>;

Matrix mapped(const Array& x, const std::function<double(double)>& of) {
    Matrix y = x.flat();
    std::ranges::transform(y.values, y.values.begin(), of);
    return y;
}

Value parameter(GradientTrial& trial, const std::string& name, const Index& shape) {
    trial.weight(name, TensorShape{shape});
    return trial.graph().weight(name, trial.type(), TensorShape{shape});
}

/// Values that are distinct in every type, in no order.
Array distinct(const Index& shape) {
    double next = 0;
    return arrayOf(shape, [&](const Index&) { return ((next = std::fmod(next + 100, 251)) - 125) / 64; });
}

void unaryFunctions(GradientTrial& trial, std::int64_t count) {
    for (int i = 0; i <= static_cast<int>(Unary::Silu); ++i) {
        const auto function = static_cast<Unary>(i);
        const std::string name = "x" + std::to_string(i);
        const bool isPositive = function == Unary::Sqrt || function == Unary::Rsqrt || function == Unary::Log;
        const bool hasSteps = function == Unary::Floor || function == Unary::Round;
        const Value x = isPositive ? trial.variable(name, {count}, 0.3, 2)
                        : hasSteps ? trial.variable(name, {count}, 0.04, 1.25)
                                   : trial.variable(name, {count});
        trial.differentiate(unary(x, function), [=](const Point& at) {
            return mapped(at.array(name), [=](double value) { return applied(function, value); });
        });
    }
}

/// In 16 bits the operands often tie, where central differences give each half, as PyTorch does.
void binaryFunctions(GradientTrial& trial, const Index& first, const Index& second, const Index& shape) {
    for (int i = 0; i <= static_cast<int>(Binary::Max); ++i) {
        const auto function = static_cast<Binary>(i);
        const std::string a = "a" + std::to_string(i);
        const std::string b = "b" + std::to_string(i);
        const Value left = trial.variable(a, TensorShape{first}, 0.25, 2);
        const Value right = trial.variable(b, TensorShape{second}, 0.25, 2);
        trial.differentiate(binary(left, function, right), [=](const Point& at) {
            return arrayOf(shape, [&](auto& k) { return applied(at.array(a)[k], function, at.array(b)[k]); }).flat();
        });
    }
    const Value a = trial.variable("a", TensorShape{first});
    const Value b = trial.variable("b", TensorShape{second});
    trial.differentiate(where(binary(a, Binary::Less, 0.1), a, b), [=](const Point& at) {
        return arrayOf(shape, [&](auto& k) { return at.array(at.array("a")[k] < 0.1 ? "a" : "b")[k]; }).flat();
    });
}

void numbers(GradientTrial& trial) {
    int count = 0;
    const auto check = [&](const std::function<Value(const Value&)>& build, double (*exact)(double)) {
        const std::string name = "x" + std::to_string(count++);
        trial.differentiate(build(trial.variable(name, {40}, 0.25, 2)),
                            [=](const Point& at) { return mapped(at.array(name), exact); });
    };
    check([](auto& x) { return x * 0.125; }, [](double x) { return x / 8; });
    check([](auto& x) { return 8 - x; }, [](double x) { return 8 - x; });
    check([](auto& x) { return 3 / x; }, [](double x) { return 3 / x; });
    check([](auto& x) { return binary(x, Binary::Power, 2); }, [](double x) { return x * x; });
    check([](auto& x) { return binary(x, Binary::Power, -1.5); }, [](double x) { return std::pow(x, -1.5); });
    check([](auto& x) { return binary(3, Binary::Power, x); }, [](double x) { return std::pow(3, x); });
    check([](auto& x) { return binary(x, Binary::Max, 2); }, [](double x) { return std::max(x, 2.0); });
    check([](auto& x) { return where(x, x, 5); }, [](double x) { return x; });
    check([](auto& x) { return cast(x, DType::F32); }, [](double x) { return x; });
}

/// The values are PyTorch's.
void corners(GradientTrial& trial) {
    const auto check = [&](const std::string& name, const std::vector<double>& values,
                           const std::function<Value(const Value&)>& build, const std::vector<double>& results,
                           const std::vector<double>& slopes) {
        const Matrix given = trial.differentiate(build(trial.variable(name, {{3}, values})),
                                                 [=](const Point&) { return Matrix{1, std::ssize(results), results}; });
        trial.expectGradient(name, tabulate(1, 3, [&](auto, auto i) { return slopes[i] * given(0, i % given.width); }));
    };
    const std::vector<double> signs{-1, 0, 2};
    const Value zeros = trial.input({1, 3}, trial.type());
    check("relu", signs, [](auto& x) { return unary(x, Unary::Relu); }, {0, 0, 2}, {0, 0, 1});
    check("abs", signs, [](auto& x) { return unary(x, Unary::Abs); }, {1, 0, 2}, {-1, 0, 1});
    check("to zero", signs, [](auto& x) { return binary(x, Binary::Power, 0); }, {1, 1, 1}, {0, 0, 0});
    check("to zeros", signs, [&](auto& x) { return binary(x, Binary::Power, zeros); }, {1, 1, 1}, {0, 0, 0});
    check("of zero", {0, 1, 2}, [](auto& x) { return binary(0, Binary::Power, x); }, {1, 0, 0}, {0, 0, 0});
    check("of zeros", {0, 1, 2}, [&](auto& x) { return binary(zeros, Binary::Power, x); }, {1, 0, 0}, {0, 0, 0});
    check("ties", {2, 2, 2}, [](auto& x) { return reduce(x, Reduction::Max); }, {2}, {1 / 3.0, 1 / 3.0, 1 / 3.0});
    check("compared", signs, [](auto& x) { return x * binary(x, Binary::Greater, 0); }, {0, 0, 2}, {0, 0, 1});
    check("stopped", signs, [](auto& x) { return x * stopGradient(x); }, {1, 0, 4}, signs);
    check("truncated", signs, [](auto& x) { return x + cast(cast(x, DType::I32), x.type()); }, {-2, 0, 4}, {1, 1, 1});
}

/// A weight's gradient is summed in fp32, so it is as exact in 16 bits.
void weights(GradientTrial& trial) {
    const Value x = trial.variable("x", {3, 100, 24});
    trial.differentiate(x + parameter(trial, "bias", {24}), [](const Point& at) { return at["x"] + at["bias"]; });
    trial.differentiate(broadcast(parameter(trial, "token", {1, 5}), {90, 5}),
                        [](const Point& at) { return repeated(at.array("token"), {90, 5}).flat(); });
    trial.differentiate(batchedMatmul(x, parameter(trial, "matrix", {7, 24}), {.transposeB = true}),
                        [](const Point& at) { return product(at["x"], at["matrix"]); });
    for (const auto* name : {"bias", "token", "matrix"}) trial.expectRounded(name, Rounded::LongTruncatedSum);
}

void rearrangements(GradientTrial& trial) {
    const auto check = [&](const std::string& name, const std::function<Value(const Value&)>& build,
                           const std::function<Array(const Array&)>& exact) {
        trial.differentiate(build(trial.variable(name, {3, 1, 8, 5})),
                            [=](const Point& at) { return exact(at.array(name)).flat(); });
    };
    check("reshaped", [](auto& x) { return reshape(x, {120}); }, std::identity{});
    check(
        "turned", [](auto& x) { return transpose(x, {2, -1, 1, 0}); },
        [](auto& x) { return transposed(x, {2, 3, 1, 0}); });
    check("first", [](auto& x) { return slice(x, 0, 1, 2); }, [](auto& x) { return sliced(x, 0, 1, 2); });
    check("last", [](auto& x) { return slice(x, -1, 3, 1); }, [](auto& x) { return sliced(x, 3, 3, 1); });
    check("none", [](auto& x) { return slice(x, 2, 8, 0); }, [](auto& x) { return sliced(x, 2, 8, 0); });
    check(
        "repeated", [](auto& x) { return broadcast(x, {2, 3, 4, 8, 5}); },
        [](auto& x) { return repeated(x, {2, 3, 4, 8, 5}); });
    check(
        "joined", [](auto& x) { return concatenate({slice(x, 2, 1, 3), x}, 2); },
        [](auto& x) { return concatenated(sliced(x, 2, 1, 3), x, 2); });
}

void cutIntoPatches(GradientTrial& trial, std::int64_t height, std::int64_t width) {
    trial.differentiate(patches(trial.variable("x", {2, 3, height, width}), 2, 3), [=](const Point& at) {
        const auto element = [&](const Index& i) {
            return at.array("x")[{i[0], i[3], 2 * i[1] + i[4], 3 * i[2] + i[5]}];
        };
        return arrayOf({2, height / 2, width / 3, 3, 2, 3}, element).flat();
    });
}

void reductions(GradientTrial& trial, const Index& shape, const Axes& axes) {
    for (const Reduction reduction : {Reduction::Sum, Reduction::Mean, Reduction::Min, Reduction::Max}) {
        for (const bool wide : {false, true}) {
            const std::string name = "x" + std::to_string(trial.point().arrays.size());
            trial.differentiate(reduce(trial.variable(name, distinct(shape)), reduction, {axes, wide, wide}),
                                [=](const Point& at) { return reduced(at.array(name), reduction, axes).flat(); });
        }
    }
}

void selection(GradientTrial& trial) {
    trial.differentiate(topK(trial.variable("x", distinct({7, 19})), 4).values, [](const Point& at) {
        const Array indices = rankedIndices(at.array("x"), 4);
        return arrayOf({7, 4}, [&](auto& i) { return at.array("x")[{i[0], std::lround(indices[i])}]; }).flat();
    });
}

Array turnedIf(bool turns, const Array& x) {
    Axes order(x.shape.size());
    std::iota(order.begin(), order.end(), 0);
    if (turns) std::swap(order.end()[-2], order.back());
    return transposed(x, order);
}

void batchedProducts(GradientTrial& trial, const Index& first, const Index& second, const Index& batch) {
    for (int i = 0; i < 4; ++i) {
        const BatchedMatmulOptions options{i % 2 == 1, i / 2 == 1, i == 3};
        const auto operand = [&](const std::string& name, const Index& shape, bool turns) {
            return trial.variable(name, turnedIf(turns, {shape, trial.random(1, countOf(shape)).values}));
        };
        const std::string a = "a" + std::to_string(i);
        const std::string b = "b" + std::to_string(i);
        const Value left = operand(a, first, options.transposeA);
        const Value right = operand(b, second, options.transposeB);
        trial.differentiate(batchedMatmul(left, right, options), [=](const Point& at) {
            return products(turnedIf(options.transposeA, at.array(a)), turnedIf(options.transposeB, at.array(b)), batch)
                .flat();
        });
    }
}

void probabilitiesOf(GradientTrial& trial, std::int64_t width) {
    Matrix mask{1, width};
    mask(0, 1) = -std::numeric_limits<double>::infinity();
    trial.differentiate(softmax(trial.variable("x", {3, width}, 0.5) + trial.input(mask, trial.type())),
                        [=](const Point& at) { return probabilities(at["x"] + mask); });

    const std::vector<std::int32_t> ids{0, -1, static_cast<int>(width) - 1, static_cast<int>(width)};
    trial.differentiate(logProbability(trial.variable("logits", {4, width}), trial.indices(ids)), [=](const Point& at) {
        const Matrix all = probabilities(at["logits"]);
        return tabulate(4, 1, [&](auto row, auto) { return row % 2 == 0 ? std::log(all(row, ids[row])) : 0; });
    });
}

double pooled(const Matrix& x, std::int64_t column, int start, int first, int last, Pooling pooling) {
    if (first >= last) return 0;
    double sum = 0;
    double largest = x(first, column);
    double weighted = 0;
    double total = 0;
    for (int row = first; row < last; ++row) {
        sum += x(row, column);
        largest = std::max(largest, x(row, column));
        weighted += (row - start + 1) * x(row, column);
        total += row - start + 1;
    }
    switch (pooling) {
        case Pooling::First: return x(first, column);
        case Pooling::Last: return x(last - 1, column);
        case Pooling::Max: return largest;
        case Pooling::Mean: return sum / (last - first);
        case Pooling::RootMean: return sum / std::sqrt(last - first);
        default: return weighted / total;
    }
}

/// One sequence is empty, one is skipped whole, and the first and the last row belong to none.
void pooling(GradientTrial& trial, std::int64_t width, PoolOptions options, bool skips) {
    const std::vector<std::int32_t> offsets{1, 21, 21, 22, 25};
    const std::vector<std::int32_t> skipped = skips ? std::vector{2, 0, 1, 1} : std::vector(4, 0);
    if (skips) options.skipped = trial.indices(skipped);
    const auto exact = [=](const Point& at) {
        const Matrix x = at["x"];
        Matrix y = tabulate(4, std::ssize(options.poolings) * width, [&](auto s, auto i) {
            return pooled(x, i % width, offsets[s], offsets[s] + skipped[s], offsets[s + 1],
                          options.poolings[i / width]);
        });
        const auto perElement = 1 / std::sqrt(static_cast<double>(y.width));
        if (!options.unitLength) return y;
        return mapped({{y.rows * y.width}, normalized(y, NormKind::Rms, 1e-30).values},
                      [=](double value) { return value * perElement; });
    };
    trial.differentiate(pool(trial.variable("x", distinct({26, width})), trial.indices(offsets), options), exact,
                        Rounded::Repeatedly);
}

std::vector<GradientCase> cases() {
    std::vector<GradientCase> all{{"numbers", numbers},
                                  {"corners", corners},
                                  {"weights", weights},
                                  {"rearrangements", rearrangements},
                                  {"topK", selection}};
    const auto addCase = [&](const std::string& name, auto build, const auto&... sizes) {
        all.push_back({name, [=](GradientTrial& trial) { build(trial, sizes...); }});
    };
    for (const int count : {19, 264}) addCase("unary " + std::to_string(count), unaryFunctions, count);
    addCase("binary alike", binaryFunctions, Index{3, 8}, Index{3, 8}, Index{3, 8});
    addCase("binary row", binaryFunctions, Index{2, 3, 16}, Index{16}, Index{2, 3, 16});
    addCase("binary both", binaryFunctions, Index{9, 1, 2}, Index{7, 1}, Index{9, 7, 2});
    addCase("whole patches", cutIntoPatches, 4, 6);
    addCase("patches with edges", cutIntoPatches, 5, 7);
    addCase("reduce rows", reductions, Index{5, 8}, Axes{1});
    addCase("reduce apart", reductions, Index{3, 4, 1, 5}, Axes{3, 0});

    addCase("products of heads", batchedProducts, Index{2, 3, 8}, Index{2, 8, 5}, Index{2});
    addCase("products with one second", batchedProducts, Index{3, 2, 4}, Index{4, 5}, Index{3});
    addCase("products with one first", batchedProducts, Index{1, 3, 4}, Index{2, 4, 3}, Index{2});
    addCase("products that broadcast", batchedProducts, Index{2, 1, 2, 3}, Index{3, 3, 2}, Index{2, 3});
    addCase("products of no rows", batchedProducts, Index{2, 0, 3}, Index{3, 2}, Index{2});
    for (const int width : {13, 264, 4099}) addCase("probabilities " + std::to_string(width), probabilitiesOf, width);

    using enum Pooling;
    const std::vector every{First, Max, Mean, RootMean, WeightedMean, Last};
    addCase("mean pooling", pooling, 8, PoolOptions{}, false);
    addCase("every pooling", pooling, 9, PoolOptions{every, false, true}, true);
    addCase("wide pooling", pooling, 72, PoolOptions{{Max, Last}}, false);
    addCase("pooling to unit length", pooling, 8, PoolOptions{{Mean, Max}, true}, true);
    return all;
}

}  // namespace

TEMPLATE_TEST_CASE("General operations' gradients match float64", "[operations][training]", Cpu, Cuda) {
    runGradientCases(*contextOn(TestType::id), cases());
}

TEST_CASE("Small gradients of general operations", "[.small]") {
    runSmallGradientCases(cases(), {"unary 264", "topK", "probabilities 264", "every pooling", "patches with edges"});
}
