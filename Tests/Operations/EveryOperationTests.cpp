// One record for each operation, and the checks that need no more than that. Other files check their arithmetic.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

using Size = std::int64_t;

/// Inputs repeat after this many rows, which are a sequence. So a result of any length is that of one, repeated.
constexpr int period = 16;

ParameterPolicy policyOf(std::string_view name) {
    return {.frozen = name.starts_with("frozen")};
}

/// Declares a graph's inputs, and keeps their bytes.
class Inputs {
public:
    Inputs(const DeviceSpec& target, DType type, int rows, Purpose purpose)
        : graph{target, policyOf, purpose}, type(type), rows(rows) {}

    Value values(const TensorShape& shape) {
        std::vector<double> first(std::min<Size>(shape[0], period) * shape.elements() / std::max<Size>(shape[0], 1));
        for (std::size_t i = 0; i < first.size(); ++i) first[i] = std::sin(static_cast<double>(i * i + bytes.size()));
        variables.push_back(repeating(type, shape, encode(type, first)));
        if (graph.purpose() == Purpose::Training) graph.requireGradient(variables.back());
        return variables.back();
    }
    Value x(Size width = 8) { return values({rows, width}); }
    Value table() { return values({period, 8}); }

    Value integers(const TensorShape& shape, const std::function<int(int)>& element) {
        std::vector<std::int32_t> all(shape.elements());
        for (int i = 0; i < std::ssize(all); ++i) all[i] = element(i);
        return repeating(DType::I32, shape, std::as_bytes(std::span{all}));
    }
    Value ids() {
        return integers({rows}, [](int row) { return row % period * 5 % 8; });
    }
    Value positions() {
        return integers({rows}, [](int row) { return row % period; });
    }
    Value offsets(int length = period) {
        return integers({std::max(rows / length, 1) + 1}, [&](int s) { return std::min(s * length, rows); });
    }

    Value settings() {
        const Sampling each{.temperature = 1, .topK = 5, .topP = 0.8F, .repetitionPenalty = 2};
        return repeating(DType::U8, {rows, sizeof each}, std::as_bytes(std::span{&each, 1}));
    }

    Graph graph;
    DType type;
    int rows;
    std::map<std::string, std::vector<std::byte>> bytes;
    std::vector<Value> variables;

private:
    Value repeating(DType as, const TensorShape& shape, std::span<const std::byte> first) {
        const std::string name = std::to_string(bytes.size());
        std::vector<std::byte>& all = bytes[name];
        while (all.size() < shape.elements() * sizeOf(as)) all.insert(all.end(), first.begin(), first.end());
        return graph.input(name, as, shape);
    }
};

struct Record {
    std::string name;  ///< Its first word is the operation's.
    std::function<Value(Inputs&)> build;
    bool takesFp32 = true;
};

Value prefill(Inputs& in, int headSize) {
    const int count = std::max(in.rows / period, 1);
    const Sequences sequences{in.positions(), in.offsets(), in.integers({count, 1}, std::identity{}), count};
    return attention(in.x(Size{3} * headSize), "y", sequences, {1, 1, headSize, {}, Rotary{}});
}

/// Only the last row of each period is live, which keeps the cache small.
Value decode(Inputs& in, int headSize) {
    const Sequences sequences{in.integers({in.rows}, [](int row) { return row % period - (period - 1); }), std::nullopt,
                              in.integers({in.rows, 1}, [](int row) { return row / period; }), in.rows / period + 1};
    return attention(in.x(Size{3} * headSize), "y", sequences, {1, 1, headSize, {}, Rotary{}});
}

Value deltaRule(Inputs& in, int size, bool keepsStates) {
    const Value qkvz = in.x(Size{4} * size);
    const Value rates = in.x(2);
    if (!keepsStates) return gatedDeltaNet(qkvz, rates, "y", in.offsets(), {1, 1, size, size});
    const Value none = in.integers({in.rows}, [](int) { return -1; });
    return gatedDeltaNet(qkvz, rates, "y", {in.positions(), std::nullopt, none, none, 1}, {1, 1, size, size});
}

