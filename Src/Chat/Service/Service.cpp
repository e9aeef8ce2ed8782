module;

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "Chat/Grammar/MaskCompiler.h"
#include "Chat/Replies/ReplyParser.h"
#include "Common/Format.h"
#include "Common/Require.h"

module Keel.Chat;

import Keel.Compute;
import Keel.Formats;
import Keel.Graph;
import Keel.Models;
import :Answer;
import :Exchange;
import :ReplyPlanner;
import :Worker;

namespace keel {
namespace {

constexpr std::size_t longestQueue = 1 << 20;
constexpr std::size_t mostStopIds = 1024;

/// The weights come last, since a mistake in the other files shows far sooner.
Service load(IExecutionContext& context, const ModelFiles& files, const ServiceOptions& options,
             const std::vector<ModelFamily>& families) {
    const ModelConfig model = ModelConfig::read(files, families);
    Generator::resolve(context.getSpec(), model, options.generator);
    PromptEncoder prompts{files, options.chatTemplate};
    GenerationConfig defaults;
    if (options.usesGenerationConfig) defaults = GenerationConfig{files.generationConfig()};
    Generator generator{context, model, SafeTensors{files.base()}, options.generator};
    if (options.warmsUp) generator.warmUp();
    return {std::move(generator), std::move(prompts), std::move(defaults), options.queue};
}

TokenMask both(TokenMask first, TokenMask second) {
    if (!first || !second) return first ? first : second;
    return [first = std::move(first), second = std::move(second)](std::span<const std::int32_t> generated,
                                                                  std::span<std::uint32_t> allowed) {
        first(generated, allowed);
        second(generated, allowed);
    };
}

}  // namespace

struct Service::State {
    State(Generator given, PromptEncoder encoder, GenerationConfig config, std::size_t capacity)
        : prompts(std::move(encoder)),
          defaults(std::move(config)),
          planner(prompts.tokenizer(), given.config().vocabulary),
          worker(std::move(given), capacity) {}

    /// Cuts the tokens short only where the cache is smaller than the context.
    std::int64_t maxTokensOf(const Query& query, std::int64_t promptTokens) const {
        const std::int64_t context = std::min(generator.contextTokens(), generator.cacheTokens());
        const bool needsRoom = std::holds_alternative<Conversation>(query.prompt) && query.maxTokens != 0;
        if (promptTokens + (needsRoom ? 1 : 0) > context) {
            throw PromptTooLong{formatted("the prompt has {} tokens, {} the context of {} (the model allows up to {})",
                                          promptTokens, promptTokens > context ? "past" : "which fill", context,
                                          generator.config().contextLimit)};
        }
        const std::int64_t wanted = query.maxTokens.value_or(std::numeric_limits<std::int32_t>::max());
        return context < generator.contextTokens() ? std::min(wanted, context - promptTokens) : wanted;
    }

    /// What the folder still has wrong at this point, the query could have overridden.
    Decoding decodingOf(const Query& query, std::int64_t promptTokens) const try {
        return defaults.resolve(query.decoding, promptTokens);
    } catch (const std::runtime_error& error) {
        refuse("{}", error.what());
    }

    /// A stop string that spells a special token means that token, whose text is never seen.
    std::vector<std::int32_t> stopIdsOf(const Query& query, std::span<const std::string> stopStrings) const {
        const Tokenizer& tokenizer = prompts.tokenizer();
        std::vector<std::int32_t> ids = query.extraStopIds;
        require(ids.size() <= mostStopIds, "expected up to {} stop tokens, found {}", mostStopIds, ids.size());
        const std::vector<std::int32_t>& own = generator.config().stopIds;
        if (!query.ignoresEnd) ids.insert(ids.end(), own.begin(), own.end());
        const auto addIfSpecial = [&](std::string_view token) {
            if (const auto id = tokenizer.find(token); id && tokenizer.isSpecial(*id)) ids.push_back(*id);
        };
        if (const auto* const conversation = std::get_if<Conversation>(&query.prompt);
            conversation && !query.ignoresEnd) {
            if (const auto id = tokenizer.find(prompts.chatTemplate().endToken())) ids.push_back(*id);
            std::ranges::for_each(chat::endsOfTurn(prompts.chatTemplate().source(*conversation)), addIfSpecial);
        }
        std::ranges::for_each(stopStrings, addIfSpecial);
        return ids;
    }

