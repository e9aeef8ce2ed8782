/// Values in a message between ranks, which all run the same build of Keel.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <vector>

namespace keel {

/// Appends each field. Texts and bytes go with their sizes.
template <class... Fields>
void pack(std::vector<std::byte>& message, const Fields&... fields) {
    const auto append = [&](std::span<const std::byte> bytes) {
        message.insert(message.end(), bytes.begin(), bytes.end());
    };
    const auto add = [&]<class Field>(const Field& field) {
        if constexpr (std::is_scalar_v<Field>) {
            append(std::as_bytes(std::span{&field, 1}));
        } else {
            const std::span<const std::byte> bytes = std::as_bytes(std::span{field});
            pack(message, bytes.size());
            append(bytes);
        }
    };
    (add(fields), ...);
}

/// Takes a message's fields in turn. Texts and bytes are views of it.
class Unpacker {
public:
    explicit Unpacker(std::span<const std::byte> message) noexcept : rest_(message) {}

    bool isEmpty() const noexcept { return rest_.empty(); }

    template <class Scalar>
    Scalar take() {
        Scalar value{};
        std::memcpy(&value, next(sizeof value).data(), sizeof value);
        return value;
    }
    std::span<const std::byte> takeBytes() { return next(take<std::size_t>()); }
    std::string_view takeText() {
        const std::span<const std::byte> bytes = takeBytes();
        return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
    }

private:
    std::span<const std::byte> next(std::size_t size) {
        if (size > rest_.size()) throw std::runtime_error("another rank's message is not what this one expected");
        const std::span<const std::byte> bytes = rest_.first(size);
        rest_ = rest_.subspan(size);
        return bytes;
    }

    std::span<const std::byte> rest_;
};

}  // namespace keel
