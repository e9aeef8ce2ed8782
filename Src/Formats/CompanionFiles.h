#pragma once

#include <filesystem>

namespace keel::formats {

/// Copies a model's tokenizer, settings, licence and so on, with its templates and its sentence-transformers modules.
/// It leaves out config.json, hidden files, and the weights in any form.
void copyCompanionFiles(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace keel::formats
