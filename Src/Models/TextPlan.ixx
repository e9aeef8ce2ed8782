/// A text encoder's graphs, and how texts are packed into them.
module;

#include <cstdint>
#include <span>
#include <vector>

module Keel.Models:TextPlan;

import Keel.Formats;
import Keel.Graph;
import :ModelConfig;
import :ModelFamily;
import :ShapeBuckets;
import :TextEncoder;

namespace keel {

/// Each graph gives "hidden" for each token, fp32 "embeddings" for each text, and if there are labels fp32 "logits".
struct TextPlan {
    /// The options must be resolved.
    static TextPlan make(const DeviceSpec& target, const ModelConfig& model, const TextEncoderOptions& options);

    Plan plan;
    ShapeBuckets buckets;
    std::int64_t context;
};

/// The first texts of a list, and the graph that they run in.
struct TextPass {
    TextPass(const TextPlan& plan, std::span<const Encoding> left, std::int64_t tokensLeft);

    /// Each text starts with `promptTokens`, which the model may leave out of its pooling.
    void writeTo(Network& network, const TextEncoderSpec& model, std::int32_t promptTokens) const;

    std::span<const Encoding> texts;
    std::int64_t tokens = 0;
    ShapeBucket bucket;
};

}  // namespace keel
