#pragma once

#include <cstdint>

namespace keel::formats {

// Far past any published model, yet small enough that no product of them overflows.
inline constexpr std::int64_t maxVocabulary = 1 << 24;
inline constexpr std::int64_t maxWidth = 1 << 20;
inline constexpr std::int64_t maxContext = 1 << 30;
inline constexpr std::int64_t maxCount = 4096;  // Of layers, of heads, and of elements in a head.
inline constexpr std::int64_t maxLabels = 1 << 20;
inline constexpr std::int64_t maxImageSide = 1 << 14;

}  // namespace keel::formats
