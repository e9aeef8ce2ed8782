// Rotation and causal attention against the float64 reference, on both devices and in every type.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Devices/Cuda/CudaQueue.h"
#include "Operations/Reference.h"
#include "Support/Checks.h"

#include "Operations/Histories.h"
#include "Operations/SmallCard.h"

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using Size = std::int64_t;

constexpr Rotary yarnRotary{.scaling = RotaryScaling::Yarn, .factor = 4, .originalContext = 2048, .magnitude = 1.14};

/// The first few differ in one setting each. They share a graph, where their tables must not be taken for each other.
std::vector<Rotary> everyRotary() {
    std::vector<Rotary> rotaries(7, yarnRotary);
    rotaries[1].fastTurns = 8;
    rotaries[2].slowTurns = 1e-9;
    rotaries[3].blendsWholePairs = false;
    rotaries[4].originalContext = 6;
    rotaries[5].width = 4;
    rotaries[6].turningShare = 0.3;
    rotaries.insert(rotaries.end(), {Rotary{}, Rotary{.scaling = RotaryScaling::Linear, .factor = 4}, llama3Rotary});
    return rotaries;
}

void rotations(Trial& trial, Size rows, int headSize, const std::vector<Rotary>& rotaries) {
    const Operand x = trial.input(rows, Size{3} * headSize);
    Ids positions(rows);
    for (Size r = 0; r < rows; ++r) positions[r] = Ids{257, 0, 15962, 1, 131071}[r % 5];
    for (const Rotary& rotary : rotaries) {
        trial.expect(rotate(x.value, trial.indices(positions), headSize, rotary),
                     rotated(x.exact, positions, headSize, rotary));
    }
}

/// What the page table names for positions that the window has left behind.
enum class DeadPages : std::uint8_t { Recycled, Poisoned };

/// The sequences go through one cache in ragged chunks, and then in two decode steps. The cache starts as NaN, each
/// sequence goes round the smallest ring of shuffled pages that will do, and every pass has padding.
void feed(Trial& trial, const Ids& lengths, const Histories& histories, DeadPages deadPages) {
    const AttentionOptions& options = histories.options;
    const int chunks = options.window ? 4 : 2;
    const int passes = chunks + 2;
    const auto startOf = [&](int pass, Size s) {
        return pass < chunks ? (lengths[s] - 2) * pass * (pass + 1) / (chunks * (chunks + 1))
                             : lengths[s] - (passes - pass);
    };
    const auto firstLivePage = [&](int pass, Size s) {
        return std::max<Size>(startOf(pass, s) + 1 - options.window.value_or(lengths[s]), 0) / cachePageTokens;
    };
    const Size count = std::ssize(lengths);
    Size ring = 1;
    for (int pass = 0; pass < passes; ++pass) {
        for (Size s = 0; s < count; ++s) {
            ring = std::max(ring, (startOf(pass + 1, s) - 1) / cachePageTokens + 1 - firstLivePage(pass, s));
        }
    }
    Ids pages(count * ring + 1);  // The last is never written.
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, std::mt19937{1});
    const int entries = std::ranges::max(lengths) / cachePageTokens + 1;
    const std::string name = deadPages == DeadPages::Poisoned ? "poisoned" : "recycled";

    for (int pass = 0; pass < passes; ++pass) {
        const bool decoding = pass >= chunks;
        Ids sequenceOf;
        Ids positions;
        Ids offsets{0};
        Ids table((count + 1) * entries, pages.back());
        for (int s = 0; s < count; ++s) {
            for (int position = startOf(pass, s); position < startOf(pass + 1, s); ++position) {
                sequenceOf.push_back(s);
                positions.push_back(position);
            }
            offsets.push_back(static_cast<std::int32_t>(positions.size()));
            for (Size entry = deadPages == DeadPages::Poisoned ? firstLivePage(pass, s) : 0; entry < entries; ++entry) {
                table[Size{s} * entries + entry] = pages[s * ring + entry % ring];
            }
        }
        positions.push_back(pass % 2 == 0 ? -1 : static_cast<int>(decoding) * entries * cachePageTokens);
        const Sequences sequences{
            trial.indices(positions), decoding ? std::nullopt : std::optional{trial.indices(offsets)},
            trial.indices(table, {count + 1, entries}), std::ssize(pages), histories.quantization};
        histories.expectPass(name, sequenceOf, positions, sequences);
    }
    trial.poison(name + ".cache");
}

