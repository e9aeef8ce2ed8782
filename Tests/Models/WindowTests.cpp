// The cache of layers with a sliding window.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Configs.h"
#include "Support/Files.h"

#include "Support/Requests.h"

using namespace keel;
using namespace keel::test;

namespace {

Ids textOf(const std::string& name, std::size_t tokens) {
    Ids ids = nlohmann::json::parse(readFile(tinyModel(name) / "expected.json"))["ids"];
    ids.resize(tokens);
    return ids;
}

}  // namespace

TEST_CASE("A sliding layer's cache does not grow with the context", "[models][window]") {
    const auto cacheTokens = [](const std::string& name, std::int64_t context, int sequences = 1) {
        const auto model = ModelConfig::fromJson(patchedConfig(name, R"({"max_position_embeddings": 1048576})"));
        const GeneratorOptions options{.type = DType::F32, .context = context, .sequences = sequences, .chunk = 128};
        const std::size_t bytesPerToken = 2 * sizeof(float) * (name == "mistral" ? 3 * 64 : 256);
        return Generator::footprint(DeviceSpec::named("h100"), model, options).state / bytesPerToken;
    };
    // Two layers with a window of 70: four pages for each sequence, and two for the chunk.
    CHECK(cacheTokens("mistral", 4096) == std::size_t{2} * (4 + 2) * 64);
    CHECK(cacheTokens("mistral", 1 << 20) == std::size_t{2} * (4 + 2) * 64);
    CHECK(cacheTokens("mistral", 4096, 5) == std::size_t{2} * (5 * 4 + 2) * 64);
    CHECK(cacheTokens("mistral", 128) == std::size_t{2} * 128);
    // Two layers with a window of 33, and one without.
    CHECK(cacheTokens("gemma3", 4096) == std::size_t{2} * (3 + 2) * 64 + 4096);
}

TEMPLATE_TEST_CASE("Decoding goes past the window as if the cache were whole", "[models][window]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    for (const std::string name : {"mistral", "gemma3"}) {
        const Request request{textOf(name, 50), 600, {.temperature = 1, .seed = 7}, Ids{}};
        // A chunk as long as the context makes a cache of their own pointless for sliding layers.
        Generator whole{*context, tinyModel(name), {.chunk = 768}};
        const std::size_t before = context->getMemoryUse().deviceBytes;
        Generator sliding{*context, tinyModel(name), {.chunk = 64}};
        const MemoryUse loaded = context->getMemoryUse();
        CHECK(loaded.deviceBytes - before == sliding.footprint().networkBytes() - sliding.footprint().scratch);
        CHECK(sliding.footprint().state < whole.footprint().state);
        CHECK(sliding.generate(request).ids == whole.generate(request).ids);
        CHECK(context->getMemoryUse().allocations == loaded.allocations);
    }
}

TEMPLATE_TEST_CASE("A chunk's padding pushes no key out of a window", "[models][window]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::string name = GENERATE("mistral", "gemma3");
    Generator padded{*context, tinyModel(name), {.type = DType::F32, .chunk = 256, .sharePrefixes = false}};
    Generator unpadded{*context, tinyModel(name), {.type = DType::F32, .chunk = 1}};
    for (const std::size_t tokens : {65, 129, 241, 256 + 65, 256 + 129}) {
        CAPTURE(name, tokens);
        const Request request{textOf(name, tokens), 12, {.temperature = 1, .seed = tokens}, Ids{}};
        CHECK(padded.generate(request).ids == unpadded.generate(request).ids);
    }
}

TEMPLATE_TEST_CASE("A rewind past what the window holds prefills again", "[models][window]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const GeneratorOptions options{.type = DType::F32, .chunk = 100, .sharePrefixes = false};
    Generator generator{*context, tinyModel("mistral"), options};
    Generator fresh{*context, tinyModel("mistral"), options};
    const SequenceId kept =
        generator.generate({.prompt = textOf("mistral", 400), .maxTokens = 0, .keep = true}).sequence;

    const auto prefilledFor = [&](std::size_t tokens) {
        Request request{textOf("mistral", tokens), 6, {}, Ids{}};
        const Ids expected = fresh.generate(request).ids;
        request.continues = kept;
        const Completion completion = generator.generate(request);
        CHECK(completion.ids == expected);
        return completion.prefilledTokens;
    };
    CHECK(prefilledFor(410) == 10);
    // Four pages hold the positions from 192 on, and a token at 261 sees back to there.
    CHECK(prefilledFor(262) == 1);
    CHECK(prefilledFor(261) == 261);
    CHECK(prefilledFor(140) == 1);
    CHECK(prefilledFor(100) == 100);
}

TEST_CASE("Kept sequences can fill the sliding layers' cache alone", "[models][window]") {
    CpuExecutionContext context;
    Generator generator{context, tinyModel("mistral"), {.chunk = 64}};
    const Request request{.prompt = textOf("mistral", 150), .maxTokens = 2, .keep = true};
    const SequenceId first = generator.generate(request).sequence;
    const Request another = drawnFrom(randomIds(150, 1));
    CHECK_REFUSED(generator.generate(another), CacheFull, "192 of the 320 in sliding layers");
    generator.release(first);
    CHECK(generator.generate(another).prefilledTokens == 150);
}
