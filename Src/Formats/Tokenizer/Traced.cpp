#include "Formats/Tokenizer/Traced.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

namespace keel::formats {

std::vector<Origin> ownOrigins(std::string_view text) {
    if (text.size() > std::numeric_limits<std::uint32_t>::max()) {
        throw std::invalid_argument("the text is 4 GiB or more, and offsets are kept only for less");
    }
    std::vector<Origin> origins;
    origins.reserve(text.size());
    for (std::uint32_t at = 0; at < text.size();) {
        const std::uint32_t end = at + firstCharacter(text.substr(at)).length;
        origins.resize(end, {at, end});
        at = end;
    }
    return origins;
}

void TracedText::appendOrigins(TracedView part) {
    origins.insert(origins.end(), part.origins, part.origins + part.text.size());
}

void TracedText::fillOrigins(Origin origin) {
    while (origins.size() < text.size()) origins.push_back(origin);
}

void TracedText::align(TracedView source, std::span<const int> used) {
    std::size_t at = 0;
    for (const int count : used) {
        const std::size_t from = count > 0 || at == 0 ? at : at - 1;
        const std::size_t length = firstCharacter(std::string_view{text}.substr(origins.size())).length;
        origins.insert(origins.end(), length, source.origins[std::min(from, source.text.size() - 1)]);
        for (int i = 0; i < count && at < source.text.size(); ++i) at += firstCharacter(source.text.substr(at)).length;
    }
}

}  // namespace keel::formats
