#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "CApi/Dali/Session.h"

namespace keel::capi {

Session::Session(SerializedPipeline stored, bool reportsMemory)
    : TracedPipeline(std::move(stored)), reportsMemory_(reportsMemory) {}

const PipelineInput& Session::input(const char* name) {
    return entryNamed(pipeline().inputs(), name, "input");
}

const OperatorSpec& Session::operatorNamed(const char* name) {
    return entryNamed(pipeline().graph().operators, name, "operator");
}

void Session::setNextSamples(const char* name, int samples) {
    if (samples < 1) throw std::invalid_argument(formatted("expected one sample or more, found {}", samples));
    const std::scoped_lock lock{mutex_};
    nextFeeds_[input(name).name].samples = samples;
}

void Session::setNextId(const char* name, std::string id) {
    const std::scoped_lock lock{mutex_};
    nextFeeds_[input(name).name].id = std::move(id);
}

void Session::feedNext(const char* name, ForeignBatch batch, FeedOptions options) {
    const std::scoped_lock lock{mutex_};
    NextFeed next = std::exchange(nextFeeds_[input(name).name], {});
    batch.samples = next.samples.value_or(pipeline().options().batchSize);
    options.origin = std::move(next.id);
    feed(name, batch, std::move(options));
}

void Session::share() {
    const auto claimed = claim();
    traces_ = takeTraces();
    // No call can reach the earlier outputs after this one, so their buffers go back even if they are still shared.
    current_.release();
    views_.clear();

    current_ = pipeline().next();
    ++shares_;
    for (std::size_t output = 0; output < current_.size(); ++output) views_.push_back(current_[output]);
}

void Session::release() {
    const auto claimed = claim();
    if (shares_ > 0 && --shares_ == 0) current_.release();
}

const TensorListView& Session::describe(int output) const {
    if (views_.empty()) throw std::logic_error("there is no current batch: call daliOutput first");
    return entryOf(views_, output, "output");
}

const char* Session::trace(const char* name, const char* trace) const {
    const auto found = traces_.find({required(name, "name"), required(trace, "trace")});
    return found != traces_.end() ? found->second.c_str() : nullptr;
}

}  // namespace keel::capi
