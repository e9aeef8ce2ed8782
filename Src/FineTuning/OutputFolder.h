#pragma once

#include <filesystem>

namespace keel::tuning {

/// A folder that one run has to itself, so that whatever the run replaces there is its own.
class OutputFolder {
public:
    /// Throws std::runtime_error unless the folder is new, empty, or that of a run which is to be resumed. It changes
    /// nothing.
    static void check(const std::filesystem::path& folder, const std::filesystem::path& model, bool resumes);

    /// Makes it and locks it, and clears away what a killed run was writing.
    OutputFolder(const std::filesystem::path& folder, const std::filesystem::path& model, bool resumes);
    OutputFolder(const OutputFolder&) = delete;
    OutputFolder& operator=(const OutputFolder&) = delete;
    ~OutputFolder();

    const std::filesystem::path& path() const noexcept { return path_; }
    /// Written first, it marks the folder as a run's.
    static std::filesystem::path settingsIn(const std::filesystem::path& folder);
    std::filesystem::path settings() const { return settingsIn(path_); }
    static std::filesystem::path checkpointIn(const std::filesystem::path& folder);
    std::filesystem::path log() const { return path_ / "log.jsonl"; }
    std::filesystem::path chart() const { return path_ / "loss.svg"; }

private:
    std::filesystem::path path_;
    int descriptor_ = -1;
};

}  // namespace keel::tuning
