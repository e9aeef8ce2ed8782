#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Devices/Cuda/CudaQueue.h"
#include "Kernels/Bidirectional/Bidirectional.h"
#include "Operations/Reference.h"
#include "Support/Checks.h"

#include "Operations/SmallCard.h"

import Keel.Test.Trial;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using Size = std::int64_t;

constexpr double notANumber = std::numeric_limits<double>::quiet_NaN();

Ids offsetsOf(const Ids& lengths) {
    Ids offsets(lengths.size() + 1);
    std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
    return offsets;
}

/// What a head adds to the score of a key that is so many rows after its query.
using DistanceTerm = std::function<double(Size head, Size distance)>;

Matrix attendedBothWays(
    const Matrix& qkv, const Ids& offsets, int headSize, double scale,
    const DistanceTerm& term = [](Size, Size) { return 0; }) {
    Matrix y{qkv.rows, qkv.width / 3};
    for (std::size_t s = 0; s + 1 < offsets.size(); ++s) {
        const Size rows = offsets[s + 1] - offsets[s];
        for (Size head = 0; rows > 0 && head < y.width; head += headSize) {
            const auto part = [&](Size index, double factor) {
                return tabulate(rows, headSize, [&](Size r, Size c) {
                    return factor * qkv(offsets[s] + r, index * y.width + head + c);
                });
            };
            const Matrix terms = tabulate(rows, rows, [&](Size r, Size c) { return term(head / headSize, c - r); });
            const Matrix result =
                product(probabilities(product(part(0, scale), part(1, 1)) + terms), transpose(part(2, 1)));
            for (Size r = 0; r < rows; ++r) {
                std::copy_n(&result.values[r * headSize], headSize, &y(offsets[s] + r, head));
            }
        }
    }
    return y;
}

Case batchOf(std::string name, int heads, int headSize, const Ids& lengths, int paddingRows = 0,
             std::optional<float> scale = {}) {
    return {std::move(name), [=](Trial& trial) {
                const Ids offsets = offsetsOf(lengths);
                Matrix qkv = trial.random(offsets.back() + paddingRows, Size{3} * heads * headSize);
                std::fill(qkv.values.begin() + offsets.back() * qkv.width, qkv.values.end(), notANumber);
                trial.expect(bidirectionalAttention(trial.input(qkv, trial.type()), "attention", trial.indices(offsets),
                                                    {heads, headSize, scale}),
                             attendedBothWays(qkv, offsets, headSize, scale.value_or(1 / std::sqrt(headSize))),
                             Rounded::Repeatedly);
            }};
}

struct Reach {
    std::optional<Size> before;
    std::optional<Size> after;
    std::optional<Size> ofBias;
};

Case reaching(std::string name, int headSize, const Reach& reach) {
    return {
        std::move(name), [=](Trial& trial) {
            constexpr int heads = 2;
            const Ids offsets = offsetsOf({17, 0, 1, 270, 64, 81});
            Matrix qkv = trial.random(offsets.back() + 3, Size{3} * heads * headSize);
            std::fill(qkv.values.begin() + offsets.back() * qkv.width, qkv.values.end(), notANumber);
            const Size furthest = reach.ofBias.value_or(0);
            const Matrix bias = reach.ofBias ? trial.random(2 * furthest + 1, heads) : Matrix{1, heads};
            BidirectionalOptions options{heads, headSize, {}, reach.before, reach.after};
            if (reach.ofBias) options.distanceBias = trial.input(bias, trial.type());
            const auto term = [&](Size head, Size distance) {
                const bool isSeen =
                    -distance <= reach.before.value_or(INT64_MAX) && distance <= reach.after.value_or(INT64_MAX);
                return isSeen ? bias(furthest + std::clamp(distance, -furthest, furthest), head) : -HUGE_VAL;
            };
            trial.expect(
                bidirectionalAttention(trial.input(qkv, trial.type()), "attention", trial.indices(offsets), options),
                attendedBothWays(qkv, offsets, headSize, 1 / std::sqrt(headSize), term), Rounded::Repeatedly);
        }};
}

