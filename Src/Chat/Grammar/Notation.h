#pragma once

#include <string_view>

namespace keel::chat {

/// How values are spelt. By default, as JSON.
struct Notation {
    /// A string has JSON's escapes, unless there is a `forbidden` text: then it is as it stands, and lacks that text.
    std::string_view stringOpen = "\"";
    std::string_view stringClose = "\"";
    std::string_view forbidden;

    std::string_view objectOpen = "{";
    std::string_view objectClose = "}";
    bool quotesKeys = true;
    std::string_view keyOpen;
    std::string_view keyClose = ":";
    std::string_view comma = ",";
    /// One may follow a key or a comma. With no more whitespace than that, a weak model cannot get lost in it.
    bool allowsSpace = true;

    bool allowsPython = false;        ///< True, False and None.
    std::string_view valueClose;      ///< After anything but a string.
    const Notation* inner = nullptr;  ///< For the values inside an object or array, if not the same.
};

}  // namespace keel::chat
