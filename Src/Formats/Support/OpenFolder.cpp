#include "Formats/Support/OpenFolder.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "Formats/Support/File.h"

namespace keel::formats {

OpenFolder::OpenFolder(std::filesystem::path entry)
    : entry_(std::move(entry)),
      descriptor_(::open((entry_.parent_path() / ".").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
    // A folder that may be written and not read cannot be synced, and is of use all the same.
    if (descriptor_ < 0 && errno != EACCES) failToWrite();
}

OpenFolder::~OpenFolder() {
    if (descriptor_ >= 0) ::close(descriptor_);
}

void OpenFolder::sync() const {
    // Some network file systems sync no folders.
    if (descriptor_ >= 0 && ::fsync(descriptor_) != 0 && errno != EINVAL && errno != ENOTSUP) failToWrite();
}

void OpenFolder::failToWrite() const {
    fail(entry_, "cannot be written: " + std::generic_category().message(errno));
}

void makeFolders(const std::filesystem::path& folder) {
    std::filesystem::path reached;
    for (const std::filesystem::path& name : folder) {
        if (isFolder(reached /= name)) continue;
        if (std::error_code error; !create_directory(reached, error) && error)
            fail(folder, "cannot be made: " + error.message());
        OpenFolder{reached}.sync();
    }
}

}  // namespace keel::formats
