#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace keel::cli {

/// Writes to standard output at once. Throws std::runtime_error if it cannot.
void printResult(std::string_view text);
/// Writes a line to standard error.
void printMessage(std::string_view line);

/// A bar of `cells` characters, filled in proportion.
std::string bar(std::size_t part, std::size_t whole, int cells);

/// A line on standard error that is redrawn in place and erased at the end. It shows only on a terminal.
class ProgressBar {
public:
    explicit ProgressBar(std::string label);
    ProgressBar(const ProgressBar&) = delete;
    ProgressBar& operator=(const ProgressBar&) = delete;
    ~ProgressBar();

    void show(std::size_t done, std::size_t total);

private:
    std::string label_;
    int shownPercent_ = -1;
};

}  // namespace keel::cli
