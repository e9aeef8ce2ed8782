#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

#include "Compute/SplitMix.h"

namespace keel {

/// Finds accidents, and not forgery, faster than a disk reads. Checkpoints and seeded weights rely on it never
/// changing.
class Checksum {
public:
    /// Pads the bytes to a multiple of eight, so only pieces of such sizes sum as their whole does.
    Checksum& add(std::span<const std::byte> bytes) noexcept {
        std::uint64_t word = 0;
        for (; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
            std::memcpy(&word, bytes.data(), sizeof word);
            sum_ += splitMix(word, words_++);
        }
        if (bytes.empty()) return *this;
        word = 0;
        std::memcpy(&word, bytes.data(), bytes.size());
        sum_ += splitMix(word, words_++);
        return *this;
    }
    Checksum& add(std::string_view text) noexcept { return add(std::as_bytes(std::span{text})); }

    std::uint64_t value() const noexcept { return sum_; }

private:
    std::uint64_t sum_ = 0;
    std::uint64_t words_ = 0;
};

}  // namespace keel
