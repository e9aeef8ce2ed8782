#include "Chat/Service/StopStrings.h"

#include <algorithm>
#include <utility>

#include "Common/Require.h"
#include "Formats/Support/Utf8.h"

namespace keel::chat {

StopStrings::StopStrings(std::vector<std::string> strings) : strings_(std::move(strings)) {
    require(strings_.size() <= most, "expected up to {} stop strings, found {}", most, strings_.size());
    for (const std::string& string : strings_) {
        require(!string.empty() && string.size() <= longest, "expected a stop string of 1 to {} bytes, found {}",
                longest, string.size());
        require(!formats::findInvalidUtf8(string), "a stop string is not valid UTF-8");
    }
    // Of two that end together, the longer starts first.
    std::ranges::sort(strings_, std::ranges::greater{}, &std::string::size);
}

std::string StopStrings::push(std::string_view text) {
    if (hasStopped_) return {};
    for (const char byte : text) {
        held_ += byte;
        const auto found =
            std::ranges::find_if(strings_, [&](const std::string& stop) { return held_.ends_with(stop); });
        if (found == strings_.end()) continue;
        hasStopped_ = true;
        held_.resize(held_.size() - found->size());
        return finish();
    }
    const auto mayStartAt = [&](std::size_t at) {
        const std::string_view rest = std::string_view{held_}.substr(at);
        return std::ranges::any_of(strings_, [&](const std::string& stop) { return stop.starts_with(rest); });
    };
    std::size_t settled = 0;
    while (settled < held_.size() && !mayStartAt(settled)) ++settled;
    return std::exchange(held_, held_.substr(settled)).substr(0, settled);
}

std::string StopStrings::finish() {
    return std::exchange(held_, {});
}

}  // namespace keel::chat
