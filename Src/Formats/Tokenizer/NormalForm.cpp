#include "Formats/Tokenizer/NormalForm.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/Unicode.h"

namespace keel::formats {
namespace {

using Code = utf8proc_int32_t;

/// While a traced text is put in order, this marks all but the first part of each character.
constexpr Code laterPart = 1 << 30;

int combiningClass(Code code) {
    return utf8proc_get_property(code & ~laterPart)->combining_class;
}

class Decomposition {
public:
    Decomposition(Code code, bool compatibility) {
        const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
        count_ = utf8proc_decompose_char(code, parts_.data(), std::ssize(parts_), options, nullptr);
    }

    std::span<const Code> parts() const noexcept { return {parts_.data(), std::min(count_, parts_.size())}; }

private:
    std::array<Code, 18> parts_;  // U+FDFA has the most.
    std::size_t count_;
};

/// Notes how many of the source's characters each result uses up: one for each first part that went into it.
void countUse(std::vector<Code> parts, std::span<const Code> results, std::vector<int>& used) {
    constexpr Code taken = -1;
    auto next = parts.begin();
    for (const Code result : results) {
        next = std::find_if(next, parts.end(), [](Code part) { return part != taken; });
        int& count = used.emplace_back();
        const Decomposition own{result, false};
        for (const Code wanted : own.parts()) {
            const auto part = std::find_if(next, parts.end(), [&](Code code) { return (code & ~laterPart) == wanted; });
            if (part != parts.end() && (std::exchange(*part, taken) & laterPart) == 0) ++count;
        }
    }
}

/// Decomposed characters that await ordering and composition. utf8proc's own driver would order them in quadratic time.
class Stretch {
public:
    /// `used` is null unless the text is traced.
    Stretch(NormalForm form, std::vector<int>* used) : form_(form), used_(used) {}

    void add(char32_t code) {
        const Decomposition decomposition{static_cast<Code>(code), form_.compatibility};
        for (Code mark = 0; const Code part : decomposition.parts()) {
            codes_.push_back(part | mark);
            if (used_ != nullptr) mark = laterPart;
        }
    }

    void moveTo(std::string& text) {
        for (auto marks = codes_.begin(); marks != codes_.end();) {
            marks = std::find_if(marks, codes_.end(), combiningClass);
            const auto end = std::find_if_not(marks, codes_.end(), combiningClass);
            if (end - marks > 1) {
                std::stable_sort(marks, end, [](Code a, Code b) { return combiningClass(a) < combiningClass(b); });
            }
            marks = end;
        }
        std::vector<Code> parts;
        if (used_ != nullptr) {
            parts = codes_;
            for (Code& code : codes_) code &= ~laterPart;
        }
        if (form_.composed) {
            constexpr auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
            codes_.resize(utf8proc_normalize_utf32(codes_.data(), std::ssize(codes_), options));
        }
        if (used_ != nullptr) countUse(std::move(parts), codes_, *used_);
        for (const Code code : codes_) appendUtf8(text, static_cast<char32_t>(code));
        codes_.clear();
    }

private:
    NormalForm form_;
    std::vector<int>* used_;
    std::vector<Code> codes_;
};

}  // namespace

TracedText NormalForm::operator()(TracedView source) const {
    const bool isTraced = source.origins != nullptr;
    TracedText normal;
    normal.text.reserve(source.text.size());
    std::vector<int> used;
    Stretch stretch{*this, isTraced ? &used : nullptr};
    for (std::string_view text = source.text; !text.empty();) {
        const Utf8Character character = firstCharacter(text);
        std::size_t unchanged = 0;
        if (character.length == 1) {
            unchanged = asciiLength(text);
            if (unchanged < text.size()) --unchanged;  // The last one may take a mark.
        } else if (isUnknownToNormalForms(character.code)) {
            unchanged = character.length;
        }
        if (unchanged > 0) {
            stretch.moveTo(normal.text);
            normal.text.append(text.substr(0, unchanged));
            if (isTraced) used.insert(used.end(), countCharacters(text.substr(0, unchanged)), 1);
            text.remove_prefix(unchanged);
        } else {
            stretch.add(character.code);
            text.remove_prefix(character.length);
        }
    }
    stretch.moveTo(normal.text);
    normal.align(source, used);
    return normal;
}

}  // namespace keel::formats
