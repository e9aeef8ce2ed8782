module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

module Keel.Models:TextRunner;

import Keel.Formats;
import Keel.Graph;
import :ModelConfig;
import :ModelFamily;
import :TextEncoder;
import :TextPlan;

namespace keel {

/// Which of a text plan's outputs to read.
struct TextOutput {
    std::string_view name;
    bool isOfTokens = false;        ///< Whether it has a row for each token, and not for each text.
    std::int32_t promptTokens = 0;  ///< As for a pass.
};

/// A text encoder's network, which takes encodings pass by pass. It knows nothing of text.
class TextRunner {
public:
    /// The options must be resolved.
    TextRunner(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
               const TextEncoderOptions& options);

    const ModelConfig& model() const noexcept { return model_; }
    const TextEncoderSpec& spec() const { return model_.spec().textEncoder.value(); }
    const TextPlan& plan() const noexcept { return plan_; }
    Network& network() noexcept { return network_; }
    std::int64_t widthOf(std::string_view output) const { return network_.view(output).shape.width(); }

    /// Checks every text, and then gives `take` each row of the output in turn.
    void run(std::span<const Encoding> texts, const TextOutput& output,
             const std::function<void(std::span<const float>)>& take);

private:
    void check(std::size_t index, const Encoding& text) const;

    ModelConfig model_;
    TextPlan plan_;
    Network network_;
};

}  // namespace keel