Value mixed(Inputs& in) {
    return mixtureOfExperts(in.x(16), cast(in.x(5), DType::F32), "frozen", {.chosen = 2, .width = 8});
}

Value advanced(Inputs& in) {
    const Value tokens = in.positions();
    const Value positions = in.integers({in.rows}, [](int row) { return row % period - 3; });
    advance(in.ids(), tokens, positions);
    return add(pickRows(in.table(), tokens), pickRows(in.table(), positions));
}

Value differentiated(Inputs& in) {
    const Value x = in.x();
    in.graph.requireGradient(x);
    const Value branches = concatenate({normalize(x, {"norm", NormKind::Layer}), softmax(x), topK(x, 4).values}, 1);
    const Value y = pool(gate(branches, Activation::Silu), in.offsets(1), {{Pooling::Max}});
    return gradients(y, {x}, {.upstream = y}).front();
}

/// The rows repeat, so a mean over any number of periods is the same.
Value forEachRow(const Inputs& in, const Value& loss) {
    return broadcast(loss, {in.rows, 1});
}

std::vector<Record> records(DeviceType device) {
    std::vector<Record> all{
        {"activate", [](Inputs& in) { return activate(in.x(), Activation::Gelu); }},
        {"add", [](Inputs& in) { return add(in.x(), in.x()); }},
        {"addAndNormalize", [](Inputs& in) { return addAndNormalize(in.x(), in.x(), {"norm"}).normalized; }},
        {"advance", advanced},
        {"embedding", [](Inputs& in) { return embedding(in.ids(), "table", {8, 8, in.type}); }},
        {"gate", [](Inputs& in) { return gate(in.x(16), Activation::Silu); }},
        {"gatedDeltaNet", [](Inputs& in) { return deltaRule(in, 8, false); }},
        {"gatedDeltaNet 128", [](Inputs& in) { return deltaRule(in, 128, false); }, false},
        {"gatedDeltaNet decoding", [](Inputs& in) { return deltaRule(in, 8, true); }},
        {"matmul", [](Inputs& in) { return matmul(in.x(), in.graph.weight("matrix", in.type, {8, 8})); }},
        {"gatedLinear", [](Inputs& in) { return gatedLinear(in.x(), "gate", "up", {8, true, Activation::Silu}); }},
        {"joinedLinear", [](Inputs& in) { return joinedLinear(in.x(), "both", {{"left", 5}, {"right", 3}}); }},
        {"linear", [](Inputs& in) { return linear(in.x(), "layer", {8}); }},
        {"linear dense", [](Inputs& in) { return linear(in.x(64), "layer", {32, true, Activation::Gelu}); }},
        {"logProbability", [](Inputs& in) { return logProbability(in.x(), in.ids()); }},
        {"mixtureOfExperts", mixed},
        {"normalize", [](Inputs& in) { return normalize(in.x(), {"norm", NormKind::Layer}); }},
        {"normalizeAndAdd", [](Inputs& in) { return normalizeAndAdd(in.x(), {"norm"}, in.x()); }},
        {"patches", [](Inputs& in) { return patches(in.values({in.rows, 2, 2, 2}), 2, 2); }},
        {"penalizeRepeats",
         [](Inputs& in) {
             return penalizeRepeats(in.x(), in.settings(), in.graph.state("seen", DType::U8, {in.rows, 1}), in.ids());
         }},
        {"pickRows", [](Inputs& in) { return pickRows(in.table(), in.ids()); }},
        {"pool", [](Inputs& in) { return pool(in.x(), in.offsets(1), {.unitLength = true}); }},
        {"rotate", [](Inputs& in) { return rotate(in.x(), in.positions(), 8, {}); }},
        {"rotateQkv", [](Inputs& in) { return rotateQkv(in.x(32), in.positions(), {2, 1, 8, {}, Rotary{}}); }},
        {"sample", [](Inputs& in) { return pickRows(in.table(), sample(in.x(), in.settings(), in.positions())); }},
        {"softmax", [](Inputs& in) { return softmax(in.x()); }},

        {"binaryCrossEntropy",
         [](Inputs& in) { return forEachRow(in, binaryCrossEntropy(in.x(), unary(in.x(), Unary::Abs))); }},
        {"crossEntropy", [](Inputs& in) { return forEachRow(in, crossEntropy(in.x(), in.ids())); }},
        {"dropout", [](Inputs& in) { return -dropout(in.x(), 0.5F, "drop"); }},
        {"gradients", differentiated},
        {"linearCrossEntropy",
         [](Inputs& in) { return forEachRow(in, linearCrossEntropy(in.x(), "head", {8}, in.ids())); }},
        {"squaredError", [](Inputs& in) { return forEachRow(in, squaredError(in.x(), in.x())); }},
        {"stopGradient", [](Inputs& in) { return stopGradient(in.x()) + in.x(); }},

        {"averagePool", [](Inputs& in) { return averagePool(in.values({in.rows, 2, 4, 3})); }},
        {"batchNorm", [](Inputs& in) { return batchNorm(in.x(), {"norm"}); }},
        {"convolution", [](Inputs& in) { return convolution(in.values({in.rows, 3, 8}), "layer", {8, 2}); }},
        {"globalPool", [](Inputs& in) { return globalPool(in.values({in.rows, 2, 8})); }},
        {"maxPool", [](Inputs& in) { return maxPool(in.values({in.rows, 2, 2, 8})); }},

        {"argMax", [](Inputs& in) { return pickRows(in.table(), argMax(in.values({in.rows, 8, 3}), 1)); }},
        {"batchedMatmul",
         [](Inputs& in) { return batchedMatmul(in.values({in.rows, 2, 8}), in.values({in.rows, 8, 3})); }},
        {"binary", [](Inputs& in) { return binary(in.x(), Binary::Max, in.x(1)); }},
        {"broadcast", [](Inputs& in) { return broadcast(in.x(1), {in.rows, 8}); }},
        {"cast", [](Inputs& in) { return cast(cast(in.x(), DType::F16), in.type); }},
        {"concatenate", [](Inputs& in) { return concatenate({in.x(), in.x(3)}, 1); }},
        {"operator*", [](Inputs& in) { return in.x() * in.values({8}); }},
        {"operator+", [](Inputs& in) { return in.x() + 1; }},
        {"operator-", [](Inputs& in) { return -in.x() - in.x(); }},
        {"operator/", [](Inputs& in) { return in.x() / 3; }},
        {"reduce", [](Inputs& in) { return reduce(in.values({in.rows, 3, 2, 4}), Reduction::Mean, {{1, 3}}); }},
        {"reshape", [](Inputs& in) { return reshape(in.x(), {in.rows, 2, 4}); }},
        {"slice", [](Inputs& in) { return slice(in.x(), 1, 1, 6); }},
        {"topK", [](Inputs& in) { return topK(in.x(), 3).values; }},
        {"transpose", [](Inputs& in) { return transpose(in.values({in.rows, 2, 4}), {0, 2, 1}); }},
        {"unary", [](Inputs& in) { return unary(in.x(), Unary::Exp); }},
        {"where", [](Inputs& in) { return where(binary(in.x(), Binary::Less, 0), in.x(), 2); }}};
    for (const Quantization format : {Quantization::Fp8, Quantization::Int4}) {
        for (const bool wide : {false, true}) {
            const LinearOptions options{.features = 8, .fp32Output = wide, .quantization = format};
            all.push_back(
                {std::string{format == Quantization::Fp8 ? "linear fp8" : "linear int4"} + (wide ? " logits" : ""),
                 [=](Inputs& in) { return linear(in.x(), "layer", options); }, false});
        }
    }
    // Each size takes another of CUDA's kernels.
    for (const int size : device == DeviceType::Cuda ? std::vector{8, 32, 64} : std::vector{8}) {
        const std::string suffix = " " + std::to_string(size);
        all.push_back({"attention" + suffix, [=](Inputs& in) { return prefill(in, size); }, size == 8});
        all.push_back({"attention decoding" + suffix, [=](Inputs& in) { return decode(in, size); }, size == 8});
        const auto uncached = [=](Inputs& in) {
            return causalAttention(in.x(Size{4} * size), "y", in.positions(), in.offsets(), {2, 1, size, {}, Rotary{}});
        };
        all.push_back({"causalAttention" + suffix, uncached, size == 8});
        const auto inWindow = [=](Inputs& in) {
            return bidirectionalAttention(in.x(Size{3} * size), "y", in.offsets(), {1, size, {}, 3, 0});
        };
        all.push_back({"bidirectionalAttention in a window" + suffix, inWindow, size == 8});
        all.push_back(
            {"bidirectionalAttention" + suffix,
             [=](Inputs& in) { return bidirectionalAttention(in.x(Size{3} * size), "y", in.offsets(), {1, size}); },
             size == 8});
    }
    return all;
}

