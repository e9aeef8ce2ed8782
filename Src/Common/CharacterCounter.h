#pragma once

#include <cstddef>
#include <string_view>

namespace keel {

/// From places in bytes to places in characters, in UTF-8 text that must outlive it. Each count goes on from the last,
/// so it is quick for places that come nearly in order, as tokens do.
class CharacterCounter {
public:
    explicit CharacterCounter(std::string_view text) noexcept : text_(text) {}

    std::size_t before(std::size_t byte) noexcept {
        while (at_ < byte) count_ += startsOne(at_++) ? 1 : 0;
        while (at_ > byte) count_ -= startsOne(--at_) ? 1 : 0;
        return count_;
    }

private:
    bool startsOne(std::size_t byte) const noexcept {
        return (static_cast<unsigned char>(text_[byte]) & 0xC0U) != 0x80;
    }

    std::string_view text_;
    std::size_t at_ = 0;
    std::size_t count_ = 0;
};

}  // namespace keel
