/// Layers under the names that Llama and its descendants give them.
module;

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

module Keel.Models:LlamaLayers;

import Keel.Formats;
import Keel.Operations;
import :LlamaStyle;
import :ModelFamily;

namespace keel {

/// Rows that several layers read through one norm. The kernels of a lone row apply a norm at no cost, so each is left
/// to. More rows are normalized here, once.
struct NormedRows {
    NormedRows(const Value& x, const Norm& shared);

    Value rows;
    std::optional<Norm> norm;  ///< If it is still to be applied.
};

/// The layer embed_tokens, which splits as withLlamaHead's head does.
Value embedTokens(const DecoderInputs& in, const LlamaSizes& sizes, float scale = 1);

struct SelfAttentionOptions {
    AttentionOptions attention;
    Norm norm;  ///< Of the input.
    bool qkvBias = false;
    bool outputBias = false;
    std::optional<Value> residual;
    bool isLast = false;  ///< Then the result has only the wanted rows.
};

/// The layers `name`.q_proj, .k_proj and .v_proj, attention, and .o_proj. They split by heads.
Value selfAttention(const Value& x, const std::string& name, const DecoderInputs& in,
                    const SelfAttentionOptions& options);

struct GatedMlpOptions {
    std::int64_t width = 0;
    Activation activation = Activation::Silu;
    std::optional<Norm> norm;  ///< Of the input.
    bool bias = false;
    std::optional<Value> residual;
    bool leavesSum = false;  ///< As a linear layer's.
};

/// The layers `name`.gate_proj, .up_proj and .down_proj. They split by width.
Value gatedMlp(const Value& x, const std::string& name, const GatedMlpOptions& options);

/// How many experts a layer has, and how many of them a row goes to.
struct Router {
    /// Takes these as the family's defaults.
    Router overriddenBy(const JsonValue& expertsKey, const JsonValue& chosenKey) const;
    /// Each row's score for each expert. A small error there changes the choice, so the layer is never quantized.
    Value scores(const Value& x, const std::string& name, const std::optional<Norm>& norm) const;

    int experts = 0;
    int chosen = 0;
    bool bias = false;
};

/// The mixtures of experts that some blocks have in place of an MLP.
struct SparseMlps {
    /// x plus the layer `name`.experts of its norm. The experts split by width.
    Value addTo(const Value& x, const std::string& name, const Norm& norm) const;

    std::vector<bool> layers;
    Router router;
    std::string routerName;  ///< It follows the MLP's.
    ExpertsOptions experts;  ///< The router gives their `chosen`.
};

/// The embedding, and then in each block attention and a gated MLP, each after a norm and added to the residual stream.
struct LlamaLayers {
    Value operator()(const DecoderInputs& in) const;

    LlamaSizes sizes;
    LayerAttention attention;
    Activation activation = Activation::Silu;
    bool qkvBias = false;
    bool outputBias = false;
    bool mlpBias = false;
    std::optional<SparseMlps> sparse;
};

/// x plus the norm of a branch, which in training takes the policy's dropout as a linear layer's branch does.
Value addNormedBranch(const Value& branch, const Norm& norm, const Value& x);

/// Gemma 2 and 3 enlarge the embedding, and normalize each branch once more on its way back into the residual stream.
struct GemmaLayers {
    Value operator()(const DecoderInputs& in) const;

    LlamaSizes sizes;
    LayerAttention attention;
    Activation activation = Activation::GeluTanh;
    bool attentionBias = false;
};

/// Those layers, from the settings that both generations spell alike.
GemmaLayers readGemmaLayers(const JsonValue& config, const LlamaSizes& sizes, const LayerAttention& attention);

}  // namespace keel
