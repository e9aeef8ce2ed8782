module;

#include <filesystem>
#include <functional>
#include <vector>

export module Keel.Models:SaveQuantized;

import Keel.Formats;
import Keel.Graph;
import :ModelFamily;

export namespace keel {

/// Writes a model with its blocks in FP8 or Int4, as a folder that transformers and vLLM read. Keel loads that to the
/// same bits as it would make from the original with this quantization. It needs no GPU, and holds a few rows at a
/// time.
///
/// The folder appears whole or not at all, and nothing that exists is replaced. To stop, throw from `onProgress`.
void saveQuantized(const ModelFiles& files, const std::filesystem::path& folder, Quantization quantization,
                   const LoadProgress& onProgress = {}, const std::vector<ModelFamily>& families = builtInFamilies());

}  // namespace keel
