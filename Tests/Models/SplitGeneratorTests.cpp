// A generator that drives several ranks. SplitDecoderTests.cpp compares each family's shares with transformers.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Support/Checks.h"
#include "Support/Configs.h"

#include "Support/Requests.h"

using namespace keel;
using namespace keel::test;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::MessageMatches;

namespace {

std::unique_ptr<IExecutionContext> groupOf(int ranks, DeviceId first = DeviceId::cpu()) {
    std::vector devices(ranks, first);
    const bool sharesGpu = ranks == 2 && std::getenv("NCCL_MULTI_RANK_GPU_ENABLE") != nullptr;
    if (first.type == DeviceType::Cuda && !sharesGpu) {
        devices = listDevices().devices;
        if (std::ssize(devices) <= ranks) SKIP("this needs " << ranks << " GPUs");
        devices.resize(ranks);
    }
    return makeGroup(devices, {.cpuThreads = 1, .timeout = std::chrono::seconds{30}});
}

IExecutionContext& lastRankOf(IExecutionContext& first) {
    return *communicatorOf(first).ownedRanks().back();
}

/// All that a generator has answered.
struct Transcript {
    void add(const Completion& completion) {
        ids.push_back(completion.ids);
        counts.insert(counts.end(), {completion.prefilledTokens, static_cast<std::int64_t>(completion.stopReason)});
        accepted += completion.acceptedTokens;
        for (const LogProbs& token : completion.logProbs) logProbs.push_back(token.likeliest.back().logProb);
    }

    std::vector<Ids> ids;
    std::vector<std::int64_t> counts;
    std::vector<float> logProbs;
    std::int64_t accepted = 0;
};

void runBatch(Generator& generator, Transcript& to) {
    const Ids prefix = randomIds(70, 1);
    std::vector requests{drawnFrom(joined(prefix, {1, 2}), 9), drawnFrom(joined(prefix, {3}), 5),
                         drawnFrom(randomIds(5, 2), 12), drawnFrom(randomIds(3, 3), 24)};
    requests[1].logProbs = 3;
    requests[1].steering.presencePenalty = 1;
    requests[2].mask = [](auto generated, std::span<std::uint32_t> allowed) {
        std::ranges::fill(allowed, 0x11111111U << generated.size() % 4);
    };
    requests[3].sampling = {.repetitionPenalty = 0.01F};  // It repeats itself, so guesses are right.
    for (const Completion& completion : generator.generateAll(requests)) to.add(completion);
}

void continueKept(Generator& generator, Transcript& to) {
    Request request = drawnFrom(randomIds(66, 4), 4);
    request.keep = true;
    const Completion kept = generator.generate(request);
    request.prompt = joined(joined(request.prompt, kept.ids), {5, 6});
    request.continues = kept.sequence;
    to.add(generator.generate(request));
    generator.release(kept.sequence);
    drain(generator);
}

void interrupt(Generator& generator, Transcript& to) {
    Request request = drawnFrom(randomIds(6, 5), 20);
    int left = 3;
    to.add(generator.generate(request, [&](std::int32_t) { return --left > 0; }));
    CHECK_THROWS_AS(generator.generate(request, [](std::int32_t) -> bool { throw std::range_error{"callback"}; }),
                    std::range_error);
    const SequenceId cancelled = generator.submit(request);
    generator.step();
    generator.cancel(cancelled);
    CHECK(drain(generator).completions.at(0).stopReason == StopReason::Cancelled);
    request.mask = [](auto generated, auto) {
        if (generated.size() == 2) throw std::range_error{"mask"};
    };
    CHECK_THROWS_AS(generator.generate(request), std::range_error);
    CHECK_THROWS_AS(generator.generate({.prompt = {-1}}), std::invalid_argument);
}

Transcript exercise(Generator& generator) {
    Transcript transcript;
    generator.warmUp();
    runBatch(generator, transcript);
    continueKept(generator, transcript);
    interrupt(generator, transcript);
    CHECK_FALSE(generator.profile(randomIds(3, 6)).step.empty());
    for (const float logProb : generator.score(randomIds(40, 7))) transcript.logProbs.push_back(logProb);
    transcript.add(generator.generate(drawnFrom(randomIds(9, 8))));
    return transcript;
}

/// Returns how many guesses were right.
std::int64_t checkLikeOneRank(IExecutionContext& group, const std::string& name, const GeneratorOptions& options) {
    const auto alone = contextOn(group.getDeviceId());
    detail::internalsOf(*alone).runsAhead = detail::internalsOf(group).runsAhead;
    Generator whole{*alone, tinyModel(name), options};
    Generator split{group, tinyModel(name), options};
    const std::size_t allocations = lastRankOf(group).getMemoryUse().allocations;

    const Transcript expected = exercise(whole);
    const Transcript found = exercise(split);
    CHECK(found.ids == expected.ids);
    CHECK(found.counts == expected.counts);
    CHECK(std::ranges::equal(found.logProbs, expected.logProbs,
                             [](float a, float b) { return std::abs(a - b) < 2e-4F; }));
    CHECK(lastRankOf(group).getMemoryUse().allocations == allocations);

    DeviceSpec target = group.getSpec();
    REQUIRE(std::ssize(split.rankMemory()) == target.rank.count);
    for (const RankMemory& rank : split.rankMemory()) {
        CHECK(rank.plannedBytes == Generator::footprint(target, split.config(), options).total());
        CHECK(rank.allocatedBytes == rank.plannedBytes);
        ++target.rank.index;
    }
    return found.accepted;
}

const GeneratorOptions usual{.type = DType::F32, .context = 128, .sequences = 3, .chunk = 32};

}  // namespace

