#pragma once

#include <cstdint>
#include <string_view>

namespace keel::pipeline {

/// FNV-1a over numbers and texts, the same on every machine. Checkpoints rely on it never changing.
class Digest {
public:
    void addNumber(std::uint64_t number) {
        for (int shift = 0; shift < 64; shift += 8) addByte(static_cast<std::uint8_t>(number >> shift));
    }

    void addText(std::string_view text) {
        addNumber(text.size());
        for (const char byte : text) addByte(static_cast<std::uint8_t>(byte));
    }

    std::uint64_t value() const noexcept { return value_; }

private:
    void addByte(std::uint8_t byte) { value_ = (value_ ^ byte) * 0x100000001b3; }

    std::uint64_t value_ = 0xcbf29ce484222325;
};

}  // namespace keel::pipeline
