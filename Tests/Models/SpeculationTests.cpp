#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Configs.h"

#include "Support/Requests.h"

using namespace keel;
using namespace keel::test;

namespace {

/// A tiny model with ten more layers, whose branches are scaled. The smaller the scale, the better the tiny one
/// guesses.
struct Deepened {
    Deepened(const std::string& name, double scale)
        : model(ModelConfig::fromJson(patchedConfig(name, R"({"num_hidden_layers": 12})"))),
          weights(SafeTensors{tinyModel(name)}) {
        const std::string firstLayer = "model.layers.0.";
        for (const std::string& tensor : weights.names()) {
            if (!tensor.starts_with(firstLayer)) continue;
            const StoredTensor stored = weights.describe(tensor);
            std::vector<std::byte> bytes(stored.shape.elements() * sizeOf(stored.type));
            weights.read(tensor, 0, bytes);
            std::vector<double> values = decode(stored.type, bytes);
            if (tensor.ends_with("o_proj.weight") || tensor.ends_with("down_proj.weight")) {
                for (double& value : values) value *= scale;
            }
            for (int layer = 2; layer < 12; ++layer) {
                weights.add("model.layers." + std::to_string(layer) + tensor.substr(firstLayer.size() - 1), DType::F32,
                            stored.shape, values);
            }
        }
    }

    ModelConfig model;
    HostWeights weights;
};

/// A reward for repeats makes even a random model copy itself.
Request repetitive(unsigned seed, std::int64_t tokens) {
    return {randomIds(3, seed), tokens, {.repetitionPenalty = 0.01F}, Ids{}};
}

double tokensPerPass(const Completion& completion) {
    const auto tokens = static_cast<double>(completion.ids.size());
    return tokens / (tokens - static_cast<double>(completion.acceptedTokens));
}

}  // namespace

TEMPLATE_TEST_CASE("Guesses from n-grams give a plain run's tokens in fewer passes", "[speculation]", Cpu, Cuda) {
    const std::string name = GENERATE("llama", "mistral");
    const bool runsAhead = GENERATE(false, true);
    CAPTURE(name, runsAhead);
    const auto context = contextOn(TestType::id);
    detail::internalsOf(*context).runsAhead = runsAhead;
    Generator plain{*context, tinyModel(name), {.type = DType::F32}};
    Generator guessing{
        *context, tinyModel(name), {.type = DType::F32, .sequences = 3, .chunk = 32, .speculativeTokens = 7}};
    const std::size_t allocations = context->getMemoryUse().allocations;

    const std::vector requests{repetitive(1, 300), repetitive(2, 1000), drawnFrom(randomIds(100, 3), 100)};
    const std::vector<Completion> together = guessing.generateAll(requests);
    for (std::size_t i = 0; i < requests.size(); ++i) {
        const Completion expected = plain.generate(requests[i]);
        CHECK(expected.draftedTokens == 0);
        CHECK(together[i].ids == expected.ids);
        CHECK(together[i].stopReason == expected.stopReason);
    }
    CHECK(tokensPerPass(together[0]) + tokensPerPass(together[1]) > 3);
    CHECK(context->getMemoryUse().allocations == allocations);
}

TEMPLATE_TEST_CASE("A draft model gives a plain run's tokens, within the footprint", "[speculation]", Cpu, Cuda) {
    const std::string name = GENERATE("llama", "mistral");
    const bool isInCallersMemory = GENERATE(false, true);
    CAPTURE(name, isInCallersMemory);
    const Deepened deep{name, 0.01};
    const auto other = contextOn(TestType::id);
    Generator plain{*other, deep.model, deep.weights, {.type = DType::F32}};

    const auto context = contextOn(TestType::id);
    GeneratorOptions options{.type = DType::F32, .sequences = 2, .chunk = 32, .draft = DraftModel{tinyModel(name)}};
    const Footprint footprint = Generator::footprint(context->getSpec(), deep.model, options);
    CHECK(footprint.weights ==
          plain.footprint().weights +
              Generator::footprint(context->getSpec(), options.draft->config(), {.type = DType::F32}).weights);
    const Buffer memory = isInCallersMemory ? context->allocate(footprint.networkBytes()) : Buffer{};
    if (isInCallersMemory) options.memory = {memory.data(), memory.size()};
    Generator guessing{*context, deep.model, deep.weights, options};
    const MemoryUse loaded = context->getMemoryUse();
    CHECK(guessing.footprint() == footprint);
    CHECK(loaded.deviceBytes == footprint.total());
    CHECK(loaded.pinnedBytes == footprint.pinned);

    guessing.warmUp();
    std::vector requests{drawnFrom(randomIds(100, 1), 200), drawnFrom(randomIds(5, 2), 60), drawnFrom({7}, 40)};
    requests[1].sampling = {.temperature = 0.7F, .topK = 20, .topP = 0.9F, .repetitionPenalty = 1.3F};
    const std::vector<Completion> together = guessing.generateAll(requests);
    for (std::size_t i = 0; i < requests.size(); ++i) CHECK(together[i].ids == plain.generate(requests[i]).ids);
    const Completion alone = guessing.generate(requests[0]);
    CHECK(alone.ids == together[0].ids);
    CHECK(tokensPerPass(alone) > 2);
    CHECK(alone.acceptedTokens < alone.draftedTokens);
    CHECK(context->getMemoryUse().allocations == loaded.allocations);
}