Case attentionCase(const AttentionOptions& options, const Ids& lengths, Quantization quantization = {}) {
    return {nameOf("attentions", options, lengths.front(), quantization), [=](Trial& trial) {
                Histories histories{trial, options, quantization};
                for (const int length : lengths) histories.add(length);
                feed(trial, lengths, histories, DeadPages::Recycled);
                if (options.window) feed(trial, lengths, histories, DeadPages::Poisoned);
            }};
}

std::vector<Case> fp8Cases() {
    constexpr Quantization fp8 = Quantization::Fp8;
    return {attentionCase({4, 2, 32, {}, Rotary{}}, {2, 3, 66, 130}, fp8),
            attentionCase({2, 1, 64, {}, llama3Rotary}, {900, 65}, fp8),
            attentionCase(normed({6, 2, 96, {}, Rotary{}}), {170, 3}, fp8),
            attentionCase({4, 2, 128, {}, Rotary{}, 130}, {500, 64}, fp8),
            attentionCase(normed({4, 1, 256, {}, Rotary{}, 200}), {460, 201}, fp8),
            attentionCase({4, 2, 24, {}, Rotary{}, 23}, {140, 5}, fp8),
            attentionCase(normed({2, 2, 5}), {9, 70}, fp8),
            attentionCase(normed({2, 1, 510, {}, Rotary{}}), {9}, fp8),
            attentionCase(withEverything({2, 1, 10}, 4), {70, 9}, fp8),
            attentionCase(withEverything({4, 2, 64}, 16), {210, 20}, fp8),
            attentionCase(sharing(withEverything({4, 1, 512}, 128)), {140, 5}, fp8)};
}

std::vector<Case> attentionCases() {
    std::vector<Case> cases{attentionCase({4, 2, 32, {}, Rotary{}}, {2, 3, 66, 130}),
                            attentionCase({3, 3, 64, 0.05F}, {65, 2, 210}),
                            attentionCase({2, 1, 96, {}, Rotary{}}, {200, 17}),
                            attentionCase({4, 1, 128, {}, llama3Rotary}, {449, 64, 258}),
                            attentionCase({11, 1, 32, {}, Rotary{}}, {530}),
                            attentionCase({2, 1, 64, {}, llama3Rotary}, {1560, 513}),
                            attentionCase({4, 2, 24, {}, yarnRotary}, {140, 5}),
                            attentionCase({2, 2, 5}, {9, 70}),
                            attentionCase({2, 1, 256, {}, Rotary{}}, {70, 300}),

                            attentionCase(normed({2, 2, 5}), {9, 70}),
                            attentionCase(normed({9, 1, 32, {}, yarnRotary}), {70, 3}),
                            attentionCase(normed({2, 1, 64}), {70, 3}),
                            attentionCase(normed({6, 2, 96, {}, Rotary{}}), {70, 3}),
                            attentionCase(normed({18, 2, 128, {}, Rotary{}}), {20, 3}),
                            attentionCase(normed({9, 1, 256, {}, Rotary{}}), {20, 3}),
                            attentionCase(normed({2, 1, 510, {}, Rotary{}}), {9}),

                            attentionCase({2, 1, 64, {}, Rotary{}, 600}, {1300, 601}),
                            attentionCase({2, 1, 32, {}, Rotary{}, std::numeric_limits<Size>::max()}, {70}),
                            attentionCase(normed({4, 1, 256, {}, Rotary{}, 200}), {460, 201})};
    cases.insert(cases.end(), {attentionCase(withEverything({4, 2, 10}, 4), {70, 9}),
                               attentionCase(withEverything({11, 1, 32}, 6), {70, 9}),
                               attentionCase(sharing(withEverything({2, 1, 64}, 16)), {600, 20}),
                               attentionCase(withEverything({2, 2, 96}, 96), {200, 64}),
                               attentionCase(withEverything({3, 1, 128, {}, {}, 70}, 96), {300, 20}),
                               attentionCase(withEverything({4, 1, 256}, 64), {140, 20}),
                               attentionCase(withEverything({8, 2, 512}, 128), {140, 5}),
                               attentionCase({3, 1, 512, {}, {}, 37}, {194, 2}), attentionCase({18, 1, 512}, {35})});
    // Two decode steps from each of these lengths see one key fewer than the window, as many, and one and two more.
    for (const int window : {2, 23, 64, 65, 130}) {
        for (const AttentionOptions& options :
             {AttentionOptions{3, 1, 24, {}, Rotary{}, window}, AttentionOptions{1, 1, 64, {}, Rotary{}, window}}) {
            cases.push_back(attentionCase(options, {window + 257, window, window + 2}));
        }
    }
    for (const int headSize : {6, 32, 96, 128, 256}) {
        for (const int window : {1, 37}) cases.push_back(attentionCase({2, 1, headSize, {}, {}, window}, {194, 2}));
    }
    for (const auto& sizes : {std::pair{0, 8}, {5, 6}, {9, 128}}) {
        cases.push_back({"rotations " + std::to_string(sizes.first) + " " + std::to_string(sizes.second),
                         [=](Trial& trial) { rotations(trial, sizes.first, sizes.second, everyRotary()); }});
    }
    cases.push_back({"rotations 65537 2", [](Trial& trial) { rotations(trial, 65537, 2, {Rotary{}}); }});
    return cases;
}

}  // namespace

