#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "../Compute/KernelContext.h"
#include "../Compute/TensorListView.h"

namespace keel {

/// One batch's data, and the means to work on it. The context's device is current.
struct Workspace {
    std::span<const TensorListView> inputs;
    std::span<const TensorListView> outputs;  ///< Empty during set-up, and full of garbage when a run begins.
    KernelContext kernel;                     ///< A mixed operator has both halves.

    // The rest is for operators in a pipeline.

    std::span<const TensorListView> argumentInputs;  ///< On the host. A SampleArgument reads them.
    std::size_t batchSize = 0;
    std::uint64_t firstSample = 0;  ///< How many samples came before this batch.
    std::uint64_t seed = 0;
    /// Each sample's place in the whole batch. In a conditional's branch an operator gets only some, and never none.
    std::span<const std::size_t> places;

    /// A sample's number among all of the pipeline's. What an operator reads or draws should follow from this and the
    /// seed alone, for then it has no state that a checkpoint or a failed batch could disturb.
    std::uint64_t numberOf(std::size_t sample) const noexcept {
        return firstSample + (places.empty() ? sample : places[sample]);
    }
    CUstream_st* stream() const noexcept { return kernel.gpu.stream; }
    Scratchpad& scratchpad() const noexcept { return *kernel.scratchpad; }
};

struct OutputDescription {
    DType type = DType::F32;
    TensorListShape shape;
    std::string layout;
};

/// What an operator throws when one sample is at fault, so that the pipeline can say where it came from.
class SampleError : public std::runtime_error {
public:
    SampleError(std::size_t sample, const std::string& problem) : std::runtime_error(problem), sample_(sample) {}

    std::size_t sample() const noexcept { return sample_; }

private:
    std::size_t sample_;
};

struct ReaderInfo {
    std::int64_t samples = 0;        ///< In all shards.
    std::int64_t paddedSamples = 0;  ///< With the repeats that make the shards equal.
    int shards = 1;
    int shard = 0;
    bool padsLastBatch = false;
    bool sticksToShard = false;
};

/// An operation on ragged batches, whose shapes are known only at run time.
class BatchOperator {
public:
    virtual ~BatchOperator() = default;

    /// Checks the inputs' types and shapes, and describes the outputs.
    virtual std::vector<OutputDescription> setup(const Workspace& workspace) const = 0;
    /// Enqueues the work. Temporaries come from the scratchpad.
    virtual void run(const Workspace& workspace) = 0;

    /// Where the batch's samples come from, such as their files. Without any, they keep those of the inputs.
    virtual std::vector<std::string> origins(const Workspace& /*workspace*/) const { return {}; }
    /// Called from any thread.
    virtual std::optional<ReaderInfo> readerInfo() const { return std::nullopt; }

    /// What a checkpoint must hold. It is taken after every batch, so keep it small.
    virtual std::string saveState() const { return {}; }
    /// Throws, having changed nothing, if the state does not suit this operator.
    virtual void restoreState(std::string_view /*state*/) {}
};

}  // namespace keel
