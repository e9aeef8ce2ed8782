#include <algorithm>
#include <cmath>
#include <filesystem>
#include <functional>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

#include "Support/Requests.h"

using namespace keel;
using namespace keel::test;

namespace {

std::filesystem::path tinyLlama() {
    return tinyModel("llama");
}

Request requestFor(int promptTokens, int newTokens, Sampling sampling = {}) {
    Ids prompt(promptTokens);
    for (int i = 0; i < promptTokens; ++i) prompt[i] = (i * i + promptTokens) % 90;
    return {prompt, newTokens, sampling, Ids{}};
}

ModelConfig llama8b() {
    return ModelConfig::fromJson(R"({"model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256,
        "intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8})");
}

}  // namespace

TEMPLATE_TEST_CASE("Generation stops, and says why", "[generator]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Generator generator{*context, tinyLlama(), {.context = 64}};
    Request request = requestFor(10, 20, {.temperature = 1, .seed = 4});
    const Completion whole = generator.generate(request);
    const auto check = [&](const Completion& completion, StopReason reason, std::ptrdiff_t tokens) {
        CHECK(toString(completion.stopReason) == toString(reason));
        REQUIRE(std::ssize(completion.ids) == tokens);
        CHECK(std::equal(whole.ids.begin(), whole.ids.begin() + std::min<std::ptrdiff_t>(tokens, 20),
                         completion.ids.begin()));
    };
    check(whole, StopReason::MaxTokens, 20);

    Ids streamed;
    const Completion stopped = generator.generate(request, [&](std::int32_t id) {
        streamed.push_back(id);
        return streamed.size() < 5;
    });
    check(stopped, StopReason::Callback, 5);
    CHECK(streamed == stopped.ids);

    request.maxTokens = 1000;
    check(generator.generate(request), StopReason::ContextFull, 54);
    check(generator.generate(requestFor(64, 5)), StopReason::ContextFull, 0);
    check(generator.generate(requestFor(3, 0)), StopReason::MaxTokens, 0);

    const TemporaryFolder folder{tinyLlama()};
    writeFile(folder / "generation_config.json", R"({"eos_token_id": [95, )" + std::to_string(whole.ids[7]) + "]}");
    request.stopIds.reset();
    const auto firstStop = std::ranges::find_first_of(whole.ids, Ids{95, whole.ids[7]});
    check(Generator{*context, folder.path(), {.context = 64}}.generate(request), StopReason::StopToken,
          firstStop - whole.ids.begin() + 1);
}

TEMPLATE_TEST_CASE("A request gives the same tokens alone, batched, chunked and direct", "[generator]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    std::vector<Request> requests{requestFor(70, 9),  requestFor(1, 30, {1, 0, 1, 1}),
                                  requestFor(5, 1),   requestFor(129, 17, {0.8F, 10, 0.9F, 2}),
                                  requestFor(64, 40), requestFor(3, 0),
                                  requestFor(20, 25), requestFor(1, 30, {1, 0, 1, 2})};
    std::vector<Ids> alone;
    {
        Generator generator{*context, tinyLlama()};
        requests[4].stopIds = Ids{generator.generate(requests[4]).ids[3]};
        for (const Request& request : requests) alone.push_back(generator.generate(request).ids);
    }
    CHECK(alone[1] != alone[7]);

    const GeneratorOptions options =
        GENERATE(GeneratorOptions{.sequences = 3}, GeneratorOptions{.sequences = 7, .chunk = 16},
                 GeneratorOptions{.sequences = 2, .replay = false});
    Generator generator{*context, tinyLlama(), options};
    const MemoryUse loaded = context->getMemoryUse();
    std::vector<Ids> streamed(requests.size());
    const std::vector<Completion> together = generator.generateAll(requests, [&](std::size_t request, std::int32_t id) {
        streamed[request].push_back(id);
        return true;
    });
    CHECK(streamed == alone);
    for (std::size_t i = 0; i < alone.size(); ++i) CHECK(together[i].ids == alone[i]);
    CHECK(context->getMemoryUse().allocations == loaded.allocations);
    CHECK(loaded.deviceBytes == generator.footprint().total());
}

