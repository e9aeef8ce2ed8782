module;

#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

module Keel.Models;

import :PagePool;
import :PrefixIndex;

namespace keel {

PagePool::Taken PagePool::take() {
    if (free_.empty() && std::ssize(pages_) < size_) {
        free_.push_back(static_cast<std::int32_t>(pages_.size()));
        pages_.emplace_back();
    }
    const std::int32_t page = free_.empty() ? evictable_.begin()->second : free_.back();
    if (!free_.empty()) free_.pop_back();
    hold(page);
    return {page, unlabel(page)};
}

void PagePool::hold(std::int32_t page) {
    Page& record = pages_[page];
    if (record.holders++ > 0) return;
    ++held_;
    if (record.prefix) evictable_.erase(record.releasedAt);
}

void PagePool::release(std::int32_t page) {
    Page& record = pages_[page];
    if (--record.holders > 0) return;
    --held_;
    if (!record.prefix) return free_.push_back(page);
    record.releasedAt = ++releases_;
    evictable_.emplace(record.releasedAt, page);
}

std::optional<std::int32_t> PagePool::find(PrefixId prefix) const {
    const auto found = labelled_.find(prefix);
    return found != labelled_.end() ? std::optional{found->second} : std::nullopt;
}

void PagePool::label(std::int32_t page, PrefixId prefix) {
    if (const std::optional<std::int32_t> twin = find(prefix)) {
        if (pages_[*twin].holders > 0) return;
        evictable_.erase(pages_[*twin].releasedAt);
        free_.push_back(*twin);
        unlabel(*twin);
    }
    labelled_.emplace(prefix, page);
    pages_[page].prefix = prefix;
}

std::optional<PrefixId> PagePool::unlabel(std::int32_t page) {
    const std::optional<PrefixId> prefix = std::exchange(pages_[page].prefix, std::nullopt);
    if (prefix) labelled_.erase(*prefix);
    return prefix;
}

}  // namespace keel
