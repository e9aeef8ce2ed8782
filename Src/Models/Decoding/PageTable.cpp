module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

module Keel.Models;

import :Cache;
import :PageTable;
import :Relay;
import :Span;

namespace keel {
namespace {

/// Sending this many entries that have not changed costs less than a further upload.
constexpr std::size_t cheapGap = 16384;
constexpr std::int32_t unknown = PageList::none - 1;

}  // namespace

PageTable::PageTable(std::string_view name, std::size_t width, std::size_t group)
    : name_(name), width_(width), group_(group) {}

void PageTable::write(Relay& relay, std::size_t graph, std::span<const Span> spans) {
    lengths_.resize(std::max(lengths_.size(), spans.size()), width_);
    copy_.resize(lengths_.size() * width_, unknown);

    std::size_t first = 0;
    std::size_t end = 0;
    const auto send = [&] {
        if (end > first)
            relay.upload({name_, graph, first * sizeof(std::int32_t)}, std::span{copy_}.subspan(first, end - first));
    };
    for (std::size_t row = 0; row < spans.size(); ++row) {
        const std::vector<std::int32_t>& pages = spans[row].pages->groups[group_].inOrder;
        const std::size_t length = std::max(std::exchange(lengths_[row], pages.size()), pages.size());
        for (std::size_t i = 0, at = row * width_; i < length; ++i, ++at) {
            const std::int32_t page = i < pages.size() ? pages[i] : PageList::none;
            if (std::exchange(copy_[at], page) == page) continue;
            if (first == end || at - end > cheapGap) {
                send();
                first = at;
            }
            end = at + 1;
        }
    }
    send();
}

void PageTable::forget() noexcept {
    lengths_.clear();
    copy_.clear();
}

}  // namespace keel
