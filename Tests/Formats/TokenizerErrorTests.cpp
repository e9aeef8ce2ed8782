#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "Formats/Editing.h"
#include "Support/Files.h"

import Keel.Formats;

namespace keel::test {
namespace {

std::string splitPatch(const std::string& pattern) {
    return R"({"pre_tokenizer": {"type": "Split", "behavior": "Removed", "pattern": {"Regex": )" +
           nlohmann::json(pattern).dump() + "}}}";
}

std::string unigramPatch(const std::string& entries) {
    return R"({"model": {"type": "Unigram", "unk_id": 1, "vocab": [)" + entries + "]}}";
}

std::string decodersPatch(const std::string& steps) {
    return R"({"decoder": {"type": "Sequence", "decoders": [)" + steps + "]}}";
}

TEST_CASE("Encoding refuses invalid UTF-8", "[formats][tokenizer]") {
    const Tokenizer tokenizer{sourcePath("Tests/Data/Tokenizers/gpt2")};
    CHECK_THROWS_AS(tokenizer.encode("\xE6\xAD"), std::invalid_argument);
    CHECK_THROWS_WITH(tokenizer.encode("ab \xE6\xAD"), says("not valid UTF-8 at byte 3"));
    CHECK_THROWS_WITH(tokenizer.encodePair("a", "b\xFF"), says("the second text is not valid UTF-8 at byte 1"));
}

TEST_CASE("Truncation needs room for the special tokens", "[formats][tokenizer]") {
    const Tokenizer tokenizer{sourcePath("Tests/Data/Tokenizers/bert")};
    CHECK(tokenizer.encode("a", {.truncateTo = 2}) == tokenizer.encode(""));
    CHECK_THROWS_AS(tokenizer.encode("a", {.truncateTo = 1}), std::invalid_argument);
    CHECK_THROWS_WITH(tokenizer.encodePair("a", "b", {.truncateTo = 2}), says("the special tokens alone are 3"));
}

TEST_CASE("A pair needs a template that holds both texts", "[formats][tokenizer]") {
    const TemporaryFolder folder;
    writeFile(folder / "tokenizer.json", patchJson(readFile(sourcePath("Tests/Data/Tokenizers/bert/tokenizer.json")),
                                                   R"({"post_processor": {"pair": []}})"));
    CHECK_THROWS_WITH(Tokenizer{folder.path()}.encodePair("a", "b"), says("each text of a pair"));
}

TEST_CASE("A Unigram model with no unknown token refuses only the text that needs one", "[formats][tokenizer]") {
    const TemporaryFolder folder;
    writeFile(folder / "tokenizer.json", R"({"model": {"type": "Unigram", "vocab": [["a", -1], ["aa", -1.5]]}})");
    const Tokenizer tokenizer{folder.path()};
    CHECK(tokenizer.encode("aa") == std::vector{1});
    CHECK_THROWS_WITH(tokenizer.encode("abca"), says("no token for 'bc'"));
}

TEST_CASE("Unknown components and damaged tables are refused by name", "[formats][tokenizer]") {
    const auto [patch, message] = GENERATE(table<std::string, std::string>({
        {R"({"model": {"type": "WordLevel"}})", R"(model.type is "WordLevel")"},
        {R"({"model": {"type": null, "merges": null, "vocab": []}})", "model.vocab has 0 tokens"},
        {unigramPatch(R"(["a"])"), "expected a token and its score"},
        {unigramPatch(R"(["a", -1e300])"), "model.vocab[0][1] is -1e+300"},
        {unigramPatch(R"(["a", 0])"), "model.unk_id is 1"},
        {unigramPatch("[\"" + std::string(2049, 'a') + "\", 0]"), "limit of 2048 bytes"},
        {R"({"model": {"type": "WordPiece", "unk_token": "?!", "continuing_subword_prefix": "",
            "max_input_chars_per_word": 9}})",
         R"(model.unk_token is "?!"; expected a token in the vocabulary)"},
        {R"({"model": null})", "model.type is missing"},
        {R"({"model": {"dropout": 0.1}})", "model.dropout"},
        {R"({"model": {"end_of_word_suffix": "</w>"}})", "model.end_of_word_suffix"},
        {R"({"model": {"unk_token": "<unk>"}})", "model.unk_token"},
        {R"({"model": {"merges": ["a b c"]}})", R"(model.merges[0] is "a b c"; expected two tokens)"},
        {R"({"model": {"merges": [["d", "d"]]}})", "model.merges[0] needs the token 'dd'"},
        {R"({"model": {"vocab": {"zz": 2000000000}}})", "model.vocab.zz is 2000000000"},
        {R"({"model": {"vocab": {"\u9999": 0}}})", "an id that no other token has"},
        {R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Nmt"}]}})",
         R"(normalizer.normalizers[0].type is "Nmt")"},
        {R"({"pre_tokenizer": {"type": "UnicodeScripts"}})", R"(pre_tokenizer.type is "UnicodeScripts")"},
        {R"({"post_processor": {"type": "Other"}})", R"(post_processor.type is "Other")"},
        {R"({"post_processor": {"type": "TemplateProcessing", "single": []}})", "exactly once"},
        {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "__"}})", "expected one character"},
        {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "_", "add_prefix_space": true,
            "prepend_scheme": "last"}})",
         R"(prepend_scheme is "last")"},
        {R"({"decoder": {"type": "CTC"}})", R"(decoder.type is "CTC")"},
        {decodersPatch(R"({"type": "ByteFallback"}, {"type": "ByteLevel"})"), "only one step may decode bytes"},
        {decodersPatch(R"({"type": "Fuse"}, {"type": "ByteFallback"})"), "only one Strip may follow"},
        {decodersPatch(R"({"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 2, "stop": 0})"), "start is 2"},
        {decodersPatch(R"({"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 0, "stop": 1})"), "stop is 1"},
        {R"({"added_tokens": [{"id": 9000, "content": "<pad>"}]})", "added_tokens[0].id is 9000"},
        {splitPatch("(a"), "missing closing parenthesis"},
        {splitPatch(R"(\w+)"), R"('\w')"},
        {splitPatch(R"(\p{N}{1,3}+)"), "'}+'"},
        {splitPatch("[a-z&&b]"), "'&&'"},
        {splitPatch("[^a[bc]]"), "'[['"},
    }));
    const TemporaryFolder folder;
    writeFile(folder / "tokenizer.json",
              patchJson(readFile(sourcePath("Tests/Data/Tokenizers/plain/tokenizer.json")), patch));
    CHECK_THROWS_WITH(Tokenizer{folder.path()}, says("tokenizer.json: ") && says(message));
}

}  // namespace
}  // namespace keel::test
