module;

#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Execution/Batch.h"
#include "Pipeline/Execution/Program.h"
#include "Pipeline/Execution/Streams.h"
#include "Pipeline/Failures.h"
#include "Pipeline/Limits.h"
#include "Pipeline/Schema.h"

module Keel.Pipeline;

import :Input;

namespace keel::pipeline {

Input::Input(const Program::Node& node, Storage& storage, std::size_t maxBatchSize) try
    : value_(node.outputs.front()), storage_(storage), maxBatchSize_(maxBatchSize) {
    const OperatorSetup setup{node.spec, maxBatchSize, {}};
    description_.name = node.spec.name;
    description_.onGpu = node.spec.backend == Backend::Gpu;
    description_.repeatsLast = setup.flag("repeat_last", false);
    description_.declared.type = setup.type("dtype");
    description_.declared.layout = setup.text("layout");
    const std::string& layout = description_.declared.layout;
    const std::int64_t rank = setup.integer("ndim", layout.empty() ? -1 : std::ssize(layout));
    if (rank < -1) OperatorSetup::refuse("ndim", formatted("is {}; expected a rank, or -1 for any", rank));
    if (rank >= 0) limits::rank.check(rank);
    if (!layout.empty() && rank != std::ssize(layout)) OperatorSetup::refuse("layout", "needs a letter for each axis");
    if (rank >= 0) description_.declared.rank = static_cast<int>(rank);
    borrows_ = setup.flag("no_copy", false);
    isBlocking_ = setup.flag("blocking", false);
} catch (...) {
    rethrowAt(describe(node.spec));
}

Input::~Input() {
    for (const std::shared_ptr<FedBatch>& fed : all_) waitQuietly(fed->users);
}

TensorListView Input::check(const TensorListView& batch) const {
    const std::string& name = description_.name;
    if (batch.size() == 0 || batch.size() > maxBatchSize_) {
        throw std::invalid_argument(
            formatted("the input '{}' takes 1 to {} samples, found {}", name, maxBatchSize_, batch.size()));
    }
    std::vector<void*> samples(batch.size());
    for (std::size_t i = 0; i < batch.size(); ++i) {
        samples[i] = batch[i].data;
        if (samples[i] != nullptr || batch[i].bytes() == 0) continue;
        throw std::invalid_argument(formatted("the input '{}' was given a null address for sample {}", name, i));
    }
    const BatchDeclaration& declared = description_.declared;
    checkDeclared({declared.type, declared.rank, batch.layout().empty() ? "" : declared.layout}, batch, "input", name);
    return {std::move(samples), batch.type(), batch.shape(), batch.layout().empty() ? declared.layout : batch.layout()};
}

std::shared_ptr<FedBatch> Input::claim() {
    for (const std::shared_ptr<FedBatch>& fed : all_) {
        if (fed.use_count() > 1) continue;
        fed->dropFinishedUsers();
        if (fed->users.empty()) return fed;
    }
    return all_.emplace_back(std::make_shared<FedBatch>());
}

void Input::fill(FedBatch& fed, TensorListView batch, const FeedOptions& options) const {
    const CopyOptions& from = options.from;
    std::optional<CUstream_st*> stream;
    if (from.onGpu || description_.onGpu) stream = from.stream ? *from.stream : streamOfThisThread();

    fed.arrived.reset();
    fed.isRepeated = description_.repeatsLast;
    fed.batch.origins =
        options.origin.empty() ? nullptr : std::make_shared<std::vector<std::string>>(batch.size(), options.origin);
    // Operators read whole elements, so memory that does not start on one is copied.
    bool borrows = options.borrow.value_or(borrows_) && from.onGpu == description_.onGpu && !fed.isRepeated;
    for (std::size_t i = 0; i < batch.size(); ++i)
        borrows &= reinterpret_cast<std::uintptr_t>(batch[i].data) % sizeOf(batch.type()) == 0;
    if (borrows) {
        fed.batch.view = std::move(batch);
    } else {
        fed.batch.view = storage_.fit(fed.buffer, {batch.type(), batch.shape(), batch.layout()});
        copyBatch(fed.batch.view, batch, stream);
    }
    if (!stream) return;
    fed.users.push_back(fed.arrived.emplace(*stream));
    if (from.wait || !from.stream) fed.users.back().wait();
}

void Input::push(std::shared_ptr<FedBatch> fed) {
    queue_.push_back(std::move(fed));
}

bool Input::canServe(std::size_t batches) const noexcept {
    return queue_.size() >= batches || (description_.repeatsLast && (last_ || !queue_.empty()));
}

std::shared_ptr<FedBatch> Input::take() {
    if (queue_.empty()) return last_;
    std::shared_ptr<FedBatch> fed = std::move(queue_.front());
    queue_.pop_front();
    if (description_.repeatsLast) last_ = fed;
    return fed;
}

}  // namespace keel::pipeline