Inputs inputsOf(const Record& record, const IExecutionContext& context, DType type, int rows) {
    Inputs in{context.getSpec(), type, rows, Purpose::Inference};
    in.graph.output("y", record.build(in));
    return in;
}

/// Its result is all of the record's gradients, one after another.
Inputs gradientsOf(const Record& record, const IExecutionContext& context, DType type, int rows) {
    Inputs in{context.getSpec(), type, rows, Purpose::Training};
    in.graph.input(dropoutSeedName, DType::I64, {1});
    in.bytes[std::string{dropoutSeedName}].resize(sizeof(std::int64_t));
    const Value y = record.build(in);
    std::vector<Value> by = in.variables;
    for (const TrainableWeight& parameter : in.graph.parameters()) by.push_back(parameter.value);
    std::vector<Value> all = gradients(y, by, {.upstream = in.values(y.shape())});
    for (Value& gradient : all) gradient = cast(reshape(gradient, {gradient.shape().elements()}), DType::F32);
    in.graph.output("y", concatenate(all, 0));
    return in;
}

/// The second of two runs.
std::vector<double> resultOf(IExecutionContext& context, const Inputs& in, const HostWeights& weights,
                             Placement placement) {
    Network network{context, Plan{in.graph, placement}, weights, {.replay = placement == Placement::Packed}};
    for (int run = 0; run < 2; ++run) {
        for (const auto& [name, bytes] : in.bytes) network.write(name, bytes);
        network.run();
    }
    return download(context, network.view("y"));
}

