/// The operators that one thread runs, with their contexts and buffers.
module;

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "Pipeline/Execution/Batch.h"
#include "Pipeline/Execution/Program.h"
#include "Pipeline/Execution/Streams.h"
#include "Pipeline/Operators/ViewOperator.h"

module Keel.Pipeline:Stage;

import Keel.Compute;
import :BranchMemory;
import :Iteration;
import :Pipeline;
import :Storage;

namespace keel::pipeline {

/// A value's batches take turns in a ring of buffers. One buffer does for a value that stays within its stage.
struct RingSizes {
    std::size_t crossing = 1;
    std::size_t outputs = 1;
};

/// The contexts of a stage. A host stage has no GPU, and a device stage has threads only if an operator needs them.
struct StageContexts {
    IExecutionContext* cpu = nullptr;
    IExecutionContext* gpu = nullptr;
    CUstream_st* stream = nullptr;
};

class Stage {
public:
    /// Makes the operators. `storages` has one for each of the program's values.
    Stage(const Program& program, StageKind kind, StageContexts contexts, std::deque<Storage>& storages,
          RingSizes rings, const PipelineOptions& options);

    /// Runs or enqueues the operators. A failure goes into the iteration, and the operators after it are passed over.
    /// The caller's `readers` of the buffers that it is about to write come first.
    void run(Iteration& iteration, std::span<const StreamMark> readers) noexcept;

    /// Gives a batch that has run the buffers of its outputs. The stage must not be running.
    void handOverOutputs(Iteration& iteration, const Program& program);

    void saveStates(std::map<std::string, std::string>& states) const;

    // These take one of this stage's nodes.

    /// Null for an input.
    BatchOperator* operatorOf(const Program::Node& node) const;
    OperatorMemory memoryOf(const Program::Node& node) const;

private:
    struct Step {
        const Program::Node* node = nullptr;
        std::optional<std::uint64_t> ownSeed;
        std::uint64_t drawsOf = 0;
        std::atomic<std::size_t> lastingBytes{0};
        std::atomic<std::size_t> scratchBytes{0};
        std::vector<std::vector<Buffer>> rings;  ///< An output in the branches' memory has an empty one.
        std::unique_ptr<BatchOperator> batchOperator;
        const ViewOperator* viewer = nullptr;  ///< The operator, if its outputs need not be copies.
        std::vector<std::size_t> lastToRead;   ///< The values in the branches' memory that nothing later needs.
    };

    const Step& stepOf(const Program::Node& node) const;
    IExecutionContext& contextOf(const Program::Node& node) const;
    void makeOperator(Step& step, std::size_t maxBatchSize);
    void findLastReaders(std::size_t values);
    /// Puts the stage's next work after the mark.
    void follow(const StreamMark& mark) const;
    /// Where memory is short, what a failed batch took would otherwise starve those after it.
    void giveBackMemory(Iteration& iteration);
    void runStep(Step& step, Iteration& iteration);
    void runOperator(Step& step, Iteration& iteration, const Places& places, Scratchpad& scratchpad);
    TensorListView placeOutput(Step& step, std::size_t output, const Iteration& iteration, OutputDescription described);

    StageContexts contexts_;
    std::deque<Storage>& storages_;
    bool savesStates_;
    std::optional<BranchMemory> branchMemory_;
    std::deque<Step> steps_;
};

}  // namespace keel::pipeline
