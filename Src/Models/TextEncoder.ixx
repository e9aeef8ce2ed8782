module;

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Models:TextEncoder;

import Keel.Formats;
import Keel.Graph;
import :Classification;
import :Entity;
import :ModelConfig;
import :ModelFamily;

export namespace keel {

struct TextEncoderOptions {
    /// Of weights and activations. By default, the type that the model's configuration names.
    std::optional<DType> type;
    /// The most tokens in a text or a pair. By default what the folder was meant for, or else the model's limit.
    std::optional<std::int64_t> context;
    std::optional<int> sequences;  ///< Makes the default chunk hold this many texts of the full context.
    /// The most tokens in one pass, which sizes the activations. By default 16,384 on a GPU and 1,024 on a CPU, and
    /// never less than the context.
    std::optional<std::int64_t> chunk;
    bool replay = true;
    LoadProgress onProgress;
    Quantization quantization = Quantization::None;  ///< As for a generator.
    std::span<std::byte> memory;                     ///< As for a network.

    /// As for a generator.
    void setWeights(std::string_view format);
};

struct TextOptions {
    bool truncate = false;              ///< Cuts a text that is longer than the context, which is otherwise an error.
    std::optional<std::string> prompt;  ///< Put ahead of each text, in place of the folder's default.
    std::optional<std::string> promptName;  ///< Or else one of the folder's own, such as "query".

    // The rest is for `embed`.

    std::optional<std::int64_t> dimensions;  ///< Keeps only this many of a vector's first numbers.
    bool unitLength = false;                 ///< Then scales it to a length of one.

    /// The prompt that these choose. Throws std::invalid_argument if they give both, or a name that the model lacks.
    std::string promptFor(const SentenceConfig& model) const;
};

/// A token of a text, and the model's last hidden row for it.
struct TokenVector {
    std::int32_t id = 0;
    TextPlace place;  ///< From 0 to 0 for a token of the template or the prompt.
    std::vector<float> vector;
};

struct TextPair {
    std::string first;
    std::string second;
};

/// One of a call's texts cannot be used.
class TextError : public std::invalid_argument {
public:
    TextError(std::size_t index, const std::string& problem)
        : std::invalid_argument("the text at index " + std::to_string(index) + " " + problem),
          index_(index),
          problem_(problem) {}

    std::size_t index() const noexcept { return index_; }
    /// The message without its subject: "has 300 tokens, ...".
    const char* problem() const noexcept { return problem_.what(); }

private:
    std::size_t index_;
    std::runtime_error problem_;  // Unlike a string, it is copied without throwing.
};

/// The text has more tokens than the context, and truncation was not asked for.
class TextTooLong : public TextError {
public:
    using TextError::TextError;
};

/// A text encoder on a context, which must outlive it. All its device memory is allocated by the constructor.
///
/// A call takes any number of texts, packs them into passes with no padding between them, and waits for the results. A
/// bad text throws TextError before any work is done, and results that are not finite throw std::runtime_error. A
/// call that overlaps another, on it or on its context, throws std::logic_error.
class TextEncoder {
public:
    /// Loads a Hugging Face or sentence-transformers folder, with its tokenizer.
    TextEncoder(IExecutionContext& context, const ModelFiles& files, const TextEncoderOptions& options = {},
                const std::vector<ModelFamily>& families = builtInFamilies());
    /// It has no tokenizer, and so takes only encodings.
    TextEncoder(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
                const TextEncoderOptions& options = {});
    TextEncoder(TextEncoder&&) noexcept;
    TextEncoder& operator=(TextEncoder&&) noexcept;
    ~TextEncoder();

    /// The memory that an encoder would take. It needs no device and no weights.
    static Footprint footprint(const DeviceSpec& target, const ModelConfig& model,
                               const TextEncoderOptions& options = {});
    /// The options with their defaults filled in. Throws std::invalid_argument if they do not suit the model.
    static TextEncoderOptions resolve(const DeviceSpec& target, const ModelConfig& model, TextEncoderOptions options);

    const ModelConfig& config() const noexcept;
    const Footprint& footprint() const noexcept;
    /// For another encoder of this model and type to share, on any context of this device.
    Weights weights() const noexcept;
    /// Runs every pass once, so that the first call is as quick as the rest.
    void warmUp();

    /// A vector for each text, pooled as the configuration says.
    std::vector<std::vector<float>> embed(std::span<const std::string> texts, const TextOptions& options = {});
    std::vector<std::vector<float>> embed(std::span<const Encoding> encodings, const TextOptions& options = {});
    /// What would be pooled, for each text.
    std::vector<std::vector<TokenVector>> embedTokens(std::span<const std::string> texts,
                                                      const TextOptions& options = {});

    /// These need a model with labels. A reranker takes pairs of a query and a passage, and its one logit is the score.
    std::vector<Classification> classify(std::span<const std::string> texts, const TextOptions& options = {});
    std::vector<Classification> classify(std::span<const TextPair> pairs, const TextOptions& options = {});
    std::vector<Classification> classify(std::span<const Encoding> encodings);

    /// These need a model whose labels are of tokens. Tokens that are labelled "O" belong to no entity.
    std::vector<std::vector<Entity>> findEntities(std::span<const std::string> texts,
                                                  Aggregation aggregation = Aggregation::Simple,
                                                  const TextOptions& options = {});
    std::vector<std::vector<Classification>> classifyTokens(std::span<const Encoding> encodings);

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace keel
