#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Devices/Cuda/CudaQueue.h"
#include "Operations/Arrays.h"
#include "Support/Checks.h"

#include "Operations/Histories.h"
#include "Operations/SmallCard.h"

import Keel.Test.GradientTrial;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using Size = std::int64_t;

/// Packed sequences, and what each row sees.
struct Layout {
    int heads = 2;
    int kvHeads = heads;
    int headSize = 64;
    Ids lengths{17, 0, 1, 270, 64, 81};
    std::optional<Size> before;
    std::optional<Size> after;
    std::optional<Size> biasReach;
    int paddingRows = 3;
    std::optional<float> softCap;
    bool hasSinks = false;

    Ids offsets() const {
        Ids sums(lengths.size() + 1);
        std::partial_sum(lengths.begin(), lengths.end(), sums.begin() + 1);
        return sums;
    }
    Size rows() const { return offsets().back() + paddingRows; }
    Size width() const { return (heads + Size{2} * kvHeads) * headSize; }

    Ids positions() const {
        Ids all;
        for (const int length : lengths) {
            for (int position = 0; position < length; ++position) all.push_back(position);
        }
        all.resize(rows(), -1);
        return all;
    }
};

/// Attention in float64, a query at a time, and its gradients if dy has rows.
struct Exact {
    Exact(const Layout& shape, const Matrix& qkv, const Point& at, const Matrix& dy = {})
        : bias(shape.biasReach ? at["bias"] : Matrix{}),
          sinks(shape.hasSinks ? at["sinks"] : Matrix{}),
          y{qkv.rows, Size{shape.heads} * shape.headSize},
          dqkv{qkv.rows, qkv.width} {
        const Ids offsets = shape.offsets();
        for (std::size_t s = 0; s + 1 < offsets.size(); ++s) {
            for (Size query = offsets[s]; query < offsets[s + 1]; ++query) {
                const Size first = std::max<Size>(offsets[s], query - shape.before.value_or(query));
                const Size end = std::min<Size>(offsets[s + 1], query + 1 + shape.after.value_or(qkv.rows));
                for (int head = 0; head < shape.heads; ++head) attend(shape, qkv, dy, query, head, first, end);
            }
        }
    }

    Matrix bias;
    Matrix sinks;
    Matrix y;
    Matrix dqkv;
    Matrix dBias{bias.rows, bias.width};
    Matrix dSinks{sinks.rows, sinks.width};

private:
    void attend(const Layout& shape, const Matrix& qkv, const Matrix& dy, Size query, int head, Size first, Size end) {
        const Size size = shape.headSize;
        const Size reach = shape.biasReach.value_or(0);
        const double scale = 1 / std::sqrt(size);
        const double* const x = qkv.values.data();
        const auto keyAt = [&](Size key) {
            return key * qkv.width + (shape.heads + head * shape.kvHeads / shape.heads) * size;
        };
        const auto valueAt = [&](Size key) { return keyAt(key) + shape.kvHeads * size; };
        const auto biasRow = [&](Size key) { return reach + std::clamp(key - query, -reach, reach); };
        const auto dot = [&](const double* a, const double* b) { return std::inner_product(a, a + size, b, 0.0); };
        const auto addScaled = [&](double* to, double factor, const double* from) {
            for (Size e = 0; e < size; ++e) to[e] += factor * from[e];
        };
        const Size queryAt = query * qkv.width + head * size;
        const Matrix scores = tabulate(1, end - first + (shape.hasSinks ? 1 : 0), [&](Size, Size i) {
            if (first + i == end) return sinks(0, head);
            const double score = scale * dot(x + queryAt, x + keyAt(first + i));
            if (shape.softCap) return *shape.softCap * std::tanh(score / *shape.softCap);
            return score + (shape.biasReach ? bias(biasRow(first + i), head) : 0);
        });
        const Matrix weights = probabilities(scores);
        double* const result = &y(query, head * size);
        for (Size key = first; key < end; ++key) addScaled(result, weights(0, key - first), x + valueAt(key));
        if (dy.rows == 0) return;

        const double* const given = &dy.values[query * dy.width + head * size];
        const double mean = dot(given, result);
        if (shape.hasSinks) dSinks(0, head) -= weights.values.back() * mean;
        for (Size key = first; key < end; ++key) {
            const double slope = shape.softCap ? 1 - std::pow(scores(0, key - first) / *shape.softCap, 2) : 1;
            const double dScore = slope * weights(0, key - first) * (dot(given, x + valueAt(key)) - mean);
            addScaled(&dqkv.values[queryAt], scale * dScore, x + keyAt(key));
            addScaled(&dqkv.values[keyAt(key)], scale * dScore, x + queryAt);
            addScaled(&dqkv.values[valueAt(key)], weights(0, key - first), given);
            if (shape.biasReach) dBias(biasRow(key), head) += dScore;
        }
    }
};

