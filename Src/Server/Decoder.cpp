// Chats, completions and scores.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "Common/Require.h"
#include "Server/JsonText.h"

#include "Server/Loading.h"
#include "Server/Shapes.h"
#include "Server/Tokens.h"

namespace keel::server {
namespace {

constexpr std::size_t mostChoicesAnywhere = 128;
constexpr std::int64_t usualCompletionTokens = 16;  // OpenAI's default.

/// A request's queries, which differ only in their prompts and seeds.
struct Queries {
    Query query;
    std::vector<Query::Prompt> prompts;
};

Queries readChat(const Fields& request) {
    require(request.has("messages"), "'messages' is missing");
    require(!request.has("prompt"), "'prompt' is for /v1/completions; a chat takes 'messages'");
    Queries queries{Query::fromJson(request.json())};
    queries.prompts.push_back(std::move(queries.query.prompt));
    return queries;
}

Queries readCompletion(const Fields& request, std::size_t mostPrompts) {
    require(!request.has("messages"), "'messages' is for /v1/chat/completions; a completion takes 'prompt'");
    require(!request.flag("echo"), "'echo' is not supported");
    require(request.text("suffix").value_or("").empty(), "'suffix' is not supported");
    require(request.integer("best_of", 1, mostChoicesAnywhere).value_or(1) == 1, "'best_of' is not supported");
    Inputs inputs = request.inputs("prompt", mostPrompts);

    // A query has only one prompt, and of two equal keys the last counts.
    const std::string& json = request.json();
    Queries queries{Query::fromJson(json.substr(0, json.rfind('}')) + R"(,"prompt":"-"})")};
    if (!queries.query.maxTokens) queries.query.maxTokens = usualCompletionTokens;
    for (std::string& text : inputs.texts) {
        RawText raw = std::get<RawText>(queries.query.prompt);
        raw.text = std::move(text);
        queries.prompts.emplace_back(std::move(raw));
    }
    for (std::vector<std::int32_t>& ids : inputs.ids) queries.prompts.emplace_back(std::move(ids));
    return queries;
}

void requireAnswered(const Reply& reply) {
    switch (reply.stopReason) {
        case StopReason::NothingAllowed: throw HttpError(400, "the request's format and bans allow no next token");
        case StopReason::Cancelled: throw HttpError(503, "the request was cancelled");
        default: break;
    }
}

/// The replies to one request: `perPrompt` of them for each prompt in turn. Destroying them cancels them.
struct Choices {
    std::vector<ReplyStream> streams;
    std::size_t perPrompt = 1;
};

class Decoder final : public Model {
public:
    Decoder(ModelName itsName, std::shared_ptr<IExecutionContext> context, const ModelFiles& files,
            const ServiceOptions& options)
        : Model(std::move(itsName)),
          context_(std::move(context)),
          service_(*context_, files, options),
          mostChoices_(std::min(mostChoicesAnywhere,
                                options.generator.sequences + std::min(options.queue, mostChoicesAnywhere))) {}

    bool does(Task task) const noexcept override {
        return task == Task::Chat || task == Task::Complete || task == Task::Score || task == Task::Tokenize;
    }
    std::int64_t contextTokens() const noexcept override { return service_.contextTokens(); }
    const Service& service() const noexcept { return service_; }

    Answer answer(Task task, Fields request, const Call& call) override try {
        if (task == Task::Score) return {score(request, name.id, service_, call)};
        if (task == Task::Tokenize) return {tokenize(request, name.id, service_.tokenizer())};
        const bool streams = request.flag("stream");
        const bool streamsUsage = request.flag("stream_options/include_usage");
        const auto choices = std::make_shared<Choices>(submit(task, std::move(request)));
        Shapes shapes{name.id, service_.tokenizer(), {task, choices->streams.size(), streams, streamsUsage}};
        if (!streams) return {collect(*choices, shapes, call)};
        return {.type = "text/event-stream",
                // The second keeps nginx from gathering the events.
                .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}},
                .stream = [this, choices, shapes, &call](const Send& send) mutable {
                    stream(*choices, shapes, call, send);
                }};
    } catch (const PromptTooLong& error) {
        throw HttpError(400, error.what(), "context_length_exceeded");
    } catch (const QueueFull& error) {
        throw HttpError(429, error.what(), "rate_limit_exceeded");
    }