TEMPLATE_TEST_CASE("Attention agrees with float64", "[operations]", Cpu, Cuda) {
    runCases(*contextOn(TestType::id), attentionCases());
}

TEMPLATE_TEST_CASE("Each option of attention matters, and agrees with float64 alone", "[operations]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const AttentionOptions plain = normed({4, 2, 32, {}, Rotary{.originalContext = 64}});
    std::vector<AttentionOptions> changed(8, plain);
    changed[0].rotary->width = 16;
    changed[1].rotary->turningShare = 0.25;
    changed[2].rotary->queryGrowth = 1;
    changed[3].rotary = longRope(32);
    changed[3].rotary->magnitude = 1;
    changed[3].rotary->shortFactors.assign(16, 1);
    changed[4].rotary->magnitude = 1.2;
    changed[5].valueNormEpsilon = 0.7F;
    changed[6].softCap = 1;
    changed[7].sinks = "sinks";
    const int option = GENERATE(0, 1, 2, 3, 4, 5, 6, 7);
    CAPTURE(option);

    Trial trial{*context, DType::BF16};
    Histories histories{trial, changed[option], Quantization::None};
    histories.add(150);
    Histories same = histories;
    same.options = plain;
    const Matrix without = same.resultOf(histories.qkv[0]);
    const Matrix change =
        tabulate(without.rows, without.width, [&](Size r, Size c) { return histories.exact[0](r, c) - without(r, c); });
    CHECK(rootMeanSquare(change.values) > 0.1 * rootMeanSquare(without.values));
    feed(trial, {150}, histories, DeadPages::Recycled);
    trial.run();
}

TEMPLATE_TEST_CASE("Attention on an FP8 cache agrees with float64", "[operations]", Cpu, Cuda) {
    runCases(*contextOn(TestType::id), fp8Cases());
}

#if KEEL_HAS_CUDA
TEST_CASE("Attention for cards before Hopper agrees with float64", "[operations][cuda]") {
    runCases(*cardBeforeHopper(), attentionCases());
}

TEST_CASE("An FP8 cache for cards before Hopper agrees with float64", "[operations][cuda]") {
    runCases(*cardBeforeHopper(), fp8Cases());
}
#endif

TEST_CASE("Small attention on tensor cores", "[.small]") {
    runSmallCases(attentionCases(), {"attentions 2 1 64 70 normed", "attentions 9 1 32 70 normed",
                                     "attentions 2 1 128 194 window 37", "attentions 2 1 256 70"});
}

