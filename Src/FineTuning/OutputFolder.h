#pragma once

#include <filesystem>
#include <string_view>

namespace keel::tuning {

/// The file appears whole or not at all.
void writeWhole(const std::filesystem::path& path, std::string_view bytes);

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
    std::filesystem::path settings() const;
    std::filesystem::path checkpoint() const { return path_ / "training.checkpoint"; }
    std::filesystem::path log() const { return path_ / "log.jsonl"; }
    std::filesystem::path chart() const { return path_ / "loss.svg"; }

private:
    std::filesystem::path path_;
    int descriptor_ = -1;
};

}  // namespace keel::tuning
