#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <variant>
#include <vector>

#include "Chat/Service/StopStrings.h"
#include "Support/Checks.h"

#include "Support/Requests.h"

using namespace keel;
using namespace keel::test;
using nlohmann::json;

namespace {

constexpr const char* plainTemplate =
    "{% for message in messages %}{{ message.content }}{{ eos_token if not loop.last }}{% endfor %}";

json stored() {
    return json::parse(readFile(sourcePath("Tests/Data/Decoding/cases.json")));
}

Service tinyService(IExecutionContext& context, int sequences = 4, std::size_t queue = 1024) {
    return {context,
            sourcePath("Models/keel-tiny"),
            {.generator = {.type = DType::F32, .sequences = sequences}, .queue = queue, .chatTemplate = plainTemplate}};
}

Query morning(std::int64_t tokens = 40) {
    return {.prompt = RawText{"It was a fine morning"}, .maxTokens = tokens};
}

/// A mask that holds the service's thread at a query's third token.
struct Hold {
    TokenMask mask() {
        return [this](std::span<const std::int32_t> generated, std::span<std::uint32_t>) {
            if (generated.size() != 2) return;
            reached.set_value();
            released.get_future().wait();
        };
    }

    std::promise<void> reached;
    std::promise<void> released;
};

}  // namespace

TEMPLATE_TEST_CASE("A service streams transformers' text, and reuses its cache", "[chat][service]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Service service = tinyService(*context);
    const MemoryUse loaded = context->getMemoryUse();
    CHECK(loaded.deviceBytes == service.footprint().total());
    const json expected = stored();

    Query query = morning();
    query.logProbs = 2;
    ReplyStream stream = service.submit(query);
    ReplyPart parts;
    while (const std::optional<ReplyPart> part = stream.next()) parts.append(*part);
    const Reply reply = stream.wait();
    CHECK(parts.text == expected["text"].get<std::string>());
    CHECK(parts.ids == expected["plain"]["ids"].get<Ids>());
    CHECK(parts.logProbs.size() == 40);
    CHECK(reply.text == parts.text);
    CHECK(reply.promptIds == expected["promptIds"].get<Ids>());
    CHECK(reply.stopReason == StopReason::MaxTokens);

    const Query longer{.prompt = Conversation{{"user", std::string(150, '!')}}, .maxTokens = 1};
    CHECK(service.ask(longer).cachedTokens == 0);
    CHECK(service.ask(longer).cachedTokens == 128);
    const ServiceStats stats = service.stats();
    CHECK(stats.completed == 3);
    CHECK(stats.generatedTokens == 42);
    CHECK(stats.cachedTokens == 128);
    CHECK(stats.waiting + stats.running == 0);
    CHECK(context->getMemoryUse().allocations == loaded.allocations);
}

TEST_CASE("A reply ends where transformers ends it, and before its stop string", "[chat][service]") {
    const auto context = contextOn(Cpu::id);
    detail::internalsOf(*context).runsAhead = GENERATE(false, true);
    Service service = tinyService(*context);
    const json expected = stored();
    const std::string text = expected["text"];
    Query query = morning();
    query.decoding.stopStrings = {"never seen", "ng lad"};
    const Reply reply = service.ask(query);
    CHECK(reply.ids == expected["stoppedIds"].get<Ids>());
    CHECK(reply.text == text.substr(0, text.find("ng lad")));
    CHECK(reply.stopReason == StopReason::StopString);

    query.decoding.stopStrings = {text.substr(text.size() - 3) + "!"};
    CHECK(service.ask(query).text == text);
    query.decoding = {.minTokens = 40, .stopStrings = {{" "}}};
    CHECK(service.ask(query).text == text);

    query.decoding = {.biases = {{{{0}, 100}}}, .stopStrings = {{"<|endoftext|>"}}};
    query.ignoresEnd = true;
    CHECK(service.ask(query).ids == Ids{0});
    query.decoding.stopStrings.reset();
    const Reply unending = service.ask(query);
    CHECK(unending.ids == Ids(40, 0));
    CHECK(unending.text.empty());
}

TEST_CASE("A stop string leaves reasoning alone", "[chat][service]") {
    const auto context = contextOn(Cpu::id);
    Service service{*context, sourcePath("Models/keel-tiny"), {.chatTemplate = "{# <think> </think> #}Well?"}};
    const Ids script = service.tokenizer().encode("<think>a. b</think>One. Two");
    Query query{.prompt = Conversation{{"user", ""}}, .decoding = {.stopStrings = {{"."}}}};
    query.mask = [&](std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed) {
        const std::int32_t id = script.at(generated.size());
        std::ranges::fill(allowed, 0);
        allowed[id / 32] = 1U << id % 32;
    };
    const Reply reply = service.ask(query);
    CHECK(reply.reasoning == "a. b");
    CHECK(reply.text == "One");
}

