/// What the decoders that follow Llama's conventions have in common.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

module Keel.Models:LlamaStyle;

import Keel.Formats;
import Keel.Operations;
import :ModelFamily;

namespace keel {

struct LlamaSizes {
    /// Takes these as the family's defaults. Zero key heads, or a head size of zero, follow from the other sizes.
    LlamaSizes overriddenBy(const JsonValue& config) const;

    Norm norm(std::string name) const { return {std::move(name), NormKind::Rms, normEpsilon}; }
    AttentionOptions attention(const Rotary& rotary) const { return {heads, kvHeads, headSize, std::nullopt, rotary}; }

    std::int64_t vocabulary = 0;
    std::int64_t width = 0;
    std::int64_t mlpWidth = 0;
    std::int64_t contextLimit = 0;
    int layers = 0;
    int heads = 0;
    int kvHeads = 0;
    int headSize = 0;  ///< Need not be width / heads.
    float normEpsilon = 1e-6F;
    bool tiedEmbeddings = false;
};

/// The attention of each layer of a model in which some may slide.
struct LayerAttention {
    /// `slides` is the family's rule, which layer_types overrides. `slidingRotary` is asked only if a layer slides.
    static LayerAttention read(const JsonValue& config, int layers, const AttentionOptions& full,
                               std::optional<std::int64_t> window, const std::function<bool(int layer)>& slides,
                               const std::function<Rotary()>& slidingRotary);

    std::vector<AttentionOptions> layers;
    std::optional<std::int64_t> window;  ///< If any layer slides.
};

/// A missing size is the usual one, and null is no window.
std::optional<std::int64_t> readWindowSize(const JsonValue& config);

/// Qwen's windows, which are off unless use_sliding_window is set.
LayerAttention readQwenAttention(const JsonValue& config, const LlamaSizes& sizes);
/// Qwen's recipe for long texts adds YaRN to the file, and leaves max_position_embeddings as it was.
std::int64_t readQwenContextLimit(const JsonValue& config, const LlamaSizes& sizes);

struct SelfAttentionOptions {
    AttentionOptions attention;
    Norm norm;  ///< Of the input.
    bool qkvBias = false;
    bool outputBias = false;
    std::optional<Value> residual;
    bool isLast = false;  ///< Then the result has only the wanted rows.
};

/// The layers `name`.q_proj, .k_proj and .v_proj, attention, and .o_proj.
Value selfAttention(const Value& x, const std::string& name, const DecoderInputs& in,
                    const SelfAttentionOptions& options);

struct GatedMlpOptions {
    std::int64_t width = 0;
    Activation activation = Activation::Silu;
    Norm norm;  ///< Of the input.
    bool bias = false;
    std::optional<Value> residual;
};

/// The layers `name`.gate_proj, .up_proj and .down_proj.
Value gatedMlp(const Value& x, const std::string& name, const GatedMlpOptions& options);

struct LlamaBlockOptions {
    AttentionOptions attention;
    Activation activation = Activation::Silu;
    bool qkvBias = false;
    bool outputBias = false;
    bool mlpBias = false;
};

/// Those two in turn, each after a norm and added to the residual stream.
Value llamaBlock(Value x, int layer, const DecoderInputs& in, const LlamaSizes& sizes,
                 const LlamaBlockOptions& options);

/// Completes a decoder that has its `hidden`: its sizes, Llama's names for tensors, and a head after the last norm.
ModelSpec withLlamaHead(const LlamaSizes& sizes, const Norm& lastNorm, DecoderSpec decoder);

}  // namespace keel