TEMPLATE_TEST_CASE("A split generator answers as a whole one does", "[ranks][generator]", Cpu, Cuda) {
    // In turn: plain attention, a sliding window, recurrent states, shared caches, and LongRoPE.
    const auto [name, ranks, runsAhead] = GENERATE(table<std::string, int, bool>({{"llama", 2, false},
                                                                                  {"llama", 3, true},
                                                                                  {"mistral", 2, true},
                                                                                  {"qwen3.5", 3, false},
                                                                                  {"qwen3.5", 2, true},
                                                                                  {"gemma4", 2, true},
                                                                                  {"phi3", 2, true}}));
    CAPTURE(name, ranks, runsAhead);
    const auto group = groupOf(ranks, TestType::id);
    detail::internalsOf(*group).runsAhead = runsAhead;
    checkLikeOneRank(*group, name, usual);
}

TEMPLATE_TEST_CASE("A split generator checks guesses", "[ranks][speculation]", Cpu, Cuda) {
    const auto [name, ranks] = GENERATE(table<std::string, int>({{"llama", 3}, {"qwen3.5", 2}}));
    CAPTURE(name);
    const auto group = groupOf(ranks, TestType::id);
    GeneratorOptions options = usual;
    options.speculativeTokens = 3;
    CHECK(checkLikeOneRank(*group, name, options) > 0);
}

TEST_CASE("A draft model stays whole on the first rank", "[ranks][speculation]") {
    const auto group = groupOf(2);
    const ModelConfig deeper = ModelConfig::fromJson(patchedConfig("llama", R"({"num_hidden_layers": 24})"));
    const GeneratorOptions options{.type = DType::F32, .chunk = 16, .draft = DraftModel{tinyModel("llama")}};
    Generator split{*group, deeper, RandomWeights{}, options};
    const GeneratorOptions plain{.type = DType::F32, .chunk = 16, .speculativeTokens = 7};
    const auto weightsOf = [&](const DeviceSpec& target, const ModelConfig& model) {
        return Generator::footprint(target, model, plain).weights;
    };
    CHECK(split.footprint().weights ==
          weightsOf(group->getSpec(), deeper) + weightsOf(describeDevice(DeviceId::cpu()), options.draft->config()));
    CHECK(split.rankMemory()[1].allocatedBytes ==
          Generator::footprint(lastRankOf(*group).getSpec(), deeper, plain).total());

    // A draw that hardly depends on the logits is one that any model can guess.
    Request request = drawnFrom({1, 2, 3}, 24);
    request.sampling.temperature = 1000;
    const Completion guessed = split.generate(request);
    CHECK(guessed.acceptedTokens > 0);
    const auto alone = contextOn(DeviceId::cpu());
    CHECK(guessed.ids == Generator{*alone, tinyModel("llama"), {.type = DType::F32}}.generate(request).ids);
}

