#pragma once

#include <chrono>
#include <cstddef>
#include <exception>
#include <optional>
#include <string>
#include <string_view>

namespace keel::cli {

/// Spells out, as JSON would, each character that could steer a terminal, start a row or reorder one, but for those in
/// `kept`. A byte that is not UTF-8 becomes \xNN.
std::string escapeControls(std::string_view text, std::string_view kept = {});

/// Writes to standard output at once. Throws std::runtime_error if it cannot.
void printResult(std::string_view text);
/// For a model's own text, which only a terminal must be spared.
void printGenerated(std::string_view text);
/// For a model's own text that is no part of the result: to standard error, and faint on a terminal.
void printAside(std::string_view text);
/// Writes one line to standard error, whatever it quotes.
void printMessage(std::string_view line);
/// The program's last words.
void printFailure(const std::exception& error);
/// For a rank that is not the first: nothing is then printed.
void setSilent(bool silent);

/// A bar of `cells` characters, filled in proportion.
std::string bar(std::size_t part, std::size_t whole, int cells);

/// A line on standard error that is redrawn in place, and erased by any other output and at the end. It shows only on a
/// terminal.
class ProgressBar {
public:
    explicit ProgressBar(std::string label);
    ProgressBar(const ProgressBar&) = delete;
    ProgressBar& operator=(const ProgressBar&) = delete;
    ~ProgressBar();

    /// Without a total, it shows the count.
    void show(std::size_t done, std::optional<std::size_t> total);
    /// Any line that is shorter than a terminal is wide.
    void draw(std::string_view progress);

private:
    std::string label_;
    std::chrono::steady_clock::time_point drawn_;
};

bool isOutputTerminal();
bool areMessagesToTerminal();

}  // namespace keel::cli