    std::unique_ptr<Answer> prepare(const Query& query, std::shared_ptr<Exchange> exchange) const {
        const Tokenizer& tokenizer = prompts.tokenizer();
        const auto* const conversation = std::get_if<Conversation>(&query.prompt);
        const ChatPrompt rendered =
            conversation != nullptr ? prompts.chatTemplate().render(*conversation) : ChatPrompt{};
        Request request{.prompt = conversation != nullptr ? rendered.encode(tokenizer) : prompts.encode(query.prompt),
                        .scope = query.scope,
                        .logProbs = query.logProbs};
        request.maxTokens = maxTokensOf(query, std::ssize(request.prompt));
        Decoding decoding = decodingOf(query, std::ssize(request.prompt));
        request.sampling = decoding.sampling;
        request.steering = std::move(decoding.steering);
        request.stopIds = stopIdsOf(query, decoding.stopStrings);
        generator.check(request);

        const std::string_view source = conversation != nullptr ? prompts.chatTemplate().source(*conversation) : "";
        auto [mask, parser] = planner.plan(query, *request.stopIds, source, rendered.text);
        const auto isText = [&](std::int32_t id) { return !tokenizer.isSpecial(id); };
        const bool continuesText = mask || (conversation == nullptr && std::ranges::any_of(request.prompt, isText));
        request.mask = both(std::move(mask), query.mask);
        return std::make_unique<Answer>(std::move(request),
                                        Answer::Reading{tokenizer, continuesText, decoding.stopStrings,
                                                        query.decoding.minTokens.value_or(0), std::move(parser)},
                                        std::move(exchange));
    }

    void requireSameProcess() const {
        if (process != getpid()) throw std::logic_error("a service cannot be used after a fork: make another");
    }

    PromptEncoder prompts;
    GenerationConfig defaults;
    ReplyPlanner planner;
    Worker worker;
    const Generator& generator = worker.generator();
    pid_t process = getpid();
};

Service::Service(IExecutionContext& context, const ModelFiles& files, const ServiceOptions& options,
                 const std::vector<ModelFamily>& families)
    : Service(load(context, files, options, families)) {}

Service::Service(Generator generator, PromptEncoder prompts, GenerationConfig defaults, std::size_t queue) {
    require(generator.isIdle(), "a service needs a generator that has no request under way");
    require(queue <= longestQueue, "expected a queue of up to {} queries, found {}", longestQueue, queue);
    const std::size_t capacity = generator.sequences() + queue;
    state_ = std::make_unique<State>(std::move(generator), std::move(prompts), std::move(defaults), capacity);
}

Service::Service(Service&&) noexcept = default;

Service& Service::operator=(Service&& other) noexcept {
    Service replaced{std::move(other)};
    std::swap(state_, replaced.state_);
    return *this;
}

Service::~Service() {
    // The child of a fork lacks the thread that it would wait for.
    if (state_ && state_->process != getpid()) std::ignore = state_.release();
}

ReplyStream Service::submit(const Query& query) {
    state_->requireSameProcess();
    const auto exchange = std::make_shared<Exchange>();
    state_->worker.add(state_->prepare(query, exchange));
    return ReplyStream{exchange};
}

std::vector<float> Service::score(std::span<const std::int32_t> ids, std::optional<std::int64_t> stride,
                                  const std::function<void()>& onWait) {
    state_->requireSameProcess();
    return state_->worker.score(ids, stride, onWait);
}

const ModelConfig& Service::config() const noexcept {
    return state_->generator.config();
}

const Footprint& Service::footprint() const noexcept {
    return state_->generator.footprint();
}

const std::vector<RankMemory>& Service::rankMemory() const noexcept {
    return state_->generator.rankMemory();
}

std::int64_t Service::contextTokens() const noexcept {
    return state_->generator.contextTokens();
}

const PromptEncoder& Service::prompts() const noexcept {
    return state_->prompts;
}

ServiceStats Service::stats() const {
    return state_->worker.stats();
}

}  // namespace keel