Case rotating(std::string name, const AttentionOptions& options) {
    return {std::move(name), [=](Trial& trial) {
                const Size size = options.headSize;
                const Ids positions{0, 1, 2, 700, 5};
                const Operand qkv = trial.input(std::ssize(positions), (options.heads + 2 * options.kvHeads) * size);
                const auto gainOf = [&](const std::optional<Norm>& norm) {
                    return norm ? trial.vector(norm->name + ".weight", size, 1) : Matrix{};
                };
                const std::array gains{gainOf(options.queryNorm), gainOf(options.keyNorm)};
                std::vector<Matrix> heads;
                for (int head = 0; head < 3 * options.heads; ++head) {
                    const int part = head / options.heads;
                    const int stored =
                        part == 0 ? head : options.heads + (head - options.heads) * options.kvHeads / options.heads;
                    Matrix x = columns(qkv.exact, stored * size, size);
                    if (const auto& norm = part == 0 ? options.queryNorm : options.keyNorm; norm && part < 2) {
                        const Matrix offset = tabulate(1, size, [&](Size, Size) { return norm->gainOffset; });
                        x = normalized(x, NormKind::Rms, norm->epsilon) * (gains[part] + offset);
                    }
                    heads.push_back(
                        options.rotary && part < 2 ? rotated(x, positions, options.headSize, *options.rotary) : x);
                }
                trial.expect(rotateQkv(qkv.value, trial.indices(positions), options),
                             tabulate(qkv.exact.rows, std::ssize(heads) * size,
                                      [&](Size r, Size c) { return heads[c / size](r, c % size); }));
            }};
}

std::vector<Case> rotationCases() {
    const Norm query{"q", NormKind::Rms, 0.1F};
    const Norm key{"k", NormKind::Rms, 0.3F, 1};
    const Rotary yarn{.scaling = RotaryScaling::Yarn, .factor = 4, .originalContext = 64, .magnitude = 1.25};
    return {rotating("only rotated", {3, 3, 64, {}, Rotary{}}), rotating("only repeated", {6, 2, 10}),
            rotating("narrow", {6, 2, 6, {}, yarn, {}, query, key}),
            rotating("many heads", {40, 8, 128, {}, yarn, {}, query, key}),
            rotating("widest", {2, 1, 512, {}, Rotary{}, {}, query, key})};
}

Ids tabulateLengths(int count, const std::function<int(int)>& length) {
    Ids lengths(count);
    for (int s = 0; s < count; ++s) lengths[s] = length(s);
    return lengths;
}

