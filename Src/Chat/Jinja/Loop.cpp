#include "Chat/Jinja/Loop.h"

#include <cstdint>
#include <utility>

#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Library.h"

namespace keel::jinja {

Loop::Loop(const Value& items, Condition condition, Recursion recursion, int level)
    : Object(depthAround(items.depth())),
      items_(items),
      condition_(std::move(condition)),
      recursion_(std::move(recursion)),
      level_(level),
      isFiltered_(condition_ != nullptr) {}

bool Loop::has(std::size_t count) {
    const Values& all = items_.asSequence()->items;
    if (!isFiltered_) return count <= all.size();
    while (accepted_.size() < count && tested_ < all.size() && !isFinished_) {
        const std::size_t position = tested_++;
        if (condition_(all[position])) accepted_.push_back(position);
    }
    return count <= accepted_.size();
}

const Value& Loop::at(std::size_t index) const {
    return items_.asSequence()->items[isFiltered_ ? accepted_[index] : index];
}

std::size_t Loop::length() {
    has(SIZE_MAX);
    return isFiltered_ ? accepted_.size() : items_.asSequence()->items.size();
}

std::optional<Value> Loop::next() {
    Budget::spend();
    return has(index_ + 1) ? std::optional{at(index_++)} : std::nullopt;
}

void Loop::finish() noexcept {
    isFinished_ = true;
    lastSeen_ = {};
}

std::optional<Value> Loop::attribute(std::string_view name) {
    if (name == "index") return index_;
    if (name == "index0") return index_ - 1;
    if (name == "first") return index_ == 1;
    if (name == "last") return !has(index_ + 1);
    if (name == "length") return length();
    if (name == "revindex") return length() - index_ + 1;
    if (name == "revindex0") return length() - index_;
    if (name == "previtem" && index_ > 1) return at(index_ - 2);
    if (name == "nextitem" && has(index_ + 1)) return at(index_);
    if (name == "depth") return level_ + 1;
    if (name == "depth0") return level_;
    if (name == "cycle") return bound(cycle, shared_from_this());
    if (name == "changed") return bound(changed, shared_from_this());
    return std::nullopt;
}

Value Loop::call(const Arguments& arguments) {
    const auto [items] = arguments.bind("iterable");
    if (!recursion_ || isFinished_) raise("only a running loop that is marked 'recursive' can be called");
    return recursion_(*items);
}

Value Loop::cycle(const Value& subject, const Arguments& arguments) {
    const Values& choices = arguments.positional;
    if (choices.empty()) raise("'cycle' needs at least one item");
    return choices[(static_cast<Loop&>(*subject.asObject()).index_ - 1) % choices.size()];
}

Value Loop::changed(const Value& subject, const Arguments& arguments) {
    auto& self = static_cast<Loop&>(*subject.asObject());
    if (self.isFinished_) lacks("'changed' after the end of its loop");
    const Value seen{arguments.positional};
    return !areEqual(std::exchange(self.lastSeen_, seen), seen);
}

}  // namespace keel::jinja
