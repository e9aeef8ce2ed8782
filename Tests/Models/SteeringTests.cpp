#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <nlohmann/json.hpp>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Checks.h"

#include "Support/Requests.h"

using namespace keel;
using namespace keel::test;
using nlohmann::json;

namespace {

json stored() {
    return json::parse(readFile(sourcePath("Tests/Data/Decoding/cases.json")));
}

Request requestFor(const Ids& prompt, const json& settings) {
    const TemporaryFolder folder;
    writeFile(folder / "generation_config.json", settings.dump());
    const Decoding decoding = GenerationConfig{folder.path()}.resolve({}, std::ssize(prompt));
    return {.prompt = prompt,
            .maxTokens = 40,
            .sampling = decoding.sampling,
            .stopIds = Ids{settings.value("eos_token_id", 0)},
            .steering = decoding.steering};
}

TokenMask only(const std::function<bool(std::size_t generated, std::int32_t id)>& isAllowed) {
    return [=](std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed) {
        for (std::int32_t id = 0; id < 32 * std::ssize(allowed); ++id) {
            if (!isAllowed(generated.size(), id)) allowed[id / 32] &= ~(1U << id % 32);
        }
    };
}

}  // namespace

TEMPLATE_TEST_CASE("A folder's decoding settings give transformers' tokens", "[steering]", Cpu, Cuda) {
    const bool runsAhead = GENERATE(false, true);
    const auto [sequences, guesses] = GENERATE(std::pair{1, 0}, std::pair{5, 0}, std::pair{1, 7});
    CAPTURE(runsAhead, sequences, guesses);
    const auto context = contextOn(TestType::id);
    detail::internalsOf(*context).runsAhead = runsAhead;
    Generator generator{*context,
                        sourcePath("Models/keel-tiny"),
                        {.type = DType::F32, .sequences = sequences, .speculativeTokens = guesses}};
    const MemoryUse loaded = context->getMemoryUse();

    const json expected = stored();
    json cases = expected["cases"];
    cases.push_back(expected["plain"]);
    std::vector<Request> requests;
    for (const json& each : cases) {
        requests.push_back(requestFor(expected["promptIds"], each["settings"]));
        requests.push_back(requests.back());
        requests.back().logProbs = 0;
    }
    const std::vector<Completion> completions = generator.generateAll(requests);
    for (std::size_t i = 0; i < requests.size(); ++i) {
        const json& each = cases[i / 2];
        CAPTURE(each["settings"].dump());
        REQUIRE(completions[i].ids == each["ids"].get<Ids>());
        REQUIRE(completions[i].logProbs.size() == (requests[i].logProbs ? completions[i].ids.size() : 0));
        for (std::size_t at = 0; at < completions[i].logProbs.size(); ++at) {
            const TokenLogProb chosen = completions[i].logProbs[at].chosen;
            CHECK(chosen.id == completions[i].ids[at]);
            CHECK(std::abs(chosen.logProb - each["logProbs"][at].get<float>()) < 1e-3);
        }
    }
    CHECK(context->getMemoryUse().allocations == loaded.allocations);
}

TEMPLATE_TEST_CASE("The likeliest tokens are the model's own, whatever is drawn", "[steering][small]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Generator generator{*context, sourcePath("Models/keel-tiny"), {.type = DType::F32, .context = 64}};
    const json expected = stored();
    const Ids likeliest = expected["plain"]["firstIds"];
    const Completion completion =
        generator.generate({.prompt = expected["promptIds"],
                            .maxTokens = 1,
                            .sampling = {.temperature = 0.1F, .repetitionPenalty = 2},
                            .steering = {.biases = {{{likeliest[7]}, 50}}, .bannedTokens = {likeliest[0]}},
                            .logProbs = mostAlternatives});
    const LogProbs& found = completion.logProbs.at(0);
    REQUIRE(found.likeliest.size() == likeliest.size());
    for (std::size_t i = 0; i < likeliest.size(); ++i) {
        CHECK(found.likeliest[i].id == likeliest[i]);
        CHECK(std::abs(found.likeliest[i].logProb - expected["plain"]["firstLogProbs"][i].get<float>()) < 1e-3);
    }
    CHECK(found.chosen.id == likeliest[7]);
    CHECK(found.chosen.logProb == found.likeliest[7].logProb);
}

