#include "Substitutes/Folder.h"

#include <dirent.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <system_error>

namespace keel {
namespace {

/// Most file systems give the type with the name, which spares a call for each file of a data set.
std::filesystem::file_type typeOf(const dirent& entry, const std::filesystem::path& folder) {
    if (entry.d_type == DT_REG) return std::filesystem::file_type::regular;
    std::error_code ignored;
    return symlink_status(folder / entry.d_name, ignored).type();
}

}  // namespace

std::vector<FolderEntry> listFolder(const std::filesystem::path& folder) {
    const std::unique_ptr<DIR, int (*)(DIR*)> listing{::opendir(folder.c_str()), ::closedir};
    std::vector<FolderEntry> entries;
    while (listing) {
        errno = 0;
        const dirent* const entry = ::readdir(listing.get());
        if (entry == nullptr) break;
        const std::string_view name = entry->d_name;
        if (name != "." && name != "..") entries.push_back({std::string{name}, typeOf(*entry, folder)});
    }
    if (const int error = errno; error != 0) {
        throw std::runtime_error(folder.string() + ": cannot be listed: " + std::generic_category().message(error));
    }
    std::ranges::sort(entries, {}, &FolderEntry::name);
    return entries;
}

}  // namespace keel
