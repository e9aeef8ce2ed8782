module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Models:Generator;

import Keel.Formats;
import Keel.Graph;
import :DraftModel;
import :ModelConfig;
import :ModelFamily;

export namespace keel {

struct GeneratorOptions {
    /// Of weights, activations and the cache. By default, the type that the model's configuration names.
    std::optional<DType> type;
    /// The most tokens in a sequence, its prompt included. By default the model's limit, up to 4,096.
    std::optional<std::int64_t> context;
    int sequences = 1;  ///< How many are decoded together.
    /// The cache that all sequences share, in whole pages of 64 tokens. By default, a full context for each.
    std::optional<std::int64_t> cacheTokens;
    /// The most prompt tokens in one pass. It sizes the activations, and bounds how long prompts hold up the sequences
    /// that are decoding. By default 2,048 on a GPU and 256 on a CPU.
    std::optional<std::int64_t> chunk;
    bool replay = true;
    LoadProgress onProgress;
    /// Of the blocks' matrices. The output projection, but for GPT-2's, then takes Int8 on a CPU, and on a GPU FP8 if
    /// it is untied. `type` must have 16 bits: by default it is bf16, unless the configuration names fp16.
    ///
    /// A folder that is already quantized stays as it is stored, unless this or `type` is set. `type` alone expands it.
    /// For one that `keel quantize` wrote, this resolves to the format that it recorded.
    Quantization quantization = Quantization::None;
    std::span<std::byte> memory;  ///< As for a network.
    /// Of the KV cache: None or Fp8, which about halves it. `type` must have 16 bits, as for `quantization`.
    Quantization cacheQuantization = Quantization::None;
    /// Whether a request reuses the cache of any earlier one in its scope, as far as they start with the same tokens.
    bool sharePrefixes = true;
    /// The most tokens of a sequence to guess and check in one pass, up to 15. By default none, or 7 with a draft
    /// model.
    std::optional<int> speculativeTokens;
    /// Makes the guesses, and is part of the footprint. Without one they are n-grams from earlier in the sequence.
    std::optional<DraftModel> draft;
    /// For a model with recurrent layers: the states that are kept for shared prefixes and for rewinding, beyond those
    /// that running sequences need. The manual gives the default.
    std::optional<int> snapshots;

    /// Sets `type` or `quantization` from "fp32", "bf16", "fp16", "fp8", "int4", "int4-g64", "int4-g32", "fp8-block",
    /// "mxfp4" or "nvfp4". Any other name throws std::invalid_argument.
    void setWeights(std::string_view format);
};

/// Names a sequence of one generator, which never gives the name to another.
enum class SequenceId : std::uint64_t {};

/// Says which tokens may come after those generated so far, by clearing the bits of the others. Token t is bit t % 32
/// of word t / 32, and all are set on entry. It is called for each token in order, while a GPU already computes the
/// logits.
using TokenMask = std::function<void(std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed)>;

inline constexpr int mostAlternatives = 20;

struct Request {
    std::vector<std::int32_t> prompt;
    std::int64_t maxTokens = 256;
    Sampling sampling;
    std::optional<std::vector<std::int32_t>> stopIds;  ///< By default, the model's.
    bool keep = false;  ///< Whether the sequence stays in the cache after it ends, until it is released.
    /// A kept sequence to go on with, which stays kept. The prompt is still the whole text: the sequence is rewound to
    /// where the two first differ, and only the rest is prefilled.
    std::optional<SequenceId> continues;
    /// Prefixes are shared only within a scope, of up to 1,024 bytes. A quick answer shows that a prefix was known, so
    /// give each user their own if they must not learn of each other's prompts.
    std::string scope;
    Steering steering;
    TokenMask mask;  ///< If it throws, the request is cancelled, and the call that was running it throws that.
    /// Asks for each new token's log-probability, and for this many of the likeliest tokens with theirs. They are the
    /// model's own, before steering, penalties and temperature.
    std::optional<int> logProbs;
};

enum class StopReason : std::uint8_t {
    StopToken,
    MaxTokens,
    ContextFull,
    Callback,
    Cancelled,
    NotFinite,
    NothingAllowed,  ///< The mask and the bans left no token.
    StopString,      ///< Only a service has stop strings, since a generator sees no text.
};

/// Its name, with a small first letter: "stopToken".
std::string_view toString(StopReason reason) noexcept;

struct LogProbs {
    TokenLogProb chosen;
    std::vector<TokenLogProb> likeliest;  ///< The likeliest first.
};

struct Completion {
    std::vector<std::int32_t> ids;  ///< The new tokens, with the stop token if there was one.
    StopReason stopReason = StopReason::MaxTokens;
    std::int64_t prefilledTokens = 0;  ///< Of the prompt, leaving out those that were in the cache already.
    SequenceId sequence{};
    std::int64_t draftedTokens = 0;   ///< Guesses that were checked.
    std::int64_t acceptedTokens = 0;  ///< Those that were right, and so saved a pass each.
    std::vector<LogProbs> logProbs;   ///< For each of the ids, if the request asked for them.
};

/// What submitted requests have produced. A sequence's tokens come in order, and none comes after its completion.
struct Progress {
    struct Token {
        SequenceId sequence{};
        std::int32_t id = 0;
    };
    std::vector<Token> tokens;
    std::vector<Completion> completions;
    std::vector<LogProbs> logProbs;  ///< In order, for those of the tokens whose requests asked for them.
};

/// Kept sequences hold so much of the cache that a wait for room would never end.
class CacheFull : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

/// Receives each new token, while a GPU already works on the next. Returning false ends the sequence.
using TokenCallback = std::function<bool(std::int32_t id)>;
using BatchCallback = std::function<bool(std::size_t request, std::int32_t id)>;

struct GeneratorProfile {
    std::int64_t prefillTokens = 0;    ///< In the last chunk of the prompt.
    std::vector<NodeProfile> prefill;  ///< Of that chunk.
    std::vector<NodeProfile> step;
};

/// The device memory of one of the ranks that a model is split over, as it was once the model had loaded.
struct RankMemory {
    DeviceId device;
    std::size_t plannedBytes = 0;    ///< The total of its footprint.
    std::size_t allocatedBytes = 0;  ///< By its context.
    std::size_t ncclBytes = 0;       ///< What NCCL took besides.
};

/// A language model on a context, which must outlive it. All its memory is allocated by the constructor.
///
/// Bad input throws std::invalid_argument before any work is done. After that, or after a callback has thrown, the
/// generator is as good as new. A call that overlaps another, on it or on its context, throws std::logic_error.
///
/// On the first rank of a group, it is split over all the ranks, and those of other processes must call follow(). A
/// draft model stays whole, on the first. A group takes one generator at a time, and ends if a rank cannot load its
/// share. Once another rank has failed, calls throw RankFailed.
class Generator {
public:
    /// Loads a Hugging Face folder.
    Generator(IExecutionContext& context, const ModelFiles& files, const GeneratorOptions& options = {},
              const std::vector<ModelFamily>& families = builtInFamilies());
    Generator(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
              const GeneratorOptions& options = {});
    Generator(Generator&&) noexcept;
    Generator& operator=(Generator&&) noexcept;
    ~Generator();

