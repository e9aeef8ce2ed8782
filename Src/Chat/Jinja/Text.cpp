#include "Chat/Jinja/Text.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "Chat/Jinja/Budget.h"
#include "Chat/Jinja/Error.h"

namespace keel::jinja {

/// Room for `capacity` bytes, and after it for their origins.
struct Text::Buffer {
    explicit Buffer(std::size_t capacity) : capacity(capacity), bytes(Metered<char>{}.allocate(2 * capacity)) {}
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer() { Metered<char>{}.deallocate(bytes, 2 * capacity); }

    Origin* origins() const noexcept { return reinterpret_cast<Origin*>(bytes + capacity); }

    std::size_t capacity;
    char* bytes;
    std::size_t used = 0;
};

Text::Text(std::string_view bytes, Origin origin) {
    append(bytes, origin);
}

std::string_view Text::view() const noexcept {
    return {buffer_ ? buffer_->bytes + offset_ : "", size_};
}

std::span<const Origin> Text::origins() const noexcept {
    return {buffer_ ? buffer_->origins() + offset_ : nullptr, size_};
}

Origin Text::origin() const {
    Budget::spendOnCharacters(size_);
    return std::ranges::count(origins(), Origin::Quoted) > 0 ? Origin::Quoted : Origin::Own;
}

Text Text::substr(std::size_t offset, std::size_t count) const {
    if (offset >= size_ || count == 0) return {};
    Text part = *this;
    part.offset_ += static_cast<std::uint32_t>(offset);
    part.size_ = static_cast<std::uint32_t>(std::min(count, size_ - offset));
    return part;
}

Text& Text::operator+=(const Text& more) {
    if (more.empty()) return *this;
    if (empty()) return *this = more;
    const std::size_t count = more.size();
    Origin* const origins = extend(more.view());
    std::memcpy(origins, more.origins().data(), count);
    return *this;
}

Text& Text::append(std::string_view bytes, Origin origin) {
    if (!bytes.empty()) std::memset(extend(bytes), static_cast<int>(origin), bytes.size());
    return *this;
}

Origin* Text::extend(std::string_view bytes) {
    const std::size_t size = size_ + bytes.size();
    if (size > maxTextBytes)
        throw LimitError{formatted("it goes past the limit of {} MiB of text", maxTextBytes >> 20)};
    Budget::spendOnBytes(bytes.size());

    Text old;  // `bytes` may lie in its buffer.
    if (!buffer_ || offset_ + size_ != buffer_->used || offset_ + size > buffer_->capacity) {
        auto larger = make<Buffer>(empty() ? size : std::min(size + size / 2 + 32, maxTextBytes));
        if (!empty()) {
            std::memcpy(larger->bytes, view().data(), size_);
            std::memcpy(larger->origins(), origins().data(), size_);
        }
        old.buffer_ = std::exchange(buffer_, std::move(larger));
        offset_ = 0;
    }
    const std::size_t end = offset_ + size_;
    std::memcpy(buffer_->bytes + end, bytes.data(), bytes.size());
    size_ = static_cast<std::uint32_t>(size);
    buffer_->used = offset_ + size;
    return buffer_->origins() + end;
}

}  // namespace keel::jinja