TEMPLATE_TEST_CASE("Bad input is refused, and the generator works afterwards", "[generator]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Generator generator{*context, tinyLlama(), {.context = 16}};
    const Request good = requestFor(5, 8);
    const Ids expected = generator.generate(good).ids;
    using Error = std::invalid_argument;

    CHECK_REFUSED(generator.generate(requestFor(17, 1)), Error, "17 tokens, past the context of 16");
    CHECK_REFUSED(generator.score(Ids(17), 16), Error, "less than the context of 16; found 16");
    CHECK_REFUSED(generator.score(Ids(5), 0), Error, "a stride of one token or more");
    CHECK_REFUSED(generator.generate({{1, 96}}), Error, "the id 96, outside the vocabulary of 96");
    CHECK_REFUSED(generator.score(Ids{1, -1}), Error, "the id -1");
    CHECK_REFUSED(generator.generate({}), Error, "no tokens");
    CHECK_REFUSED(generator.generate(requestFor(1, -1)), Error, "found -1");
    CHECK_REFUSED(generator.generate(requestFor(1, 1, {-1})), Error, "temperature");
    CHECK_REFUSED(generator.generate(requestFor(1, 1, {1, 0, 0})), Error, "top-p");
    CHECK_REFUSED((Generator{*context, tinyLlama(), {.context = 321}}), Error, "limit of 320");
    CHECK_REFUSED((Generator{*context, tinyLlama(), {.cacheTokens = 0}}), Error, "expected a cache of 1 to");

    int calls = 0;
    CHECK_REFUSED(
        generator.generate(good, [&](std::int32_t) { return ++calls < 3 || generator.score(expected).empty(); }),
        std::logic_error, "its own callback");
    CHECK(generator.generate(good).ids == expected);
}

TEMPLATE_TEST_CASE("Requests wait in order for room in a shared cache", "[generator]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Generator generator{*context, tinyLlama(), {.sequences = 3, .cacheTokens = 130, .sharePrefixes = false}};
    const MemoryUse loaded = context->getMemoryUse();
    CHECK(loaded.deviceBytes == generator.footprint().total());
    CHECK_REFUSED(generator.submit(requestFor(100, 93)), std::invalid_argument,
                  "needs 193 tokens of cache, and the whole cache has 192");

    const std::vector<Request> requests{requestFor(100, 6), requestFor(70, 9), requestFor(5, 3)};
    const std::vector<Completion> expected = generator.generateAll(requests);
    const SequenceId first = generator.submit(requests[0]);
    const SequenceId second = generator.submit(requests[1]);
    const SequenceId third = generator.submit(requests[2]);
    const Progress progress = drain(generator);

    std::vector<SequenceId> order;
    for (const auto& token : progress.tokens) order.push_back(token.sequence);
    CHECK(std::ranges::find(order, second) - order.begin() == 6);
    CHECK(std::ranges::find(order, third) - order.begin() == 7);
    REQUIRE(progress.completions.size() == 3);
    CHECK(progress.completions[0].sequence == first);
    CHECK(progress.completions[0].ids == expected[0].ids);
    CHECK(progress.completions[1].ids == expected[2].ids);
    CHECK(progress.completions[2].ids == expected[1].ids);
    CHECK(context->getMemoryUse().allocations == loaded.allocations);
}

TEMPLATE_TEST_CASE("A kept sequence is continued and rewound without another prefill", "[generator]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Generator generator{*context, tinyLlama(), {.sequences = 2}};
    Generator other{*context, tinyLlama()};
    Request request = requestFor(70, 10);
    request.keep = true;
    const Completion first = generator.generate(request);
    CHECK(first.prefilledTokens == 70);

    const auto checkContinuation = [&](const Ids& prompt, int newTokens, std::int64_t prefilled) {
        Request next{prompt, newTokens, {.temperature = 1, .seed = prompt.size()}, Ids{}};
        const Ids fresh = other.generate(next).ids;
        next.continues = first.sequence;
        const Completion continued = generator.generate(next);
        CHECK(continued.ids == fresh);
        CHECK(continued.prefilledTokens == prefilled);
        CHECK(continued.sequence == first.sequence);
    };
    Ids text = request.prompt;
    text.insert(text.end(), first.ids.begin(), first.ids.end());
    text.insert(text.end(), {1, 2, 3});
    checkContinuation(text, 8, 4);
    text.resize(65);
    checkContinuation(text, 8, 1);
    ++text[40];
    checkContinuation(text, 0, 25);
    checkContinuation({text.begin(), text.begin() + 30}, 0, 0);
    checkContinuation(text, 8, 35);

    CHECK_REFUSED(generator.warmUp(), std::logic_error, "clears the cache");
    request.continues = first.sequence;
    generator.cancel(generator.submit(request));
    CHECK_REFUSED(generator.submit(request), std::invalid_argument, "has not been returned yet");
    CHECK(toString(generator.step().completions.at(0).stopReason) == "cancelled");
    generator.release(first.sequence);
    CHECK_REFUSED(generator.submit(request), std::invalid_argument, "it was released");
    CHECK_REFUSED(generator.cancel(SequenceId{99}), std::invalid_argument, "never had a sequence 99");
    generator.warmUp();
}

