#pragma once

#include <filesystem>

namespace keel::formats {

/// A folder that is filled under another name, and takes its own only once it is whole and on the disk.
class PendingFolder {
public:
    /// Fails if anything has that name.
    explicit PendingFolder(const std::filesystem::path& path);
    PendingFolder(const PendingFolder&) = delete;
    PendingFolder& operator=(const PendingFolder&) = delete;
    /// Leaves no trace, unless commit() has succeeded.
    ~PendingFolder();

    /// Where its files go meanwhile.
    const std::filesystem::path& temporary() const noexcept { return temporary_; }
    void commit();

private:
    void requireNew() const;

    std::filesystem::path path_;
    std::filesystem::path temporary_;
};

}  // namespace keel::formats
