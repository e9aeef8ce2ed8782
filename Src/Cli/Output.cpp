#include "Cli/Output.h"

#include <unistd.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <new>
#include <system_error>
#include <utility>

#include "Common/Format.h"

namespace keel::cli {
namespace {

bool isProgressShown = false;
bool isSilent = false;

void eraseProgress() {
    if (std::exchange(isProgressShown, false)) std::fputs("\r\033[K", stderr);
}

bool isControl(utf8proc_int32_t code) {
    const utf8proc_property_t& character = *utf8proc_get_property(code);
    constexpr std::array categories{UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_ZL, UTF8PROC_CATEGORY_ZP};
    constexpr std::array directions{UTF8PROC_BIDI_CLASS_LRE, UTF8PROC_BIDI_CLASS_LRO, UTF8PROC_BIDI_CLASS_RLE,
                                    UTF8PROC_BIDI_CLASS_RLO, UTF8PROC_BIDI_CLASS_PDF, UTF8PROC_BIDI_CLASS_LRI,
                                    UTF8PROC_BIDI_CLASS_RLI, UTF8PROC_BIDI_CLASS_FSI, UTF8PROC_BIDI_CLASS_PDI};
    return std::ranges::count(categories, character.category) + std::ranges::count(directions, character.bidi_class) >
           0;
}

std::string spell(utf8proc_int32_t control) {
    switch (control) {
        case '\n': return "\\n";
        case '\r': return "\\r";
        case '\t': return "\\t";
        default: return formatted("\\u{:04x}", control);
    }
}

}  // namespace

std::string escapeControls(std::string_view text, std::string_view kept) {
    std::string escaped;
    while (!text.empty()) {
        utf8proc_int32_t code = 0;
        const auto* const bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
        const utf8proc_ssize_t length = utf8proc_iterate(bytes, std::ssize(text), &code);
        if (length < 0) {
            escaped += formatted("\\x{:02x}", bytes[0]);
        } else if (isControl(code) && kept.find(text[0]) == std::string_view::npos) {
            escaped += spell(code);
        } else {
            escaped += text.substr(0, length);
        }
        text.remove_prefix(std::max<utf8proc_ssize_t>(length, 1));
    }
    return escaped;
}

bool isOutputTerminal() {
    return isatty(STDOUT_FILENO) != 0;
}

bool areMessagesToTerminal() {
    return isatty(STDERR_FILENO) != 0;
}

void printResult(std::string_view text) {
    if (isSilent) return;
    if (isOutputTerminal()) eraseProgress();
    if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
        throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
    }
}

void printGenerated(std::string_view text) {
    printResult(isOutputTerminal() ? escapeControls(text, "\n\t") : text);
}

void printAside(std::string_view text) {
    if (text.empty() || isSilent) return;
    const std::string escaped = escapeControls(text, "\n\t");
    std::fputs((areMessagesToTerminal() ? "\033[2m" + escaped + "\033[0m" : escaped).c_str(), stderr);
}

void printMessage(std::string_view line) {
    if (isSilent) return;
    eraseProgress();
    std::fputs((escapeControls(line) + '\n').c_str(), stderr);
}

void printFailure(const std::exception& error) {
    if (dynamic_cast<const std::bad_alloc*>(&error) == nullptr)
        return printMessage(formatted("keel: {}", error.what()));
    if (!isSilent) std::fputs("keel: the host is out of memory\n", stderr);
}

void setSilent(bool silent) {
    isSilent = silent;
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
    eraseProgress();
}

void ProgressBar::show(std::size_t done, std::optional<std::size_t> total) {
    if (!total) return draw(std::to_string(done));
    draw(formatted("{} {:3}%", bar(done, *total, 30), *total == 0 ? 100 : 100 * done / *total));
}

void ProgressBar::draw(std::string_view progress) {
    const auto now = std::chrono::steady_clock::now();
    if (isSilent || !areMessagesToTerminal() || (isProgressShown && now - drawn_ < std::chrono::milliseconds{50}))
        return;
    drawn_ = now;
    isProgressShown = true;
    std::fputs(formatted("\r\033[K{} {}", label_, progress).c_str(), stderr);
}

}  // namespace keel::cli
