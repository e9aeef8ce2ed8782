module;

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Pipeline/PipelineGraph.h"

export module Keel.Pipeline:Pipeline;

import Keel.Compute;

namespace keel::pipeline {
class Executor;
struct Iteration;
}  // namespace keel::pipeline

export namespace keel {

struct PipelineOptions {
    int batchSize = 1;  ///< The most samples in a batch. A pipeline with no inputs always makes this many.
    int threads = 0;    ///< For operators on the host. Zero is one for each core that the process may use.
    /// Touched only if an operator or an output is on the GPU.
    DeviceId device = DeviceId::cuda(0);
    /// A cudaStream_t on that device for the pipeline's work, which must outlive it and its outputs. By default, its
    /// own.
    std::optional<CUstream_st*> stream;
    std::optional<std::uint64_t> seed;  ///< By default, a new one for each pipeline.

    /// Whether the pipeline works on threads of its own. If not, run() and next() do the work.
    bool async = true;
    int depth = 2;  ///< How many batches of output there are buffers for.
    /// Gives the host stage a queue of its own, so that it can run this many batches ahead of the device stage.
    std::optional<int> hostDepth;
    /// Whether outputs may be held for any number of batches. When next() needs their buffers, they keep those, and the
    /// pipeline allocates others.
    bool replacesHeldBuffers = false;

    // Hard limits on what the pipeline allocates.

    std::optional<std::size_t> deviceBytesCap;
    std::optional<std::size_t> hostBytesCap;

    bool checkpoints = true;  ///< Whether to keep the operators' states after each batch.
};

/// Where the caller's side of a copy is, and what orders it.
struct CopyOptions {
    bool onGpu = false;
    /// A cudaStream_t. A copy that involves the GPU is enqueued on it, and the caller's memory must stay valid until
    /// the stream has run it. Without a stream the call waits for the copy.
    std::optional<CUstream_st*> stream;
    bool wait = false;  ///< Waits even with a stream.
};

struct FeedOptions {
    CopyOptions from;
    /// Whether to use the caller's memory, if it is on the input's side. It must last until that batch's outputs are
    /// released, and any stream given for them has run. By default, as the input's `no_copy` says.
    std::optional<bool> borrow;
    std::string origin;  ///< A label that errors and outputs give for these samples.
};

struct PipelineInput {
    std::string name;
    BatchDeclaration declared;
    bool onGpu = false;
    bool repeatsLast = false;
};

/// The failure of one batch. The pipeline goes on with the next.
class BatchError : public std::runtime_error {
public:
    BatchError(const std::string& message, std::optional<std::size_t> sample)
        : std::runtime_error(message), sample_(sample) {}

    /// The sample at fault, if there is one.
    std::optional<std::size_t> sample() const noexcept { return sample_; }

private:
    std::optional<std::size_t> sample_;
};

struct OperatorMemory {
    struct Output {
        std::size_t largestBatchBytes = 0;
        std::size_t largestSampleBytes = 0;
        std::size_t heldBytes = 0;  ///< In all of its buffers.
    };

    std::string name;
    std::vector<Output> outputs;
    std::size_t lastingBytes = 0;  ///< What the operator holds for itself.
    std::size_t scratchBytes = 0;  ///< The most that it has borrowed from its stage's pool.
};

struct PipelineMemory {
    std::size_t deviceBytes = 0;
    std::size_t hostBytes = 0;
    std::vector<OperatorMemory> operators;
};

/// One batch's outputs, which stay valid while this holds them, even after their pipeline has gone.
class PipelineOutputs {
public:
    PipelineOutputs() = default;
    PipelineOutputs(PipelineOutputs&&) noexcept = default;
    PipelineOutputs& operator=(PipelineOutputs&& other) noexcept;
    ~PipelineOutputs();

    /// Zero once they are released. An index past the end throws std::out_of_range.
    std::size_t size() const noexcept;
    const TensorListView& operator[](std::size_t output) const;
    bool isOnGpu(std::size_t output) const;
    /// The file that the sample was read from, or the label that it was fed with. It may be empty.
    std::string_view origin(std::size_t output, std::size_t sample) const;

    /// Writes the samples back to back. The outputs may be released while the copy is still enqueued.
    void copy(std::size_t output, void* to, const CopyOptions& options = {}) const;
    /// Writes each sample to its own address, and skips those that are null.
    void copySamples(std::size_t output, std::span<void* const> to, const CopyOptions& options = {}) const;

    /// Gives the buffers back to the pipeline.
    void release() noexcept;

private:
    friend class Pipeline;

    std::size_t valueOf(std::size_t output) const;

    std::shared_ptr<pipeline::Executor> executor_;
    std::shared_ptr<pipeline::Iteration> iteration_;
    std::optional<CUstream_st*> stream_;
};

/// Runs a graph of operators on batch after batch, with its host and device stages overlapped. One thread at a time
/// may use it, except that any may feed it or release outputs. Overlapping calls throw std::logic_error, and so does
/// any call in the child of a fork, where its threads do not exist.
class Pipeline {
public:
    /// Throws std::invalid_argument, naming the operator and the argument or the limit, for what it cannot run.
    Pipeline(const PipelineGraph& graph, const PipelineOptions& options);
    Pipeline(Pipeline&&) noexcept = default;
    Pipeline& operator=(Pipeline&& other) noexcept;
    /// Drops the batches that have not begun, and waits for those that have.
    ~Pipeline();

    const PipelineGraph& graph() const noexcept;
    const PipelineOptions& options() const noexcept;
    /// In the order of their names.
    const std::vector<PipelineInput>& inputs() const noexcept;
    /// Throws std::invalid_argument unless an operator of that name is a reader.
    ReaderInfo readerInfo(std::string_view name) const;

    /// Queues a batch for an input. With no layout it takes the declared one. Throws std::invalid_argument, having
    /// queued nothing, if the batch is empty, too large or not as declared.
    void feed(std::string_view input, const TensorListView& batch, const FeedOptions& options = {});
    /// Those that no run has taken yet.
    std::size_t queuedBatches(std::string_view input) const;

    /// Schedules a batch, which takes the oldest of each input's. Throws std::logic_error if an input has none, unless
    /// it is `blocking`. If their sizes differ it drops them, and throws std::invalid_argument.
    void run();
    /// How many batches fill the queues.
    int prefetchCount() const noexcept;
    /// Schedules that many, or none if an input has too few.
    void prefetch();

    /// Waits for the oldest scheduled batch. If that failed it throws BatchError or OutOfMemory, and the next call
    /// gives the next batch; after FatalDeviceError none will run. Throws std::logic_error rather than wait for ever:
    /// when nothing is scheduled, or when the caller still holds the buffers that the batch needs.
    PipelineOutputs next();
    /// The same, but work on this cudaStream_t waits for the GPU in place of the host. What is enqueued on the stream
    /// before the outputs are released may go on using them.
    PipelineOutputs next(CUstream_st* stream);

    /// The state after the last batch that next() gave, whatever has been prefetched, with some of the caller's data.
    std::string checkpoint(std::string_view userData = {}) const;
    /// Before the first run, goes on from a checkpoint, and returns its user data. Throws std::invalid_argument,
    /// having changed nothing, if it is damaged or another pipeline's.
    std::string restore(std::string_view checkpoint);
    /// Reads the user data alone. Throws std::invalid_argument if the checkpoint is damaged.
    static std::string userDataOf(std::string_view checkpoint);

    PipelineMemory memory() const;

private:
    PipelineOutputs fetch(std::optional<CUstream_st*> stream);

    std::shared_ptr<pipeline::Executor> executor_;
};

}  // namespace keel