void checkRepeats(const std::vector<double>& found, const std::vector<double>& expected, DType type, double largest) {
    const double tolerance = (type == DType::F32 ? 0x1p-16 : 0x1p-6) * largest;
    for (std::size_t i = 0; i < found.size(); ++i) {
        const double wanted = expected[i % expected.size()];
        if (!(std::abs(found[i] - wanted) <= tolerance))
            FAIL("element " << i << ": " << found[i] << ", not " << wanted);
    }
}

void checkAgainstCpu(IExecutionContext& context, const Record& record, DType type, int rows) {
    CpuExecutionContext cpu;
    cpu.seed(1);
    const Inputs one = inputsOf(record, cpu, type, period);
    const HostWeights weights{*Network{cpu, Plan{one.graph}, RandomWeights{}}.storedWeights()};
    const std::vector<double> expected = resultOf(cpu, one, weights, Placement::Guarded);
    const double largest = std::max(std::ranges::max(expected), -std::ranges::min(expected));
    REQUIRE(largest > 0);

    const Inputs in = inputsOf(record, context, type, rows);
    const std::vector<double> found = resultOf(context, in, weights, Placement::Guarded);
    CHECK((resultOf(context, in, weights, Placement::Packed) == found));
    if (rows == 0) {  // Pooling still has one sequence, which is empty.
        CHECK(std::ranges::count(found, 0.0) == std::ssize(found));
        return;
    }
    REQUIRE(found.size() == expected.size() * rows / period);
    checkRepeats(found, expected, type, largest);
}

