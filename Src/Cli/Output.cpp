#include "Cli/Output.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <system_error>
#include <utility>

#include "Common/Format.h"

namespace keel::cli {

void printResult(std::string_view text) {
    if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
        throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
    }
}

void printMessage(std::string_view line) {
    std::fputs(formatted("{}\n", line).c_str(), stderr);
}

std::string bar(std::size_t part, std::size_t whole, int cells) {
    constexpr std::array eighths{" ", "▏", "▎", "▍", "▌", "▋", "▊", "▉", "█"};
    const double share = whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
    int left = static_cast<int>(std::ceil(share * cells * 8));
    std::string text;
    for (int cell = 0; cell < cells; ++cell, left -= 8) text += eighths[std::clamp(left, 0, 8)];
    return text;
}

ProgressBar::ProgressBar(std::string label) : label_(std::move(label)) {}

ProgressBar::~ProgressBar() {
    if (shownPercent_ >= 0) std::fputs("\r\033[K", stderr);
}

void ProgressBar::show(std::size_t done, std::size_t total) {
    const int percent = total == 0 ? 100 : static_cast<int>(100 * done / total);
    if (isatty(STDERR_FILENO) == 0 || std::exchange(shownPercent_, percent) == percent) return;
    std::fputs(formatted("\r{} {} {:3}%", label_, bar(done, total, 30), percent).c_str(), stderr);
}

}  // namespace keel::cli
