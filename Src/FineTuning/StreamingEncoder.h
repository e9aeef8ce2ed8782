#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace keel::tuning {

/// Tokenizes a long text a part at a time, since a tokenizer needs many times the memory of what it is given.
///
/// A part ends where the text that follows does not change its tokens, and the next is read after a little of it. So
/// the ids are those of the whole text, unless one word or run of a character is hundreds of kilobytes long.
class StreamingEncoder {
public:
    using Ids = std::vector<std::int32_t>;

    /// `take` gets the ids of each part in turn.
    StreamingEncoder(std::function<Ids(std::string_view)> encode, std::function<void(const Ids&)> take)
        : encode_(std::move(encode)), take_(std::move(take)) {}

    void push(std::string_view text);
    void finish() { encodeUpTo(text_.size()); }

private:
    std::size_t findCut() const;
    void encodeUpTo(std::size_t end);
    /// Rounds an offset down to the start of a character.
    std::size_t characterAt(std::size_t offset) const;

    std::function<Ids(std::string_view)> encode_;
    std::function<void(const Ids&)> take_;
    std::string text_;
    std::size_t done_ = 0;  ///< So many of its bytes belong to the part before.
};

}  // namespace keel::tuning
