#pragma once

#include <filesystem>
#include <functional>

namespace keel::test {

/// If it is set, it is told of each file or folder that is about to be synced.
inline std::function<void(const std::filesystem::path&)> onSync;

}  // namespace keel::test
