// The CPU is made to run a step ahead here, as a GPU does, so that CI covers that too.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <map>
#include <optional>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;

/// A model, with a cache of two contexts.
struct Scale {
    const char* folder;
    int vocabulary;
    int context;
};
constexpr Scale plain{"Tests/Data/Models/llama", 96, 150};
constexpr Scale sliding{"Tests/Data/Models/qwen2", 84, 500};

/// Does things to a generator at random, and checks each result against another that runs it alone.
class RandomClient {
public:
    RandomClient(Generator& generator, Generator& alone, const Scale& scale, unsigned seed)
        : generator_(generator), alone_(alone), scale_(scale), random_(seed) {}

    void act() {
        const int choice = below(100);
        if (choice < 8 && open_.size() < 6) return submit({});
        if (choice < 16 && !kept_.empty()) return resume(pick(kept_));
        if (choice < 18 && !open_.empty()) return generator_.cancel(pick(open_));
        if (choice == 18 && !open_.empty()) return release(pick(open_));
        if (choice == 19 && !kept_.empty()) return release(pick(kept_));
        if (choice == 20) return score();
        step();
    }

    void finish() {
        while (!generator_.isIdle()) step();
        CHECK(open_.empty());
        while (!kept_.empty()) release(pick(kept_));
    }

    std::map<StopReason, int> endings;
    std::int64_t savedTokens = 0;

private:
    struct Open {
        Request request;
        Ids streamed;
    };

    int below(std::size_t limit) { return static_cast<int>(random_() % limit); }
    SequenceId pick(const auto& sequences) { return std::next(sequences.begin(), below(sequences.size()))->first; }

    Ids extended(Ids ids, int most) {
        for (int more = below(most); more > 0 || ids.empty(); --more) ids.push_back(below(scale_.vocabulary));
        ids.resize(std::min<std::size_t>(ids.size(), scale_.context));
        return ids;
    }

    void submit(const Ids& start, std::optional<SequenceId> continues = {}) {
        const Request request{
            .prompt = extended(start, continues ? 20 : scale_.context),
            .maxTokens = below(30),
            .sampling = {.temperature = static_cast<float>(below(3)),
                         .topK = below(2) * 20,
                         .seed = random_(),
                         .repetitionPenalty = below(3) == 0 ? 1.5F : 1},
            .stopIds = Ids{below(scale_.vocabulary), below(scale_.vocabulary), below(scale_.vocabulary)},
            .keep = continues || below(3) == 0,
            .continues = continues};
        open_[generator_.submit(request)] = {request};
    }

    void resume(SequenceId sequence) {
        Ids text = kept_.extract(sequence).mapped();
        if (below(2) == 0) text.resize(below(text.size() + 1));
        submit(text, sequence);
    }

    void release(SequenceId sequence) {
        generator_.release(sequence);
        kept_.erase(sequence);
        if (open_.contains(sequence)) open_[sequence].request.keep = false;
    }

    void score() {
        const Ids text = extended({}, scale_.context * 2 / 3);
        const std::vector<float> expected = alone_.score(text);
        try {
            const std::vector<float> logProbs = generator_.score(text);
            CHECK(logProbs == expected);
        } catch (const CacheFull&) {
            CHECK(keepsAny());
        }
    }

    void step() {
        Progress progress;
        try {
            progress = generator_.step();
        } catch (const CacheFull&) {
            REQUIRE(keepsAny());
            return release(kept_.empty() ? pick(open_) : pick(kept_));
        }
        for (const auto& token : progress.tokens) open_.at(token.sequence).streamed.push_back(token.id);
        for (const Completion& completion : progress.completions) check(completion);
    }

