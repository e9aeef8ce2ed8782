/// What the decoders that follow Llama's conventions have in common.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module Keel.Models:LlamaStyle;

import Keel.Formats;
import Keel.Operations;
import :ModelFamily;
import :RotarySettings;

namespace keel {

struct LlamaSizes {
    /// Takes these as the family's defaults. Zero key heads, or a head size of zero, follow from the other sizes.
    LlamaSizes overriddenBy(const JsonValue& config) const;
    /// The same, for the sizes of the key heads alone.
    LlamaSizes withHeadsOf(const JsonValue& keyHeads, const JsonValue& size) const;

    Norm norm(std::string name) const { return {std::move(name), NormKind::Rms, normEpsilon, gainOffset}; }
    RotaryReader rotaryReader() const { return {theta, contextLimit, headSize}; }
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
    float gainOffset = 0;  ///< One, if the norms' gains are stored less one.
    double theta = 10000;
    bool tiedEmbeddings = false;
};

/// For each layer, whether it is of this type and not "full_attention". The family's rule yields to layer_types.
std::vector<bool> readLayerTypes(const JsonValue& config, int layers, std::string_view type,
                                 const std::function<bool(int layer)>& rule);

/// The options of each layer's attention.
using LayerAttention = std::vector<AttentionOptions>;

/// Of a model in which some layers may slide. `rotaryOf` a type of layer is by default the file's.
LayerAttention readAttention(const JsonValue& config, const LlamaSizes& sizes, std::optional<std::int64_t> window,
                             const std::function<bool(int layer)>& slides,
                             const std::function<Rotary(std::string_view layerType)>& rotaryOf = {});
/// Of a model whose layers all have this window, or none.
LayerAttention readUniformAttention(const JsonValue& config, const LlamaSizes& sizes,
                                    std::optional<std::int64_t> window, const Rotary& rotary);
/// Gives each layer its q_norm and its k_norm.
LayerAttention withHeadNorms(LayerAttention attention, const LlamaSizes& sizes);

/// A missing size is the usual one, and null is no window.
std::optional<std::int64_t> readWindowSize(const JsonValue& config, std::optional<std::int64_t> usual = 4096);
/// Likewise.
std::optional<float> readSoftCap(const JsonValue& config, std::string_view key, std::optional<float> usual = {});

/// Qwen's windows, which are off unless use_sliding_window is set.
LayerAttention readQwenAttention(const JsonValue& config, const LlamaSizes& sizes);
/// Qwen's recipe for long texts adds YaRN to the file, and leaves max_position_embeddings as it was.
LlamaSizes withQwenContext(LlamaSizes sizes, const LayerAttention& attention);

/// Completes a decoder that has its `hidden`: its sizes, what its attention asks of a cache, Llama's names for tensors,
/// and a head after the last norm.
ModelSpec withLlamaHead(const LlamaSizes& sizes, const LayerAttention& attention, DecoderSpec decoder);

/// The decoder's settings. A model that also takes images or sound keeps them apart, and its type lacks "_text".
JsonValue textSettingsOf(const JsonValue& whole);
/// Follows what the top level says of that decoder, and notes the parts that are left out.
ModelSpec asTextPartOf(const JsonValue& whole, ModelSpec spec);

}  // namespace keel
