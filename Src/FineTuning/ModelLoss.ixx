/// A model's loss as a graph, and how examples are laid out in its inputs.
module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module Keel.FineTuning:ModelLoss;

import Keel.Graph;
import Keel.Models;
import Keel.Training;
import :ModelTrainer;
import :TrainingData;

namespace keel {

class ModelLoss {
public:
    /// The options must be resolved, but for their recomputation.
    ModelLoss(const DeviceSpec& target, const ModelConfig& model, const ModelTrainerOptions& options);

    Value operator()(Graph& graph) const;
    TrainerOptions trainerOptions() const;

    const ModelConfig& model() const noexcept { return model_; }
    const ModelTrainerOptions& options() const noexcept { return options_; }
    const CheckpointNames& names() const;
    /// The forward pass at a small size, which shows what the family's weights are.
    const Plan& outline() const noexcept { return outline_; }
    /// What the names in each block start with, in order.
    const std::vector<std::string>& blocks() const noexcept { return blocks_; }
    /// The weights between a classifier's hidden rows and its logits. A LoRA trains them whole.
    const std::set<std::string, std::less<>>& head() const noexcept { return head_; }
    /// Whether a weight starts afresh, whatever is stored under its name.
    bool isRedrawn(std::string_view name) const;

    /// Throws std::invalid_argument if the model cannot learn from it.
    void check(const Example& example) const;
    /// Writes one pass, which may be empty, of a loss that has so many terms on all ranks together.
    void write(Trainer& trainer, std::span<const Example> examples, std::int64_t terms) const;

private:
    Value lossOfDecoder(Graph& graph, std::int64_t rows, std::int64_t examples) const;
    TextInputs textInputs(Graph& graph, std::int64_t rows, std::int64_t examples) const;
    Value lossOfClassifier(Graph& graph, std::int64_t rows, std::int64_t examples) const;
    PolicyByName policy() const;
    Plan outlineOn(const DeviceSpec& target, bool hasHead) const;

    ModelConfig model_;
    ModelTrainerOptions options_;
    int ranks_;
    std::set<std::string, std::less<>> head_;
    bool hasExperts_ = false;
    Plan outline_;
    std::vector<std::string> blocks_;
};

/// The tokens in a pass, unless the options or a long example say otherwise.
std::int64_t usualChunk(const DeviceSpec& target) noexcept;

/// Of a pass, for an example of so many tokens.
inline std::int64_t rowsOf(std::int64_t tokens, const ModelConfig& model) {
    return tokens - (model.generatesByDefault() ? 1 : 0);
}

inline std::int64_t rowsOf(const Example& example, const ModelConfig& model) {
    return rowsOf(std::ssize(example.ids), model);
}

/// How many terms it adds to the loss.
std::int64_t termsOf(const Example& example, const ModelConfig& model);

/// The layer that a weight adapts, if it is one of a LoRA's. Otherwise it is empty.
std::string_view layerAdaptedBy(std::string_view name);

}  // namespace keel