std::vector<Case> bidirectionalCases() {
    std::vector<Case> cases{
        batchOf("one row", 1, 64, {1}),
        batchOf("an image", 2, 64, {197}),
        batchOf("only padding", 2, 64, {0, 0}, 70),
        batchOf("mostly padding", 2, 64, {20, 0, 0}, 600),
        batchOf("a long text", 2, 32, {577}),
        batchOf("several images", 1, 64, {197, 197, 257, 197}),
        batchOf("sharp scores", 1, 64, {150}, 0, 0.4F),
        batchOf("every short length", 4, 32, tabulateLengths(70, [](int s) { return s < 36 ? s : 0; }), 9),
        batchOf("70,000 sequences", 1, 32, tabulateLengths(70'000, [](int s) { return s % 997 < 2 ? 3 : 0; }), 2),
        batchOf("widest heads", 1, 512, {40, 3}, 1),
    };
    for (const int size : {5, 32, 64, 80, 96, 128, 136, 256}) {
        cases.push_back(batchOf("ragged " + std::to_string(size), 2, size, {0, 17, 1, 0, 0, 130, 64, 33, 81, 0}, 5));
    }
    for (const int size : {10, 64, 128}) {
        cases.push_back(reaching("causal " + std::to_string(size), size, {.after = 0}));
        cases.push_back(reaching("local " + std::to_string(size), size, {64, 64}));
        cases.push_back(reaching("biased " + std::to_string(size), size, {.ofBias = 128}));
    }
    cases.push_back(reaching("only itself", 64, {0, 0}));
    cases.push_back(reaching("only later keys", 64, {0, INT64_MAX}));
    cases.push_back(reaching("lopsided and biased", 64, {70, 5, 9}));
    cases.push_back(reaching("the furthest bias", 64, {.ofBias = 1024}));
    cases.push_back(reaching("local and wide", 256, {20, 20}));
    return cases;
}

/// One planned batch, replayed with different contents.
class Batch {
public:
    Batch(IExecutionContext& context, DType type, Size rows, int sequences, const BidirectionalOptions& options)
        : context_(context),
          network_(context, planFor(context, type, rows, sequences, options), weights_, {.replay = true}) {}

    std::vector<double> run(const std::vector<std::byte>& qkv, const Ids& offsets) {
        network_.write("qkv", qkv);
        network_.write("offsets", std::as_bytes(std::span{offsets}));
        network_.run();
        return download(context_, network_.view("y"));
    }

private:
    static Plan planFor(IExecutionContext& context, DType type, Size rows, int sequences,
                        const BidirectionalOptions& options) {
        Graph graph{context.getSpec()};
        const Value qkv = graph.input("qkv", type, {rows, Size{3} * options.heads * options.headSize});
        const Value offsets = graph.input("offsets", DType::I32, {sequences + 1});
        graph.output("y", bidirectionalAttention(qkv, "attention", offsets, options));
        return Plan{graph};
    }

    IExecutionContext& context_;
    HostWeights weights_;
    Network network_;
};

/// Runs one sequence at the start of a batch, and then again and again between sequences of NaN.
void checkPlaces(IExecutionContext& context, DType type, const BidirectionalOptions& options, int copies) {
    constexpr int length = 147;
    const auto gapBefore = [](int copy) { return 1 + copy * 7 % 23; };
    const Ids offsets =
        offsetsOf(tabulateLengths(2 * copies, [&](int s) { return s % 2 ? length : gapBefore(s / 2); }));
    const Size width = Size{options.heads} * options.headSize;
    const Matrix text = Trial{context, type}.random(length, 3 * width);
    const std::vector<std::byte> bytes = encode(type, text.values);
    const auto placedAt = [&](const Ids& starts) {
        std::vector qkv(bytes.size() / length * offsets.back(), std::byte{0xff});
        for (const int start : starts) std::ranges::copy(bytes, &qkv[bytes.size() / length * start]);
        return qkv;
    };
    Batch batch{context, type, offsets.back(), 2 * copies, options};

    Ids single(offsets.size(), length);
    single[0] = 0;
    const std::vector<double> alone = batch.run(placedAt({0}), single);
    const auto end = alone.begin() + length * width;
    CHECK(std::all_of(end, alone.end(), [](double value) { return value == 0; }));

    const Ids starts = tabulateLengths(copies, [&](int copy) { return offsets[2 * copy + 1]; });
    const std::vector<double> among = batch.run(placedAt(starts), offsets);
    for (const int start : starts) CHECK(std::equal(alone.begin(), end, among.begin() + start * width));
}

}  // namespace

TEMPLATE_TEST_CASE("Bidirectional attention agrees with float64", "[operations][bidirectional]", Cpu, Cuda) {
    runCases(*contextOn(TestType::id), bidirectionalCases());
}

TEMPLATE_TEST_CASE("Rotating qkv agrees with float64", "[operations][bidirectional]", Cpu, Cuda) {
    runCases(*contextOn(TestType::id), rotationCases());
}

#if KEEL_HAS_CUDA
TEST_CASE("Bidirectional attention agrees with float64 on a small card", "[operations][bidirectional][cuda]") {
    runCases(*smallCard(), bidirectionalCases());
}
#endif

TEST_CASE("Small bidirectional attention", "[.small]") {
    runSmallCases(bidirectionalCases(), {"ragged 5", "ragged 32", "ragged 64", "ragged 80", "ragged 128"});
    runSmallCases(bidirectionalCases(), {"biased 10", "lopsided and biased", "causal 128", "ragged 256"});
    runSmallCases(rotationCases(), {"narrow", "many heads"});
}

TEMPLATE_TEST_CASE("A sequence gives the same bits anywhere in a batch, even between sequences of NaN",
                   "[operations][bidirectional]", Cpu, Cuda) {
    const DType type = GENERATE(DType::F32, DType::BF16);
    const int headSize = GENERATE(32, 64);
    const int heads = TestType::id.type == DeviceType::Cuda ? GENERATE(2, 24) : 2;
    checkPlaces(*contextOn(TestType::id), type, {heads, headSize}, 9);
    checkPlaces(*contextOn(TestType::id), type, {heads, headSize, {}, 30, 2}, 9);
}

TEMPLATE_TEST_CASE("Bidirectional attention runs on operands moved by one element", "[operations][bidirectional]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    constexpr DType type = DType::F16;
    const Ids offsets{0, 9, 40};
    const Matrix qkv = Trial{*context, type}.random(41, Size{3} * 64);
    const Matrix exact = attendedBothWays(qkv, offsets, 64, 0.125);

    constexpr std::size_t room = 16384;
    const Buffer memory = context->allocate(3 * room);
    const int shifted = GENERATE(0, 1);
    std::array at{memory.data(), memory.data() + room, memory.data() + 2 * room};
    at[shifted] += sizeOf(type);
    context->upload(at[0], encode(type, qkv.values));
    context->upload(at[2], std::as_bytes(std::span{offsets}));
    context->enqueue("shifted", [&] {
        launchOn(*context, kernels::BidirectionalProblem{type, qkv.rows, 2, 1, 1, 64, 0.125F, at[0],
                                                         reinterpret_cast<const std::int32_t*>(at[2]), at[1]});
    });
    const std::vector<double> found = download(*context, {at[1], type, {exact.rows, exact.width}});
    CHECK(std::ranges::equal(found, exact.values, [](double a, double b) { return std::abs(a - b) <= 0x1p-9; }));
}

TEST_CASE("Bidirectional attention names what is wrong with its operands", "[operations][bidirectional]") {
    Graph graph{contextOn(Cpu::id)->getSpec()};
    const Value qkv = graph.input("qkv", DType::F32, {8, 24});
    const Value offsets = graph.input("offsets", DType::I32, {3});
    const auto add = [](const Value& x, const Value& bounds, const BidirectionalOptions& options) {
        return bidirectionalAttention(x, "attention", bounds, options);
    };
    CHECK_REFUSED(add(qkv, offsets, {0, 4}), std::invalid_argument, "found 0 of size 4");
    CHECK_REFUSED(add(qkv, offsets, {1, 513}), std::invalid_argument, "size 1 to 512");
    CHECK_REFUSED(add(qkv, offsets, {2, 4, -1.0F}), std::invalid_argument, "scale above zero");
    CHECK_REFUSED(add(qkv, offsets, {3, 4, 8}), std::invalid_argument, "qkv");
    CHECK_REFUSED(add(qkv, offsets, {2, 4, {}, -1}), std::invalid_argument, "a reach of zero keys or more");
    for (const Size rows : {4, 2051}) {
        const Value bias = graph.input("bias " + std::to_string(rows), DType::F32, {rows, 2});
        CHECK_REFUSED(add(qkv, offsets, {2, 4, {}, {}, {}, bias}), std::invalid_argument, "the distance bias");
    }
    CHECK_REFUSED(rotateQkv(qkv, offsets, {2, 2, 4}), std::invalid_argument, "the positions");
    CHECK_REFUSED(rotateQkv(qkv, offsets, {4, 2, 3}), std::invalid_argument, "an even head size");
    CHECK_REFUSED(add(qkv, qkv, {2, 4, 8}), std::invalid_argument, "the offsets");
    CHECK_REFUSED(add(graph.input("huge", DType::F32, {Size{1} << 31, 24}), offsets, {2, 4, 8}), std::invalid_argument,
                  "fit int32");
}
