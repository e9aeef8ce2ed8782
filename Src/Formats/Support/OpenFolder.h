#pragma once

#include <filesystem>

namespace keel::formats {

/// A folder whose list of names is about to change. A new name survives a power cut only once its folder is synced.
class OpenFolder {
public:
    /// Of the file or folder at this path.
    explicit OpenFolder(std::filesystem::path entry);
    OpenFolder(const OpenFolder&) = delete;
    OpenFolder& operator=(const OpenFolder&) = delete;
    ~OpenFolder();

    void sync() const;

private:
    [[noreturn]] void failToWrite() const;

    std::filesystem::path entry_;
    int descriptor_;
};

/// Makes a folder and any that are missing above it, and puts their names on the disk.
void makeFolders(const std::filesystem::path& folder);

}  // namespace keel::formats
