#pragma once

#include <filesystem>
#include <string>

namespace keel::formats {

/// For a folder that lacks a file. If it holds a model in a form that Keel does not read, this is "; " and what to do
/// about that. Otherwise it is empty.
std::string adviceOnForm(const std::filesystem::path& folder);

/// The same for a folder whose weights are not where they should be. It is never empty.
std::string adviceOnWeights(const std::filesystem::path& folder);

}  // namespace keel::formats
