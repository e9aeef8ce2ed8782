#pragma once

#include <cstddef>

namespace keel::chat {

/// Follows the strings and brackets of JSON, a byte at a time. It checks nothing.
class JsonScanner {
public:
    void push(char byte) noexcept {
        if (isEscaped_) {
            isEscaped_ = false;
        } else if (byte == '"') {
            isInString_ = !isInString_;
        } else if (isInString_) {
            isEscaped_ = byte == '\\';
        } else if (byte == '{' || byte == '[') {
            ++depth_;
        } else if ((byte == '}' || byte == ']') && depth_ > 0) {
            --depth_;
        }
    }

    std::size_t depth() const noexcept { return depth_; }
    bool isInString() const noexcept { return isInString_; }

private:
    std::size_t depth_ = 0;
    bool isInString_ = false;
    bool isEscaped_ = false;
};

}  // namespace keel::chat
