// Rotation and causal attention against the float64 reference, on both devices and in every type.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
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

import Keel.Test.Trial;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using Size = std::int64_t;

constexpr Rotary llama3Rotary{.theta = 500000, .scaling = RotaryScaling::Llama3, .factor = 8, .originalContext = 256};
constexpr Rotary yarnRotary{.scaling = RotaryScaling::Yarn, .factor = 4, .originalContext = 2048, .magnitude = 1.14};

/// The first few differ in one setting each. They share a graph, where their tables must not be taken for each other.
std::vector<Rotary> everyRotary() {
    std::vector<Rotary> rotaries(5, yarnRotary);
    rotaries[1].fastTurns = 8;
    rotaries[2].slowTurns = 1e-9;
    rotaries[3].blendsWholePairs = false;
    rotaries[4].originalContext = 6;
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

/// Whole sequences, and what attention should make of them.
class Histories {
public:
    const AttentionOptions options;
    const Quantization quantization;
    std::vector<Matrix> qkv;
    std::vector<Matrix> exact;

    Histories(Trial& trial, AttentionOptions settings, Quantization format)
        : options(std::move(settings)), quantization(format), trial_(trial) {}

    /// Adds a sequence, whose first `shared` rows are those of the first.
    void add(int length, int shared = 0) {
        Matrix all = trial_.random(length, queryWidth_ + 2 * keyWidth_);
        if (isFp8()) avoidTies(all);
        if (shared > 0) std::copy_n(qkv[0].values.begin(), shared * all.width, all.values.begin());
        const auto cached = [&](const Matrix& x) { return isFp8() ? roundedToFp8(x, options.headSize) : x; };
        exact.push_back(attended(prepared(columns(all, 0, queryWidth_), options.queryNorm, queryGain_, 0),
                                 cached(keysOf(all, 0)), cached(columns(all, queryWidth_ + keyWidth_, keyWidth_)),
                                 options.headSize, options.scale.value_or(1 / std::sqrt(options.headSize)),
                                 options.window));
        qkv.push_back(std::move(all));
    }

private:
    bool isFp8() const { return quantization == Quantization::Fp8; }

    Matrix gainOf(const std::optional<Norm>& norm) const {
        if (!norm) return Matrix{};
        return trial_.vector(norm->name + ".weight", options.headSize, 1 - norm->gainOffset) +
               tabulate(1, options.headSize, [&](Size, Size) { return norm->gainOffset; });
    }

    Matrix prepared(Matrix x, const std::optional<Norm>& norm, const Matrix& gain, int firstPosition) const {
        if (norm) {
            const Matrix heads{x.rows * x.width / options.headSize, options.headSize, x.values};
            x.values = (normalized(heads, norm->kind, norm->epsilon) * gain).values;
        }
        Ids positions(x.rows);
        std::iota(positions.begin(), positions.end(), firstPosition);
        return options.rotary ? rotated(x, positions, options.headSize, *options.rotary) : x;
    }

    Matrix keysOf(const Matrix& rows, int firstPosition) const {
        return prepared(columns(rows, queryWidth_, keyWidth_), options.keyNorm, keyGain_, firstPosition);
    }

    /// Draws again each row with a key so near a tie that fp32 might round it the other way.
    void avoidTies(Matrix& all) const {
        if (!options.rotary && !options.keyNorm) return;
        // The first row is not turned, so without a norm its ties are exact.
        for (int r = options.keyNorm ? 0 : 1; r < all.rows; ++r) {
            Matrix row;
            Matrix keys;
            do {
                row = trial_.random(1, all.width);
                keys = keysOf(row, r);
            } while (roundedToFp8(keys, options.headSize, -1e-6).values !=
                     roundedToFp8(keys, options.headSize, 1e-6).values);
            std::ranges::copy(row.values, &all(r, 0));
        }
    }

    Trial& trial_;
    Size queryWidth_ = Size{options.heads} * options.headSize;
    Size keyWidth_ = Size{options.kvHeads} * options.headSize;
    Matrix queryGain_ = gainOf(options.queryNorm);
    Matrix keyGain_ = gainOf(options.keyNorm);
};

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
        const Size live = std::ssize(positions);
        positions.push_back(pass % 2 == 0 ? -1 : static_cast<int>(decoding) * entries * cachePageTokens);
        const auto rowsOf = [&](const std::vector<Matrix>& whole, double padding) {
            return tabulate(live + 1, whole[0].width,
                            [&](Size r, Size c) { return r < live ? whole[sequenceOf[r]](positions[r], c) : padding; });
        };
        const Sequences sequences{
            trial.indices(positions), decoding ? std::nullopt : std::optional{trial.indices(offsets)},
            trial.indices(table, {count + 1, entries}), std::ssize(pages), histories.quantization};
        trial.expect(attention(trial.input(rowsOf(histories.qkv, 1), trial.type()), name, sequences, options),
                     rowsOf(histories.exact, 0), Rounded::Repeatedly);
    }
    trial.poison(name + ".cache");
}

