#pragma once

#include <filesystem>
#include <string>

namespace keel::formats {

/// Whether the folder holds a model's weights or a part of them, even in a form that Keel does not read. An index
/// of shards does not count, since it comes with any download of the JSON files.
bool hasWeights(const std::filesystem::path& folder);

/// For a folder that lacks a file. If it holds a model in a form that Keel does not read, this is "; " and what to do
/// about that. Otherwise it is empty.
std::string adviceOnForm(const std::filesystem::path& folder);

/// The same for a folder whose weights are not where they should be. It is never empty.
std::string adviceOnWeights(const std::filesystem::path& folder);

}  // namespace keel::formats
