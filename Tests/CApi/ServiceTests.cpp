#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <thread>
#include <vector>

#include "Handles.h"
#include "Support/Files.h"

using namespace keel::test;
using nlohmann::json;

namespace {

using ServiceHandle = Handle<KeelService, keelServiceDestroy>;
using ReplyHandle = Handle<KeelReply, keelReplyDestroy>;

void load(ServiceHandle& service, std::size_t queue = 0) {
    auto model = KEEL_INIT(KeelModelOptions);
    model.weights = "fp32";
    model.sequences = 2;
    auto options = KEEL_INIT(KeelServiceOptions);
    options.chatTemplate = "{{ messages[0].content }}";
    options.queue = queue;
    REQUIRE_OK(keelServiceLoad(sourcePath("Models/keel-tiny").c_str(), "cpu", &model, &options, service.reset()));
}

constexpr const char* chat = R"({"messages": [{"role": "user", "content": "It was a fine morning"}], "max_tokens": 40,
                                 "logprobs": true, "top_logprobs": 2})";

}  // namespace

TEST_CASE("A C caller streams transformers' answer, from any thread", "[capi][service]") {
    const json expected = json::parse(readFile(sourcePath("Tests/Data/Decoding/cases.json")));
    ServiceHandle service;
    load(service);
    std::vector<std::string> texts(6);
    std::vector<std::jthread> threads;
    for (std::string& text : texts) {
        threads.emplace_back([&service, &text] {
            ReplyHandle reply;
            auto part = KEEL_INIT(KeelReplyPart);
            if (keelServiceSubmit(service, chat, nullptr, reply.reset()) != KEEL_OK) return;
            while (keelReplyNext(reply, 5, &part) == KEEL_OK && part.isComplete == 0)
                text.append(part.text, part.textSize);
        });
    }
    threads.clear();
    CHECK(texts == std::vector<std::string>(6, expected["text"].get<std::string>()));

    ReplyHandle reply;
    auto whole = KEEL_INIT(KeelReplyPart);
    REQUIRE_OK(keelServiceSubmit(service, chat, nullptr, reply.reset()));
    REQUIRE_OK(keelReplyWait(reply, &whole));
    service.reset();
    CHECK(whole.isComplete == 1);
    CHECK(whole.stopReason == KEEL_STOP_MAX_TOKENS);
    CHECK(whole.promptTokens == expected["promptIds"].size());
    CHECK(json(std::vector(whole.ids, whole.ids + whole.idCount)) == expected["plain"]["ids"]);
    REQUIRE(whole.logProbsPerId == 3);
    CHECK(whole.logProbs[2].id == expected["plain"]["firstIds"][1]);
    CHECK(std::abs(whole.logProbs[3].logProb - expected["plain"]["logProbs"][1].get<float>()) < 1e-3);
}

TEST_CASE("A C caller's mask steers, fails or holds up its query", "[capi][service]") {
    ServiceHandle service;
    load(service, 1);
    ReplyHandle reply;
    auto whole = KEEL_INIT(KeelReplyPart);
    auto options = KEEL_INIT(KeelQueryOptions);
    options.mask = [](void* user, const std::int32_t*, std::size_t count, std::uint32_t* allowed, std::size_t words) {
        std::fill_n(allowed, words, 0);
        allowed[2] = count < 3 ? 1U << count : 0;
        return user == nullptr ? 1 : 0;
    };
    REQUIRE_OK(keelServiceSubmit(service, chat, &options, reply.reset()));
    REQUIRE_OK(keelReplyWait(reply, &whole));
    CHECK(std::vector(whole.ids, whole.ids + whole.idCount) == std::vector{64, 65, 66});
    CHECK(whole.stopReason == KEEL_STOP_NOTHING_ALLOWED);

    std::atomic<bool> isHeld = true;
    options.user = &isHeld;
    REQUIRE_OK(keelServiceSubmit(service, chat, &options, reply.reset()));
    CHECK_FAILS(keelReplyWait(reply, &whole), KEEL_FAILED, "mask returned 0");

    options.mask = [](void* user, const std::int32_t*, std::size_t, std::uint32_t*, std::size_t) {
        static_cast<std::atomic<bool>*>(user)->wait(true);
        return 1;
    };
    std::vector<ReplyHandle> replies(3);
    for (ReplyHandle& each : replies) CHECK(keelServiceSubmit(service, chat, &options, each.reset()) == KEEL_OK);
    CHECK_FAILS(keelServiceSubmit(service, chat, nullptr, reply.reset()), KEEL_BUSY, "3 queries");
    keelReplyCancel(replies.back());
    isHeld = false;
    isHeld.notify_all();
    REQUIRE_OK(keelReplyWait(replies.back(), &whole));
    CHECK(whole.stopReason == KEEL_STOP_CANCELLED);
}