TEST_CASE("A draft model reads a long text a chunk at a time, and goes along with preemption", "[speculation]") {
    const Deepened deep{"llama", 0.01};
    CpuExecutionContext context;
    Generator plain{context, deep.model, deep.weights, {.type = DType::F32}};
    Generator guessing{
        context,
        deep.model,
        deep.weights,
        {.type = DType::F32, .sequences = 3, .cacheTokens = 320, .chunk = 32, .draft = DraftModel{tinyModel("llama")}}};
    CHECK(guessing.generate(drawnFrom(randomIds(200, 1), 6)).draftedTokens == 0);
    CHECK(guessing.generate(drawnFrom(randomIds(200, 1), 16)).draftedTokens > 0);

    std::vector<Request> requests;
    for (int i = 0; i < 3; ++i) requests.push_back(drawnFrom(joined(randomIds(64, 1), randomIds(i + 1, i)), 150));
    const std::vector<Completion> together = guessing.generateAll(requests);
    for (int i = 0; i < 3; ++i) CHECK(together[i].ids == plain.generate(requests[i]).ids);
}

TEST_CASE("A draft model's vocabulary may be padded to another size", "[speculation]") {
    const auto modelOf = [](int layers, int vocabulary) {
        const std::string patch = R"({"num_hidden_layers": )" + std::to_string(layers) + R"(, "vocab_size": )" +
                                  std::to_string(vocabulary) + "}";
        return ModelConfig::fromJson(patchedConfig("llama", patch));
    };
    CpuExecutionContext context;
    Generator plain{context, modelOf(24, 1000), RandomWeights{}, {.type = DType::F32}};
    const DraftModel draft{modelOf(1, GENERATE(990, 1010)), RandomWeights{}};
    Generator guessing{context, plain.config(), plain.weights(), {.type = DType::F32, .draft = draft}};
    // At this heat both draw by the noise alone, and so agree, except on the ids that one lacks.
    const Request request{{999, 995}, 300, {.temperature = 100, .repetitionPenalty = 1.1F}, Ids{}};
    const Completion guessed = guessing.generate(request);
    CHECK(guessed.ids == plain.generate(request).ids);
    CHECK(tokensPerPass(guessed) > 2);
}

TEST_CASE("Guessing backs off where it misses, and where the batch is full", "[speculation]") {
    CpuExecutionContext context;
    const Deepened deep{"mistral", 1};
    const DraftModel ignorant{ModelConfig::read(tinyModel("mistral")), RandomWeights{}};
    Generator missing{context, deep.model, deep.weights, {.type = DType::F32, .draft = ignorant}};
    Request request = drawnFrom(randomIds(5, 1), 500);
    request.sampling.temperature = 0;
    const Completion missed = missing.generate(request);
    CHECK(missed.draftedTokens > 0);
    CHECK(missed.draftedTokens < 50);

    Generator crowded{context, tinyModel("llama"), {.sequences = 12, .speculativeTokens = 7}};
    CHECK(crowded.generate(repetitive(1, 40)).draftedTokens > 0);
    for (const Completion& completion : crowded.generateAll(std::vector(12, repetitive(1, 40)))) {
        CHECK(completion.draftedTokens == 0);
    }
}

TEST_CASE("Guesses leave room in their pass for sequences that have a mask", "[speculation]") {
    CpuExecutionContext context;
    Generator plain{context, tinyModel("llama"), {.type = DType::F32}};
    Generator guessing{context, tinyModel("llama"), {.type = DType::F32, .sequences = 8, .speculativeTokens = 15}};
    std::vector requests(8, repetitive(1, 100));
    for (Request& request : std::span{requests}.first(6)) request.mask = [](auto, auto) {};
    const std::vector<Completion> completions = guessing.generateAll(requests);
    for (const Completion& completion : completions) CHECK(completion.ids == plain.generate(requests.back()).ids);
}

TEST_CASE("A sequence ends at its stop token or its callback, even amid accepted guesses", "[speculation]") {
    CpuExecutionContext context;
    const Deepened deep{"llama", 0};
    Generator generator{
        context, deep.model, deep.weights, {.type = DType::F32, .draft = DraftModel{tinyModel("llama")}}};
    Request request = drawnFrom(randomIds(5, 1), 96);
    const Completion whole = generator.generate(request);
    REQUIRE(tokensPerPass(whole) > 2);
    for (std::ptrdiff_t count = 80; count < 96; ++count) {
        CAPTURE(count);
        Ids streamed;
        request.stopIds = Ids{};
        const Completion declined = generator.generate(request, [&](std::int32_t id) {
            streamed.push_back(id);
            return std::ssize(streamed) < count;
        });
        CHECK(declined.stopReason == StopReason::Callback);
        CHECK(declined.ids == Ids(whole.ids.begin(), whole.ids.begin() + count));
        CHECK(streamed == declined.ids);
        CHECK(declined.acceptedTokens < count);

        request.stopIds = Ids{whole.ids[count]};
        CHECK(generator.generate(request).ids ==
              Ids(whole.ids.begin(), std::ranges::find(whole.ids, whole.ids[count]) + 1));
    }
}

TEST_CASE("Unusable settings for speculation are refused", "[speculation]") {
    const auto plan = [](const GeneratorOptions& options) {
        return Generator::footprint(DeviceSpec::named("h100"), ModelConfig::read(tinyModel("llama")), options);
    };
    using Error = std::invalid_argument;
    CHECK_REFUSED(plan({.speculativeTokens = 16}), Error, "0 to 15 speculative tokens, found 16");
    CHECK_REFUSED(plan({.speculativeTokens = 0, .draft = DraftModel{tinyModel("llama")}}), Error, "guess 1 to 15");
    CHECK_REFUSED(plan({.draft = DraftModel{tinyModel("qwen2")}}), Error, "vocabularies have 84 and 96 tokens");
    CHECK_REFUSED(plan({.draft = DraftModel{tinyModel("bert")}}), Error, "a bert model, which is an encoder");
}