/// Its padding rows are NaN.
Value addQkv(GradientTrial& trial, const Layout& shape) {
    std::vector<double> values = trial.random(shape.offsets().back(), shape.width()).values;
    values.resize(shape.rows() * shape.width(), std::numeric_limits<double>::quiet_NaN());
    return trial.variable("qkv", Array{{shape.rows(), shape.width()}, values});
}

void addWeights(GradientTrial& trial, const AttentionOptions& options) {
    for (const auto& norm : {options.queryNorm, options.keyNorm}) {
        if (norm) trial.weight(norm->name + ".weight", {options.headSize}, 0.3, 1 - norm->gainOffset);
    }
    if (options.sinks) trial.weight(*options.sinks, {options.heads}, 1, 2);
}

/// Small cases are checked against differences, and the others at every element, against the formulas.
GradientCase attending(std::string name, const Layout& shape, bool takesFp32 = true) {
    const auto build = [=](GradientTrial& trial) {
        const Value qkv = addQkv(trial, shape);
        const Value offsets = trial.indices(shape.offsets());
        BidirectionalOptions options{shape.heads, shape.headSize, {}, shape.before, shape.after};
        if (shape.biasReach) options.distanceBias = trial.variable("bias", {2 * *shape.biasReach + 1, shape.heads});
        AttentionOptions causal{
            .heads = shape.heads, .kvHeads = shape.kvHeads, .headSize = shape.headSize, .softCap = shape.softCap};
        if (shape.before) causal.window = *shape.before + 1;
        if (shape.hasSinks) causal.sinks = "sinks";
        addWeights(trial, causal);
        const Value y = shape.after == 0 && !shape.biasReach
                            ? causalAttention(qkv, "self", trial.indices(shape.positions()), offsets, causal)
                            : bidirectionalAttention(qkv, "self", offsets, options);
        const auto exactAt = [shape](const Point& at, const Matrix& dy) { return Exact{shape, at["qkv"], at, dy}; };
        const Matrix dy =
            trial.differentiate(y, [=](const Point& at) { return exactAt(at, {}).y; }, Rounded::Repeatedly);
        // A row that sees few keys has gradients, and so errors, several times the usual size.
        trial.loosen(2);
        if (shape.rows() < 20) return;
        const Exact exact = exactAt(trial.point(), dy);
        trial.expectGradient("qkv", exact.dqkv);
        if (shape.biasReach) trial.expectGradient("bias", exact.dBias);
        if (shape.hasSinks) trial.expectGradient("sinks", exact.dSinks);
    };
    return {std::move(name), build, takesFp32};
}

/// One head. A sequence ends where the next position is not above zero.
Matrix turned(const Matrix& x, const Ids& positions, const Rotary& rotary, bool areQueries) {
    Matrix y{x.rows, x.width};
    for (Size first = 0, end = 1; first < x.rows; first = end++) {
        while (end < x.rows && positions[end] > 0) ++end;
        const Matrix all = rotatedInSequence(x, positions, static_cast<int>(x.width), rotary, end - first, areQueries);
        std::copy(all.values.begin() + first * x.width, all.values.begin() + end * x.width, &y(first, 0));
    }
    return y;
}

/// What rotateQkv gives, with `copies` of each key and value.
Matrix prepared(const Point& at, const Ids& positions, const AttentionOptions& options, int copies) {
    const Matrix qkv = at["qkv"];
    const Size size = options.headSize;
    std::vector<Matrix> heads;
    for (int head = 0; head < options.heads + 2 * options.kvHeads; ++head) {
        const bool isQuery = head < options.heads;
        const bool isValue = head >= options.heads + options.kvHeads;
        Matrix x = columns(qkv, head * size, size);
        if (const auto& norm = isQuery ? options.queryNorm : options.keyNorm; norm && !isValue) {
            const Matrix offset = tabulate(1, size, [&](Size, Size) { return norm->gainOffset; });
            x = normalized(x, NormKind::Rms, norm->epsilon) * (at[norm->name + ".weight"] + offset);
        }
        if (options.valueNormEpsilon && isValue) x = normalized(x, NormKind::Rms, *options.valueNormEpsilon);
        if (options.rotary && !isValue) x = turned(x, positions, *options.rotary, isQuery);
        heads.insert(heads.end(), isQuery ? 1 : copies, x);
    }
    return tabulate(qkv.rows, std::ssize(heads) * size, [&](Size r, Size c) { return heads[c / size](r, c % size); });
}

