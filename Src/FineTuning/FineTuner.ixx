module;

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

export module Keel.FineTuning:FineTuner;

import Keel.Compute;
import Keel.Formats;
import Keel.Models;
import Keel.Training;
import :ModelTrainer;

export namespace keel {

struct FineTuningOptions {
    /// Given no context, sequences or chunk, a pass is sized to the data. The run itself sets `optimizer`, `validates`
    /// and `hasNewHead`.
    ModelTrainerOptions model;
    /// Bytes of device memory, within which the fastest chunk and recomputation are chosen.
    std::optional<std::size_t> budget;

    std::optional<std::int64_t> steps;  ///< Repeats the data as needed.
    std::optional<int> epochs;          ///< Or else how often each example is seen: by default three times.

    // The optimizer is AdamW.
    std::optional<double> learningRate;  ///< By default 3e-4 for a LoRA, and otherwise 5e-5.
    Schedule schedule = Schedule::Linear;
    std::optional<std::int64_t> warmupSteps;  ///< By default a twentieth of all, or none at a constant rate.
    double weightDecay = 0;
    double clipNorm = 1;  ///< Zero is no clipping.

    std::optional<std::string> chatTemplate;  ///< Jinja, in place of the folder's. The result keeps it.
    std::vector<std::string> labels;          ///< Gives the model a new head that picks one of these.

    std::optional<std::filesystem::path> validationFile;
    std::optional<std::int64_t> validateEvery;  ///< In steps. By default ten times in the run, the last at its end.
    std::optional<std::int64_t> saveEvery;      ///< Steps between checkpoints. By default one each ten minutes.
    /// Goes on from the output's checkpoint, or starts if there is none. Only the run's length may have changed.
    bool resume = false;

    /// From "constant", "linear" or "cosine".
    void setSchedule(std::string_view name);
};

/// No training step fits the budget.
class OverBudget : public std::runtime_error {
public:
    /// In the message, `aside` follows the smallest step's size.
    OverBudget(std::size_t budget, std::size_t smallest, std::string_view aside = {});

    std::size_t smallestBytes() const noexcept { return smallest_; }

private:
    std::size_t smallest_;
};

/// What a run would do.
struct FineTuningPlan {
    ModelTrainerOptions options;  ///< Resolved.
    TrainingFootprint footprint;
    std::int64_t steps = 0;
    std::int64_t examples = 0;
    std::vector<std::string> labels;
    int ranks = 1;  ///< The footprint is that of each.
};

struct StepRecord {
    StepResult result;
    std::int64_t tokens = 0;  ///< That the model read, whether learnt or not.
    std::optional<float> validationLoss;
};

/// Fine-tunes a folder's model on a file, into another folder. That gets a log, a chart, a checkpoint, and at the end
/// an adapter for PEFT or a whole model for transformers. The context must outlive it.
///
/// It also runs on the ranks that the context owns. Where ranks are processes, each makes the same calls, and only the
/// first writes. On several ranks, any failure of a step or a save ends the group.
class FineTuner {
public:
    /// It needs no device and no weights. Without data, the steps and the examples are zero.
    static FineTuningPlan plan(const DeviceSpec& target, const ModelFiles& files,
                               const std::optional<std::filesystem::path>& data, const FineTuningOptions& options = {},
                               const std::vector<ModelFamily>& families = builtInFamilies());

    /// Reads all the data, as TrainingData does, before it loads the model. The output must be a new or empty folder,
    /// or that of the run to resume.
    FineTuner(IExecutionContext& context, const ModelFiles& files, const std::filesystem::path& data,
              const std::filesystem::path& output, const FineTuningOptions& options = {},
              const std::vector<ModelFamily>& families = builtInFamilies());
    FineTuner(FineTuner&&) noexcept;
    FineTuner& operator=(FineTuner&&) noexcept;
    ~FineTuner();

    const FineTuningPlan& plan() const noexcept;
    /// Every step so far, those before a resume included.
    const std::vector<StepRecord>& history() const noexcept;
    bool isDone() const noexcept;
    /// Words for the user if the loss has blown up and not come back, so that the model is likely to be spoilt.
    std::optional<std::string> warning() const;

    /// Takes the next step and waits, and validates or saves a checkpoint if that is due. A step that is not finite is
    /// skipped, and ten in a row throw std::runtime_error.
    StepRecord step();
    /// Makes isStopping() true. Where ranks are processes, any of them may ask, and it takes one more step.
    void requestStop();
    /// Whether the caller should save a checkpoint and end. All ranks agree on it, and a further step clears it.
    bool isStopping() const noexcept;
    /// Saves a checkpoint to resume from, and the chart.
    void checkpoint();
    /// Writes the model as it stands, and then a checkpoint. The weights appear last, whole or not at all.
    void finish();

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace keel
