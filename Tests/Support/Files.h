#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace keel::test {

/// A path inside the checkout. KEEL_SOURCE_DIR in the environment says where that is on another machine.
std::filesystem::path sourcePath(const std::filesystem::path& relative);

std::string readFile(const std::filesystem::path& path);
void writeFile(const std::filesystem::path& path, std::string_view bytes);

/// A new folder that is removed with its contents.
class TemporaryFolder {
public:
    TemporaryFolder();
    /// Starts as a copy of another folder.
    explicit TemporaryFolder(const std::filesystem::path& original);
    TemporaryFolder(const TemporaryFolder&) = delete;
    TemporaryFolder& operator=(const TemporaryFolder&) = delete;
    ~TemporaryFolder();

    const std::filesystem::path& path() const { return path_; }
    std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

private:
    std::filesystem::path path_;
};

}  // namespace keel::test
