#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace keel::formats {

/// Throws std::runtime_error: "PATH: PROBLEM".
[[noreturn]] void fail(const std::filesystem::path& path, const std::string& problem);

/// 'text', cut short if it is long.
std::string quote(std::string_view text);

/// Whether a folder lists this path. A link to nothing counts, so that it is reported instead of passed over.
bool isListed(const std::filesystem::path& path);
bool isFolder(const std::filesystem::path& path);
/// In the order of the names' bytes.
std::vector<std::filesystem::directory_entry> listFolder(const std::filesystem::path& folder);

/// Fails, naming the mistake, if a file that starts this way is what a download leaves in place of the real one.
void requireRealFile(const std::filesystem::path& path, std::string_view start);

/// A file or pipe that is open for reading.
class File {
public:
    explicit File(std::filesystem::path path);
    File(const File&) = delete;
    File& operator=(const File&) = delete;
    ~File();

    const std::filesystem::path& path() const noexcept { return path_; }
    /// Fails on a pipe.
    std::uint64_t size() const;
    /// Fills all of `bytes`, or fails. Safe to call from several threads.
    void readAt(std::uint64_t offset, std::span<std::byte> bytes) const;
    /// Fails past `maxBytes`: for a regular file, before anything is read.
    std::string readToEnd(std::uint64_t maxBytes) const;

private:
    std::filesystem::path path_;
    int descriptor_ = -1;
};

/// A file that is written under another name, and takes its own only once it is whole and on the disk.
class PendingFile {
public:
    explicit PendingFile(std::filesystem::path path);
    PendingFile(const PendingFile&) = delete;
    PendingFile& operator=(const PendingFile&) = delete;
    /// Leaves no trace, unless commit() has succeeded.
    ~PendingFile();

    const std::filesystem::path& path() const noexcept { return path_; }
    void append(std::span<const std::byte> bytes);
    void commit();

private:
    [[noreturn]] void failToWrite() const;

    std::filesystem::path path_;
    std::filesystem::path temporary_;
    int descriptor_ = -1;
};

}  // namespace keel::formats
