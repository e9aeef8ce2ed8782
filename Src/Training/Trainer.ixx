module;

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Training:Trainer;

import Keel.Graph;
import :Optimizer;
import :TrainingCheckpoint;

export namespace keel {

/// Builds a model and its loss, one floating number, in the graph that it is handed. Weights are fp32 or bf16.
using LossBuilder = std::function<Value(Graph&)>;

struct TrainerOptions {
    Optimizer optimizer;
    /// Which weights are frozen, quantized or given a LoRA.
    PolicyByName policy{};  // Without the braces, GCC 15 deletes this struct's constructors in its importers.
    /// Whether a step may take several micro-batches. Gradients then have memory of their own. Otherwise they reuse
    /// that of the activations.
    bool accumulates = false;
    /// As in GradientOptions.
    std::vector<std::string> recomputed;
    /// Whether the loss is built a second time, for Purpose::Validation. Its inputs may then have other shapes.
    bool validates = false;
    /// Fixes new weights and dropout, alike on every device.
    std::uint64_t seed = 0;
    /// Says by its stored name whether a weight that the source lacks is new, and so is drawn from its mean and
    /// deviation. A LoRA's matrices always are, and with RandomWeights all are. To lack any other is an error.
    std::function<bool(std::string_view name)> isNew;
    Placement placement = Placement::Packed;
    NetworkOptions network;
    /// On several ranks, gradients wait until they have this many bytes, and are then reduced together.
    std::size_t bucketBytes = std::size_t{32} << 20;
    /// If the weights are a view that expands a quantized file, that file. A checkpoint then knows its frozen weights
    /// by those bytes, which are far quicker to read. It need only last for the constructor.
    const WeightSource* storedForm = nullptr;
};

/// The four parts add up to `whole.total()`. On several ranks they are one rank's, and every rank's are the same.
struct TrainingFootprint {
    std::size_t weights = 0;
    std::size_t gradients = 0;
    std::size_t optimizer = 0;    ///< Its moments, and the fp32 masters of bf16 weights.
    std::size_t activations = 0;  ///< All else: inputs, outputs, scratch and the workspace too.
    Footprint whole;
    std::int64_t parameters = 0;  ///< How many numbers are trained.

    bool operator==(const TrainingFootprint&) const = default;
};

struct StepResult {
    float loss = 0;          ///< The sum over the step's micro-batches, and the mean over ranks.
    float gradientNorm = 0;  ///< Before clipping.
    double learningRate = 0;
    /// The loss or a gradient was not finite, so no weight and nothing of the optimizer changed.
    bool skipped = false;

    bool operator==(const StepResult&) const = default;
};

/// Trains the weights of a loss. All its memory is allocated by the constructor, and its context must outlive it.
///
/// If the context is one rank of a group, every rank has a trainer and makes the same calls, with inputs of its own.
/// Losses and gradients are then means over the ranks, and each rank keeps only its share of the optimizer.
class Trainer {
public:
    /// How many of the latest steps still have their results.
    static constexpr std::int64_t keptResults = 16;

    /// It needs no device and no weights.
    static TrainingFootprint footprint(const DeviceSpec& target, const LossBuilder& loss,
                                       const TrainerOptions& options = {});

    /// Throws as Network's constructor does. To resume, pass the weights and the seed that the run began with. A
    /// checkpoint of another model, optimizer or seed is a std::runtime_error that names the difference.
    Trainer(IExecutionContext& context, const LossBuilder& loss, const WeightsView& weights,
            const TrainerOptions& options = {}, const std::optional<TrainingCheckpoint>& resumed = {});
    Trainer(Trainer&&) noexcept;
    Trainer& operator=(Trainer&&) noexcept;
    ~Trainer();

    IExecutionContext& context() const noexcept;
    const TrainingFootprint& footprint() const noexcept;
    /// How many have been enqueued, those that were skipped and those of a resumed run included.
    std::int64_t steps() const noexcept;

    /// Sets an input for the micro-batches or validations that follow, as Network::write does.
    template <std::ranges::contiguous_range Range>
    void write(std::string_view name, const Range& data) {
        network().write(name, data);
    }
    /// The same from this device's memory, which must be ready in the context's order, and last until the copy has run.
    void write(std::string_view name, const TensorView& memory);

    /// Enqueues a micro-batch that is not its step's last. Gradients add up, so divide each loss by the step's total.
    void accumulate();
    /// Enqueues the last micro-batch, or the only one, and the update. Returns the step's number, from zero. It
    /// allocates nothing and waits for nothing. A learning rate takes the place of the schedule's.
    std::int64_t step(std::optional<double> learningRate = {});
    /// Waits for that step and no later one. Ask for it once the next is enqueued, and the device is never idle.
    StepResult result(std::int64_t step);

    /// Runs the validation graph on the present inputs, waits, and returns its loss.
    float validate();
    /// Waits, and returns an output of the latest micro-batch or validation.
    template <class T>
    std::vector<T> read(std::string_view name) const {
        return network().template read<T>(name, latestGraph());
    }
    /// The device memory of an input or an output, with its shape in the latest micro-batch or validation.
    TensorView view(std::string_view name) const;
    /// The same memory with its shape in training and in validation, if they have it. One of them must.
    std::vector<TensorView> views(std::string_view name) const;

    /// Every weight under its stored name, as Network::storedWeights gives them. Those that are trained are in fp32.
    /// Ranks gather what they read, so all must make the same reads.
    std::unique_ptr<WeightSource> storedWeights() const;
    /// Only those that training changes: an adapter, say.
    std::unique_ptr<WeightSource> trainedWeights() const;
    /// Writes either as safetensors, in place of any file but those of the run's first weights.
    void saveWeights(const std::filesystem::path& path, bool trainedOnly = false) const;

    /// Waits, and writes all that training has changed, between two steps. The file appears whole or not at all, in
    /// place of any but the run's first weights. The notes are the caller's own, such as a position in the data.
    /// Of several ranks the first writes, with its own notes and states, and any number of ranks can resume.
    void save(const std::filesystem::path& path, std::string_view notes = {}) const;

private:
    struct State;

    Network& network() const noexcept;
    std::size_t latestGraph() const noexcept;

    std::unique_ptr<State> state_;
};

namespace detail {

/// Every rank calls this with its trainer's weights. `use` runs on the first alone, and may read them as it likes and
/// take its time, while the others supply their shares. If it throws, they throw std::runtime_error with its words.
void readOnFirstRank(IExecutionContext& context, const WeightSource& weights,
                     const std::function<void(const WeightSource&)>& use);

}  // namespace detail

}  // namespace keel
