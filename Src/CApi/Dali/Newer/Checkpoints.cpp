// A pipeline's checkpoints.

#include <string>
#include <string_view>

#include "CApi/Dali/Newer/Handles.h"

using namespace keel;
using namespace keel::capi;

struct DaliCheckpoint {
    std::string bytes;
    ExternalData data;
};

namespace {

std::string textOf(const daliCheckpointExternalBuffer_t& buffer) {
    return std::string{bytesOf(buffer.data, buffer.size, "data")};
}

}  // namespace

daliResult_t daliPipelineGetCheckpoint(daliPipeline_h pipeline, daliCheckpoint_h* checkpoint,
                                       const daliCheckpointExternalData_t* data) {
    return attempt([&] {
        const Pipeline& built = builtPipeline(pipeline).pipeline();
        *required(checkpoint, "checkpoint") = nullptr;
        ExternalData own;
        if (data != nullptr) own = {textOf(data->pipeline_data), textOf(data->iterator_data)};
        *checkpoint = new DaliCheckpoint{built.checkpoint(own.joined()), own};
    });
}

daliResult_t daliPipelineRestoreCheckpoint(daliPipeline_h pipeline, daliCheckpoint_h checkpoint) {
    return attempt(
        [&] { asOperation([&] { builtPipeline(pipeline).pipeline().restore(objectOf(checkpoint).bytes); }); });
}

daliResult_t daliPipelineSerializeCheckpoint(daliPipeline_h pipeline, daliCheckpoint_h checkpoint, const char** bytes,
                                             size_t* size) {
    return attempt([&] {
        objectOf(pipeline);
        *required(bytes, "bytes") = objectOf(checkpoint).bytes.data();
        *required(size, "size") = checkpoint->bytes.size();
    });
}

daliResult_t daliPipelineDeserializeCheckpoint(daliPipeline_h pipeline, daliCheckpoint_h* checkpoint, const char* bytes,
                                               size_t size) {
    return attempt([&] {
        objectOf(pipeline);
        *required(checkpoint, "checkpoint") = nullptr;
        const std::string_view stored = bytesOf(bytes, size, "bytes");
        const ExternalData data = ExternalData::split(Pipeline::userDataOf(stored));
        *checkpoint = new DaliCheckpoint{std::string{stored}, data};
    });
}

daliResult_t daliCheckpointGetExternalData(daliCheckpoint_h checkpoint, daliCheckpointExternalData_t* data) {
    return attempt([&] {
        const auto& [first, second] = objectOf(checkpoint).data;
        *required(data, "data") = {{first.data(), first.size()}, {second.data(), second.size()}};
    });
}

daliResult_t daliCheckpointDestroy(daliCheckpoint_h checkpoint) {
    return destroy(checkpoint);
}