TEMPLATE_TEST_CASE("A wait for cache that kept sequences hold is an error", "[generator]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Generator generator{*context, tinyLlama(), {.sequences = 2, .cacheTokens = 128}};
    const Request large = requestFor(60, 8);
    const Ids expected = generator.generate(large).ids;
    Request toKeep = requestFor(10, 100);
    toKeep.keep = true;
    CHECK_THROWS_AS(generator.generate(toKeep, [](std::int32_t) -> bool { throw std::range_error{"hung up"}; }),
                    std::range_error);
    const SequenceId kept = generator.generate(toKeep, [](std::int32_t) { return false; }).sequence;

    CHECK(generator.score(Ids(64)).size() == 63);
    CHECK_REFUSED(generator.score(Ids(65)), CacheFull, "the text needs 65 tokens");
    CHECK_REFUSED(generator.generate(large), CacheFull,
                  "needs 68 tokens of cache, and kept sequences hold 64 of the 128");
    CHECK(generator.isIdle());
    generator.submit(large);
    CHECK_THROWS_AS(generator.step(), CacheFull);
    generator.release(kept);
    CHECK(drain(generator).completions.at(0).ids == expected);
}

TEMPLATE_TEST_CASE("Other calls between steps leave a submitted request alone", "[generator]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Generator generator{*context, tinyLlama(), {.sequences = 2}};
    const std::vector<Request> requests{requestFor(50, 30, {1, 0, 1, 7}), requestFor(9, 6)};
    const std::vector<Completion> expected = generator.generateAll(requests);

    generator.submit(requests[0]);
    std::size_t tokens = generator.step().tokens.size();
    CHECK(generator.generate(requests[1]).ids == expected[1].ids);
    tokens += generator.step().tokens.size();
    generator.profile(Ids(64));
    const Progress rest = drain(generator);
    CHECK(tokens + rest.tokens.size() == 30);
    CHECK(rest.completions.at(0).ids == expected[0].ids);
}

TEMPLATE_TEST_CASE("Logits that are not finite end only their own sequence", "[generator]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const ModelConfig model = ModelConfig::read(tinyLlama());
    REQUIRE_FALSE(model.spec().decoder->names.tiedTo.has_value());
    HostWeights weights{SafeTensors{tinyLlama()}};
    std::vector<double> table(model.vocabulary * 48);
    for (std::size_t i = 0; i < table.size(); ++i) table[i] = std::sin(static_cast<double>(i * i));
    table.back() = std::nan("");
    weights.add("model.embed_tokens.weight", DType::F32, {model.vocabulary, 48}, table);
    Generator generator{*context, model, weights, {.sequences = 2}};
    const Request good = requestFor(5, 4);
    const Request damaged{{1, static_cast<std::int32_t>(model.vocabulary - 1)}};
    const Ids expected = generator.generate(good).ids;

    generator.submit(good);
    generator.submit(damaged);
    const Progress progress = drain(generator);
    CHECK(toString(progress.completions.at(0).stopReason) == "notFinite");
    CHECK(progress.completions.at(1).ids == expected);
    CHECK_REFUSED(generator.generate(damaged), std::runtime_error, "not finite");
}