TEST_CASE("Only the first rank draws tokens", "[ranks][generator]") {
    const auto group = groupOf(2);
    std::vector<std::string> nodes;
    lastRankOf(*group).setActivationObserver(
        [&](std::string_view name, const TensorView&) { nodes.emplace_back(name); });
    Request request = drawnFrom({1, 2, 3}, 3);
    request.logProbs = 1;
    Generator{*group, tinyModel("llama"), usual}.generate(request);
    CHECK(std::ranges::count(nodes, "draws") == 6);  // Each token, and then again with steering.
    CHECK(std::ranges::count(nodes, "sample") == 0);
}

TEST_CASE("Ranks that are at work for themselves follow the first one's generators", "[ranks][generator]") {
    const Request request = drawnFrom(randomIds(20, 1));
    const auto alone = contextOn(DeviceId::cpu());
    const Ids expected = Generator{*alone, tinyModel("llama"), usual}.generate(request).ids;
    std::vector<Ids> found;
    forEachRank(*groupOf(3), [&](IExecutionContext& context) {
        for (const std::int64_t chunk : {4, 32}) {
            const GeneratorOptions options{.type = DType::F32, .chunk = chunk};
            context.getSpec().rank.isFirst()
                ? found.push_back(Generator{context, tinyModel("llama"), options}.generate(request).ids)
                : Generator::follow(context, tinyModel("llama"));
        }
    });
    CHECK(found == std::vector(2, expected));
}

TEST_CASE("Ranks that have different models say so before they allocate", "[ranks][generator]") {
    const ModelConfig model = ModelConfig::fromJson(patchedConfig("llama", "{}"));
    const HostWeights weights{SafeTensors{tinyModel("llama")}};
    const auto refusalsOf = [&](const ModelConfig& second, const HostWeights& secondWeights) {
        std::vector<std::string> messages(2);
        forEachRank(*groupOf(2), [&](IExecutionContext& context) {
            const std::size_t allocations = context.getMemoryUse().allocations;
            try {
                context.getSpec().rank.isFirst() ? void(Generator{context, model, weights})
                                                 : Generator::follow(context, second, secondWeights);
            } catch (const std::invalid_argument& error) {
                if (context.getMemoryUse().allocations == allocations)
                    messages[context.getSpec().rank.index] = error.what();
            }
        });
        CHECK(messages[0] == messages[1]);
        return messages[0];
    };
    CHECK_THAT(refusalsOf(ModelConfig::fromJson(patchedConfig("llama", R"({"rms_norm_eps": 0.25})")), weights),
               ContainsSubstring("rank 1") && ContainsSubstring("the model"));

    HostWeights tuned = weights;
    const StoredTensor norm = tuned.describe("model.norm.weight");
    tuned.remove("model.norm.weight");
    tuned.add("model.norm.weight", norm.type, norm.shape, std::vector<double>(norm.shape.elements(), 0.5));
    CHECK_THAT(refusalsOf(model, tuned), ContainsSubstring("model.norm.weight"));
}

TEST_CASE("A rank that cannot load its share ends the group", "[ranks][generator]") {
    const auto group = groupOf(3);
    SECTION("Another is named") {
        const auto cap = std::make_shared<detail::MemoryCap>(lastRankOf(*group).getMemoryUse().deviceBytes + 4096);
        detail::internalsOf(lastRankOf(*group)).capMemory({.device = cap});
        CHECK_THROWS_MATCHES((Generator{*group, tinyModel("llama"), usual}), RankFailed,
                             MessageMatches(ContainsSubstring("rank 2") && ContainsSubstring("memory")));
    }
    SECTION("The first throws its own error") {
        GeneratorOptions options = usual;
        options.onProgress = [](std::size_t, std::size_t) { throw std::range_error{"stopped"}; };
        CHECK_THROWS_AS((Generator{*group, tinyModel("llama"), options}), std::range_error);
    }
    CHECK_THROWS_AS((Generator{*group, tinyModel("llama"), usual}), RankFailed);
}

