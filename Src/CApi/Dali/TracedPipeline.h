/// What DALI's two APIs share. Include it after every standard header.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "CApi/Marshal.h"

namespace keel::capi {

/// By operator and trace.
using Traces = std::map<std::pair<std::string, std::string>, std::string>;

/// A pipeline that keeps DALI's traces for each scheduled batch. As with a pipeline, any thread may feed it.
class TracedPipeline {
public:
    /// It has the plugins' operators, and runs on the current GPU if it needs one and names none.
    explicit TracedPipeline(SerializedPipeline stored);

    Pipeline& pipeline() noexcept { return pipeline_; }

    /// The origin is the batch's data id.
    void feed(const char* name, const ForeignBatch& batch, FeedOptions options);
    void run() { schedule(&Pipeline::run, 1); }
    void prefetch() { schedule(&Pipeline::prefetch, pipeline_.prefetchCount()); }
    /// Turns a call that overlaps the claim's life into an error.
    [[nodiscard]] detail::ExclusiveUse::Claim claim() { return use_.claim(); }
    /// Those of the oldest scheduled batch, which the caller must then take from the pipeline, under one claim.
    Traces takeTraces();

private:
    void schedule(void (Pipeline::*call)(), std::size_t batches);
    std::vector<Traces> tracesOfNext(std::size_t batches);
    std::size_t mostQueued() const;

    Pipeline pipeline_;
    std::mutex feeding_;
    std::map<std::string, std::deque<std::string>> ids_;  ///< By input. Those of the queued batches are the last.
    std::deque<Traces> scheduled_;
    detail::ExclusiveUse use_{"this pipeline"};
};

/// The two fields that DALI keeps for the caller, as a checkpoint's user data.
struct ExternalData {
    std::string pipeline;
    std::string iterator;

    /// The first field's size, a colon, and both fields.
    std::string joined() const;
    /// What Keel's other APIs have stored is all the first field.
    static ExternalData split(std::string_view joined);
};

/// The operators of the plugins that have been loaded.
std::vector<OperatorType> pluginTypes();
int currentGpu();
/// Allocates and frees. A negative index is the current GPU.
void tryAllocation(std::size_t bytes, MemoryKind kind, int gpu);

}  // namespace keel::capi