std::string nameOf(std::string name, const AttentionOptions& options, int length, Quantization quantization) {
    for (const int size : {options.heads, options.kvHeads, options.headSize, length})
        name += " " + std::to_string(size);
    if (options.window) name += " window " + std::to_string(*options.window);
    if (options.queryNorm) name += " normed";
    return quantization == Quantization::Fp8 ? name + " fp8" : name;
}

Case attentionCase(const AttentionOptions& options, const Ids& lengths, Quantization quantization = {}) {
    return {nameOf("attentions", options, lengths.front(), quantization), [=](Trial& trial) {
                Histories histories{trial, options, quantization};
                for (const int length : lengths) histories.add(length);
                feed(trial, lengths, histories, DeadPages::Recycled);
                if (options.window) feed(trial, lengths, histories, DeadPages::Poisoned);
            }};
}

/// A sequence of a server's batch.
struct Request {
    int cached = 0;       ///< Its tokens before the mixed pass.
    int rows = 0;         ///< In the mixed pass.
    int sharedPages = 0;  ///< With the last request, which fills them in the same pass as this one first reads them.
};

/// A pass that fills the cache, a mixed pass with empty sequences and padding, and a decode step.
void serve(Trial& trial, const AttentionOptions& options, const std::vector<Request>& requests,
           Quantization quantization) {
    const int count = static_cast<int>(requests.size());
    const auto requestOf = [&](int history) { return requests[count - 1 - history]; };
    Histories histories{trial, options, quantization};
    int entries = 1;
    for (int history = 0; history < count; ++history) {
        const auto [cached, rows, sharedPages] = requestOf(history);
        histories.add(cached + rows + 1, sharedPages * cachePageTokens);
        entries = std::max(entries, (cached + rows) / cachePageTokens + 1);
    }
    const int sequences = count + 3;
    Ids table(Size{sequences} * entries, -1);
    int pages = 0;
    for (int s = count - 1; s >= 0; --s) {
        for (int entry = 0; entry <= (requests[s].cached + requests[s].rows) / cachePageTokens; ++entry) {
            table[s * entries + entry] = entry < requests[s].sharedPages ? entry : pages++;
        }
    }

    for (int pass = 0; pass < 3; ++pass) {
        Ids historyOf;
        Ids positions;
        Ids offsets{0};
        for (int s = 0; s < count; ++s) {
            const auto [cached, rows, sharedPages] = requests[s];
            const Ids starts{sharedPages * cachePageTokens, cached, cached + rows, cached + rows + 1};
            for (int position = starts[pass]; position < starts[pass + 1]; ++position) {
                historyOf.push_back(count - 1 - s);
                positions.push_back(position);
            }
            offsets.push_back(static_cast<std::int32_t>(positions.size()));
        }
        offsets.resize(sequences + 1, offsets.back());
        positions.resize(positions.size() + 3, -1);
        const auto rowsOf = [&](const std::vector<Matrix>& whole) {
            return tabulate(std::ssize(positions), whole[0].width, [&](Size r, Size c) {
                return positions[r] < 0 ? 0 : whole[historyOf[r]](positions[r], c);
            });
        };
        const Sequences batch{trial.indices(positions),
                              pass == 2 ? std::nullopt : std::optional{trial.indices(offsets)},
                              trial.indices(table, {sequences, entries}), pages, quantization};
        trial.expect(attention(trial.input(rowsOf(histories.qkv), trial.type()), "self", batch, options),
                     rowsOf(histories.exact), Rounded::Repeatedly);
    }
    trial.poison("self.cache");
}