TEST_CASE("A service whose group has lost a rank is broken", "[ranks][service]") {
    const auto group = groupOf(2);
    Service service{*group, sourcePath("Models/keel-tiny"), {.generator = {.context = 64}}};
    const Query query{.prompt = RawText{"It was"}, .maxTokens = 4};
    CHECK(service.ask(query).ids.size() == 4);
    communicatorOf(lastRankOf(*group)).abort("its fan has stopped");
    CHECK_THROWS_MATCHES(service.ask(query), RankFailed,
                         MessageMatches(ContainsSubstring("rank 1") && ContainsSubstring("its fan has stopped")));
    CHECK(service.stats().isBroken);
}

TEST_CASE("What cannot run on a group is refused, and leaves it whole", "[ranks][generator]") {
    const auto group = groupOf(2);
    const ModelConfig model = ModelConfig::read(tinyModel("llama"));
    CHECK_THROWS_WITH((TextEncoder{*group, tinyModel("bert")}), ContainsSubstring("a text encoder runs on one device"));
    CHECK_THROWS_WITH((ImageClassifier{*group, tinyModel("vit")}),
                      ContainsSubstring("an image model runs on one device"));
    CHECK_THROWS_WITH((Generator{lastRankOf(*group), tinyModel("llama")}),
                      ContainsSubstring("must call Generator::follow"));
    CHECK_THROWS_WITH(Generator::follow(*group, tinyModel("llama")), ContainsSubstring("only the other ranks"));
    CHECK_THROWS_AS((Generator{*group, tinyModel("llama"), {.context = -1}}), std::invalid_argument);
    Weights loaded;
    {
        const Generator first{*group, tinyModel("llama"), usual};
        CHECK_THROWS_WITH((Generator{*group, tinyModel("llama"), usual}), ContainsSubstring("one generator at a time"));
        loaded = first.weights();
    }
    CHECK_THROWS_WITH((Generator{*group, model, loaded, usual}), ContainsSubstring("already loaded"));
    CHECK(Generator{*group, tinyModel("llama"), usual}.generate(drawnFrom({1}, 3)).ids.size() == 3);
}

TEST_CASE("The fewest cards are those on which every share fits", "[ranks][footprint]") {
    // Llama 3 70B, whose 70.55 billion weights take 131.4 GiB in bf16.
    const ModelConfig model = ModelConfig::fromJson(
        R"({"model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256, "max_position_embeddings": 8192,
            "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64,
            "num_key_value_heads": 8, "tie_word_embeddings": false})");
    const GeneratorOptions options{.chunk = 16};
    CHECK(Generator::fewestRanks(DeviceSpec::named("b200"), model, options) == 1);
    CHECK(Generator::fewestRanks(DeviceSpec::named("h100"), model, options) == 2);
    CHECK(Generator::fewestRanks(DeviceSpec::named("l40s"), model, options) == 4);

    // Three ranks cannot have equal shares of two KV heads, and the budget holds for the largest.
    DeviceSpec target = DeviceSpec::named("h100");
    target.rank = {0, 3};
    const ModelConfig tiny = ModelConfig::read(tinyModel("llama"));
    std::size_t most = 0;
    for (DeviceSpec rank = target; rank.rank.index < 3; ++rank.rank.index)
        most = std::max(most, Generator::footprint(rank, tiny, {.context = 128}).peak());
    target.rank.index = 2;
    CHECK(Generator::longestContext(target, tiny, most) >= 128);
    CHECK(Generator::longestContext(target, tiny, most - 1) < 128);
    CHECK_FALSE(Generator::fewestRanks(DeviceSpec::named("0.5GiB"), tiny, options));
}
