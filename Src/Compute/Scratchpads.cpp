module;

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <list>
#include <memory>
#include <memory_resource>
#include <span>
#include <stdexcept>

#include "Common/Format.h"
#include "Compute/Arithmetic.h"
#include "Compute/Scratchpad.h"

module Keel.Compute;

namespace keel {
namespace {

constexpr std::size_t firstBlockBytes = std::size_t{128} << 10;
constexpr std::size_t largestDoubledBytes = std::size_t{64} << 20;

/// Rounding up lets the next, slightly larger request reuse the block. Large ones take steps of a quarter.
std::size_t blockBytesFor(std::size_t needed, std::size_t doubled) {
    if (needed > largestDoubledBytes) return roundUp(needed, std::bit_floor(needed) / 4);
    return std::min(std::max(doubled, std::bit_ceil(needed)), largestDoubledBytes);
}

/// Takes bytes from the front of a range, or returns null if they do not fit.
void* carve(std::span<std::byte>& unused, std::size_t bytes, std::size_t alignment) {
    const std::size_t padding = -reinterpret_cast<std::uintptr_t>(unused.data()) & (alignment - 1);
    if (padding + bytes > unused.size()) return nullptr;
    std::byte* const start = unused.data() + padding;
    unused = unused.subspan(padding + bytes);
    return start;
}

}  // namespace

// This comes first because GCC 15 crashes on the constructor unless a list of blocks has already been named.
void* DynamicScratchpad::allocateBytes(MemoryKind kind, std::size_t bytes, std::size_t alignment) {
    std::span<std::byte>& unused = unused_[static_cast<std::size_t>(kind)];
    if (void* const start = carve(unused, bytes, alignment)) return start;

    ScratchPool::Blocks& blocks = blocks_[static_cast<std::size_t>(kind)];
    const std::size_t needed = bytes + alignment - std::min(alignment, bufferAlignment);
    const std::size_t doubled = blocks.empty() ? firstBlockBytes : 2 * blocks.back().buffer.size();
    pool_.lend(context_, kind, needed, blockBytesFor(needed, doubled), blocks);
    unused = {blocks.back().buffer.data(), blocks.back().buffer.size()};
    return carve(unused, bytes, alignment);
}

DynamicScratchpad::DynamicScratchpad(IExecutionContext& context)
    : Scratchpad(MemoryKind::Pinned), context_(context), pool_(*context.getScratchPool()) {
    context.requireNotCapturing("a dynamic scratchpad", "use a ReservedScratchpad");
    ++context_.liveScratchpads_;
}

DynamicScratchpad::~DynamicScratchpad() {
    --context_.liveScratchpads_;
    if (!std::ranges::all_of(blocks_, &ScratchPool::Blocks::empty)) pool_.takeBack(context_, blocks_);
}

void DynamicScratchpad::send(void* to, const void* staged, std::size_t bytes) {
    context_.requireNotCapturing("a dynamic scratchpad", "use a ReservedScratchpad");
    context_.copy(to, staged, bytes);
}

ReservedScratchpad::ReservedScratchpad(IExecutionContext& context)
    : ReservedScratchpad(context, {context.scratch_->data(), context.scratch_->size()}) {
    heldScratch_ = context.scratch_;
}

ReservedScratchpad::ReservedScratchpad(IExecutionContext& context, std::span<std::byte> memory)
    : Scratchpad(MemoryKind::Host), context_(context), unused_(memory), capacity_(memory.size()) {}

void* ReservedScratchpad::allocateBytes(MemoryKind kind, std::size_t bytes, std::size_t alignment) {
    if (kind == MemoryKind::Host) return host_.allocate(bytes, alignment);
    if (kind != MemoryKind::Device) {
        throw std::logic_error("a reserved scratchpad has no pinned or managed memory: send data with toGpu");
    }
    if (void* const start = carve(unused_, bytes, alignment)) return start;
    throw std::logic_error(
        formatted("{} bytes of scratch were requested after {}, but {} are reserved", bytes, usedBytes(), capacity_));
}

void ReservedScratchpad::send(void* to, const void* staged, std::size_t bytes) {
    context_.uploadByValue(to, {static_cast<const std::byte*>(staged), bytes});
}

}  // namespace keel
