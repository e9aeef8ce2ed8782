#pragma once

#include <cstdint>
#include <string>

// Protocol Buffers by hand, for the bytes that Keel would not write.
namespace keel::test {

inline std::string varint(std::uint64_t value) {
    std::string bytes;
    for (; value >= 128; value >>= 7) bytes += static_cast<char>(value | 128);
    return bytes + static_cast<char>(value);
}

inline std::string field(int number, std::int64_t value) {
    return varint(number << 3) + varint(value);
}

inline std::string field(int number, const std::string& bytes) {
    return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

}  // namespace keel::test
