/// What is behind a pipeline's handle. Include it after every standard header.
#pragma once

#include <optional>
#include <stdexcept>

#include "CApi/Dali/Newer/Samples.h"

struct DaliPipelineHandle {
    keel::SerializedPipeline stored;
    std::optional<keel::capi::TracedPipeline> built;
};

namespace keel::capi {

inline TracedPipeline& builtPipeline(daliPipeline_h handle) {
    std::optional<TracedPipeline>& built = objectOf(handle).built;
    if (!built) throw std::logic_error("the pipeline is not built: call daliPipelineBuild first");
    return *built;
}

template <class Object>
daliResult_t destroy(Object* handle) {
    return attempt([&] { delete &objectOf(handle); });
}

}  // namespace keel::capi
