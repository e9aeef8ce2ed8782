/// Decides when each stage may run each batch.
module;

#include <unistd.h>

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "Pipeline/Execution/Program.h"
#include "Pipeline/Serialization/Checkpoint.h"

module Keel.Pipeline:Executor;

import Keel.Compute;
import :Input;
import :Iteration;
import :Resources;
import :Pipeline;
import :Stage;

namespace keel::pipeline {

/// Batch n uses buffer n of each ring, so which memory is used never depends on timing. A stage may start a batch once
/// the stage before has finished it, and the last users of those buffers are done with them.
class Executor {
public:
    Executor(const PipelineGraph& graph, const PipelineOptions& options);
    Executor(const Executor&) = delete;
    Executor& operator=(const Executor&) = delete;
    ~Executor();

    const PipelineGraph& graph() const noexcept { return graph_; }
    const PipelineOptions& options() const noexcept { return options_; }
    const Program& program() const noexcept { return program_; }
    const std::vector<PipelineInput>& inputs() const noexcept { return descriptions_; }
    /// Makes the pipeline's GPU current while the result lasts.
    std::shared_ptr<void> selectGpu() const;

    /// Whether this process is a fork of the one that made the pipeline. Its threads are then missing, and may have
    /// left any lock held.
    bool isInherited() const noexcept;
    /// Throws std::logic_error if it is.
    void requireNotInherited() const;
    /// For a call that only one thread at a time may make.
    detail::ExclusiveUse::Claim claim();
    /// Whether this is one of the stages' threads, as it is within an operator.
    bool isOwnThread() const noexcept;

    void feed(std::string_view name, const TensorListView& batch, const FeedOptions& options);
    std::size_t queuedBatches(std::string_view name);
    void schedule(std::size_t batches);
    /// Waits until the stages have run it, or enqueued it.
    std::shared_ptr<Iteration> takeOldest();
    void copyOut(Iteration& iteration, std::size_t value, const TensorListView& to, const CopyOptions& options);
    /// Work that is enqueued on `stream` may go on using the outputs.
    void release(Iteration& iteration, std::optional<CUstream_st*> stream) noexcept;
    /// Tells the threads to end, and a call that waits for them to fail.
    void requestStop() noexcept;
    /// Ends the threads, and waits for the work that they enqueued.
    void stop() noexcept;

    ReaderInfo readerInfo(std::string_view name) const;
    std::string checkpoint(std::string_view userData) const;
    std::string restore(std::string_view bytes);
    PipelineMemory memory() const;

private:
    using Lock = std::unique_lock<std::mutex>;
    using Ring = std::vector<std::shared_ptr<Iteration>>;

    /// A stage, with the batches that last used its buffers.
    struct Lane {
        std::size_t position = 0;
        std::unique_ptr<Stage> stage;
        Ring ofOutputs;
        Ring ofCrossing;  ///< Empty in the last lane.
        bool hasOutputs = false;
        std::uint64_t next = 0;
    };

    void addLane(StageKind kind, RingSizes rings);
    Input& inputNamed(std::string_view name);
    const Stage& stageOf(const Program::Node& node) const;

    // These need the lock.

    void requireRunning() const;
    void bindInputs();
    Iteration* readyFor(const Lane& lane) const;
    void step(Lane& lane, Lock& lock);
    void findBuffersFor(const Iteration& iteration);
    /// Wakes the threads, or without any does their work.
    void advance(Lock& lock);

    PipelineGraph graph_;
    PipelineOptions options_;
    Program program_;
    Resources resources_;
    std::deque<Input> inputs_;
    std::vector<PipelineInput> descriptions_;
    std::deque<Lane> lanes_;

    mutable std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::shared_ptr<Iteration>> scheduled_;
    std::size_t unbound_ = 0;  ///< The last of those, which still wait for a blocking input.
    std::uint64_t taken_ = 0;
    std::uint64_t boundSamples_ = 0;
    Checkpoint position_;  ///< After the batches that have been taken.
    bool stopping_ = false;
    std::vector<std::jthread> threads_;
    pid_t process_ = getpid();
    detail::ExclusiveUse use_{"this pipeline"};
};

/// Leaks an executor that cannot be stopped, since destroying it would wait for ever.
void abandon(std::shared_ptr<Executor> executor) noexcept;

}  // namespace keel::pipeline
