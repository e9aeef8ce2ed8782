#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Pipeline/Arithmetic/Indices.h"
#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

using Values = std::vector<double>;

HostBatch evaluate(DeviceId device, const std::string& expression, const std::vector<HostBatch>& inputs,
                   OperatorArguments constants = {}) {
    constants["expression_desc"] = expression;
    return runOperator(device, "ArithmeticGenericOp", inputs, std::move(constants)).front();
}

HostBatch row(DType type, const Values& values, std::string layout = {}) {
    return HostBatch::of(type, {TensorShape{std::ssize(values)}}, values, std::move(layout));
}

/// For numbers that a double cannot hold.
HostBatch wideRow(DType type, const std::vector<std::int64_t>& bits) {
    const auto bytes = std::as_bytes(std::span{bits});
    return {type, {TensorShape{std::ssize(bits)}}, {}, {bytes.begin(), bytes.end()}};
}

HostBatch noise(DType type, const TensorListShape& shape) {
    std::minstd_rand random(shape.elements());
    Values values(shape.elements());
    for (double& value : values) value = static_cast<double>(random() % 100);
    return HostBatch::of(type, shape, values);
}

/// Checks max(a, b), which is exact in any type.
void checkBroadcast(DeviceId device, const HostBatch& a, const HostBatch& b, const TensorListShape& shape) {
    const Values allOfA = a.values();
    const Values allOfB = b.values();
    const double* ofA = allOfA.data();
    const double* ofB = allOfB.data();
    Values wanted;
    for (std::size_t sample = 0; sample < shape.size(); ++sample) {
        for (std::int64_t i = 0, count = shape[sample].elements(); i < count; ++i) {
            wanted.push_back(std::max(ofA[broadcastIndex(a.shape[sample], shape[sample], i)],
                                      ofB[broadcastIndex(b.shape[sample], shape[sample], i)]));
        }
        ofA += a.shape[sample].elements();
        ofB += b.shape[sample].elements();
    }
    const HostBatch found = evaluate(device, "max(&0 &1)", {a, b});
    CHECK(found.shape == shape);
    CHECK((found.values() == wanted));
}

}  // namespace

TEMPLATE_TEST_CASE("Operands broadcast along any axes of a ragged batch", "[pipeline][arithmetic]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const auto [first, second] = GENERATE(std::pair{DType::U8, DType::F32}, std::pair{DType::U8, DType::U8},
                                          std::pair{DType::I16, DType::I32}, std::pair{DType::F16, DType::F64});
    const TensorListShape whole{{3, 5, 7}, {0, 4, 3}, {37, 301, 3}, {3, 97, 71}, {1, 1, 1}, {9, 2, 501}};
    for (unsigned lacking = 0; lacking < 8; ++lacking) {
        CAPTURE(toString(first), toString(second), lacking);
        std::vector<TensorShape> shapes;
        for (const TensorShape& shape : whole) {
            const auto extent = [&](int axis) { return (lacking >> axis & 1) != 0 ? 1 : shape[axis]; };
            shapes.push_back({extent(0), extent(1), extent(2)});
        }
        shapes.front() = {1, 1, 1};  // The samples after it are then aligned unlike the output's.
        checkBroadcast(TestType::id, noise(first, whole), noise(second, shapes), whole);
    }
}

TEMPLATE_TEST_CASE("Both operands broadcast, whatever their ranks", "[pipeline][arithmetic]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    checkBroadcast(TestType::id, noise(DType::I8, {{2, 1, 3, 1, 5, 1, 4, 1}}),
                   noise(DType::F32, {{3, 1, 2, 1, 4, 1, 3}}), {{2, 3, 3, 2, 5, 4, 4, 3}});
    const auto scalars = TensorListShape::uniform(70'000, {});
    checkBroadcast(TestType::id, noise(DType::I32, scalars), noise(DType::Bool, scalars), scalars);
    const TensorListShape empty{{0, 3}};
    checkBroadcast(TestType::id, noise(DType::U8, empty), noise(DType::U8, {{1, 1}}), empty);
}

TEMPLATE_TEST_CASE("Integer division never traps", "[pipeline][arithmetic]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    for (const auto& [type, smallest] : {std::pair{DType::I8, -0x1p7}, {DType::I32, -0x1p31}, {DType::I64, -0x1p63}}) {
        const std::vector inputs{row(type, {smallest, 5, -7, 7}), row(type, {-1, 0, 2, -1})};
        CHECK(evaluate(TestType::id, "div(&0 &1)", inputs) == row(type, {smallest, 0, -3, -7}));
        CHECK(evaluate(TestType::id, "mod(&0 &1)", inputs) == row(type, {0, 0, -1, 0}));
    }
}

