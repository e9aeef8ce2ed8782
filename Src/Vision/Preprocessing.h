#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "Pipeline/PipelineGraph.h"

namespace keel::vision {

/// What a model takes of each image.
struct ModelInput {
    std::int64_t channels = 3;
    std::int64_t height = 0;
    std::int64_t width = 0;
    DType type = DType::F32;
    std::string_view processor = "ViT";  ///< Unless the folder names its own.
};

inline constexpr const char* encodedInput = "encoded";

/// The pipeline that does what a folder's image processor does in transformers, with its PIL back end. It is fed the
/// bytes of files as `encodedInput`, and gives pixels as CHW.
///
/// Throws std::runtime_error, naming the key, for a setting that it cannot follow or that suits no such model. Where
/// the settings leave the size to each image, so does the pipeline.
PipelineGraph readPreprocessing(const std::filesystem::path& folder, const ModelInput& model, bool onGpu);

}  // namespace keel::vision
