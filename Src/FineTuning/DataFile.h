#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/JsonValue.h"
#include "Training/Checksum.h"

namespace keel::tuning {

/// The lines of a file of training data, a megabyte at a time. It may be a pipe, which can be read only once.
class DataFile {
public:
    /// Whether the lines are kept for another pass.
    enum class Pass : std::uint8_t { Early, Last };
    using UseRecord = std::function<void(const JsonValue& record, std::string_view line)>;

    /// Reads enough to tell the format.
    explicit DataFile(std::filesystem::path path);

    bool isJsonLines() const noexcept { return isJsonLines_; }
    /// Of the lines that have been read.
    std::uint64_t fingerprint() const noexcept { return checksum_.value(); }

    /// Gives whole lines, each of which ends in LF.
    void forEachBatch(const std::function<void(std::string_view)>& use);
    /// Goes on past bad lines, unless there are very many, and returns what was wrong with each.
    std::vector<std::string> forEachRecord(Pass pass, const UseRecord& use);

private:
    bool readBatch();
    /// Until `goesOn` returns false.
    void visitBatches(Pass pass, const std::function<bool(std::string_view)>& goesOn);
    bool isNamed(const char* extension) const;

    std::filesystem::path path_;
    std::function<std::vector<std::string>()> readLines_;
    std::deque<std::string> batches_;
    std::uint64_t bytesRead_ = 0;
    Checksum checksum_;
    bool isJsonLines_ = false;
};

}  // namespace keel::tuning
