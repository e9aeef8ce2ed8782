module;

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "Operations/Arrays.h"

module Keel.Test.GradientTrial;

namespace keel::test {
namespace {

using reference::Array;
using reference::Matrix;

/// Each slope costs two runs of the references.
constexpr std::size_t mostProbedWhole = 256;
constexpr std::size_t probedElements = 16;
constexpr int probedDirections = 3;

Array shaped(const TensorShape& shape, std::vector<double> values) {
    return {{shape.extents().begin(), shape.extents().end()}, std::move(values)};
}

double dot(const std::vector<double>& a, const std::vector<double>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

std::vector<std::size_t> placesToProbe(std::size_t count) {
    std::vector<std::size_t> all(count);
    std::iota(all.begin(), all.end(), 0);
    if (count <= mostProbedWhole) return all;
    std::vector<std::size_t> some{0, count - 1};
    std::mt19937_64 bits{count};
    while (some.size() < probedElements) some.push_back(bits() % count);
    return some;
}

void runCase(IExecutionContext& context, const GradientCase& which, DType type) {
    GradientTrial trial{context, type, which.policy};
    which.build(trial);
    trial.run();
}

}  // namespace

Matrix Point::operator[](const std::string& name) const {
    const auto& [shape, values] = array(name);
    if (shape.empty()) return {1, 1, values};
    return {reference::countOf({shape.begin(), shape.end() - 1}), shape.back(), values};
}

GradientTrial::GradientTrial(IExecutionContext& context, DType type, PolicyByName policy)
    : Trial(context, type, Purpose::Training, std::move(policy)) {}

Value GradientTrial::variable(const std::string& name, const TensorShape& shape, double deviation, double mean) {
    return variable(name, shaped(shape, random(1, shape.elements(), deviation, mean).values));
}

Value GradientTrial::variable(const std::string& name, const Array& values) {
    const std::vector<std::byte> bytes = encode(type(), values.values);
    REQUIRE(point_.arrays.emplace(name, Array{values.shape, decode(type(), bytes)}).second);
    Value value = addInput(type(), TensorShape{values.shape}, bytes, name);
    graph().requireGradient(value);
    variables_.emplace(name, value);
    return value;
}

void GradientTrial::weight(const std::string& name, const TensorShape& shape, double deviation, double mean) {
    const Matrix values = random(1, shape.elements(), deviation, mean);
    REQUIRE(point_.arrays.emplace(name, shaped(shape, values.values)).second);
    weights().add(name, type(), shape, values.values);
}

void GradientTrial::seedDropout(std::int64_t seed) {
    const auto bytes = std::as_bytes(std::span{&seed, 1});
    addInput(DType::I64, {1}, {bytes.begin(), bytes.end()}, std::string{dropoutSeedName});
}

Matrix GradientTrial::differentiate(const Value& result, Forward forward, Rounded rounded) {
    Matrix exact = forward(point_);
    Matrix upstream = random(exact.rows, exact.width);
    expect(result, std::move(exact), rounded);
    results_.push_back({result, std::move(forward), upstream});
    return upstream;
}

void GradientTrial::differentiateLoss(const Value& loss, Forward forward, Rounded rounded) {
    REQUIRE(results_.empty());
    differentiate(loss, std::move(forward), rounded);
    results_.back().upstream.values = {1};
    loss_ = loss;
}

void GradientTrial::expectGradient(const std::string& name, Matrix exact) {
    REQUIRE(point_.arrays.contains(name));
    exact_[name] = std::move(exact);
}

void GradientTrial::expectRounded(const std::string& name, Rounded rounded) {
    REQUIRE(point_.arrays.contains(name));
    rounded_[name] = rounded;
}

void GradientTrial::expectCancelling(const std::string& name, const std::string& variable, SizeOfTerms sizeOfTerms) {
    REQUIRE((point_.arrays.contains(name) && variables_.contains(variable)));
    cancelling_[name] = {variable, std::move(sizeOfTerms)};
}

void GradientTrial::run(const GradientOptions& options) {
    const std::vector<TrainableWeight> parameters = graph().parameters();
    std::vector<std::string> names;
    std::vector<Value> by;
    for (const auto& [name, value] : variables_) {
        names.push_back(name);
        by.push_back(value);
    }
    for (const TrainableWeight& parameter : parameters) {
        names.push_back(parameter.name);
        by.push_back(parameter.value);
    }
    const std::vector<Value> found = gradients(loss_ ? *loss_ : addLoss(), by, options);
    for (std::size_t i = 0; i < by.size(); ++i) {
        REQUIRE(found[i].type() == (i < variables_.size() ? type() : DType::F32));
        REQUIRE(found[i].shape() == by[i].shape());
        keep("gradient of " + names[i], found[i]);
    }

    const Results results = runAndCheck();
    for (auto& [name, sum] : cancelling_) sum.size = sum.sizeOfTerms(results.at("gradient of " + sum.variable));
    for (const auto& [name, value] : variables_) check(name, results.at("gradient of " + name), type());
    for (const TrainableWeight& parameter : parameters)
        checkParts(parameter, results.at("gradient of " + parameter.name));
}

// A node whose rule hands each result its gradient, so that a case depends on no rule but its own.
Value GradientTrial::addLoss() {
    std::vector<std::pair<Value, Value>> given;
    given.reserve(results_.size());
    for (const auto& [value, forward, upstream] : results_) {
        given.emplace_back(value, addInput(value.type(), value.shape(), encode(value.type(), upstream.values)));
    }
    const auto readAll = [&](NodeSetup& node) -> Launch {
        for (const Result& result : results_) node.read(result.value);
        node.output(DType::F32, {});
        return [](const LaunchContext&) {};
    };
    Value loss = graph().add("loss", readAll).front();
    graph().defineGradient(loss, [given](Backward& pass) {
        for (const auto& [result, upstream] : given) pass.add(result, upstream);
    });
    return loss;
}

double GradientTrial::slopeAlong(const std::string& name, const std::vector<double>& direction) {
    constexpr double step = 0x1p-22;
    std::vector<double>& values = point_.arrays.at(name).values;
    const std::vector<double> centre = values;
    const auto resultAt = [&](const Result& result, double distance) {
        for (std::size_t i = 0; i < values.size(); ++i) values[i] = centre[i] + distance * direction[i];
        return result.forward(point_).values;
    };
    double rise = 0;
    for (const Result& result : results_) {
        const std::vector<double> above = resultAt(result, step);
        const std::vector<double> below = resultAt(result, -step);
        for (std::size_t i = 0; i < above.size(); ++i) rise += result.upstream.values[i] * (above[i] - below[i]);
    }
    values = centre;
    return rise / (2 * step);
}

void GradientTrial::check(const std::string& name, const std::vector<double>& found, DType type) {
    INFO("the gradient of " << name);
    REQUIRE(found.size() == point_.array(name).values.size());
    const Rounded rounded = rounded_.contains(name) ? rounded_.at(name) : Rounded::Repeatedly;
    // Differences have errors of their own, which show where a gradient is zero.
    constexpr double smallestScale = 1e-3;
    const double size = cancelling_.contains(name) ? cancelling_.at(name).size : reference::rootMeanSquare(found);
    const double scale = slack_ * std::max(size, smallestScale);
    REQUIRE(std::isfinite(scale));
    if (exact_.contains(name)) return compare(found, exact_.at(name), type, rounded, scale);

    const std::vector<std::size_t> places = placesToProbe(found.size());
    std::vector<double> probed;
    Matrix slopes{1, std::ssize(places)};
    std::vector<double> direction(found.size());
    for (const std::size_t place : places) {
        direction[place] = 1;
        slopes.values[probed.size()] = slopeAlong(name, direction);
        direction[place] = 0;
        probed.push_back(found[place]);
    }
    // A few elements' mean error is less steady than that of all.
    const bool isWhole = places.size() == found.size();
    compare(probed, slopes, type, rounded, isWhole ? scale : 2 * scale);

    // Along a normal direction, the error's deviation is the length of the gradient's error.
    const double longestError = toleranceOf(type, rounded) * scale * std::sqrt(static_cast<double>(found.size()));
    for (int i = 0; !isWhole && i < probedDirections; ++i) {
        direction = random(1, std::ssize(found)).values;
        CHECK(std::abs(dot(found, direction) - slopeAlong(name, direction)) <= 4 * longestError);
    }
}

void GradientTrial::checkParts(const TrainableWeight& parameter, const std::vector<double>& found) {
    const std::int64_t width = std::ssize(found) / parameter.value.shape()[0];
    auto first = found.begin();
    for (const WeightOptions::Part& part : parameter.stored.parts) {
        const Matrix rows{part.rows, width, {first, first + part.rows * width}};
        first += part.rows * width;
        check(part.name, parameter.stored.transposed ? reference::transpose(rows).values : rows.values, DType::F32);
    }
}

void runGradientCases(IExecutionContext& context, const std::vector<GradientCase>& cases) {
    for (const GradientCase& each : cases) {
        for (const DType type : {DType::F32, DType::BF16, DType::F16}) {
            if (type == DType::F32 && !each.takesFp32) continue;
            DYNAMIC_SECTION(each.name << " " << toString(type)) {
                runCase(context, each, type);
            }
        }
    }
}

void runSmallGradientCases(const std::vector<GradientCase>& cases, const std::vector<std::string>& names) {
    const auto context = contextForSmallCases();
    for (const std::string& name : names) {
        INFO(name);
        const auto found = std::ranges::find(cases, name, &GradientCase::name);
        REQUIRE(found != cases.end());
        runCase(*context, *found, DType::BF16);
    }
}

}  // namespace keel::test
