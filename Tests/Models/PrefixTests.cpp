// Requests that start alike share pages of the cache.

#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Support/Checks.h"

#include "Support/Requests.h"

using namespace keel;
using namespace keel::test;

namespace {

/// A generator that shares, held to the tokens of one that does not.
struct Sharing {
    Sharing(DeviceId device, const std::string& model, const GeneratorOptions& options)
        : context(contextOn(device)),
          other(contextOn(device)),
          generator(*context, tinyModel(model), inFp32(options)),
          alone(*other, tinyModel(model), {.type = DType::F32, .sharePrefixes = false}) {}

    static GeneratorOptions inFp32(GeneratorOptions options) {
        options.type = DType::F32;
        return options;
    }

    std::vector<std::int64_t> prefilledTogether(const std::vector<Request>& requests) {
        std::vector<std::int64_t> prefilled;
        for (const Completion& completion : generator.generateAll(requests)) {
            const Request& request = requests[prefilled.size()];
            const Completion expected = alone.generate({request.prompt, request.maxTokens, request.sampling, Ids{}});
            CHECK(completion.ids == expected.ids);
            CHECK(expected.prefilledTokens == std::ssize(request.prompt));
            prefilled.push_back(completion.prefilledTokens);
        }
        return prefilled;
    }

    std::int64_t prefilled(const Request& request) { return prefilledTogether({request}).front(); }

    std::unique_ptr<IExecutionContext> context;
    std::unique_ptr<IExecutionContext> other;
    Generator generator;
    Generator alone;
};

}  // namespace

TEMPLATE_TEST_CASE("A prompt reuses the whole pages that it has in common with any text before", "[prefixes]", Cpu,
                   Cuda) {
    Sharing sharing{TestType::id, "llama", {.sequences = 4}};
    const Ids text = randomIds(150, 1);
    CHECK(sharing.prefilled(drawnFrom(text)) == 150);
    CHECK(sharing.prefilled(drawnFrom(text)) == 150 - 128);
    // The last row always runs, for its logits.
    CHECK(sharing.prefilled(drawnFrom({text.begin(), text.begin() + 128})) == 64);
    CHECK(sharing.prefilled(drawnFrom({text.begin(), text.begin() + 129})) == 1);

    Ids edited = text;
    ++edited[127];
    CHECK(sharing.prefilled(drawnFrom(edited)) == 150 - 64);
    // The second page is the same again, but not what came before it.
    ++edited[0];
    CHECK(sharing.prefilled(drawnFrom(edited)) == 150);

    const Ids answer = sharing.generator.generate(drawnFrom(text, 50)).ids;
    CHECK(sharing.prefilled(drawnFrom(joined(text, answer))) == 200 - 192);
}

TEMPLATE_TEST_CASE("Requests that arrive together compute their prefix once", "[prefixes]", Cpu, Cuda) {
    const std::string model = GENERATE("llama", "mistral", "gemma3");
    const int chunk = GENERATE(32, 256);
    CAPTURE(model, chunk);
    Sharing sharing{TestType::id, model, {.sequences = 4, .chunk = chunk}};
    std::vector<Request> requests;
    for (const int own : {9, 1, 30, 70}) requests.push_back(drawnFrom(joined(randomIds(192, 1), randomIds(own, own))));
    CHECK(sharing.prefilledTogether(requests) == std::vector<std::int64_t>{192 + 9, 1, 30, 70});
}

TEST_CASE("Sequences that share a prefix fit a cache that is too small for them apart", "[prefixes]") {
    CpuExecutionContext context;
    Generator generator{context, tinyModel("llama"), {.sequences = 4, .cacheTokens = 192 + 4 * 64}};
    for (unsigned i = 0; i < 4; ++i) generator.submit(drawnFrom(joined(randomIds(192, 9), randomIds(5, i))));
    CHECK(generator.step().tokens.size() == 4);
}

TEMPLATE_TEST_CASE("Nothing is shared outside a scope", "[prefixes]", Cpu, Cuda) {
    Sharing sharing{TestType::id, "llama", {.sequences = 4}};
    const auto in = [](const std::string& scope) {
        Request request = drawnFrom(randomIds(70, 1));
        request.scope = scope;
        return request;
    };
    CHECK(sharing.prefilledTogether({in("ann"), in(""), in("an"), in("ann")}) ==
          std::vector<std::int64_t>{70, 70, 70, 6});

    Request request = in("ann");
    request.keep = true;
    const SequenceId kept = sharing.generator.generate(request).sequence;
    request = in("bo");
    request.continues = kept;
    CHECK(sharing.prefilled(request) == 70);
    CHECK_REFUSED(sharing.generator.submit(in(std::string(1025, 'a'))), std::invalid_argument, "up to 1024 bytes");
}

TEMPLATE_TEST_CASE("The least recently used pages are evicted, a text's end first", "[prefixes]", Cpu, Cuda) {
    Sharing sharing{TestType::id, "llama", {.cacheTokens = 5 * 64}};
    const Request first = drawnFrom(randomIds(130, 1));
    const Request second = drawnFrom(randomIds(130, 2));
    CHECK(sharing.prefilled(first) == 130);
    CHECK(sharing.prefilled(second) == 130);
    CHECK(sharing.prefilled(first) == 2);
    // One page is free, and this takes one more.
    CHECK(sharing.prefilled(drawnFrom(randomIds(70, 3))) == 70);
    CHECK(sharing.prefilled(first) == 2);
    CHECK(sharing.prefilled(second) == 130 - 64);
}

TEMPLATE_TEST_CASE("Rewinding into a shared page leaves it as it is for the others", "[prefixes]", Cpu, Cuda) {
    Sharing sharing{TestType::id, "llama", {.sequences = 3}};
    const Ids text = randomIds(140, 1);
    const Request toKeep{.prompt = text, .maxTokens = 0, .keep = true};
    const SequenceId first = sharing.generator.generate(toKeep).sequence;
    const SequenceId second = sharing.generator.generate(toKeep).sequence;
    const auto continuing = [](SequenceId sequence, const Ids& prompt) {
        Request request = drawnFrom(prompt);
        request.continues = sequence;
        return request;
    };

    Ids edited = text;
    ++edited[100];
    CHECK(sharing.prefilled(continuing(first, edited)) == 140 - 64);
    CHECK(sharing.prefilled(continuing(second, text)) == 1);
    // Now that the page has one holder it is written in place, and its old tokens must no longer find it.
    edited[100] += 2;
    CHECK(sharing.prefilled(continuing(second, edited)) == 140 - 100);
    CHECK(sharing.prefilled(drawnFrom(text)) == 140 - 64);
}

TEMPLATE_TEST_CASE("A pass that fails leaves no page to be shared, and its requests go on", "[prefixes]", Cpu, Cuda) {
    Sharing sharing{TestType::id, "llama", {.sequences = 2}};
    const std::vector requests{drawnFrom(randomIds(20, 1), 20), drawnFrom(randomIds(140, 2))};
    sharing.generator.submit(requests[0]);
    sharing.generator.step();
    sharing.generator.submit(requests[1]);
    sharing.context->setActivationObserver([](std::string_view, const TensorView&) { throw std::range_error{"lost"}; });
    CHECK_THROWS_AS(sharing.generator.step(), std::range_error);
    sharing.context->setActivationObserver({});

    const std::vector<Completion> completions = drain(sharing.generator).completions;
    CHECK(completions.at(0).ids == sharing.alone.generate(requests[1]).ids);
    CHECK(completions.at(1).ids == sharing.alone.generate(requests[0]).ids);
}
