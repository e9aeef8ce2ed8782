#include "Formats/Tokenizer/Normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <stdexcept>

namespace keel::formats {
namespace {

void composeCanonically(std::string& text) {
    // Nothing below U+0300, which starts with this byte, combines or is replaced.
    if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0xCC; })) return;

    utf8proc_uint8_t* composed = nullptr;
    const utf8proc_ssize_t length =
        utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &composed,
                     static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
    const std::unique_ptr<void, void (*)(void*)> owner{composed, std::free};
    if (length < 0) throw std::runtime_error(std::string{"cannot normalize the text: "} + utf8proc_errmsg(length));
    text.assign(reinterpret_cast<const char*>(composed), static_cast<std::size_t>(length));
}

}  // namespace

void Normalizer::add(const Json& json) {
    if (!json.exists()) return;
    const std::string_view type = json["type"].text();
    if (type == "Sequence") {
        for (const Json& step : json["normalizers"].elements()) add(step);
    } else if (type == "NFC") {
        steps_.emplace_back(composeCanonically);
    } else {
        json["type"].refuse("it has NFC and Sequence");
    }
}

std::string Normalizer::operator()(std::string_view text) const {
    std::string normalized{text};
    for (const auto& step : steps_) step(normalized);
    return normalized;
}

}  // namespace keel::formats
