#include <chrono>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "CApi/Model.h"

using namespace keel;
using namespace keel::capi;

struct KeelService {
    std::unique_ptr<IExecutionContext> context;
    Service service;
};

namespace {

/// A caller's mask, which a reply withdraws when it is destroyed.
class ForeignMask {
public:
    explicit ForeignMask(const KeelQueryOptions& options) : mask_(options.mask), user_(options.user) {}

    void apply(std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed) {
        const std::scoped_lock lock{mutex_};
        if (mask_ != nullptr && mask_(user_, generated.data(), generated.size(), allowed.data(), allowed.size()) == 0) {
            throw std::runtime_error("the query's mask returned 0");
        }
    }

    void withdraw() {
        const std::scoped_lock lock{mutex_};
        mask_ = nullptr;
    }

private:
    std::recursive_mutex mutex_;  // The mask itself may destroy its reply.
    KeelMaskCallback mask_;
    void* user_;
};

}  // namespace

struct KeelReply {
    /// The result points into this reply.
    KeelReplyPart show(ReplyPart part) {
        shown = std::move(part);
        toolCalls.clear();
        for (const auto& [id, name, arguments] : shown.toolCalls) {
            toolCalls.push_back({id.c_str(), name.c_str(), arguments.c_str()});
        }
        logProbs.clear();
        for (const auto& [chosen, likeliest] : shown.logProbs) {
            const std::size_t end = logProbs.size() + logProbsPerId;
            logProbs.push_back({chosen.id, chosen.logProb});
            for (const auto [id, logProb] : likeliest) logProbs.push_back({id, logProb});
            logProbs.resize(end, {-1, -INFINITY});
        }
        return {.text = shown.text.c_str(),
                .textSize = shown.text.size(),
                .reasoning = shown.reasoning.c_str(),
                .reasoningSize = shown.reasoning.size(),
                .toolCalls = toolCalls.data(),
                .toolCallCount = toolCalls.size(),
                .ids = shown.ids.data(),
                .idCount = shown.ids.size(),
                .logProbs = logProbs.data(),
                .logProbsPerId = logProbsPerId};
    }

    KeelReplyPart showLast(ReplyPart part, const Reply& whole) {
        KeelReplyPart last = show(std::move(part));
        last.isComplete = 1;
        last.stopReason = reasonOf(whole.stopReason);
        last.promptTokens = whole.promptIds.size();
        last.cachedTokens = whole.cachedTokens;
        last.seed = whole.seed;
        return last;
    }

    ReplyStream stream;
    std::shared_ptr<ForeignMask> mask;
    std::size_t logProbsPerId = 0;
    ReplyPart shown;
    std::vector<KeelToolCall> toolCalls;
    std::vector<KeelLogProb> logProbs;
};

KeelStatus keelServiceLoad(const char* folder, const char* device, const KeelModelOptions* modelOptions,
                           const KeelServiceOptions* options, KeelService** service) {
    return guarded([&] {
        KeelService*& made = handleSlot(service, "service");
        const KeelModelOptions model = readStruct(modelOptions, "modelOptions");
        const KeelServiceOptions given = readStruct(options, "options");
        ServiceOptions chosen{.generator = generatorOptionsOf(model),
                              .usesGenerationConfig = given.noGenerationConfig == 0};
        if (given.queue != 0) chosen.queue = given.queue;
        if (given.chatTemplate != nullptr) chosen.chatTemplate = given.chatTemplate;
        auto context = contextOf(device, model.threads, model.group);
        Service loaded{*context, filesOf(folder, model), chosen};
        made = new KeelService{std::move(context), std::move(loaded)};
    });
}

void keelServiceDestroy(KeelService* service) {
    delete service;
}

KeelStatus keelServiceRankMemory(KeelService* service, int32_t rank, KeelRankMemory* memory) {
    return guarded([&] { writeRankMemory(memory, required(service, "service")->service.rankMemory(), rank); });
}

KeelStatus keelServiceSubmit(KeelService* service, const char* request, const KeelQueryOptions* options,
                             KeelReply** reply) {
    return guarded([&] {
        KeelReply*& made = handleSlot(reply, "reply");
        const KeelQueryOptions given = readStruct(options, "options");
        Query query = Query::fromJson(required(request, "request"));
        const auto mask = std::make_shared<ForeignMask>(given);
        if (given.mask != nullptr) query.mask = std::bind_front(&ForeignMask::apply, mask);
        const std::size_t logProbsPerId = query.logProbs ? 1 + *query.logProbs : 0;
        made = new KeelReply{required(service, "service")->service.submit(query), mask, logProbsPerId};
    });
}

KeelStatus keelServiceScore(KeelService* service, const int32_t* ids, size_t idCount, int64_t stride, float** logProbs,
                            size_t* count) {
    return guarded([&] {
        const ArraySlot result{logProbs, count, "logProbs"};
        result.fill(required(service, "service")->service.score(arrayOf(ids, idCount, "ids"), unlessZero(stride)));
    });
}

KeelStatus keelReplyNext(KeelReply* reply, int64_t milliseconds, KeelReplyPart* part) {
    return guarded([&] {
        writeStruct(part, "part", {});  // So that nothing is taken and then lost.
        ReplyStream& stream = required(reply, "reply")->stream;
        std::optional<ReplyPart> next =
            milliseconds < 0 ? stream.next() : stream.next(std::chrono::milliseconds{milliseconds});
        writeStruct(part, "part", next ? reply->show(std::move(*next)) : reply->showLast({}, stream.wait()));
    });
}

KeelStatus keelReplyWait(KeelReply* reply, KeelReplyPart* whole) {
    return guarded([&] {
        writeStruct(whole, "whole", {});
        const Reply complete = required(reply, "reply")->stream.wait();
        writeStruct(whole, "whole", reply->showLast(static_cast<const ReplyPart&>(complete), complete));
    });
}

void keelReplyCancel(KeelReply* reply) {
    if (reply != nullptr) reply->stream.cancel();
}

void keelReplyDestroy(KeelReply* reply) {
    if (reply != nullptr) reply->mask->withdraw();
    delete reply;
}