GradientCase rotating(std::string name, const AttentionOptions& options, int rows = 4) {
    return {std::move(name), [=](GradientTrial& trial) {
                Ids positions(rows);
                for (int row = 0; row < rows; ++row) positions[row] = row * 233 % 1000;
                const Value qkv =
                    trial.variable("qkv", {rows, (options.heads + 2 * options.kvHeads) * options.headSize});
                addWeights(trial, options);
                trial.differentiate(rotateQkv(qkv, trial.indices(positions), options), [=](const Point& at) {
                    return prepared(at, positions, options, options.heads / options.kvHeads);
                });
            }};
}

GradientCase decoding(std::string name, const AttentionOptions& options) {
    return {
        std::move(name), [=](GradientTrial& trial) {
            const auto before = options.window ? std::optional{*options.window - 1} : std::nullopt;
            const Layout shape{options.heads,   options.kvHeads,          options.headSize, {7, 0, 3}, before, 0, {}, 3,
                               options.softCap, options.sinks.has_value()};
            const Value qkv = addQkv(trial, shape);
            addWeights(trial, options);
            const Value y =
                causalAttention(qkv, "self", trial.indices(shape.positions()), trial.indices(shape.offsets()), options);
            const auto exactAt = [=](const Point& at) {
                return Exact{shape, prepared(at, shape.positions(), options, 1), at}.y;
            };
            trial.differentiate(y, exactAt, Rounded::Repeatedly);
            trial.loosen(2);  // Queries and keys are rounded once more, and so are their gradients.
        }};
}

std::vector<GradientCase> rotationCases() {
    const Norm query{"q", NormKind::Rms, 0.1F};
    const Norm key{"k", NormKind::Rms, 0.3F, 1};
    const Rotary yarn{.scaling = RotaryScaling::Yarn, .factor = 4, .originalContext = 64, .magnitude = 1.25};
    const auto plain = [=](GradientTrial& trial) {
        const Ids positions{0, 1, 90'000, 5};
        trial.differentiate(rotate(trial.variable("x", {4, 48}), trial.indices(positions), 16, yarn),
                            [=](const Point& at) { return rotated(at["x"], positions, 16, yarn); });
    };
    // Of the sequences, only the first is long.
    const auto everything = [](int headSize, int rotaryWidth) {
        AttentionOptions options = withEverything({2, 1, headSize}, rotaryWidth);
        options.rotary->originalContext = 3;
        return options;
    };
    const Rotary partial{.originalContext = 64, .magnitude = 1.25, .width = 16, .queryGrowth = 0.2};
    return {{"rotate", plain},
            rotating("partial", {4, 2, 48, {}, partial, {}, query, key, 0.7F}),
            decoding("everything, narrow", everything(10, 4)),
            decoding("everything", everything(64, 16)),
            rotating("only rotated", {2, 2, 16, {}, Rotary{}}),
            rotating("only repeated", {6, 2, 6}),
            rotating("only keys normalized", {2, 1, 8, {}, {}, {}, {}, key}),
            rotating("narrow", {6, 2, 6, {}, yarn, {}, query, key}),
            rotating("many heads", {36, 2, 16, {}, yarn, {}, query, key}),
            rotating("many rows", {2, 1, 2, {}, yarn, {}, query, key}, 2100),
            rotating("widest", {2, 1, 512, {}, Rotary{}, {}, query, key}, 2),
            decoding("as Llama", {4, 2, 4, {}, Rotary{}}),
            decoding("as Gemma", {2, 1, 64, {}, Rotary{}, 4, query, key})};
}

std::vector<GradientCase> attentionCases() {
    const Ids few{5, 0, 1, 4};
    Ids many(2000);
    for (int s = 0; s < 2000; ++s) many[s] = s < 36 ? s : s % 499 == 0 ? 3 : 0;
    std::vector cases{
        attending("tiny", {2, 2, 3, few}),
        attending("tiny and grouped", {2, 1, 4, few, 2, 0}),
        attending("tiny and biased", {2, 2, 3, few, 3, 2, 1}),
        attending("only padding", {2, 1, 64, {0, 0}, {}, 0, {}, 70}),
        attending("many sequences", {2, 1, 64, many, {}, 0}),
        attending("whole tiles", {2, 1, 64, {384, 128}, {}, 0, {}, 0}, false),
        attending("only itself", {.before = 0, .after = 0}),
        attending("only later keys", {.before = 0}, false),
        attending("biased", {.headSize = 10, .biasReach = 128}),
        attending("one bias", {.headSize = 10, .after = 0, .biasReach = 1}),
        attending("lopsided and biased", {.before = 70, .after = 5, .biasReach = 9}),
        attending("widest", {2, 1, 512, {55, 3}, {}, 0}),
    };
    cases.push_back(attending("tiny with a cap and sinks", {2, 1, 4, few, 2, 0, {}, 3, 1.0F, true}));
    for (const int size : {10, 64, 96, 256, 512}) {
        const Layout shape{4,   2, size, {17, 0, 1, 135}, 69, 0, {}, 3, size == 64 ? std::nullopt : std::optional{1.5F},
                           true};
        cases.push_back(attending("sinks " + std::to_string(size), shape, size == 10));
    }
    cases.push_back(attending("both ways 80", {2, 2, 80, {17, 0, 1, 135}}, false));
    for (const int size : {10, 32, 64, 96, 128, 256}) {
        const std::string suffix = " " + std::to_string(size);
        const bool takesFp32 = size == 10 || size == 128;
        const Ids lengths = size == 64 || size == 128 ? Layout{}.lengths : Ids{17, 0, 1, 135};
        cases.push_back(attending("causal" + suffix, {3, 1, size, lengths, {}, 0}, takesFp32));
        cases.push_back(attending("windowed" + suffix, {4, 2, size, lengths, 69, 0}, false));
        cases.push_back(attending("both ways" + suffix, {2, 2, size, lengths}, false));
        cases.push_back(attending("local" + suffix, {1, 1, size, lengths, 20, 64}, false));
    }
    return cases;
}

}  // namespace

