module;

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "Compute/Arithmetic.h"
#include "Compute/MemoryKind.h"

module Keel.Pipeline;

import :BranchMemory;

namespace keel::pipeline {

void BranchMemory::beginBatch() {
    if (neededBytes_ <= block_.size()) return parts_.clear();
    const std::size_t wanted = isCapped_ ? neededBytes_ : neededBytes_ + neededBytes_ / 4;
    context_.synchronize();
    free();
    try {
        block_ = context_.allocate(wanted, kind_);
    } catch (const OutOfMemory&) {  // This batch may need less, and its values will ask for themselves.
    }
}

std::byte* BranchMemory::lend(std::size_t value, std::size_t bytes) {
    if (bytes == 0) return nullptr;
    const std::size_t length = roundUp(bytes, bufferAlignment);
    std::size_t begin = 0;
    auto next = parts_.begin();
    for (; next != parts_.end() && next->begin - begin < length; ++next) begin = next->end;

    neededBytes_ = std::max(neededBytes_, begin + length);
    const bool fits = begin + length <= block_.size();
    Buffer overflow = fits ? Buffer{} : context_.allocate(bytes, kind_);
    const Part& part = *parts_.insert(next, Part{value, begin, begin + length, std::move(overflow)});
    return fits ? block_.data() + begin : part.overflow.data();
}

void BranchMemory::takeBack(std::size_t value) {
    const auto part = std::ranges::find(parts_, value, &Part::value);
    if (part == parts_.end()) return;
    if (part->overflow.size() > 0) context_.synchronize();
    parts_.erase(part);
}

void BranchMemory::free() noexcept {
    parts_.clear();
    block_ = {};
    neededBytes_ = 0;
}

}  // namespace keel::pipeline