TEST_CASE("Stop strings cut a text at the same place however it is split", "[chat][service]") {
    std::mt19937 random{1};
    const auto word = [&](std::size_t least, std::size_t most) {
        std::string letters(least + random() % (most - least + 1), 'a');
        for (char& letter : letters) letter = "abc"[random() % 3];
        return letters;
    };
    for (int trial = 0; trial < 2000; ++trial) {
        const std::vector stops{word(1, 5), word(3, 5)};
        chat::StopStrings matcher{stops};
        std::string text;
        std::string passed;
        for (int piece = 0; piece < 6; ++piece) {
            const std::string more = word(0, 4);
            text += more;
            passed += matcher.push(more);
        }
        std::pair<std::size_t, std::size_t> endAndStart{std::string::npos, text.size()};
        for (const std::string& stop : stops) {
            const std::size_t at = text.find(stop);
            if (at == std::string::npos) continue;
            const auto [end, start] = endAndStart;
            if (at + stop.size() < end || (at + stop.size() == end && at < start)) endAndStart = {at + stop.size(), at};
        }
        REQUIRE(passed + matcher.finish() == text.substr(0, endAndStart.second));
        REQUIRE(matcher.hasStopped() == (endAndStart.first != std::string::npos));
    }
}

TEMPLATE_TEST_CASE("Threads that submit, stream and cancel each get their own reply", "[chat][service]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Service service = tinyService(*context);
    std::vector<Query> queries;
    std::vector<Reply> alone;
    for (std::uint64_t seed = 0; seed < 12; ++seed) {
        queries.push_back({.prompt = randomIds(5 + 9 * static_cast<int>(seed), 1),
                           .maxTokens = 20,
                           .decoding = {.temperature = 1, .seed = seed}});
        if (seed % 3 == 0) queries.back().format = OutputFormat::regex("[a-m ]+");
        alone.push_back(service.ask(queries.back()));
    }
    std::atomic<int> wrong = 0;
    const auto client = [&](unsigned seed) {
        std::mt19937 random{seed};
        for (int turn = 0; turn < 15; ++turn) {
            const std::size_t which = random() % queries.size();
            const auto patience = random() % 4;
            ReplyStream stream = service.submit(queries[which]);
            if (patience == 0) continue;
            ReplyPart parts;
            while (const std::optional<ReplyPart> part = stream.next()) {
                parts.append(*part);
                if (patience == 1) stream.cancel();
            }
            Ids expected = alone[which].ids;
            if (stream.wait().stopReason == StopReason::Cancelled && patience == 1) expected.resize(parts.ids.size());
            wrong += parts.ids == expected ? 0 : 1;
        }
    };
    std::vector<std::jthread> clients;
    for (unsigned seed = 0; seed < 8; ++seed) clients.emplace_back(client, seed);
    clients.clear();
    CHECK(wrong == 0);
}

TEST_CASE("A full queue refuses, and a cancelled query makes room", "[chat][service]") {
    const auto context = contextOn(Cpu::id);
    Hold hold;
    Service service = tinyService(*context, 1, 1);
    Query held = morning();
    held.mask = hold.mask();
    ReplyStream first = service.submit(held);
    hold.reached.get_future().wait();
    ReplyStream second = service.submit(morning());
    CHECK_REFUSED(service.submit(morning()), QueueFull, "2 queries are under way");
    CHECK(service.stats().running == 1);
    CHECK(service.stats().waiting == 1);
    CHECK(second.next(std::chrono::milliseconds{1}).value().empty());
    first.cancel();
    hold.released.set_value();
    CHECK(first.wait().ids.size() == 3);
    CHECK(first.wait().stopReason == StopReason::Cancelled);
    CHECK(service.ask(morning()).text == second.wait().text);
}

TEST_CASE("A reply outlives its service", "[chat][service]") {
    const auto context = contextOn(Cpu::id);
    std::optional<Service> service = tinyService(*context, 1);
    std::vector<ReplyStream> streams;
    for (int i = 0; i < 50; ++i) streams.push_back(service->submit(morning(500)));
    service.reset();
    CHECK(streams.back().wait().stopReason == StopReason::Cancelled);
    CHECK_FALSE(streams.back().next());
}

