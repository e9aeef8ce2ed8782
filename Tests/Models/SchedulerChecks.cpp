// Part of the module, so that the CPU too can be made to run a step ahead, as a GPU does. Such a unit may not
// import Keel.Test, which imports the module, so the test cases that call these checks are in GeneratorTests.cpp.
module;

#include <algorithm>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <iterator>
#include <map>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

module Keel.Models;

import :Engine;
import :Scheduler;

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

/// Does things to a scheduler at random, and checks each result against a generator that runs it alone.
class RandomClient {
public:
    RandomClient(Scheduler& scheduler, Generator& alone, const Scale& scale, unsigned seed)
        : scheduler_(scheduler), alone_(alone), scale_(scale), random_(seed) {}

    void act() {
        const int choice = below(100);
        if (choice < 8 && open_.size() < 6) return submit({});
        if (choice < 16 && !kept_.empty()) return resume(pick(kept_));
        if (choice < 18 && !open_.empty()) return scheduler_.cancel(pick(open_));
        if (choice == 18 && !open_.empty()) return release(pick(open_));
        if (choice == 19 && !kept_.empty()) return release(pick(kept_));
        if (choice == 20) return score();
        step();
    }

    void finish() {
        while (!scheduler_.isIdle()) step();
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
        open_[scheduler_.submit(request)] = {request};
    }

    void resume(SequenceId sequence) {
        Ids text = kept_.extract(sequence).mapped();
        if (below(2) == 0) text.resize(below(text.size() + 1));
        submit(text, sequence);
    }

    void release(SequenceId sequence) {
        scheduler_.release(sequence);
        kept_.erase(sequence);
        if (open_.contains(sequence)) open_[sequence].request.keep = false;
    }

    void score() {
        const Ids text = extended({}, scale_.context * 2 / 3);
        const std::vector<float> expected = alone_.score(text);
        try {
            const std::vector<float> logProbs = scheduler_.score(text);
            CHECK(logProbs == expected);
        } catch (const CacheFull&) {
            CHECK(keepsAny());
        }
    }

    void step() {
        Progress progress;
        try {
            progress = scheduler_.step();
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

    Scheduler& scheduler_;
    Generator& alone_;
    Scale scale_;
    std::mt19937 random_;
    std::map<SequenceId, Open> open_;
    std::map<SequenceId, Ids> kept_;
};

struct Rig {
    Rig(IExecutionContext& on, const Scale& of, int stepsInFlight)
        : context(on), scale(of), scheduler(engine, {}, stepsInFlight) {}

    IExecutionContext& context;
    Scale scale;
    std::filesystem::path folder = sourcePath(scale.folder);
    ModelConfig model = ModelConfig::read(folder);
    GeneratorOptions options = Generator::resolve(context.getSpec(), model,
                                                  {.type = DType::F32,
                                                   .context = scale.context,
                                                   .sequences = 3,
                                                   .cacheTokens = 2 * (scale.context + 63) / 128 * 128,
                                                   .chunk = 32});
    Engine engine{context, model, DecoderPlan::make(context.getSpec(), model, options), SafeTensors{folder}, {}};
    Scheduler scheduler;
};

}  // namespace

extern "C++" void checkRandomMix(IExecutionContext& context, IExecutionContext& other, int stepsInFlight, unsigned seed,
                                 bool slides) {
    Rig rig{context, slides ? sliding : plain, stepsInFlight};
    REQUIRE(rig.engine.plan().cache.hasRings() == slides);
    // This cache is too small to be worth rings.
    Generator alone{other,
                    rig.folder,
                    {.type = DType::F32,
                     .context = rig.scale.context,
                     .sequences = 3,
                     .cacheTokens = rig.scale.context,
                     .chunk = 32}};
    const MemoryUse loaded = context.getMemoryUse();

    RandomClient client{rig.scheduler, alone, rig.scale, seed};
    for (int action = 0; action < 1000; ++action) client.act();
    client.finish();

    CHECK(client.endings.size() == 4);
    CHECK(client.savedTokens > 500);
    CHECK(context.getMemoryUse().allocations == loaded.allocations);

    // Two whole contexts run together only if every page has come back.
    for (int i = 0; i < 2; ++i) rig.scheduler.submit({.prompt = Ids(rig.scale.context - 1), .keep = true});
    CHECK(rig.scheduler.step().completions.size() == 2);
}

extern "C++" void checkLookAhead(IExecutionContext& context) {
    Rig rig{context, plain, 2};
    const Request request{.prompt = {1, 2, 3}, .maxTokens = 8, .sampling = {.temperature = 1}};
    rig.scheduler.submit(request);
    Ids inFlight;
    Ids expected;
    while (!rig.scheduler.isIdle()) {
        for (const auto& token : rig.scheduler.step().tokens) expected.push_back(token.id);
        inFlight.push_back(static_cast<std::int32_t>(rig.engine.stepsInFlight()));
    }
    CHECK(inFlight == Ids{1, 1, 1, 1, 1, 1, 0});

    // A profile takes the place of the step in flight.
    rig.scheduler.submit(request);
    rig.scheduler.step();
    rig.scheduler.profile(Ids(64));
    Progress last;
    while (!rig.scheduler.isIdle()) last = rig.scheduler.step();
    CHECK(last.completions.at(0).ids == expected);
}
