module;

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

module Keel.FineTuning:TrainingLog;

import :FineTuner;

namespace keel {

/// A run's steps, and the file that has a line of JSON for each. A checkpoint keeps the same text, so a resumed run
/// drops the lines that came after it.
class TrainingLog {
public:
    /// Starts the file anew, with an earlier text(). Only the first of several processes has a file.
    TrainingLog(std::optional<std::filesystem::path> path, std::string text);

    void add(const StepRecord& record);

    const std::vector<StepRecord>& records() const noexcept { return records_; }
    const std::string& text() const noexcept { return text_; }
    /// As SVG.
    std::string chart(std::int64_t steps) const;

private:
    std::optional<std::filesystem::path> path_;
    std::string text_;
    std::vector<StepRecord> records_;
};

}  // namespace keel