TEST_CASE("A mask that throws fails its own query, after the parts before it", "[chat][service]") {
    const auto context = contextOn(Cpu::id);
    Service service = tinyService(*context);
    Query query = morning();
    query.mask = [](std::span<const std::int32_t> generated, std::span<std::uint32_t>) {
        if (generated.size() == 3) throw std::range_error("from the mask");
    };
    ReplyStream other = service.submit(morning());
    ReplyStream stream = service.submit(query);
    CHECK_REFUSED(stream.wait(), std::range_error, "from the mask");
    CHECK(stream.next().value().ids.size() == 3);
    CHECK_THROWS_AS(stream.next(), std::range_error);
    CHECK(other.wait().text == stored()["text"].get<std::string>());
}

TEST_CASE("A bad query is refused before it is queued", "[chat][service][limits]") {
    const auto context = contextOn(Cpu::id);
    Service service{*context, sourcePath("Models/keel-tiny"), {.generator = {.context = 128, .cacheTokens = 64}}};
    using Error = std::invalid_argument;
    CHECK_REFUSED(service.submit({Conversation{{"user", "Hello"}}}), Error, "no chat template");
    CHECK_REFUSED(service.submit({Ids(65, 1)}), PromptTooLong, "65 tokens, past the context of 64");
    CHECK_REFUSED(service.submit({Ids{}}), Error, "no tokens");
    CHECK_REFUSED(service.submit({Ids{2048}}), Error, "outside the vocabulary");
    CHECK_REFUSED(service.submit({RawText{"\xFF"}}), Error, "not valid UTF-8");
    CHECK_REFUSED(service.submit({Ids{1}, -1}), Error, "zero or more tokens");
    CHECK_REFUSED(service.submit({Ids{1}, 1, {.stopStrings = {{""}}}}), Error, "stop string of 1 to 1024 bytes");
    CHECK_REFUSED(service.submit({Ids{1}, 1, {.stopStrings = std::vector<std::string>(65, "a")}}), Error, "up to 64");
    CHECK(service.stats().completed == 0);
    CHECK(service.ask({.prompt = Ids(60, 1), .ignoresEnd = true}).ids.size() == 4);
}

TEST_CASE("A query is read from one of OpenAI's requests", "[chat][service]") {
    const Query chat = Query::fromJson(R"({"model": "any", "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 5, "max_completion_tokens": 7, "temperature": 0.5, "top_k": -1, "seed": -1, "stop": "x",
        "logit_bias": {"3": -100}, "logprobs": true, "top_logprobs": 4, "top_p": null, "cache_salt": "me",
        "tool_choice": {"type": "function", "function": {"name": "f"}}, "parallel_tool_calls": false,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"properties": {"b": {}, "a": {}}}}}})");
    CHECK(std::get<Conversation>(chat.prompt).messages().size() == 1);
    CHECK(chat.maxTokens == 7);
    CHECK(chat.decoding.temperature == 0.5F);
    CHECK(chat.decoding.topK == 0);
    CHECK_FALSE(chat.decoding.topP);
    CHECK(chat.decoding.seed == UINT64_MAX);
    CHECK(chat.decoding.stopStrings == std::vector<std::string>{"x"});
    CHECK(chat.decoding.biases == std::vector<TokenBias>{{{3}, -INFINITY}});
    CHECK(chat.logProbs == 4);
    CHECK(chat.scope == "me");
    CHECK(chat.toolChoice.name == "f");
    CHECK_FALSE(chat.toolChoice.allowsSeveral);
    CHECK(chat.format.definition == R"({"properties": {"b": {}, "a": {}}})");
    const Query completion = Query::fromJson(R"({"prompt": [1, 2], "logprobs": 0, "regex": "a"})");
    CHECK(std::get<Ids>(completion.prompt) == Ids{1, 2});
    CHECK(completion.logProbs == 0);

    for (const auto& [members, words] : std::vector<std::pair<std::string, std::string>>{
             {R"("messages": [])", "either messages or a prompt"},
             {R"("temperature": "hot")", "temperature is \"hot\""},
             {R"("temperature": NaN)", "temperature is NaN"},
             {R"("max_tokens": 1.5)", "max_tokens is 1.5"},
             {R"("logit_bias": {"x": 1})", "logit_bias.x has a key"},
             {R"("logprobs": 21)", "from 0 to 20"},
             {R"("stop": [1])", "stop[0] is 1"},
             {R"("tool_choice": "any")", "tool_choice is \"any\""},
             {R"("functions": [{}])", "use tools"},
             {R"("response_format": {"type": "xml"})", "response_format.type is \"xml\""},
             {R"("response_format": {"type": "json_schema"})", "json_schema.schema is missing"},
             {R"("a": )" + std::string(100'000, '['), "nests deeper"}}) {
        CHECK_REFUSED(Query::fromJson(R"({"prompt": "a", )" + members + "}"), std::invalid_argument, words);
    }
}