TEST_CASE("A C caller's mistakes with a service are statuses", "[capi][service]") {
    ServiceHandle service;
    CHECK_FAILS(keelServiceLoad(sourcePath("Tests/Data/Models/bert").c_str(), "cpu", nullptr, nullptr, service.reset()),
                KEEL_INVALID_ARGUMENT, "encoder");
    load(service);
    ReplyHandle reply;
    CHECK_FAILS(keelServiceSubmit(service, "{", nullptr, reply.reset()), KEEL_INVALID_ARGUMENT, "not valid JSON");
    CHECK_FAILS(keelServiceSubmit(nullptr, chat, nullptr, reply.reset()), KEEL_INVALID_ARGUMENT, "'service' is null");
    CHECK_FAILS(keelServiceSubmit(service, nullptr, nullptr, reply.reset()), KEEL_INVALID_ARGUMENT,
                "'request' is null");
    auto part = KEEL_INIT(KeelReplyPart);
    CHECK_FAILS(keelReplyNext(nullptr, 0, &part), KEEL_INVALID_ARGUMENT, "'reply' is null");
}

TEST_CASE("A C caller scores a text with a service", "[capi][service]") {
    const json expected = json::parse(readFile(sourcePath("Tests/Data/Models/Learnt/keel-tiny.json")));
    const std::vector<std::int32_t> ids = expected["ids"];
    const std::vector<double> wanted = expected["logProbs"];
    ServiceHandle service;
    load(service);
    Returned<float> found;
    CHECK_FAILS(keelServiceScore(service, ids.data(), ids.size(), -1, &found.data, &found.size), KEEL_INVALID_ARGUMENT,
                "expected a stride");
    REQUIRE_OK(keelServiceScore(service, ids.data(), ids.size(), 0, &found.data, &found.size));
    REQUIRE(found.size == wanted.size());
    for (std::size_t i = 0; i < found.size; ++i) REQUIRE(std::abs(found.data[i] - wanted[i]) < 2e-4);
}

TEST_CASE("A C caller splits a model over a list of devices", "[capi][service][ranks]") {
    const std::string folder = sourcePath("Models/keel-tiny");
    auto group = KEEL_INIT(KeelGroupOptions);
    group.launched = 1;  // With no launcher, the list counts.
    auto options = KEEL_INIT(KeelModelOptions);
    options.weights = "fp32";
    options.threads = 1;
    options.group = &group;
    ServiceHandle service;
    REQUIRE_OK(keelServiceLoad(folder.c_str(), "cpu,cpu", &options, nullptr, service.reset()));

    ReplyHandle reply;
    auto whole = KEEL_INIT(KeelReplyPart);
    const char* const request = R"({"prompt": "It was a fine morning", "max_tokens": 40})";
    REQUIRE_OK(keelServiceSubmit(service, request, nullptr, reply.reset()));
    REQUIRE_OK(keelReplyWait(reply, &whole));
    CHECK(json::parse(readFile(sourcePath("Tests/Data/Decoding/cases.json")))["text"] == whole.text);

    auto memory = KEEL_INIT(KeelRankMemory);
    auto footprint = KEEL_INIT(KeelFootprint);
    REQUIRE_OK(keelServiceRankMemory(service, 1, &memory));
    REQUIRE_OK(keelModelRankFootprint(folder.c_str(), "cpu", &options, 1, 2, &footprint));
    CHECK(memory.ranks == 2);
    CHECK(memory.allocated == footprint.total);
    REQUIRE_OK(keelModelRankFootprint(folder.c_str(), "h100", &options, 1, 2, &footprint));
    CHECK(footprint.nccl > 0);
    std::int32_t rank = -1;
    std::int32_t ranks = -1;
    REQUIRE_OK(keelModelFewestRanks(folder.c_str(), "h100", &options, &ranks));
    CHECK(ranks == 1);
    REQUIRE_OK(keelLaunchedRank(&rank, &ranks));
    CHECK((rank == 0 && ranks == 1));

    CHECK_FAILS(keelServiceRankMemory(service, 2, &memory), KEEL_INVALID_ARGUMENT, "no rank 2");
    CHECK_FAILS(keelModelRankFootprint(folder.c_str(), "cpu", &options, 2, 2, &footprint), KEEL_INVALID_ARGUMENT,
                "no rank 2");
    CHECK_FAILS(keelModelFollow(folder.c_str(), "cpu", &options), KEEL_INVALID_ARGUMENT, "only the other ranks");
    group.mpiComm = &rank;
    CHECK_FAILS(keelModelFollow(folder.c_str(), "cpu", &options), KEEL_INVALID_ARGUMENT, "only one of");
}