Case servingCase(const AttentionOptions& options, const std::vector<Request>& requests, Quantization quantization) {
    return {nameOf("serves", options, static_cast<int>(requests.size()), quantization),
            [=](Trial& trial) { serve(trial, options, requests, quantization); }};
}

AttentionOptions normed(AttentionOptions options) {
    options.queryNorm = Norm{.name = "queryNorm", .epsilon = 0.1F};
    options.keyNorm = Norm{.name = "keyNorm", .epsilon = 0.4F, .gainOffset = 1};
    return options;
}

std::vector<Case> servingCases(Quantization quantization) {
    // Decoding rows with and without common pages, checks of drafts, an idle sequence, and chunks of prompts.
    std::vector<Request> mixed{{5, 1}, {128, 1, 2}, {190, 1, 2}, {70, 1, 1}, {63, 1}, {140, 4, 2}, {60, 8}, {9, 0}};
    mixed.insert(mixed.end(), 10, {130, 1, 2});
    mixed.insert(mixed.end(), {{0, 17}, {64, 70, 1}, {3, 16}, {135, 9}});
    std::vector<Request> many(530);
    for (int s = 0; s < std::ssize(many); ++s) many[s] = {s % 5, s % 3};
    const std::vector<Request> fewAndLong{{700, 1, 3}, {200, 1, 3}, {830, 9}};
    return {servingCase({4, 1, 128, {}, llama3Rotary}, mixed, quantization),
            servingCase({3, 1, 64, {}, Rotary{}, 100}, mixed, quantization),
            servingCase({2, 2, 32}, mixed, quantization),
            servingCase(normed({2, 1, 256, {}, Rotary{}}), {{70, 1, 1}, {64, 1, 1}, {0, 40}, {66, 7}}, quantization),
            servingCase({35, 1, 32}, {{30, 1}, {20, 3}}, quantization), servingCase({2, 1, 32}, many, quantization),
            servingCase({2, 1, 96}, fewAndLong, quantization),
            // Passes of so few rows take one kernel.
            servingCase({4, 1, 128, {}, llama3Rotary}, {{600, 4}}, quantization),
            servingCase(normed({3, 1, 64, {}, Rotary{}, 40}), {{64, 1, 1}, {61, 3}}, quantization),
            servingCase(normed({2, 2, 256, {}, Rotary{}}), {{64, 2, 1}, {62, 2}}, quantization),
            servingCase({9, 1, 96, {}, Rotary{}}, {{15, 2}, {0, 2}}, quantization)};
}

std::vector<Case> fp8Cases() {
    constexpr Quantization fp8 = Quantization::Fp8;
    std::vector<Case> cases = servingCases(fp8);
    cases.insert(cases.end(), {attentionCase({4, 2, 32, {}, Rotary{}}, {2, 3, 66, 130}, fp8),
                               attentionCase({2, 1, 64, {}, llama3Rotary}, {900, 65}, fp8),
                               attentionCase(normed({6, 2, 96, {}, Rotary{}}), {170, 3}, fp8),
                               attentionCase({4, 2, 128, {}, Rotary{}, 130}, {500, 64}, fp8),
                               attentionCase(normed({4, 1, 256, {}, Rotary{}, 200}), {460, 201}, fp8),
                               attentionCase({4, 2, 24, {}, Rotary{}, 23}, {140, 5}, fp8),
                               attentionCase(normed({2, 2, 5}), {9, 70}, fp8),
                               attentionCase(normed({2, 1, 510, {}, Rotary{}}), {9}, fp8)});
    return cases;
}

