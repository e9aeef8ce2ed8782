module;

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Formats:ModelConfig;

import Keel.Compute;

export namespace keel {

enum class ModelFamily : std::uint8_t { Llama, Gpt2, Mistral, Qwen2, Qwen3, Gemma3, Bert, Vit };

/// The family's `model_type`, such as "qwen3".
std::string_view toString(ModelFamily family) noexcept;

/// Layers whose tokens see only the latest keys.
struct SlidingWindow {
    std::int64_t tokens = 0;       ///< The token's own included.
    std::vector<bool> layers;      ///< Whether each slides.
    std::optional<Rotary> rotary;  ///< Theirs, if it is not the model's.
};

/// How an encoder makes one vector of a text, as sentence-transformers describes it.
struct SentenceConfig {
    std::vector<Pooling> poolings{Pooling::Mean};  ///< Their results lie side by side.
    bool unitLength = false;
    std::optional<std::int64_t> context;  ///< The longest text that it was meant for, if the folder says.
    bool lowercase = false;
    std::string prompt;  ///< Put ahead of every text.
};

/// What a vision model takes.
struct ImageShape {
    int channels = 3;
    int height = 224;
    int width = 224;
    int patchHeight = 16;
    int patchWidth = 16;
};

/// A model's architecture, in the same words for every family.
struct ModelConfig {
    ModelFamily family = ModelFamily::Llama;
    DType type = DType::F32;  ///< What the folder says its weights are. Each tensor's own type is the truth.
    std::int64_t vocabulary = 0;
    std::int64_t width = 0;
    std::int64_t hiddenWidth = 0;  ///< Inside the MLP.
    std::int64_t contextLimit = 0;
    int layers = 0;
    int heads = 0;
    int kvHeads = 0;
    int headSize = 0;  ///< Need not be width / heads.
    float normEpsilon = 1e-6F;
    Activation activation = Activation::Silu;
    std::optional<Rotary> rotary;  ///< Absent where positions are learnt.
    bool tiedEmbeddings = false;
    bool attentionBias = false;
    bool mlpBias = false;
    bool scaleScores = true;          ///< Attention scores are divided by the root of headSize.
    bool scaleScoresByLayer = false;  ///< They are divided by the layer's number, counted from one.
    std::vector<std::int32_t> stopIds;

    bool qkvBias = false;             ///< Queries, keys and values have a bias, whatever `attentionBias` says.
    bool headNorms = false;           ///< Each query head and key head is normalized.
    std::optional<float> scoreScale;  ///< Of attention scores, in place of one over the root of headSize.
    std::optional<SlidingWindow> window;

    int segments = 2;  ///< The kinds of token that BERT tells apart, as in a pair of texts.
    SentenceConfig sentence;
    ImageShape image;
    std::vector<std::string> labels;  ///< A classifier's. A model with no such head has none.
    bool independentLabels = false;   ///< Each label has a probability of its own, and they need not add up to one.

    /// Whether it generates text. The others are encoders.
    bool isDecoder() const noexcept { return family != ModelFamily::Bert && family != ModelFamily::Vit; }

    /// Reads config.json as transformers 4 or 5 writes it, with the stop ids of generation_config.json and the files of
    /// sentence-transformers. Refuses by name any setting that would change the result and has no member here.
    static ModelConfig read(const std::filesystem::path& folder);
};

/// How generation_config.json, or without one config.json, says to pick tokens: greedily unless it asks for sampling.
/// Refuses by name any setting that would change the result and that Sampling cannot express.
Sampling readSamplingDefaults(const std::filesystem::path& folder);

}  // namespace keel
