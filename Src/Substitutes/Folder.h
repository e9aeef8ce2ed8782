#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace keel {

struct FolderEntry {
    std::string name;
    std::filesystem::file_type type;  ///< Of the entry itself, so it may be a link.
};

/// In the order of the names' bytes. libstdc++'s directory iterators would end a process whose heap is full.
std::vector<FolderEntry> listFolder(const std::filesystem::path& folder);

}  // namespace keel