    ModelStats stats() const override {
        const ServiceStats service = service_.stats();
        const std::lock_guard lock{mutex_};
        return {.waiting = service.waiting,
                .running = service.running,
                .promptTokens = service.promptTokens,
                .cachedTokens = service.cachedTokens,
                .generatedTokens = service.generatedTokens,
                .plannedBytes = static_cast<std::int64_t>(service_.footprint().total()),
                .allocatedBytes = static_cast<std::int64_t>(context_->getMemoryUse().deviceBytes),
                .secondsToFirstToken = secondsToFirstToken_,
                .isBroken = service.isBroken};
    }

private:
    /// It takes the request, so as to free it before the wait.
    Choices submit(Task task, Fields&& given) {
        const Fields request = std::move(given);
        Choices choices{.perPrompt = static_cast<std::size_t>(request.integer("n", 1, mostChoices_).value_or(1))};
        auto [query, prompts] =
            task == Task::Chat ? readChat(request) : readCompletion(request, mostChoices_ / choices.perPrompt);
        const std::optional<std::uint64_t> seed = query.decoding.seed;
        for (Query::Prompt& prompt : prompts) {
            query.prompt = std::move(prompt);
            for (std::size_t choice = 0; choice < choices.perPrompt; ++choice) {
                if (seed) query.decoding.seed = *seed + choice;
                choices.streams.push_back(service_.submit(query));
            }
        }
        return choices;
    }

    std::string collect(Choices& choices, Shapes& shapes, const Call& call) {
        std::vector<std::string> entries(choices.streams.size());
        const Usage usage = follow(
            choices, call, [](std::size_t, const ReplyPart&) {},
            [&](std::size_t index, const Reply& reply) { entries[index] = shapes.choice(index, reply); });
        return shapes.answer(listOf(entries, std::identity{}), usage);
    }

    void stream(Choices& choices, Shapes& shapes, const Call& call, const Send& send) {
        const auto deliver = [&](const std::string& events) {
            if (!send(events)) throw HttpError(clientHasGone, "the client has stopped reading");
        };
        const Usage usage = follow(
            choices, call, [&](std::size_t index, const ReplyPart& part) { deliver(shapes.event(index, part)); },
            [&](std::size_t index, const Reply& reply) { deliver(shapes.lastEvent(index, reply)); });
        deliver(shapes.endOfStream(usage));
    }

    /// Passes on each choice's parts and then its reply, for as long as the client wants them.
    template <class OnPart, class OnReply>
    Usage follow(Choices& choices, const Call& call, const OnPart& onPart, const OnReply& onReply) {
        Usage usage;
        std::vector<bool> hasEnded(choices.streams.size());
        for (std::size_t left = hasEnded.size(); left > 0;) {
            call.requireWanted();
            // The choices share their passes, so it is enough to wait for the first.
            auto patience = timeToNoticeDisconnect;
            for (std::size_t index = 0; index < hasEnded.size(); ++index) {
                if (hasEnded[index]) continue;
                if (const auto part = choices.streams[index].next(std::exchange(patience, {}))) {
                    onPart(index, *part);
                    continue;
                }
                const Reply reply = choices.streams[index].wait();
                requireAnswered(reply);
                count(reply, index % choices.perPrompt == 0, usage);
                onReply(index, reply);
                hasEnded[index] = true;
                --left;
            }
        }
        return usage;
    }

    void count(const Reply& reply, bool isFirstOfPrompt, Usage& usage) {
        if (isFirstOfPrompt) {
            usage.promptTokens += reply.promptIds.size();
            usage.cachedTokens += reply.cachedTokens;
        }
        usage.completionTokens += reply.ids.size();
        const std::lock_guard lock{mutex_};
        if (!reply.ids.empty()) secondsToFirstToken_.add(reply.secondsToFirstToken);
    }

    std::shared_ptr<IExecutionContext> context_;
    Service service_;
    std::size_t mostChoices_;
    mutable std::mutex mutex_;
    Histogram secondsToFirstToken_;
};

}  // namespace

std::unique_ptr<Model> loadDecoder(ModelName name, std::shared_ptr<IExecutionContext> context, const ModelFiles& files,
                                   const ServiceOptions& options) {
    return std::make_unique<Decoder>(std::move(name), std::move(context), files, options);
}

const std::vector<RankMemory>& rankMemoryOf(const Model& decoder) {
    return dynamic_cast<const Decoder&>(decoder).service().rankMemory();
}

}  // namespace keel::server
