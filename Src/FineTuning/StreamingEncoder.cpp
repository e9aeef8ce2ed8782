#include "FineTuning/StreamingEncoder.h"

#include <algorithm>

#include "Formats/Support/Utf8.h"

namespace keel::tuning {
namespace {

constexpr std::size_t partBytes = std::size_t{256} << 10;
/// How far the text on either side of a cut is taken to matter.
constexpr std::size_t margin = 512;
constexpr int mostCutsTried = 256;

bool startsWith(const std::vector<std::int32_t>& ids, const std::vector<std::int32_t>& start) {
    return std::ranges::mismatch(ids, start).in2 == start.end();
}

}  // namespace

void StreamingEncoder::push(std::string_view text) {
    while (!text.empty()) {
        const std::string_view some = text.substr(0, partBytes - text_.size());
        text_ += some;
        text.remove_prefix(some.size());
        if (text_.size() < partBytes) return;
        const std::size_t cut = findCut();
        encodeUpTo(cut);
        const std::size_t kept = characterAt(cut - margin);
        text_.erase(0, kept);
        done_ = cut - kept;
    }
}

std::size_t StreamingEncoder::findCut() const {
    const std::string_view text = text_;
    const auto isClean = [&](std::size_t cut) {
        const std::size_t begin = characterAt(cut - margin);
        return startsWith(encode_(text.substr(begin, characterAt(cut + margin) - begin)),
                          encode_(text.substr(begin, cut - begin)));
    };
    // The end of a word nearly always is.
    const std::size_t latest = text.size() - 2 * margin;
    const std::size_t space = text.find_last_of(" \n", latest);
    const std::size_t wordEnd = space != std::string_view::npos ? text.find_last_not_of(" \n", space) + 1 : 0;
    std::size_t cut = characterAt(wordEnd > text.size() / 2 ? wordEnd : latest);
    for (int tried = 0; tried < mostCutsTried && !isClean(cut); ++tried) cut = characterAt(cut - 1);
    return cut;
}

void StreamingEncoder::encodeUpTo(std::size_t end) {
    const std::string_view text = std::string_view{text_}.substr(0, end);
    const Ids earlier = encode_(text.substr(0, done_));
    const Ids ids = encode_(text);
    take_(startsWith(ids, earlier) ? Ids{ids.begin() + std::ssize(earlier), ids.end()} : encode_(text.substr(done_)));
}

std::size_t StreamingEncoder::characterAt(std::size_t offset) const {
    while (!formats::startsCharacter(text_[offset])) --offset;
    return offset;
}

}  // namespace keel::tuning