TEMPLATE_TEST_CASE("Integers of 64 bits stay exact", "[pipeline][arithmetic]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    constexpr std::int64_t odd = (std::int64_t{1} << 61) + 1;
    CHECK(evaluate(TestType::id, "add(&0 $0:int64)", {wideRow(DType::I64, {odd, 2})}, {{"integer_constants", odd}}) ==
          wideRow(DType::I64, {2 * odd, odd + 2}));

    const std::vector inputs{wideRow(DType::I64, {-1, odd, odd, 0}), wideRow(DType::U64, {-1, odd, odd - 1, -5})};
    CHECK(evaluate(TestType::id, "eq(&0 &1)", inputs).values() == Values{0, 1, 0, 0});
    CHECK(evaluate(TestType::id, "lt(&0 &1)", inputs).values() == Values{1, 0, 0, 1});
    CHECK(evaluate(TestType::id, "lt(&1 &0)", inputs).values() == Values{0, 0, 1, 0});
}

TEMPLATE_TEST_CASE("Negative integers meet floats and unsigned integers by value", "[pipeline][arithmetic]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const HostBatch integers = row(DType::I32, {-7, -7, -7});
    CHECK(evaluate(TestType::id, "leq(&0 &1)", {integers, row(DType::F32, {-8, -7, NAN})}).values() == Values{0, 1, 0});
    CHECK(evaluate(TestType::id, "mod(&0 &1)", {integers, row(DType::U32, {2, 4, 9})}) ==
          row(DType::I64, {-1, -3, -7}));
}

TEMPLATE_TEST_CASE("Halves are computed in fp32 and rounded once", "[pipeline][arithmetic]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const HostBatch halves = row(DType::F16, {0.5, 2048, 65504});
    CHECK(evaluate(TestType::id, "add(&0 &1)", {halves, row(DType::U8, {1, 1, 200})}) ==
          row(DType::F16, {1.5, 2050, INFINITY}));
    CHECK(evaluate(TestType::id, "sub(&0 &1)", {halves, row(DType::BF16, {1, 1, 1})}) ==
          row(DType::F32, {-0.5, 2047, 65503}));
    CHECK(evaluate(TestType::id, "mul(&0 $0:float16)", {row(DType::F32, {1})}, {{"real_constants", 0.1}}) ==
          row(DType::F32, {0x1.998p-4}));
}

TEST_CASE("A malformed expression is refused at creation", "[pipeline][arithmetic]") {
    const std::map<std::string, std::string> problems{{"", "expected a name at character 0"},
                                                      {"&0", "expected a name"},
                                                      {"erf(&0)", "there is no function 'erf'"},
                                                      {"abs &0", "expected '('"},
                                                      {"abs(&0", "or ')' at character 6"},
                                                      {"abs(&0))", "expected the end"},
                                                      {"abs(abs(&0))", "expected an input such as &0"},
                                                      {"add(&0)", "the number of operands is 1; expected 2"},
                                                      {"abs(&1)", "index 1 is past the inputs"},
                                                      {"abs(&-1)", "expected an index"},
                                                      {"abs(&99999999999999999999)", "expected an index"},
                                                      {"add(&0 $0)", "expected ':'"},
                                                      {"add(&0 $0:int7)", "there is no type 'int7'"},
                                                      {"add(&0 $1:int32)", "index 1 is past integer_constants"},
                                                      {"add(&0 $0:float32)", "index 0 is past real_constants"}};
    for (const auto& [expression, problem] : problems) {
        CHECK_REFUSED(evaluate(Cpu::id, expression, {row(DType::U8, {1})}, {{"integer_constants", 1}}),
                      std::invalid_argument, problem);
    }
}

TEST_CASE("Operands that do not suit each other or the function fail their batch", "[pipeline][arithmetic]") {
    CHECK_REFUSED(evaluate(Cpu::id, "add(&0 &1)", {noise(DType::U8, {{2}, {3}}), noise(DType::U8, {{2}, {4}})}),
                  BatchError, "sample 1: the shapes [3] and [4] do not broadcast");
    CHECK_REFUSED(evaluate(Cpu::id, "add(&0 &1)", {row(DType::U8, {1}, "W"), row(DType::U8, {1}, "C")}), BatchError,
                  "the layouts are W and C");
    CHECK_REFUSED(evaluate(Cpu::id, "add(&0 &0)", {row(DType::Bool, {1})}), BatchError, "found only bool");
    CHECK_REFUSED(evaluate(Cpu::id, "bitor(&0 &0)", {row(DType::F32, {1})}), BatchError, "found fp32");
}
