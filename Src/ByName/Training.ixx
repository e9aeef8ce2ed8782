/// Trainers for C and Python, whose options come in JSON.
module;

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

export module Keel.ByName.Training;

export import Keel.ByName;
export import Keel.Training;

export namespace keel {

/// A loss, where it will run, and the options in the table of Docs/training.md.
struct TargetedLoss {
    /// It is handed a copy of `place` that holds the graph to build in.
    using Builder = std::function<Value(const TargetedGraph&)>;

    /// Of each of so many ranks.
    TrainingFootprint footprint(int ranks = 1) const;

    TargetedGraph place;
    Builder build;
    std::string_view options;
};

/// A trainer on a context of its own.
struct OwnedTrainer {
    /// Without weights it starts from scratch. `joined` is null, or this process's one rank of a group, on the loss's
    /// device.
    OwnedTrainer(const TargetedLoss& loss, std::unique_ptr<IExecutionContext> joined,
                 const std::optional<std::filesystem::path>& weights,
                 const std::optional<std::filesystem::path>& checkpoint, const LoadProgress& onProgress = {});

    std::string notes;  ///< Of the checkpoint that it resumed.
    std::unique_ptr<IExecutionContext> context;
    Trainer trainer;
};

}  // namespace keel
