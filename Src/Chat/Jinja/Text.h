#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace keel::jinja {

/// Who wrote a byte: the template, or someone in the conversation.
enum class Origin : std::uint8_t { Own, Quoted };

/// A string of valid UTF-8 that knows the origin of each byte.
///
/// Copies and parts share a buffer, whose bytes never change or move. A text that ends where its buffer does grows in
/// place, so a template that gathers its output with `ns.out = ns.out + more` takes linear time. A text that is fresh
/// from the constructor has no room to grow, so threads may share it.
class Text {
public:
    Text() = default;
    explicit Text(std::string_view bytes, Origin origin = Origin::Own);

    std::string_view view() const noexcept;
    std::span<const Origin> origins() const noexcept;
    /// Quoted if any byte is.
    Origin origin() const;
    std::size_t size() const noexcept { return size_; }
    bool empty() const noexcept { return size_ == 0; }

    Text substr(std::size_t offset, std::size_t count = std::string_view::npos) const;

    Text& operator+=(const Text& more);
    Text& operator+=(std::string_view own) { return append(own, Origin::Own); }
    Text& append(std::string_view bytes, Origin origin);

private:
    struct Buffer;
    /// Adds the bytes, and returns where their origins go.
    Origin* extend(std::string_view bytes);

    std::shared_ptr<Buffer> buffer_;
    std::uint32_t offset_ = 0;
    std::uint32_t size_ = 0;
};

inline Text operator+(Text left, const Text& right) {
    left += right;
    return left;
}

}  // namespace keel::jinja
