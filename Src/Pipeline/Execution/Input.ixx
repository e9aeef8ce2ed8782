/// The queue behind an ExternalSource.
module;

#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "Pipeline/Execution/Program.h"

module Keel.Pipeline:Input;

import Keel.Compute;
import :Iteration;
import :Pipeline;
import :Storage;

namespace keel::pipeline {

/// The executor's lock guards all but check() and fill(), so that a long copy holds nobody up.
class Input {
public:
    Input(const Program::Node& node, Storage& storage, std::size_t maxBatchSize);
    Input(const Input&) = delete;
    Input& operator=(const Input&) = delete;
    /// Waits for whatever still touches the buffers.
    ~Input();

    const PipelineInput& description() const noexcept { return description_; }
    std::size_t value() const noexcept { return value_; }
    bool isBlocking() const noexcept { return isBlocking_; }

    /// Returns the batch with its layout settled, or refuses it.
    TensorListView check(const TensorListView& batch) const;
    /// A place for a batch, whose buffer nothing uses any more.
    std::shared_ptr<FedBatch> claim();
    void fill(FedBatch& fed, TensorListView batch, const FeedOptions& options) const;
    void push(std::shared_ptr<FedBatch> fed);

    std::size_t queued() const noexcept { return queue_.size(); }
    bool canServe(std::size_t batches) const noexcept;
    std::shared_ptr<FedBatch> take();

private:
    PipelineInput description_;
    std::size_t value_;
    Storage& storage_;
    std::size_t maxBatchSize_;
    bool borrows_ = false;
    bool isBlocking_ = false;

    std::vector<std::shared_ptr<FedBatch>> all_;
    std::deque<std::shared_ptr<FedBatch>> queue_;
    std::shared_ptr<FedBatch> last_;
};

}  // namespace keel::pipeline
