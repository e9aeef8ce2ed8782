module;

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

export module Keel.Formats:ModelConfig;

import Keel.Compute;

export namespace keel {

enum class ModelFamily : std::uint8_t { Llama, Gpt2 };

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

    /// Reads config.json as transformers 4 or 5 writes it, preferring the stop ids of generation_config.json.
    /// Refuses by name any setting that would change the result and has no member here.
    static ModelConfig read(const std::filesystem::path& folder);
};

/// How generation_config.json, or without one config.json, says to pick tokens: greedily unless it asks for sampling.
/// Refuses by name any setting that would change the result and that Sampling cannot express.
Sampling readSamplingDefaults(const std::filesystem::path& folder);

}  // namespace keel
