module;

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module Keel.FineTuning:ModelTrainer;

import Keel.Graph;
import Keel.Models;
import Keel.Training;
import :TrainingData;

export namespace keel {

struct ModelTrainerOptions {
    /// To compute in: fp32, or bf16 with fp32 master weights. By default the configuration's, or bf16 for its fp16.
    std::optional<DType> type;
    Quantization quantization = Quantization::None;  ///< Of the blocks' linear layers, which then need a LoRA.

    /// The most tokens in an example. By default the chunk, up to the model's limit.
    std::optional<std::int64_t> context;
    /// Makes the default chunk hold this many examples of the full context. Given a chunk, it is the default
    /// `examples`.
    std::optional<int> sequences;
    /// The tokens in one pass, which sizes the activations. By default 2,048 on a GPU and 512 on a CPU, and never less
    /// than the context.
    std::optional<std::int64_t> chunk;
    std::optional<std::int64_t> examples;  ///< The most in one pass. By default a quarter of the chunk.
    /// The most in one step, on all ranks together. Their gradients add up. By default one for each rank.
    int passes = 0;
    /// How many blocks compute their activations a second time instead of keeping them, which changes no result. By
    /// default the fewest that fit the device.
    std::optional<int> recomputedBlocks;

    int loraRank = 0;                ///< Zero trains every weight.
    std::optional<float> loraAlpha;  ///< By default twice the rank.
    /// The endings of the layers that get a LoRA, such as "down_proj". By default, every linear layer of the blocks.
    std::vector<std::string> loraLayers;
    /// Of a LoRA's input, or with no LoRA of each result that joins the residual stream.
    float dropout = 0;
    /// Whether a classifier's last layer is drawn at random, as is any other of its head that the weights lack.
    bool hasNewHead = false;

    Optimizer optimizer;
    std::uint64_t seed = 0;
    bool validates = false;
    bool replay = true;
    LoadProgress onProgress;

    /// As for a generator.
    void setWeights(std::string_view format);
};

/// Trains a decoder to predict its next token, or a text classifier its labels. All its device memory is allocated by
/// the constructor, and its context must outlive it.
///
/// On a group, every rank has one and gives it the same examples. The ranks take the passes in turn.
class ModelTrainer {
public:
    /// The options with every default filled in. Throws std::invalid_argument on any that the model cannot follow.
    static ModelTrainerOptions resolve(const DeviceSpec& target, const ModelConfig& model, ModelTrainerOptions options);
    /// It needs no device and no weights.
    static TrainingFootprint footprint(const DeviceSpec& target, const ModelConfig& model,
                                       const ModelTrainerOptions& options = {});
    /// Chooses the chunk and the recomputation, where the options leave them open, for the most tokens a second with a
    /// peak within the budget. Nothing if none fits.
    static std::optional<ModelTrainerOptions> fastestWithin(const DeviceSpec& target, const ModelConfig& model,
                                                            std::size_t budget,
                                                            const ModelTrainerOptions& options = {});

    ModelTrainer(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
                 const ModelTrainerOptions& options = {}, const std::optional<TrainingCheckpoint>& resumed = {});
    ModelTrainer(ModelTrainer&&) noexcept;
    ModelTrainer& operator=(ModelTrainer&&) noexcept;
    ~ModelTrainer();

    const ModelTrainerOptions& options() const noexcept;
    /// For the footprint, results, checkpoints and weights.
    Trainer& trainer() noexcept;
    const Trainer& trainer() const noexcept;

    /// Packs the examples end to end, in order, and enqueues a step whose loss is the mean over all that they teach.
    /// Returns its number, for Trainer::result. A decoder never reads an example's last token, so that takes no room.
    /// Examples that are bad or do not fit throw std::invalid_argument, and change nothing.
    std::int64_t step(std::span<const Example> examples);
    /// Waits, and returns that mean for any number of examples, with no dropout.
    float validate(std::span<const Example> examples);

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace keel