TEMPLATE_TEST_CASE("Attention's gradients agree with float64", "[operations][training][attention]", Cpu, Cuda) {
    runGradientCases(*contextOn(TestType::id), attentionCases());
}

TEMPLATE_TEST_CASE("Rotation's gradients agree with float64", "[operations][training][attention]", Cpu, Cuda) {
    runGradientCases(*contextOn(TestType::id), rotationCases());
}

#if KEEL_HAS_CUDA
TEST_CASE("Attention's gradients agree with float64 on a small card", "[operations][training][attention][cuda]") {
    runGradientCases(*smallCard(), attentionCases());
}
#endif

TEST_CASE("Small gradients of attention", "[.small][attention]") {
    runSmallGradientCases(attentionCases(), {"tiny and grouped", "tiny and biased", "widest", "windowed 64", "local 32",
                                             "causal 128", "both ways 128", "causal 256"});
    runSmallGradientCases(rotationCases(), {"narrow", "many heads", "as Gemma"});
}

TEST_CASE("Small gradients of attention's options", "[.small][attention]") {
    runSmallGradientCases(attentionCases(), {"sinks 96", "sinks 512", "causal 96", "both ways 80"});
    runSmallGradientCases(rotationCases(), {"partial", "everything"});
}

TEST_CASE("Causal attention names what is wrong with its operands", "[operations][training][attention]") {
    Graph graph{contextOn(Cpu::id)->getSpec()};
    const Value qkv = graph.input("qkv", DType::F32, {8, 24});
    const Value positions = graph.input("positions", DType::I32, {8});
    const Value offsets = graph.input("offsets", DType::I32, {3});
    const auto add = [&](const AttentionOptions& options) {
        return causalAttention(qkv, "self", positions, offsets, options);
    };
    CHECK_REFUSED(add({3, 2, 4}), std::invalid_argument, "a whole number to each key head");
    CHECK_REFUSED(add({4, 2, 4}), std::invalid_argument, "qkv");
    CHECK_REFUSED(add({4, 1, 4, -1.0F}), std::invalid_argument, "scale above zero");
    CHECK_REFUSED(add({4, 1, 4, {}, Rotary{}, 0}), std::invalid_argument, "a window of one key or more");
    CHECK_REFUSED(add({4, 1, 4, {}, {}, {}, {}, Norm{"k"}}), std::invalid_argument, "only one of keys");
    CHECK_REFUSED(causalAttention(qkv, "self", offsets, offsets, {4, 1, 4}), std::invalid_argument, "the positions");
    CHECK_REFUSED(causalAttention(qkv, "self", positions, qkv, {4, 1, 4}), std::invalid_argument, "the offsets");
}
