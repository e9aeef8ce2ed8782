// The CPU is made to run a step ahead here, as a GPU does, so that CI covers that too.

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <map>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Support/Checks.h"

#include "Support/Requests.h"

#include "Models/MadeUpDecoder.h"

using namespace keel;
using namespace keel::test;

namespace {

/// A model, with a cache of two contexts.
struct Scale {
    const char* folder;
    int context;
};
constexpr Scale plain{"llama", 150};
constexpr Scale sliding{"qwen2", 500};

struct Tally {
    std::map<StopReason, int> endings;
    std::int64_t savedTokens = 0;   ///< By continuing.
    std::int64_t sharedTokens = 0;  ///< By any other request.
    std::int64_t acceptedTokens = 0;
};

/// Does things to a generator at random, and checks each result against another that runs it alone.
class RandomClient {
public:
    RandomClient(Generator& generator, Generator& alone, unsigned seed, Tally& tally)
        : generator_(generator), alone_(alone), random_(seed), tally_(tally) {}

    void act() {
        const int choice = below(100);
        if (choice < 1 && open_.size() < 6) return submit(randomIds(context_ - 20, 0));
        if (choice < 4 && open_.size() < 6) return submit({});
        if (choice < 8 && open_.size() < 6) return submit(randomIds(64 + below(context_ / 2), below(3)));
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

    int longestStall = 0;  ///< Steps in a row that gave the oldest request nothing.

private:
    struct Open {
        Request request;
        std::size_t order = 0;
        Ids streamed;
    };

    int below(std::size_t limit) { return static_cast<int>(random_() % limit); }
    SequenceId pick(const auto& sequences) { return std::next(sequences.begin(), below(sequences.size()))->first; }

    Ids extended(Ids ids, int most) {
        for (int more = below(most); more > 0 || ids.empty(); --more) ids.push_back(below(vocabulary_));
        ids.resize(std::min<std::size_t>(ids.size(), context_));
        return ids;
    }

    void submit(const Ids& start, std::optional<SequenceId> continues = {}) {
        Request request{.prompt = extended(start, start.empty() ? context_ : 20),
                        .maxTokens = below(4) == 0 ? 1'000'000 : below(30),
                        .sampling = {.temperature = static_cast<float>(below(3)),
                                     .topK = below(2) * 20,
                                     .seed = random_(),
                                     // The last rewards repeats, so that guesses come true.
                                     .repetitionPenalty = std::array{1.0F, 1.5F, 0.05F}[below(3)]},
                        .stopIds = Ids{below(vocabulary_), below(vocabulary_), below(vocabulary_)},
                        .keep = continues || below(3) == 0,
                        .continues = continues,
                        .scope = below(5) == 0 ? "other" : ""};
        if (below(4) == 0) request.steering = {.frequencyPenalty = 0.5F, .bannedTokens = {below(9)}, .minTokens = 5};
        if (below(8) == 0) {
            request.mask = [](std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed) {
                allowed[generated.empty() ? 0 : generated.back() % 2] = 0;
            };
        }
        open_[generator_.submit(request)] = {request, ++submitted_};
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
        const Ids text = extended({}, context_ * 2 / 3);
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
        noteStall(progress);
        for (const auto& token : progress.tokens) open_.at(token.sequence).streamed.push_back(token.id);
        for (const Completion& completion : progress.completions) check(completion);
    }

    void noteStall(const Progress& progress) {
        const auto oldest = std::ranges::min_element(open_, {}, [](const auto& open) { return open.second.order; });
        const bool isServed = oldest == open_.end() ||
                              std::ranges::count(progress.tokens, oldest->first, &Progress::Token::sequence) > 0 ||
                              std::ranges::count(progress.completions, oldest->first, &Completion::sequence) > 0;
        stall_ = isServed ? 0 : stall_ + 1;
        longestStall = std::max(longestStall, stall_);
    }

    void check(const Completion& completion) {
        auto [request, order, streamed] = open_.at(completion.sequence);
        open_.erase(completion.sequence);
        CHECK(streamed == completion.ids);
        ++tally_.endings[completion.stopReason];

        Request plainly = request;
        plainly.keep = false;
        plainly.continues.reset();
        Completion expected = alone_.generate(plainly);
        if (completion.stopReason == StopReason::Cancelled) {
            expected.ids.resize(std::min(expected.ids.size(), streamed.size()));
        } else {
            CHECK(completion.stopReason == expected.stopReason);
        }
        CHECK(completion.ids == expected.ids);
        if (!streamed.empty()) {
            (request.continues ? tally_.savedTokens : tally_.sharedTokens) +=
                expected.prefilledTokens - completion.prefilledTokens;
        }
        tally_.acceptedTokens += completion.acceptedTokens;

        request.prompt.insert(request.prompt.end(), streamed.begin(), streamed.end());
        if (request.keep) kept_[completion.sequence] = request.prompt;
    }

    bool keepsAny() const {
        return !kept_.empty() || std::ranges::any_of(open_, [](const auto& open) { return open.second.request.keep; });
    }

    Generator& generator_;
    Generator& alone_;
    int vocabulary_ = static_cast<int>(generator_.config().vocabulary);
    int context_ = static_cast<int>(generator_.contextTokens());
    std::mt19937 random_;
    Tally& tally_;
    std::map<SequenceId, Open> open_;
    std::map<SequenceId, Ids> kept_;
    std::size_t submitted_ = 0;
    int stall_ = 0;
};

GeneratorOptions optionsFor(const Scale& scale) {
    return {.type = DType::F32,
            .context = scale.context,
            .sequences = 3,
            .cacheTokens = 2 * (scale.context + 63) / 128 * 128,
            .chunk = 32};
}

/// The seed also chooses whether the host runs ahead, and whether it speculates.
void runRandomClient(DeviceId device, bool slides, unsigned seed, Tally& tally) {
    const bool runsAhead = seed % 2 == 1;
    const bool guesses = seed % 4 >= 2;
    CAPTURE(runsAhead, slides, guesses, seed);
    const auto context = contextOn(device);
    detail::internalsOf(*context).runsAhead = runsAhead;
    const Scale scale = slides ? sliding : plain;
    GeneratorOptions options = optionsFor(scale);
    options.speculativeTokens = guesses ? 7 : 0;
    Generator generator{*context, tinyModel(scale.folder), options};

    // With a chunk as long as the context, sliding layers gain nothing by a cache of their own.
    options.chunk = scale.context;
    REQUIRE((generator.footprint().state <
             Generator::footprint(context->getSpec(), generator.config(), options).state) == slides);
    // Nor do they in a cache as small as this.
    options = optionsFor(scale);
    options.cacheTokens = scale.context;
    options.sharePrefixes = false;
    const auto other = contextOn(device);
    Generator alone{*other, tinyModel(scale.folder), options};
    const MemoryUse loaded = context->getMemoryUse();

    RandomClient client{generator, alone, seed, tally};
    for (int action = 0; action < 1000; ++action) client.act();
    client.finish();

    // It waits for nothing but its own prefill, in chunks of at least 16.
    CHECK(client.longestStall <= scale.context / 16 + 2);
    CHECK(context->getMemoryUse().allocations == loaded.allocations);

    // Two whole contexts can be kept only if every page has come back.
    for (int i = 0; i < 2; ++i) generator.submit({.prompt = Ids(scale.context - 1, i), .keep = true});
    CHECK(drain(generator).completions.size() == 2);
    if (slides) CHECK_REFUSED(generator.generate({{2}}), CacheFull, "384 of the 640 in sliding layers");
}

/// The seed also chooses the layers, the snapshots, whether the host runs ahead, and what makes guesses.
void runRandomClientWithStates(DeviceId device, unsigned seed, Tally& tally) {
    const MadeUpDecoder model{std::array{"rap", "rp", "rsap"}[seed % 3],
                              seed % 5 == 4 ? longRopePast(128 + seed % 2) : Rotary{}};
    const bool runsAhead = seed % 2 == 1;
    GeneratorOptions options{.context = 500,
                             .sequences = 3,
                             .cacheTokens = 1024,
                             .chunk = seed % 7 < 4 ? 32 : 150,
                             .sharePrefixes = seed % 11 != 5,
                             .snapshots = std::array{6, 0, 20, 1, 2}[(seed + seed / 5) % 5]};
    if (seed / 2 % 3 > 0) options.speculativeTokens = 7;
    if (seed / 2 % 3 == 2)
        options.draft = MadeUpDecoder{model.layers.substr(0, model.layers.size() - 1), model.rotary}.asDraft();
    CAPTURE(seed, model.layers, runsAhead, options.snapshots.value());
    const auto context = contextOn(device);
    detail::internalsOf(*context).runsAhead = runsAhead;
    Generator generator = model.on(*context, options);
    const auto other = contextOn(device);
    Generator alone = model.on(*other, {.context = 500, .chunk = options.chunk, .sharePrefixes = false});

    RandomClient client{generator, alone, seed, tally};
    for (int action = 0; action < 1000; ++action) client.act();
    client.finish();

    // A whole batch can run at once only if every slot has come back.
    for (int i = 0; i < 3; ++i) generator.submit(drawnFrom({i}, 1));
    Progress first;
    while (first.tokens.empty()) first = generator.step();
    CHECK(first.tokens.size() == 3);
}

}  // namespace

TEMPLATE_TEST_CASE("Any mix of requests gives each the tokens that it gets alone", "[generator]", Cpu, Cuda) {
    const bool slides = GENERATE(false, true);
    Tally tally;
    for (unsigned seed = 0; seed < 4; ++seed) runRandomClient(TestType::id, slides, seed, tally);
    CHECK(tally.endings.size() == 4);
    CHECK(tally.savedTokens > 500);
    CHECK(tally.sharedTokens > 500);
    CHECK(tally.acceptedTokens > 0);
}

TEMPLATE_TEST_CASE("So it does with recurrent layers, and with LongRoPE", "[generator][states]", Cpu, Cuda) {
    Tally tally;
    for (unsigned seed = 0; seed < 10; ++seed) runRandomClientWithStates(TestType::id, seed, tally);
    CHECK(tally.endings.size() == 4);
    CHECK(tally.savedTokens > 500);
    CHECK(tally.sharedTokens > 500);
    CHECK(tally.acceptedTokens > 100);
}

TEST_CASE("The same holds for many more mixes", "[.][soak]") {
    Tally tally;
    for (unsigned seed = 0; seed < 100; ++seed) runRandomClient(Cpu::id, seed % 8 >= 4, seed, tally);
}

TEST_CASE("The same holds for many more mixes with states", "[.][soak]") {
    Tally tally;
    for (unsigned seed = 0; seed < 300; ++seed) runRandomClientWithStates(Cpu::id, seed, tally);
}

TEMPLATE_TEST_CASE("Running sequences get a token from every pass while long prompts arrive", "[generator]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    Generator generator{*context, tinyModel("llama"), {.sequences = 4, .chunk = 32}};
    const SequenceId running = generator.submit(drawnFrom({1, 2, 3}, 100));
    generator.step();
    for (unsigned i = 0; i < 3; ++i) generator.submit(drawnFrom(randomIds(100, i), 1));
    int passes = 0;
    for (std::size_t ended = 0; ended < 3; ++passes) {
        const Progress progress = generator.step();
        CHECK(std::ranges::count(progress.tokens, running, &Progress::Token::sequence) == 1);
        ended += progress.completions.size();
    }
    // A pass has 31 rows for the prompts, which share it. One more may have been in flight when they came.
    CHECK(passes >= 10);
    CHECK(passes <= 11);
}

TEMPLATE_TEST_CASE("A request with no limit holds only the cache that it uses", "[generator]", Cpu, Cuda) {
    const bool shares = GENERATE(false, true);
    const auto context = contextOn(TestType::id);
    Generator generator{*context, tinyModel("llama"), {.sequences = 3, .cacheTokens = 320, .sharePrefixes = shares}};
    Generator alone{*context, tinyModel("llama")};
    std::map<SequenceId, Ids> expected;
    for (int i = 0; i < 3; ++i) {
        const Request request = drawnFrom(randomIds(10 + i, i), 1'000'000);
        expected[generator.submit(request)] = alone.generate(request).ids;
    }
    CHECK(generator.step().tokens.size() == 3);

    // Each goes on to fill the whole cache, so the younger ones must make way, and lose nothing by it.
    const Progress progress = drain(generator);
    REQUIRE(progress.completions.size() == 3);
    CHECK(std::ranges::is_sorted(progress.completions, {}, &Completion::sequence));
    for (const Completion& completion : progress.completions) CHECK(completion.ids == expected[completion.sequence]);
    CHECK(progress.tokens.size() + 3 == 310 + 309 + 308);
}

TEST_CASE("A request that has started finishes, even if later ones are kept in its room", "[generator]") {
    const bool shares = GENERATE(false, true);
    CpuExecutionContext context;
    Generator alone{context, tinyModel("llama"), {.context = 256}};
    Generator generator{context,
                        tinyModel("llama"),
                        {.context = 256, .sequences = 3, .cacheTokens = 256, .chunk = 64, .sharePrefixes = shares}};
    std::vector requests{drawnFrom(randomIds(10, 1), 246), drawnFrom(randomIds(11, 2), 4),
                         drawnFrom(randomIds(12, 3), 240)};
    requests[1].keep = true;
    const std::vector<Completion> together = generator.generateAll(requests);
    for (const int i : {0, 2}) CHECK(together[i].ids == alone.generate(requests[i]).ids);

    Request more = drawnFrom(joined(requests[1].prompt, together[1].ids));
    const Ids expected = alone.generate(more).ids;
    more.continues = together[1].sequence;
    CHECK(generator.generate(more).ids == expected);
}

TEMPLATE_TEST_CASE("One step is in flight beyond those delivered, and none past a limit", "[generator]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    detail::internalsOf(*context).runsAhead = true;
    Generator generator{*context, tinyModel(plain.folder), optionsFor(plain)};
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
    CHECK(inFlight == Ids{1, 1, 1, 1, 1, 1, 1, 0});
    context->setActivationObserver({});

    // A profile comes between the steps.
    generator.submit(request);
    generator.step();
    generator.profile(Ids(64));
    Progress last;
    while (!generator.isIdle()) last = generator.step();
    CHECK(last.completions.at(0).ids == expected);
}
