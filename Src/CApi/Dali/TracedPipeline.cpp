#include <algorithm>
#include <charconv>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "CApi/Dali/TracedPipeline.h"

namespace keel::capi {
namespace {

bool needsGpu(const PipelineGraph& graph) {
    return std::ranges::any_of(graph.operators, [](const auto& spec) { return spec.backend != Backend::Cpu; }) ||
           std::ranges::any_of(graph.outputs, [](const auto& output) { return output.edge.onGpu; });
}

Pipeline build(SerializedPipeline stored) {
    stored.graph.types = pluginTypes();
    if (stored.options.device.type == DeviceType::Cpu && needsGpu(stored.graph)) {
        stored.options.device = DeviceId::cuda(currentGpu());
    }
    return {stored.graph, stored.options};
}

}  // namespace

TracedPipeline::TracedPipeline(SerializedPipeline stored) : pipeline_(build(std::move(stored))) {}

void TracedPipeline::feed(const char* name, const ForeignBatch& batch, FeedOptions options) {
    const std::scoped_lock lock{feeding_};
    capi::feed(pipeline_, name, batch, options);
    ids_[name].push_back(std::move(options.origin));
}

std::vector<Traces> TracedPipeline::tracesOfNext(std::size_t batches) {
    std::vector<Traces> traces(batches);
    for (const PipelineInput& input : pipeline_.inputs()) {
        std::deque<std::string>& ids = ids_[input.name];
        while (ids.size() > pipeline_.queuedBatches(input.name)) ids.pop_front();
        for (std::size_t i = 0; i < batches; ++i) {
            const bool hasNext = i + 1 < ids.size();
            traces[i][{input.name, "depleted"}] = hasNext || input.repeatsLast ? "false" : "true";
            if (hasNext && !ids[i + 1].empty()) traces[i][{input.name, "next_output_data_id"}] = ids[i + 1];
        }
    }
    return traces;
}

std::size_t TracedPipeline::mostQueued() const {
    std::size_t most = 0;
    for (const PipelineInput& input : pipeline_.inputs()) most = std::max(most, pipeline_.queuedBatches(input.name));
    return most;
}

void TracedPipeline::schedule(void (Pipeline::*call)(), std::size_t batches) {
    const auto claim = use_.claim();
    const std::scoped_lock lock{feeding_};
    const std::vector<Traces> traces = tracesOfNext(batches);
    const std::size_t queued = mostQueued();
    try {
        (pipeline_.*call)();
    } catch (const std::invalid_argument&) {
        // The last feeds that were taken differed in size, and the batches before them stay scheduled.
        for (std::size_t i = 0; i + 1 < queued - mostQueued(); ++i) scheduled_.push_back(traces[i]);
        throw;
    }
    scheduled_.insert(scheduled_.end(), traces.begin(), traces.end());
}

Traces TracedPipeline::takeTraces() {
    if (scheduled_.empty()) throw std::logic_error("no batch is scheduled: run or prefetch first");
    Traces oldest = std::move(scheduled_.front());
    scheduled_.pop_front();
    return oldest;
}

std::string ExternalData::joined() const {
    return formatted("{}:", pipeline.size()).append(pipeline).append(iterator);
}

ExternalData ExternalData::split(std::string_view joined) {
    std::size_t size = 0;
    const std::size_t digits = std::from_chars(joined.data(), joined.data() + joined.size(), size).ptr - joined.data();
    if (!joined.substr(digits).starts_with(':') || size >= joined.size() - digits) return {std::string{joined}, {}};
    return {std::string{joined.substr(digits + 1, size)}, std::string{joined.substr(digits + 1 + size)}};
}

}  // namespace keel::capi