TEMPLATE_TEST_CASE("A first prompt that fills no chunk runs in exactly the planned scratch", "[generator]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::filesystem::path folder = sourcePath("Models/keel-tiny");
    const GeneratorOptions options{.chunk = 512, .sharePrefixes = false};
    const std::size_t scratch = Generator::footprint(context->getSpec(), ModelConfig::read(folder), options).scratch;
    context->reserveScratch(scratch);
    Generator generator{*context, folder, options};
    const Ids first = generator.generate(requestFor(300, 8)).ids;

    CHECK_THROWS_AS(context->getDeviceScratchBuffer(scratch + 1), std::logic_error);
    generator.generate(requestFor(500, 2));
    context->fillBytes(context->getDeviceScratchBuffer(scratch), 0xff, scratch);
    CHECK(generator.generate(requestFor(300, 8)).ids == first);
}

// In 16 bits a GPU has other kernels for each kind of span, and rounding may change a close choice.
TEMPLATE_TEST_CASE("Under load in bf16, each token is as good as fp32's choice", "[generator]", Cpu, Cuda) {
    const Quantization cache = GENERATE(Quantization::None, Quantization::Fp8);
    const std::filesystem::path folder = sourcePath("Models/keel-tiny");
    const auto context = contextOn(TestType::id);
    const auto other = contextOn(TestType::id);
    Generator exact{*other, folder, {.type = DType::F32}};
    Generator generator{
        *context,
        folder,
        {.type = DType::BF16, .sequences = 24, .chunk = 128, .cacheQuantization = cache, .speculativeTokens = 3}};
    CHECK(context->getMemoryUse().deviceBytes == generator.footprint().total());

    const Ids story = exact.generate(drawnFrom({1}, 300)).ids;
    std::vector<Request> requests;
    for (int i = 0; i < 30; ++i) {
        requests.push_back({{story.begin() + i / 20, story.begin() + 3 + i * 79 % 290}, 4 + i % 13, {}, Ids{}});
    }
    const std::vector<Completion> completions = generator.generateAll(requests);
    for (std::size_t i = 0; i < requests.size(); ++i) {
        Ids text = requests[i].prompt;
        for (const std::int32_t id : completions[i].ids) {
            const Ids best = exact.generate({text, 1}).ids;
            if (id != best.at(0)) {
                CHECK(exact.score(joined(text, {id})).back() > exact.score(joined(text, best)).back() - 0.25F);
            }
            text.push_back(id);
        }
    }
}

TEST_CASE("An FP8 cache takes a byte for each element, and one for each head's scale", "[generator]") {
    const auto plan = [](const GeneratorOptions& options) {
        return Generator::footprint(DeviceSpec::named("h100"), llama8b(), options);
    };
    const std::size_t cache = std::size_t{131072} * 32 * 2 * 8 * (128 + 1);
    CHECK(plan({.context = 131072, .cacheQuantization = Quantization::Fp8}).state - cache < 64 << 10);
    CHECK_REFUSED(plan({.cacheQuantization = Quantization::Int4}), std::invalid_argument, "only to FP8");
    CHECK_REFUSED(plan({.type = DType::F32, .cacheQuantization = Quantization::Fp8}), std::invalid_argument,
                  "not in fp32");
}

TEST_CASE("The 8B shape is planned without a GPU, in little more than its weights and cache", "[generator]") {
    const DeviceSpec h100 = DeviceSpec::named("h100");
    const Footprint footprint = Generator::footprint(h100, llama8b(), {.context = 131072});
    CHECK(footprint.weights == 2 * 8'030'261'248);                                // The published count of parameters.
    CHECK(footprint.state - std::size_t{131072} * 32 * 2 * 1024 * 2 < 16 << 10);  // Attention has counters there.
    CHECK(footprint.activations + footprint.scratch + footprint.workspace < 512 << 20);

    const Footprint shared =
        Generator::footprint(h100, llama8b(), {.context = 131072, .sequences = 64, .cacheTokens = 131072});
    CHECK(shared.state - footprint.state < 64 << 10);
}

TEST_CASE("The longest context fits its budget, and one token more does not", "[generator]") {
    const DeviceSpec card = DeviceSpec::named("rtx4090");
    constexpr std::size_t budget = std::size_t{20} << 30;
    const std::int64_t longest = Generator::longestContext(card, llama8b(), budget).value();
    CHECK(Generator::footprint(card, llama8b(), {.context = longest}).peak() <= budget);
    CHECK(Generator::footprint(card, llama8b(), {.context = longest + 1}).peak() > budget);
    CHECK_FALSE(Generator::longestContext(card, llama8b(), budget / 2).has_value());
}
