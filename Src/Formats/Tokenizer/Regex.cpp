#include "Formats/Tokenizer/Regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <limits>
#include <new>
#include <stdexcept>
#include <string>

#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

constexpr std::size_t npos = std::string_view::npos;

template <class T>
std::unique_ptr<T, void (*)(T*)> own(T* object, void (*release)(T*)) {
    if (object == nullptr) throw std::bad_alloc();
    return {object, release};
}

std::string describeError(int code) {
    std::array<PCRE2_UCHAR, 256> message{};
    const int length = pcre2_get_error_message(code, message.data(), message.size());
    return length < 0 ? "error " + std::to_string(code) : std::string(message.begin(), message.begin() + length);
}

[[noreturn]] void refuse(std::string_view construct) {
    throw std::invalid_argument("'" + std::string{construct} + "' has no equal in Keel's regular expressions");
}

/// Takes one escape, such as \s or \p{L}, off the front of a pattern and gives PCRE2's spelling of it.
std::string takeEscape(std::string_view& pattern) {
    const char letter = pattern.size() > 1 ? pattern[1] : '\0';
    const bool braced = pattern.size() > 2 && pattern[2] == '{' && std::string_view{"pPx"}.find(letter) != npos;
    std::string escape{pattern.substr(0, braced ? std::min(pattern.find('}'), pattern.size()) + 1 : 2)};
    pattern.remove_prefix(escape.size());

    // PCRE2's own \s also takes U+180E, which Unicode no longer counts as a space.
    if (letter == 's') return "\\p{White_Space}";
    if (letter == 'S') return "\\P{White_Space}";
    if (braced && letter != 'x') {
        // Beyond the short names of categories come scripts, which PCRE2 would widen to their extensions.
        const bool isCategory = escape.size() <= std::string_view{"\\p{Lu}"}.size();
        return isCategory ? escape : escape.substr(0, 3) + "sc:" + escape.substr(3);
    }
    const bool isShared =
        std::isalpha(static_cast<unsigned char>(letter)) == 0 || std::string_view{"dDfnrtxAzZ"}.find(letter) != npos;
    if (!isShared) refuse(escape);
    return escape;
}

/// Rewrites a pattern where the two dialects differ, or refuses it.
std::string translate(std::string_view pattern) {
    std::string translated;
    bool inClass = false;
    while (!pattern.empty()) {
        if (pattern[0] == '\\') {
            translated += takeEscape(pattern);
            continue;
        }
        if (inClass) {
            if (pattern[0] == '[') refuse("[[");  // Nested and POSIX classes.
            if (pattern.starts_with("&&")) refuse("&&");
            inClass = pattern[0] != ']';
        } else {
            for (const std::string_view construct : {"}+", "(?m", "(?im", "(?x", "[]", "[^]"}) {
                if (pattern.starts_with(construct)) refuse(construct);
            }
            inClass = pattern[0] == '[';
        }
        translated += pattern[0];
        pattern.remove_prefix(1);
    }
    return translated;
}

}  // namespace

Regex::Regex(std::string_view pattern) {
    const std::string translated = translate(pattern);
    const auto context = own(pcre2_compile_context_create(nullptr), pcre2_compile_context_free);
    pcre2_set_newline(context.get(), PCRE2_NEWLINE_LF);
    int error = 0;
    PCRE2_SIZE errorOffset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
                              PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &errorOffset, context.get()),
                pcre2_code_free);
    if (error == PCRE2_ERROR_HEAP_FAILED) throw std::bad_alloc();
    if (!code_) throw std::invalid_argument(describeError(error));
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // Where this fails, matching uses the interpreter.
}

Regex Regex::read(const JsonValue& pattern) {
    if (pattern["String"].isTruthy()) {
        Regex exact;
        exact.literal_ = pattern["String"].text();
        return exact;
    }
    try {
        return Regex{pattern["String"].orElse(pattern["Regex"]).text()};
    } catch (const std::invalid_argument& error) {
        pattern.unsupported(error.what());
    }
}

TracedText Regex::replaceAll(TracedView source, std::string_view replacement) const {
    if (source.text.empty()) return {};
    const std::uint32_t start = source.origins != nullptr ? source.origins->begin : 0;
    const Origin beforeAll{start, start};
    TracedText replaced;
    std::size_t taken = 0;
    forEachMatch(source.text, [&](std::size_t begin, std::size_t end) {
        replaced.append(source.substr(taken, begin - taken));
        replaced.append(replacement, end == 0 && source.origins != nullptr ? &beforeAll : source.originAt(end - 1));
        taken = end;
    });
    replaced.append(source.substr(taken));
    return replaced;
}

void Regex::forEachMatch(std::string_view text, const std::function<void(std::size_t, std::size_t)>& use) const {
    if (!code_) {
        for (std::size_t at = text.find(literal_); at != npos; at = text.find(literal_, at + literal_.size())) {
            use(at, at + literal_.size());
        }
        return;
    }
    const auto match = own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const PCRE2_SIZE* const found = pcre2_get_ovector_pointer(match.get());
    // Backtracking over a long run of spaces takes a few steps for each, so the library's default grows with the text.
    const std::size_t steps = 10'000'000 + 100 * text.size();
    const auto limits = own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
    pcre2_set_match_limit(limits.get(), std::min<std::size_t>(steps, std::numeric_limits<std::uint32_t>::max()));
    const auto search = [&](std::size_t from, std::uint32_t options) {
        // Checking the encoding at every match would take quadratic time.
        return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                           options | PCRE2_NO_UTF_CHECK, match.get(), limits.get());
    };

    std::size_t lastEnd = npos;
    for (std::size_t from = 0; from <= text.size();) {
        int status = search(from, 0);
        if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = search(from, PCRE2_NO_JIT);  // This one uses the heap.
        if (status == PCRE2_ERROR_NOMATCH) return;
        if (status == PCRE2_ERROR_NOMEMORY) throw std::bad_alloc();
        if (status < 0) throw std::runtime_error("the tokenizer's pattern failed: " + describeError(status));

        if (found[1] == lastEnd) {  // An empty match where the last one ended does not count.
            from += from < text.size() ? firstCharacter(text.substr(from)).length : 1;
        } else {
            use(found[0], found[1]);
            from = lastEnd = found[1];
        }
    }
}

}  // namespace keel::formats
