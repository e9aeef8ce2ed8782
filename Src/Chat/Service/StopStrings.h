#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace keel::chat {

/// Ends a text at the first of some strings, however it arrives. Neither that string nor any start of it gets through.
class StopStrings {
public:
    static constexpr std::size_t most = 64;
    static constexpr std::size_t longest = 1024;

    /// Throws std::invalid_argument past those limits, or for one that is empty or not UTF-8.
    explicit StopStrings(std::vector<std::string> strings);

    /// Returns the text that is now known to come before any stop.
    std::string push(std::string_view text);
    /// Returns what was held back, which is nothing after a stop.
    std::string finish();
    bool hasStopped() const noexcept { return hasStopped_; }

private:
    std::vector<std::string> strings_;
    std::string held_;
    bool hasStopped_ = false;
};

}  // namespace keel::chat