void checkGradients(IExecutionContext& context, const Record& record, DType type, int rows) {
    CpuExecutionContext cpu;
    cpu.seed(1);
    const Inputs onCpu = gradientsOf(record, cpu, type, rows);
    const HostWeights weights{*Network{cpu, Plan{onCpu.graph}, RandomWeights{}}.storedWeights()};
    const std::vector<double> expected = resultOf(cpu, onCpu, weights, Placement::Guarded);
    double largest = 0;
    for (const double value : expected) largest = std::max(largest, std::abs(value));
    REQUIRE((largest > 0) == (rows > 0));

    const Inputs in = gradientsOf(record, context, type, rows);
    const std::vector<double> found = resultOf(context, in, weights, Placement::Guarded);
    CHECK((resultOf(context, in, weights, Placement::Packed) == found));
    checkRepeats(found, expected, type, largest);
}

void checkRecords(DeviceId device, int rows, bool withProducts = true) {
    const auto context = contextOn(device);
    for (const Record& record : records(device.type)) {
        const std::string& name = record.name;
        if (!withProducts && (name.starts_with("linear") || name.ends_with("Linear") || name.ends_with("atmul")))
            continue;
        for (const DType type : {DType::F32, DType::BF16}) {
            CAPTURE(record.name, toString(type), rows);
            if (type != DType::F32 || record.takesFp32) checkAgainstCpu(*context, record, type, rows);
        }
    }
}

/// The functions that the interfaces of Keel.Operations declare, each of which starts a line.
std::set<std::string> exportedFunctions() {
    std::set<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator{sourcePath("Src/Operations")}) {
        const std::string text = readFile(entry.path());
        if (text.find("export module") == std::string::npos) continue;
        std::istringstream lines{text};
        for (std::string line; std::getline(lines, line);) {
            const std::size_t end = line.find('(');
            if (end == std::string::npos || line.starts_with(' ') || line.starts_with('/')) continue;
            const std::size_t begin = line.rfind(' ', end) + 1;
            names.insert(line.substr(begin, end - begin));
        }
    }
    return names;
}

}  // namespace

TEST_CASE("Every operation has a record", "[operations]") {
    // These add no node.
    std::set<std::string> recorded{"samplingInput", "shareOfFeatures", "shareOfHeads", "splitHeads"};
    for (const Record& record : records(DeviceType::Cpu)) recorded.insert(record.name.substr(0, record.name.find(' ')));
    CHECK(recorded == exportedFunctions());
}

TEMPLATE_TEST_CASE("Every operation takes no rows, and a few", "[operations][small][cublaslt]", Cpu, Cuda) {
    checkRecords(TestType::id, GENERATE(0, 3 * period));
}

TEMPLATE_TEST_CASE("Every operation has a gradient, but for those of decoding", "[operations][training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const int rows = GENERATE(0, 3 * period);
    for (const Record& record : records(TestType::id.type)) {
        if (record.name == "gradients" || (record.name == "batchNorm" && rows == 0)) continue;  // It needs a variance.
        for (const DType type : {DType::F32, DType::BF16}) {
            CAPTURE(record.name, toString(type), rows);
            if (type == DType::F32 && !record.takesFp32) continue;
            if (record.name.starts_with("attention") || record.name.ends_with("decoding") ||
                record.name == "penalizeRepeats") {
                CHECK_REFUSED(gradientsOf(record, *context, type, rows), std::invalid_argument, "has no gradient");
            } else {
                checkGradients(*context, record, type, rows);
            }
        }
    }
}

TEST_CASE("Small operations of every kind but products", "[.small]") {
    checkRecords(Cuda::id, 3 * period, false);
}

TEMPLATE_TEST_CASE("Every operation takes 65,536 rows", "[operations]", Cpu, Cuda) {
    checkRecords(TestType::id, 65'536);
}