std::vector<Case> attentionCases() {
    std::vector<Case> cases{attentionCase({4, 2, 32, {}, Rotary{}}, {2, 3, 66, 130}),
                            attentionCase({3, 3, 64, 0.05F}, {65, 2, 210}),
                            attentionCase({2, 1, 96, {}, Rotary{}}, {200, 17}),
                            attentionCase({4, 1, 128, {}, llama3Rotary}, {400, 64}),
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

TEMPLATE_TEST_CASE("Attention serves mixed passes, and reads pages that the same pass fills", "[operations]", Cpu,
                   Cuda) {
    runCases(*contextOn(TestType::id), servingCases(Quantization::None));
}

TEMPLATE_TEST_CASE("Attention on an FP8 cache agrees with float64", "[operations]", Cpu, Cuda) {
    runCases(*contextOn(TestType::id), fp8Cases());
}

#if KEEL_HAS_CUDA
TEST_CASE("Attention for cards before Hopper agrees with float64", "[operations][cuda]") {
    const auto context = contextOn(Cuda::id);
    detail::queueOf(*context).overlapsKernels = false;
    runCases(*context, attentionCases());
}

TEST_CASE("Mixed passes for cards before Hopper agree with float64", "[operations][cuda]") {
    const auto context = contextOn(Cuda::id);
    detail::queueOf(*context).overlapsKernels = false;
    runCases(*context, servingCases(Quantization::None));
}

TEST_CASE("An FP8 cache for cards before Hopper agrees with float64", "[operations][cuda]") {
    const auto context = contextOn(Cuda::id);
    detail::queueOf(*context).overlapsKernels = false;
    runCases(*context, fp8Cases());
}
#endif

TEST_CASE("Small attention on tensor cores", "[.small]") {
    runSmallCases(attentionCases(), {"attentions 2 1 64 70 normed", "attentions 9 1 32 70 normed",
                                     "attentions 2 1 128 194 window 37", "attentions 2 1 256 70"});
}

TEST_CASE("Small attention in mixed passes", "[.small]") {
    runSmallCases(servingCases(Quantization::None), {"serves 2 1 256 4 normed", "serves 3 1 64 2 window 40 normed"});
}

TEST_CASE("Small attention that splits a run", "[.small]") {
    runSmallCases(servingCases(Quantization::None), {"serves 2 1 96 3"});
}

TEST_CASE("Small attention on an FP8 cache", "[.small]") {
    runSmallCases(fp8Cases(), {"serves 2 1 256 4 normed fp8", "serves 3 1 64 2 window 40 normed fp8",
                               "attentions 2 2 5 9 normed fp8"});
}

TEST_CASE("Small attention of other sizes", "[.small]") {
    runSmallCases(attentionCases(), {"attentions 2 2 5 9 normed", "attentions 6 2 96 70 normed", "rotations 5 6"});
}

TEMPLATE_TEST_CASE("Many rows decode against long histories of few pages", "[operations]", Cpu, Cuda) {
    // Enough work for each block of a large card to go through several batches of pages, at little cost to the
    // reference.
    constexpr int headSize = 32;
    constexpr int rows = 300;
    constexpr int pages = 3;
    constexpr int entries = 120;
    const auto context = contextOn(TestType::id);
    const Quantization quantization = GENERATE(Quantization::None, Quantization::Fp8);
    Trial trial{*context, DType::BF16};
    const AttentionOptions options{1, 1, headSize};
    const auto cached = [&](const Matrix& x) {
        return quantization == Quantization::Fp8 ? roundedToFp8(x, headSize) : x;
    };
    const Operand old = trial.input(Size{pages} * cachePageTokens, Size{3} * headSize);
    Ids positions(old.exact.rows);
    std::iota(positions.begin(), positions.end(), 0);
    attention(old.value, "self",
              {trial.indices(positions), trial.indices({0, pages * cachePageTokens}),
               trial.indices({0, 1, 2}, {1, pages}), pages, quantization},
              options);

    // A row's own page is missing, so it sees one key and value of zeros after those of its history.
    const Operand fresh = trial.input(rows, Size{3} * headSize);
    const Matrix stored = cached(old.exact);
    Ids table(Size{rows} * entries, -1);
    positions.clear();
    Matrix exact{rows, headSize};
    for (int r = 0; r < rows; ++r) {
        const int length = r * 37 % entries;
        std::vector<int> visits(pages);
        for (int entry = 0; entry < length; ++entry)
            ++visits[table[r * entries + entry] = (r / 5 + entry * (r % 2)) % pages];
        positions.push_back(length * cachePageTokens);
        double total = 1;
        for (Size key = 0; key < stored.rows; ++key) {
            double score = 0;
            for (int e = 0; e < headSize; ++e) score += fresh.exact(r, e) * stored(key, headSize + e);
            const double weight = visits[key / cachePageTokens] * std::exp(score / std::sqrt(headSize));
            for (int e = 0; e < headSize; ++e) exact(r, e) += weight * stored(key, 2 * headSize + e);
            total += weight;
        }
        for (int e = 0; e < headSize; ++e) exact(r, e) /= total;
    }
    trial.expect(
        attention(fresh.value, "self",
                  {trial.indices(positions), {}, trial.indices(table, {rows, entries}), pages, quantization}, options),
        exact, Rounded::Repeatedly);
    trial.run();
}

TEMPLATE_TEST_CASE("A cache of NaN gives what a cache of zeros does", "[operations]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const DType type = GENERATE(DType::F32, DType::BF16, DType::F16);
    const int headSize = GENERATE(8, 32, 64, 256);
    const Quantization quantization = GENERATE(Quantization::None, Quantization::Fp8);
    Graph graph{context->getSpec()};
    const Value table = graph.input("table", DType::I32, {2, 1});
    const auto attend = [&](const std::string& pass, Size rows, const std::optional<Value>& offsets) {
        const Sequences sequences{graph.input(pass + ".positions", DType::I32, {rows}), offsets, table, 2,
                                  quantization};
        graph.output(pass, attention(graph.input(pass + ".qkv", type, {rows, Size{4} * headSize}), "self", sequences,
                                     {2, 1, headSize}));
    };
    attend("prefill", 4, graph.input("offsets", DType::I32, {3}));
    attend("decode", 2, std::nullopt);
    Network network{*context, Plan{graph}};
    network.write("table", Ids{0, 1});
    network.write("offsets", Ids{0, 1, 4});
    network.write("prefill.positions", Ids{0, 0, 1, 2});
    network.write("decode.positions", Ids{1, 3});
    for (const char* qkv : {"prefill.qkv", "decode.qkv"}) context->fillNormal(network.view(qkv), 0, 1);

    const auto resultsWith = [&](std::uint8_t fill) {
        context->fillBytes(network.view("self.cache").data, fill, network.view("self.cache").bytes());
        network.run();
        return std::pair{download(*context, network.view("prefill")), download(*context, network.view("decode"))};
    };
    CHECK((resultsWith(0xff) == resultsWith(0)));
}

TEMPLATE_TEST_CASE("A page that the cache lacks is not written, and reads as zeros", "[operations][bounds]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const int headSize = GENERATE(8, 32, 64);
    const std::int32_t missing = GENERATE(-1, 2, INT32_MAX, INT32_MIN);
    const bool decoding = GENERATE(false, true);
    const Quantization quantization = GENERATE(Quantization::None, Quantization::Fp8);
    CAPTURE(headSize, missing, decoding, quantization);
    Trial trial{*context, DType::BF16};
    const Ids table{0, missing, 1, missing};
    const Size length = 3 * cachePageTokens + 2;
    const Matrix qkv = trial.random(length, Size{3} * headSize);
    const Matrix cached = quantization == Quantization::Fp8 ? roundedToFp8(qkv, headSize) : qkv;
    const Matrix stored =
        tabulate(length, qkv.width, [&](Size r, Size c) { return r / cachePageTokens % 2 == 0 ? cached(r, c) : 0; });
    const Matrix exact = attended(columns(qkv, 0, headSize), columns(stored, headSize, headSize),
                                  columns(stored, Size{2} * headSize, headSize), headSize, 1 / std::sqrt(headSize), {});

    const auto feedRows = [&](int first, int count) {
        const auto rowsOf = [&](const Matrix& all) {
            return tabulate(count, all.width, [&](Size r, Size c) { return all(first + r, c); });
        };
        Ids positions(count);
        std::iota(positions.begin(), positions.end(), first);
        const Sequences sequences{trial.indices(positions),
                                  count == 1 ? std::nullopt : std::optional{trial.indices({0, count})},
                                  trial.indices(table, {1, 4}), 2, quantization};
        trial.expect(attention(trial.input(rowsOf(qkv), trial.type()), "self", sequences, {1, 1, headSize}),
                     rowsOf(exact), Rounded::Repeatedly);
    };
    const int prompt = decoding ? 3 * cachePageTokens - 1 : length;
    feedRows(0, prompt);
    for (int position = prompt; position < length; ++position) feedRows(position, 1);
    trial.poison("self.cache");
    trial.run();
}

TEMPLATE_TEST_CASE("Attention keeps to its own memory whatever its indices hold", "[operations][bounds]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const int headSize = GENERATE(8, 32, 64);
    const Size rows = GENERATE(7, 70);
    Graph graph{context->getSpec()};
    const Value qkv = graph.input("qkv", DType::BF16, {rows, Size{3} * headSize});
    const Value offsets = graph.input("offsets", DType::I32, {4});
    Sequences sequences{graph.input("positions", DType::I32, {rows}), offsets,
                        graph.input("table", DType::I32, {rows, 2}), 3,
                        GENERATE(Quantization::None, Quantization::Fp8)};
    attention(qkv, "prefill", sequences, {1, 1, headSize, {}, Rotary{}, 50});
    sequences.offsets.reset();
    attention(qkv, "decode", sequences, {1, 1, headSize, {}, Rotary{}});
    bidirectionalAttention(qkv, "both", offsets, {1, headSize});
    Network network{*context, Plan{graph, Placement::Guarded}};

    const Ids odd{INT32_MIN, -1, 0, 1, 2, 3, 40, 63, 64, 70, 71, 127, 128, 1 << 25, INT32_MAX};
    std::mt19937 random{1};
    for (int round = 0; round < 40; ++round) {
        for (const char* name : {"offsets", "positions", "table"}) {
            Ids values(network.view(name).shape.elements());
            std::ranges::generate(values, [&] { return odd[random() % odd.size()]; });
            network.write(name, values);
        }
        CHECK_NOTHROW(network.run());
    }
}

TEMPLATE_TEST_CASE("An FP8 cache keeps the precision of very small and very large heads", "[operations]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const int headSize = GENERATE(8, 64);
    const int rows = GENERATE(7, 20, 100);
    const double keySize = GENERATE(0x1p-9, 0x1p13);
    Trial trial{*context, GENERATE(DType::BF16, DType::F16)};
    CAPTURE(headSize, rows, keySize, toString(trial.type()));
    const Matrix sizes = tabulate(1, Size{3} * headSize, [&](Size, Size c) { return c < headSize ? 1 : keySize; });
    Matrix qkv = trial.random(rows, sizes.width) * sizes;
    qkv.values = decode(trial.type(), encode(trial.type(), qkv.values));
    const Matrix cached = roundedToFp8(qkv, headSize);
    const auto scale = static_cast<float>(0.125 / keySize);

    Ids positions(rows);
    std::iota(positions.begin(), positions.end(), 0);
    const Sequences sequences{trial.indices(positions), trial.indices({0, rows}), trial.indices({1, 0}, {1, 2}), 2,
                              Quantization::Fp8};
    trial.expect(attention(trial.input(qkv, trial.type()), "self", sequences, {1, 1, headSize, scale}),
                 attended(columns(qkv, 0, headSize), columns(cached, headSize, headSize),
                          columns(cached, Size{2} * headSize, headSize), headSize, scale),
                 Rounded::Repeatedly);
    trial.run();
}

TEMPLATE_TEST_CASE("A value beyond an FP8 cache's range spoils its own sequence and no other", "[operations]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    constexpr Size headSize = 64;
    const Size rows = GENERATE(2, 20);
    Graph graph{context->getSpec()};
    const Sequences sequences{graph.input("positions", DType::I32, {rows}),
                              {},
                              graph.input("table", DType::I32, {rows, 2}),
                              3,
                              Quantization::Fp8};
    graph.output("y",
                 attention(graph.input("qkv", DType::BF16, {rows, 3 * headSize}), "self", sequences, {1, 1, headSize}));
    Network network{*context, Plan{graph}};
    CHECK(network.view("self.cache").bytes() == 3 * 2 * 64 * (headSize + 1));

    // Queries of zero weigh the 65 values alike, of which the first 64 are a shared page of zeros.
    std::vector<double> qkv(rows * 3 * headSize);
    qkv[2 * headSize] = 57344;
    qkv[5 * headSize] = 57600;
    network.write("qkv", encode(DType::BF16, qkv));
    Ids positions{64, 64};
    Ids table{0, 1, 0, 2};
    positions.resize(rows, -1);
    table.resize(2 * rows);
    network.write("positions", positions);
    network.write("table", table);
    network.run();
    const std::vector<double> y = download(*context, network.view("y"));
    CHECK(std::abs(y[0] - 57344.0 / 65) <= 2);
    CHECK(y[1] == 0);
    CHECK_FALSE(std::isfinite(y[headSize]));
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
    sequences.quantization = Quantization::Int4;
    CHECK_REFUSED(attend({1, 1, 4}), Error, "the cache's quantization to be None or Fp8");
}
