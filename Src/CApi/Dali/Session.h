/// The state that DALI's older API keeps between calls. Include it after every standard header.
#pragma once

#include <dali/c_api.h>

#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "CApi/Dali/TracedPipeline.h"

namespace keel::capi {

/// A pipeline with a current batch.
class Session : public TracedPipeline {
public:
    Session(SerializedPipeline stored, bool reportsMemory);

    bool reportsMemory() const noexcept { return reportsMemory_; }
    const PipelineInput& input(const char* name);
    const OperatorSpec& operatorNamed(const char* name);

    void setNextSamples(const char* name, int samples);
    void setNextId(const char* name, std::string id);
    /// Fills in the number of samples and the origin.
    void feedNext(const char* name, ForeignBatch batch, FeedOptions options);

    void share();
    void release();

    /// As in DALI, an output's shape and type can still be read after its release.
    const TensorListView& describe(int output) const;
    const PipelineOutputs& outputs() const noexcept { return current_; }
    const char* trace(const char* name, const char* trace) const;

private:
    struct NextFeed {
        std::optional<int> samples;
        std::string id;
    };

    bool reportsMemory_;
    std::mutex mutex_;
    std::map<std::string, NextFeed> nextFeeds_;

    PipelineOutputs current_;
    std::vector<TensorListView> views_;
    Traces traces_;
    std::size_t shares_ = 0;
};

/// Throws unless the pipeline has been created and not deleted.
std::shared_ptr<Session> sessionOf(const daliPipelineHandle* handle);

/// Throws every failure as DALI's callers expect it, with the name of the function. A device's failures are
/// runtime errors already, and keep their own types.
template <class Work>
decltype(auto) asDali(const char* function, const Work& work) try {
    return work();
} catch (const OutOfMemory&) {
    throw;
} catch (const FatalDeviceError&) {
    throw;
} catch (const std::exception& error) {
    throw std::runtime_error(formatted("{}: {}", function, error.what()));
}

template <class Work>
auto withSession(const char* function, const daliPipelineHandle* handle, const Work& work) {
    return asDali(function, [&] { return std::invoke(work, *sessionOf(handle)); });
}

}  // namespace keel::capi
