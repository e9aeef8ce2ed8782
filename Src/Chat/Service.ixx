module;

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

export module Keel.Chat:Service;

import Keel.Compute;
import Keel.Formats;
import Keel.Graph;
import Keel.Models;
import :PromptEncoder;
import :Query;
import :Reply;

namespace keel {
class Exchange;
}

export namespace keel {

struct ServiceOptions {
    static constexpr std::size_t usualQueue = 1024;

    GeneratorOptions generator;      ///< Its `sequences` says how many queries are answered together.
    std::size_t queue = usualQueue;  ///< How many more may wait.
    bool usesGenerationConfig = true;
    std::optional<std::string> chatTemplate;  ///< Jinja, in place of the folder's.
    bool warmsUp = false;                     ///< Whether to run every pass once, so that the first query is quick too.
};

/// As many queries wait as the service allows. Try again later.
class QueueFull : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

/// The prompt has more tokens than the context, or a chat's leaves none for the answer.
class PromptTooLong : public std::invalid_argument {
public:
    using std::invalid_argument::invalid_argument;
};

/// A reply on its way. Any thread may use it, and it may outlive its service. Destroying it cancels the query.
///
/// If the query fails, as when its mask throws or the device is lost, next() and wait() throw the cause once the parts
/// before it have been taken.
class ReplyStream {
public:
    ReplyStream(ReplyStream&&) noexcept = default;
    ReplyStream& operator=(ReplyStream&& other) noexcept;
    ~ReplyStream();

    /// Waits for more, and returns all that is new since the last call. Nothing means that the reply is complete.
    std::optional<ReplyPart> next();
    /// The same, but the part is empty if the time runs out first.
    std::optional<ReplyPart> next(std::chrono::milliseconds timeout);
    /// Waits for the end, and returns the whole reply, with any parts that have been taken.
    Reply wait();
    /// The reply soon ends, with what it has so far.
    void cancel() noexcept;

private:
    friend class Service;
    explicit ReplyStream(std::shared_ptr<Exchange> exchange) noexcept;

    std::shared_ptr<Exchange> exchange_;
};

struct ServiceStats {
    std::int64_t waiting = 0;  ///< Queries that have no token yet.
    std::int64_t running = 0;
    std::int64_t completed = 0;  ///< From here on, totals since the service was made.
    std::int64_t promptTokens = 0;
    std::int64_t cachedTokens = 0;
    std::int64_t generatedTokens = 0;
    bool isBroken = false;  ///< The device or another rank has failed, and every query will.
};

/// A language model with its tokenizer and chat template, on a thread of its own. Any thread may call any member, and
/// queries that overlap are batched. The context must outlive the service, and nothing else may use it meanwhile.
class Service {
public:
    Service(IExecutionContext& context, const ModelFiles& files, const ServiceOptions& options = {},
            const std::vector<ModelFamily>& families = builtInFamilies());
    /// From parts that you have made. No request of the generator's may be under way.
    Service(Generator generator, PromptEncoder prompts, GenerationConfig defaults = {},
            std::size_t queue = ServiceOptions::usualQueue);
    Service(Service&&) noexcept;
    Service& operator=(Service&&) noexcept;
    /// Cancels what has not ended.
    ~Service();

    /// Renders and checks the query on this thread, and queues it. A bad one throws std::invalid_argument.
    ReplyStream submit(const Query& query);
    /// The same, and waits for the reply.
    Reply ask(const Query& query) { return submit(query).wait(); }
    /// As Generator::score, and it takes a query's place in the queue. Each window runs between two passes of the other
    /// queries. `onWait` is called on this thread several times a second, and what it throws ends the call.
    std::vector<float> score(std::span<const std::int32_t> ids, std::optional<std::int64_t> stride = {},
                             const std::function<void()>& onWait = {});

    const ModelConfig& config() const noexcept;
    const Footprint& footprint() const noexcept;
    const std::vector<RankMemory>& rankMemory() const noexcept;
    std::int64_t contextTokens() const noexcept;
    const PromptEncoder& prompts() const noexcept;
    const Tokenizer& tokenizer() const noexcept { return prompts().tokenizer(); }
    bool hasChatTemplate() const noexcept { return prompts().hasChatTemplate(); }
    ServiceStats stats() const;

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace keel