TEST_CASE("Small attention with every option", "[.small]") {
    runSmallCases(attentionCases(),
                  {"attentions 11 1 32 70 normed partial capped sinks",
                   "attentions 2 2 96 200 normed partial capped sinks", "attentions 3 1 512 194 window 37"});
}

TEST_CASE("Small attention on an FP8 cache", "[.small]") {
    runSmallCases(fp8Cases(), {"attentions 2 2 5 9 normed fp8"});
}

TEST_CASE("Small attention of other sizes", "[.small]") {
    runSmallCases(attentionCases(), {"attentions 2 2 5 9 normed", "attentions 6 2 96 70 normed", "rotations 5 6"});
}

TEST_CASE("Attention refuses options that it cannot honour", "[operations]") {
    Graph graph{DeviceSpec::named("a100")};
    const Value qkv = graph.input("qkv", DType::BF16, {1, 12});
    Sequences sequences{graph.input("positions", DType::I32, {1}), {}, graph.input("table", DType::I32, {1, 1}), 1};
    const auto attend = [&](const AttentionOptions& options) { return attention(qkv, "self", sequences, options); };
    using Error = std::invalid_argument;

    CHECK_REFUSED(attend({1, 1, 4, {}, {}, 0}), Error, "a window of one key or more, found 0");
    CHECK_REFUSED(attend({1, 1, 4, {}, {}, {}, Norm{"q"}}), Error, "found only one of queries");
    CHECK_REFUSED(attend({1, 1, 4, {}, {}, {}, {}, Norm{"k"}}), Error, "found only one of keys");
    CHECK_REFUSED(attend({1, 1, 4, {}, {}, {}, Norm{"q"}, Norm{"k", NormKind::Layer}}), Error, "'k' to be an RMS norm");
    CHECK_REFUSED(attend({1, 1, 4, {}, Rotary{.magnitude = 0}}), Error, "magnitude above zero, found 0");
    CHECK_REFUSED(attend({1, 1, 4, {}, Rotary{.scaling = RotaryScaling::Yarn, .fastTurns = -1}}), Error,
                  "turns above zero; found 10000, 8192, -1 and 1");
    CHECK_REFUSED(attend({1, 1, 4, {}, Rotary{.width = 6}}), Error, "width up to the head size of 4, found 6");
    CHECK_REFUSED(attend({1, 1, 4, {}, Rotary{.width = 3}}), Error, "an even rotary width");
    CHECK_REFUSED(attend({1, 1, 4, {}, Rotary{.turningShare = 2}}), Error, "turning pairs from 0 to 1, found 2");
    CHECK_REFUSED(attend({1, 1, 4, {}, Rotary{.scaling = RotaryScaling::LongRope}}), Error, "needs 2 short factors");
    CHECK_REFUSED(attend({1, 1, 4, {}, Rotary{.longFactors = {1, 2}}}), Error, "only LongRoPE takes");
    CHECK_REFUSED(attend({1, 1, 4, {}, Rotary{.originalContext = 0, .queryGrowth = 1}}), Error, "query growth");
    CHECK_REFUSED(attend({1, 1, 4, {}, {}, {}, {}, {}, 1e-6F}), Error, "needs norms of the queries and keys");
    CHECK_REFUSED(attend({.heads = 1, .kvHeads = 1, .headSize = 4, .softCap = 0}), Error,
                  "soft cap above zero, found 0");
    CHECK_REFUSED(attend({.heads = 1, .kvHeads = 1, .headSize = 4, .cacheOf = "other"}), Error,
                  "of its own, found 'other'");
    CHECK_REFUSED(rotate(qkv, sequences.positions, 4, longRope(4)), Error, "LongRoPE needs the sequences' lengths");
    CHECK_REFUSED(rotateQkv(qkv, sequences.positions, {1, 1, 4, {}, longRope(4)}), Error, "LongRoPE needs");
    CHECK_REFUSED(rotate(qkv, sequences.positions, 4, {.queryGrowth = 1}), Error, "take a query growth");
    sequences.quantization = Quantization::Int4;
    CHECK_REFUSED(attend({1, 1, 4}), Error, "the cache's quantization to be None or Fp8");
}