    void check(const Completion& completion) {
        auto [request, streamed] = open_.at(completion.sequence);
        open_.erase(completion.sequence);
        CHECK(streamed == completion.ids);
        ++endings[completion.stopReason];

        Completion expected = alone_.generate({request.prompt, request.maxTokens, request.sampling, request.stopIds});
        if (completion.stopReason == StopReason::Cancelled) {
            expected.ids.resize(std::min(expected.ids.size(), streamed.size()));
        } else {
            CHECK(completion.stopReason == expected.stopReason);
        }
        CHECK(completion.ids == expected.ids);
        if (!streamed.empty()) savedTokens += expected.prefilledTokens - completion.prefilledTokens;

        request.prompt.insert(request.prompt.end(), streamed.begin(), streamed.end());
        if (request.keep) kept_[completion.sequence] = request.prompt;
    }

    bool keepsAny() const {
        return !kept_.empty() || std::ranges::any_of(open_, [](const auto& open) { return open.second.request.keep; });
    }

    Generator& generator_;
    Generator& alone_;
    Scale scale_;
    std::mt19937 random_;
    std::map<SequenceId, Open> open_;
    std::map<SequenceId, Ids> kept_;
};

GeneratorOptions optionsFor(const Scale& scale) {
    return {.type = DType::F32,
            .context = scale.context,
            .sequences = 3,
            .cacheTokens = 2 * (scale.context + 63) / 128 * 128,
            .chunk = 32};
}

}  // namespace

TEMPLATE_TEST_CASE("Any mix of requests gives each the tokens that it gets alone", "[generator]", Cpu, Cuda) {
    const bool runsAhead = GENERATE(false, true);
    const unsigned seed = GENERATE(1U, 2U);
    const bool slides = GENERATE(false, true);
    CAPTURE(runsAhead, seed, slides);
    const auto context = contextOn(TestType::id);
    detail::internalsOf(*context).runsAhead = runsAhead;
    const Scale scale = slides ? sliding : plain;
    GeneratorOptions options = optionsFor(scale);
    Generator generator{*context, sourcePath(scale.folder), options};

    // A chunk as long as the context makes rings pointless.
    options.chunk = scale.context;
    REQUIRE((generator.footprint().state <
             Generator::footprint(context->getSpec(), generator.config(), options).state) == slides);
    // This cache is too small to be worth them.
    options = optionsFor(scale);
    options.cacheTokens = scale.context;
    const auto other = contextOn(TestType::id);
    Generator alone{*other, sourcePath(scale.folder), options};
    const MemoryUse loaded = context->getMemoryUse();

    RandomClient client{generator, alone, scale, seed};
    for (int action = 0; action < 1000; ++action) client.act();
    client.finish();

    CHECK(client.endings.size() == 4);
    CHECK(client.savedTokens > 500);
    CHECK(context->getMemoryUse().allocations == loaded.allocations);

    // Two whole contexts run together only if every page has come back.
    for (int i = 0; i < 2; ++i) generator.submit({.prompt = Ids(scale.context - 1), .keep = true});
    CHECK(generator.step().completions.size() == 2);
}

TEMPLATE_TEST_CASE("One step is in flight beyond those delivered, and none past a limit", "[generator]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    detail::internalsOf(*context).runsAhead = true;
    Generator generator{*context, sourcePath(plain.folder), optionsFor(plain)};
    std::int32_t sampled = 0;
    context->setActivationObserver(
        [&](std::string_view node, const TensorView&) { sampled += node == "sample" ? 1 : 0; });
    const Request request{.prompt = {1, 2, 3}, .maxTokens = 8, .sampling = {.temperature = 1}, .stopIds = Ids{}};
    generator.submit(request);
    Ids inFlight;
    Ids expected;
    while (!generator.isIdle()) {
        for (const auto& token : generator.step().tokens) expected.push_back(token.id);
        inFlight.push_back(sampled - static_cast<std::int32_t>(expected.size()));
    }
    CHECK(inFlight == Ids{1, 1, 1, 1, 1, 1, 0});
    context->setActivationObserver({});

    // A profile takes the place of the step in flight.
    generator.submit(request);
    generator.step();
    generator.profile(Ids(64));
    Progress last;
    while (!generator.isIdle()) last = generator.step();
    CHECK(last.completions.at(0).ids == expected);
}
