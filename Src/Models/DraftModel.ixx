module;

#include <memory>
#include <optional>
#include <vector>

export module Keel.Models:DraftModel;

import Keel.Formats;
import Keel.Graph;
import :ModelConfig;
import :ModelFamily;

export namespace keel {

/// A small language model that guesses a larger one's next tokens. The two need the same tokenizer.
class DraftModel {
public:
    /// Reads the configuration of a Hugging Face folder. Its weights are opened only when a generator loads them.
    explicit DraftModel(const ModelFiles& files, const std::vector<ModelFamily>& families = builtInFamilies());
    DraftModel(const ModelConfig& model, Weights weights);

    const ModelConfig& config() const noexcept { return *config_; }
    Weights weights() const;

private:
    std::shared_ptr<const ModelConfig> config_;
    std::optional<ModelFiles> files_;
    Weights weights_;
};

}  // namespace keel
