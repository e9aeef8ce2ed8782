/// Parts of a tokenizer.json, for the rules that transformers makes in code.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

namespace keel::formats::steps {

using nlohmann::json;

/// A step that has no settings.
inline json plain(std::string_view type) {
    return {{"type", type}};
}

/// `key` is "normalizers", "pretokenizers" or "decoders".
inline json sequence(std::string_view key, const std::vector<json>& steps) {
    return {{"type", "Sequence"}, {key, steps}};
}

/// `kind` is "String" or "Regex".
inline json replace(std::string_view kind, std::string_view pattern, std::string_view content) {
    return {{"type", "Replace"}, {"pattern", {{kind, pattern}}}, {"content", content}};
}

/// The table is in base64.
inline json characterMap(std::string_view table) {
    return {{"type", "Precompiled"}, {"precompiled_charsmap", table}};
}

inline json isolate(std::string_view pattern) {
    return {{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}};
}

inline json byteLevel(bool addsPrefix, bool splitsAsGpt2) {
    return {{"type", "ByteLevel"}, {"add_prefix_space", addsPrefix}, {"use_regex", splitsAsGpt2}};
}

inline json metaspace(std::string_view scheme, bool splits = false) {
    return {{"type", "Metaspace"}, {"replacement", "▁"}, {"prepend_scheme", scheme}, {"split", splits}};
}

inline json sentencePieceModel(const json& unknown, bool fallsBackOnBytes) {
    return {{"type", "BPE"}, {"unk_token", unknown}, {"fuse_unk", true}, {"byte_fallback", fallsBackOnBytes}};
}

inline json unigramModel(int unknown, bool fallsBackOnBytes) {
    return {{"type", "Unigram"}, {"unk_id", unknown}, {"byte_fallback", fallsBackOnBytes}};
}

inline json sentencePieceDecoder(bool fallsBackOnBytes, bool stripsPrefix) {
    std::vector<json> steps(1, replace("String", "▁", " "));
    if (fallsBackOnBytes) steps.push_back(plain("ByteFallback"));
    steps.push_back(plain("Fuse"));
    if (stripsPrefix) steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
    return sequence("decoders", steps);
}

}  // namespace keel::formats::steps