    /// Runs this rank's share of the generator that the first rank makes, until that is destroyed. The model must be
    /// the same, and the first rank's options hold for all. `own` is for this rank's network alone.
    static void follow(IExecutionContext& context, const ModelFiles& files, const NetworkOptions& own = {},
                       const std::vector<ModelFamily>& families = builtInFamilies());
    static void follow(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
                       const NetworkOptions& own = {});

    /// The memory that a generator would take on the target, which may be any rank. It needs no device and no weights.
    static Footprint footprint(const DeviceSpec& target, const ModelConfig& model,
                               const GeneratorOptions& options = {});
    /// The longest context whose peak is within the budget on every rank of the target's group, or nothing if none is.
    /// Leave out driverShare() and ncclShare().
    static std::optional<std::int64_t> longestContext(const DeviceSpec& target, const ModelConfig& model,
                                                      std::size_t budgetBytes, GeneratorOptions options = {});
    /// The fewest cards like this that the model fits when it is split over them, or nothing if 64 are too few.
    static std::optional<int> fewestRanks(const DeviceSpec& card, const ModelConfig& model,
                                          const GeneratorOptions& options = {});
    /// The options with their defaults filled in. Throws std::invalid_argument if they do not suit the model.
    static GeneratorOptions resolve(const DeviceSpec& target, const ModelConfig& model, GeneratorOptions options);

    const ModelConfig& config() const noexcept;
    /// The most tokens in a sequence.
    std::int64_t contextTokens() const noexcept;
    /// How many are decoded together.
    int sequences() const noexcept;
    /// The tokens that the cache holds for all sequences together.
    std::int64_t cacheTokens() const noexcept;
    /// On this context.
    const Footprint& footprint() const noexcept;
    /// Of each rank in turn. A generator on one device has one.
    const std::vector<RankMemory>& rankMemory() const noexcept;
    /// For another generator of this model and type to share, on any context of this device. Neither may be split.
    Weights weights() const noexcept;

    /// Runs every pass once, so that the first request is as quick as the rest. It clears the cache, so it throws
    /// std::logic_error if any sequence is waiting, running or kept.
    void warmUp();
    /// Times each node on this prompt, and in a decode step after it.
    GeneratorProfile profile(std::span<const std::int32_t> prompt);

    Completion generate(const Request& request, const TokenCallback& onToken = {});
    /// Decodes up to `sequences` requests together, and starts a waiting one whenever another ends.
    std::vector<Completion> generateAll(std::span<const Request> requests, const BatchCallback& onToken = {});

    /// Throws std::invalid_argument for a request that submit() would refuse, whatever else is running. Any thread may
    /// call this at any time.
    void check(const Request& request) const;
    /// Queues a request for step() to run. Requests start in order, each once there is room for its prompt.
    SequenceId submit(const Request& request);
    /// Runs one pass, with a token for each sequence that is decoding and chunks of the prompts that fit, and returns
    /// what is new since the last call. That is nothing while only long prompts are on their way.
    /// After CacheFull the request still waits: release a sequence, or cancel it.
    Progress step();
    /// Whether step() has nothing left to do or to report.
    bool isIdle() const noexcept;
    /// Ends a request, unless it has ended. The next step reports its completion.
    void cancel(SequenceId sequence);
    /// Cancels the sequence and frees its cache, even if it is kept.
    void release(SequenceId sequence);

    /// The log-probability of each token after the first. It borrows free cache, and waits for that as a request does.
    ///
    /// A text that is longer than the context is read in windows of that length, each `stride` tokens after the last,
    /// by default half a context. A token is scored in the first window that holds it.
    std::vector<float> score(std::span<const std::int32_t> ids, std::optional<std::int64_t> stride = {});

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace keel
