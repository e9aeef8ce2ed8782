// Causal attention in a server's passes, which mix prompts with decoding and share pages.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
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
        const Sequences batch{trial.indices(positions),
                              pass == 2 ? std::nullopt : std::optional{trial.indices(offsets)},
                              trial.indices(table, {sequences, entries}), pages, quantization};
        histories.expectPass("self", historyOf, positions, batch);
    }
    trial.poison("self.cache");
}

Case servingCase(const AttentionOptions& options, const std::vector<Request>& requests, Quantization quantization) {
    return {nameOf("serves", options, static_cast<int>(requests.size()), quantization),
            [=](Trial& trial) { serve(trial, options, requests, quantization); }};
}

std::vector<Case> servingCases(Quantization quantization) {
    // Decoding rows with and without common pages, checks of drafts, an idle sequence, and chunks of prompts.
    std::vector<Request> mixed{{5, 1}, {128, 1, 2}, {190, 1, 2}, {70, 1, 1}, {63, 1}, {140, 4, 2}, {60, 8}, {9, 0}};
    mixed.insert(mixed.end(), 10, {130, 1, 2});
    mixed.insert(mixed.end(), {{0, 17}, {64, 70, 1}, {3, 16}, {135, 9}});
    std::vector<Request> many(530);
    for (int s = 0; s < std::ssize(many); ++s) many[s] = {s % 5, s % 3};
    const std::vector<Request> brief{{5, 1}, {70, 1, 1}, {64, 1, 1}, {9, 0}, {20, 4}, {0, 40}, {3, 1}, {66, 30}};
    const std::vector<Request> fewAndLong{{700, 1, 3}, {200, 1, 3}, {830, 9}};
    return {servingCase({4, 1, 128, {}, llama3Rotary}, mixed, quantization),
            servingCase({3, 1, 64, {}, Rotary{}, 100}, mixed, quantization),
            servingCase({2, 2, 32}, mixed, quantization),
            servingCase(normed({2, 1, 256, {}, Rotary{}}), {{70, 1, 1}, {64, 1, 1}, {0, 40}, {66, 7}}, quantization),
            servingCase({35, 1, 32}, {{30, 1}, {20, 3}}, quantization), servingCase({2, 1, 32}, many, quantization),
            servingCase({2, 1, 96}, fewAndLong, quantization),
            servingCase(sharing(withEverything({6, 2, 64}, 16)), brief, quantization),
            servingCase(sharing(withEverything({3, 1, 512}, 128)), brief, quantization),
            // Passes of so few rows take one kernel.
            servingCase({4, 1, 128, {}, llama3Rotary}, {{600, 4}}, quantization),
            servingCase(normed({3, 1, 64, {}, Rotary{}, 40}), {{64, 1, 1}, {61, 3}}, quantization),
            servingCase(normed({2, 2, 256, {}, Rotary{}}), {{64, 2, 1}, {62, 2}}, quantization),
            servingCase({9, 1, 96, {}, Rotary{}}, {{15, 2}, {0, 2}}, quantization),
            servingCase(withEverything({3, 1, 96}, 36), {{20, 2}, {70, 3}}, quantization),
            servingCase(sharing(withEverything({4, 2, 256}, 64)), {{20, 2}, {140, 3}}, quantization)};
}

}  // namespace

TEMPLATE_TEST_CASE("Attention serves mixed passes, and reads pages that the same pass fills", "[operations]", Cpu,
                   Cuda) {
    runCases(*contextOn(TestType::id), servingCases(GENERATE(Quantization::None, Quantization::Fp8)));
}

#if KEEL_HAS_CUDA
TEST_CASE("Mixed passes for cards before Hopper agree with float64", "[operations][cuda]") {
    runCases(*cardBeforeHopper(), servingCases(GENERATE(Quantization::None, Quantization::Fp8)));
}
#endif

TEST_CASE("Small attention in mixed passes", "[.small]") {
    runSmallCases(servingCases(Quantization::None), {"serves 2 1 256 4 normed", "serves 3 1 64 2 window 40 normed"});
}

TEST_CASE("Small mixed passes with every option", "[.small]") {
    runSmallCases(servingCases(Quantization::None), {"serves 3 1 96 2 normed partial capped sinks",
                                                     "serves 6 2 64 8 normed partial capped sinks shared"});
    runSmallCases(servingCases(Quantization::Fp8), {"serves 3 1 512 8 normed partial capped sinks shared fp8"});
}

TEST_CASE("Small attention that splits a run", "[.small]") {
    runSmallCases(servingCases(Quantization::None), {"serves 2 1 96 3"});
}

TEST_CASE("Small mixed passes on an FP8 cache", "[.small]") {
    runSmallCases(servingCases(Quantization::Fp8),
                  {"serves 2 1 256 4 normed fp8", "serves 3 1 64 2 window 40 normed fp8"});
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
