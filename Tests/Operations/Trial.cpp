module;

#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "Devices/Cuda/CudaQueue.h"
#include "Operations/Reference.h"

module Keel.Test.Trial;

namespace keel::test {
namespace {

using reference::Matrix;

/// The largest relative error of one rounding. For fp32 it stands for the error of a long sum.
double roundoff(DType type) {
    return type == DType::F32 ? 0x1p-19 : type == DType::F16 ? 0x1p-11 : 0x1p-8;
}

double roundoffBetween(DType type, Rounded rounded) {
    return std::array{roundoff(DType::F32), roundoff(type), 0x1p-5, 0x1p-17}[static_cast<int>(rounded)];
}

}  // namespace

Trial::Trial(IExecutionContext& context, DType type, Purpose purpose, PolicyByName policy)
    : context_(context), type_(type), graph_(context.getSpec(), std::move(policy), purpose) {}

Matrix Trial::random(std::int64_t rows, std::int64_t width, double deviation, double mean) {
    std::mt19937_64 bits{++seed_};
    std::normal_distribution normal{mean, deviation};
    Matrix matrix{rows, width};
    for (double& value : matrix.values) value = normal(bits);
    matrix.values = decode(type_, encode(type_, matrix.values));
    return matrix;
}

Value Trial::input(const Matrix& values, DType type) {
    return addInput(type, {values.rows, values.width}, encode(type, values.values));
}

Operand Trial::input(std::int64_t rows, std::int64_t width, double deviation, double mean) {
    const Matrix values = random(rows, width, deviation, mean);
    return {input(values, type_), values};
}

Value Trial::indices(const std::vector<std::int32_t>& values, const TensorShape& shape) {
    const auto bytes = std::as_bytes(std::span{values});
    return addInput(DType::I32, shape, {bytes.begin(), bytes.end()});
}

Value Trial::indices(const std::vector<std::int32_t>& values) {
    return indices(values, {std::ssize(values)});
}

Matrix Trial::matrix(const std::string& name, std::int64_t rows, std::int64_t width, double deviation) {
    Matrix values = random(rows, width, deviation);
    weights_.add(name, type_, {rows, width}, values.values);
    return values;
}

Matrix Trial::vector(const std::string& name, std::int64_t width, double mean) {
    Matrix values = random(1, width, 0.3, mean);
    weights_.add(name, type_, {width}, values.values);
    return values;
}

Matrix Trial::quantized(const std::string& name, std::int64_t rows, std::int64_t width, Quantization format) {
    matrix(name, rows, width, 1 / std::sqrt(static_cast<double>(width)));
    Graph alone{target()};
    alone.weight(name, type_, {rows, width}, {.quantization = format});
    const Network network{context_, Plan{alone}, weights_};
    std::vector<std::byte> unpacked(rows * width * sizeof(float));
    network.storedWeights()->read(name, 0, unpacked);
    return {rows, width, decode(DType::F32, unpacked)};
}

void Trial::poison(const std::string& state) {
    poisoned_.push_back(state);
}

void Trial::expect(const Value& result, Matrix exact, Rounded rounded) {
    const std::string name = "result " + std::to_string(expected_.size());
    keep(name, result);
    expected_[name] = {std::move(exact), rounded};
}

Value Trial::addInput(DType type, const TensorShape& shape, std::vector<std::byte> bytes, std::string name) {
    if (name.empty()) name = "input " + std::to_string(inputs_.size());
    inputs_[name] = std::move(bytes);
    return graph_.input(name, type, shape);
}

void Trial::keep(const std::string& name, const Value& result) {
    graph_.output(name, result);
    types_[name] = result.type();
}

Trial::Results Trial::runAndCheck() {
    REQUIRE_FALSE(types_.empty());
    Results guarded = runWith(Placement::Guarded, false, 1);
    for (const auto& [name, expectation] : expected_) {
        INFO(name);
        compare(guarded.at(name), expectation.exact, types_.at(name), expectation.rounded);
    }
    CHECK((runWith(Placement::Packed, true, 2) == guarded));
    return guarded;
}

double Trial::toleranceOf(DType type, Rounded rounded) const {
    return roundoff(type) + roundoffBetween(type_, rounded);
}

// Bounds every element and the mean as well: a mean hides one bad edge, and a loose bound hides a small bias. An
// element may meet four roundings of size `between` before its last, as well as those of its inputs.
void Trial::compare(const std::vector<double>& found, const Matrix& exact, DType type, Rounded rounded,
                    std::optional<double> scale) const {
    REQUIRE(found.size() == exact.values.size());
    if (found.empty()) return;
    const double between = roundoffBetween(type_, rounded);
    const double size = std::max(scale.value_or(0), reference::rootMeanSquare(exact.values));
    const double smallest = type == DType::F16 ? 0x1p-25 : 0;
    std::vector<double> errors(found.size());
    for (std::size_t i = 0; i < found.size(); ++i) {
        const double wanted = exact.values[i];
        errors[i] = std::abs(found[i] - wanted);
        if (!(errors[i] <= (roundoff(type) + 4 * between) * std::abs(wanted) + 8 * between * size + smallest)) {
            FAIL("row " << i / exact.width << ", column " << i % exact.width << ": " << found[i] << ", not " << wanted);
        }
    }
    CHECK(reference::rootMeanSquare(errors) <= toleranceOf(type, rounded) * size + smallest);
}

Trial::Results Trial::runWith(Placement placement, bool replay, int runs) {
    Network network{context_, Plan{graph_, placement}, weights_, {.replay = replay}};
    for (const auto& [name, bytes] : inputs_) network.write(name, bytes);
    for (const std::string& name : poisoned_)
        context_.fillBytes(network.view(name).data, 0xff, network.view(name).bytes());
    for (int run = 0; run < runs; ++run) network.run();
    Results results;
    for (const auto& [name, type] : types_) results[name] = download(context_, network.view(name));
    return results;
}

void runCases(IExecutionContext& context, const std::vector<Case>& cases) {
    for (const auto& [name, build, takesFp32] : cases) {
        for (const DType type : {DType::F32, DType::BF16, DType::F16}) {
            if (type == DType::F32 && !takesFp32) continue;
            DYNAMIC_SECTION(name << " " << toString(type)) {
                Trial trial{context, type};
                build(trial);
                trial.run();
            }
        }
    }
}

std::unique_ptr<IExecutionContext> contextForSmallCases() {
    auto context = contextOn(Cuda::id);
#if KEEL_HAS_CUDA
    const bool beforeHopper = GENERATE(false, true);
    CAPTURE(beforeHopper);
    if (beforeHopper) detail::queueOf(*context).overlapsKernels = false;
#endif
    return context;
}

void runSmallCases(const std::vector<Case>& cases, const std::vector<std::string>& names) {
    const auto context = contextForSmallCases();
    for (const std::string& name : names) {
        INFO(name);
        const auto found = std::ranges::find(cases, name, &Case::name);
        REQUIRE(found != cases.end());
        Trial trial{*context, DType::BF16};
        found->build(trial);
        trial.run();
    }
}

}  // namespace keel::test
