#include "Formats/Tokenizer/NormalForm.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/Unicode.h"

namespace keel::formats {
namespace {

using Code = utf8proc_int32_t;

int combiningClass(Code code) {
    return utf8proc_get_property(code)->combining_class;
}

/// Decomposed characters that await ordering and composition. utf8proc's own driver would order them in quadratic time.
class Stretch {
public:
    explicit Stretch(NormalForm form) : form_(form) {}

    void add(char32_t code) {
        std::array<Code, 18> parts;  // U+FDFA has the most.
        const auto options = UTF8PROC_DECOMPOSE | (form_.compatibility ? UTF8PROC_COMPAT : 0);
        const auto count = utf8proc_decompose_char(static_cast<Code>(code), parts.data(), parts.size(),
                                                   static_cast<utf8proc_option_t>(options), nullptr);
        for (std::ptrdiff_t i = 0; i < count; ++i) codes_.push_back(parts.at(i));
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
        if (form_.composed) {
            constexpr auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
            codes_.resize(utf8proc_normalize_utf32(codes_.data(), std::ssize(codes_), options));
        }
        for (const Code code : codes_) appendUtf8(text, static_cast<char32_t>(code));
        codes_.clear();
    }

private:
    NormalForm form_;
    std::vector<Code> codes_;
};

}  // namespace

std::string NormalForm::operator()(std::string_view text) const {
    std::string normal;
    normal.reserve(text.size());
    Stretch stretch{*this};
    while (!text.empty()) {
        const Utf8Character character = firstCharacter(text);
        std::size_t unchanged = 0;
        if (character.length == 1) {
            unchanged = asciiLength(text);
            if (unchanged < text.size()) --unchanged;  // The last one may take a mark.
        } else if (isUnknownToNormalForms(character.code)) {
            unchanged = character.length;
        }
        if (unchanged > 0) {
            stretch.moveTo(normal);
            normal.append(text.substr(0, unchanged));
            text.remove_prefix(unchanged);
        } else {
            stretch.add(character.code);
            text.remove_prefix(character.length);
        }
    }
    stretch.moveTo(normal);
    return normal;
}

}  // namespace keel::formats