TEMPLATE_TEST_CASE("A mask sees each token in order, and has the last word", "[steering]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    detail::internalsOf(*context).runsAhead = true;
    Generator generator{*context, tinyModel("llama"), {.sequences = 2, .speculativeTokens = 4}};
    std::vector<Ids> seen;
    Request request = drawnFrom({1, 2, 3}, 20);
    request.steering.biases = {{{95}, 100}};
    request.mask = [&, inner = only([](std::size_t generated, std::int32_t id) { return id / 3 == int(generated); })](
                       std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed) {
        seen.emplace_back(generated.begin(), generated.end());
        inner(generated, allowed);
    };
    const Ids ids = generator.generate(request).ids;
    REQUIRE(ids.size() == 20);
    REQUIRE(seen.size() == 20);
    for (int i = 0; i < 20; ++i) {
        CHECK(ids[i] / 3 == i);
        CHECK(seen[i] == Ids(ids.begin(), ids.begin() + i));
    }

    SECTION("With nothing left, the sequence ends") {
        request.mask = only([](std::size_t generated, std::int32_t id) { return generated < 2 || id >= 96; });
        const Completion completion = generator.generate(request);
        CHECK(completion.ids.size() == 2);
        CHECK(completion.stopReason == StopReason::NothingAllowed);
    }
    SECTION("A minimum length gives way to a mask that leaves only the end") {
        request.mask = only([](std::size_t generated, std::int32_t id) { return generated < 2 || id == 95; });
        request.stopIds = Ids{95};
        request.steering.minTokens = 10;
        const Completion completion = generator.generate(request);
        CHECK(completion.ids.size() == 3);
        CHECK(completion.stopReason == StopReason::StopToken);
    }
    SECTION("One that throws ends only its own request") {
        const Request other = drawnFrom({4, 5}, 20);
        const Ids alone = generator.generate(other).ids;
        request.mask = only([](std::size_t generated, std::int32_t) {
            return generated < 5 ? true : throw std::range_error("from the mask");
        });
        generator.submit(request);
        generator.submit(other);
        CHECK_REFUSED(drain(generator), std::range_error, "from the mask");
        const std::vector<Completion> completions = drain(generator).completions;
        REQUIRE(completions.size() == 2);
        CHECK(completions[0].stopReason == StopReason::Cancelled);
        CHECK(completions[1].ids == alone);
    }
}

TEST_CASE("Steering that is out of range is refused", "[steering][limits]") {
    const auto context = contextOn(Cpu::id);
    Generator generator{*context, tinyModel("llama")};
    constexpr float infinity = std::numeric_limits<float>::infinity();
    const auto run = [&](const Steering& steering) {
        return generator.generate({.prompt = {1}, .steering = steering});
    };
    using Error = std::invalid_argument;
    CHECK_REFUSED(run({.presencePenalty = infinity}), Error, "finite presence penalty");
    CHECK_REFUSED(run({.frequencyPenalty = std::nanf("")}), Error, "finite frequency penalty");
    CHECK_REFUSED(run({.biases = {{{96}, 1}}}), Error, "the id 96, outside the vocabulary of 96");
    CHECK_REFUSED(run({.biases = {{{}, 1}}}), Error, "names no token");
    CHECK_REFUSED(run({.biases = {{{1}, infinity}}}), Error, "finite or minus infinity");
    CHECK_REFUSED(run({.biases = std::vector<TokenBias>(1025, {{1}, 1})}), Error, "up to 1024 finite biases");
    CHECK_REFUSED(run({.minTokens = -1}), Error, "zero or more");
    CHECK_REFUSED(generator.generate({.prompt = {1}, .sampling = {.minP = 2}}), Error, "min-p from 0 to 1");
    CHECK_REFUSED(generator.generate({.prompt = {1}, .logProbs = 21}), Error, "0 to 20 alternatives");
}
