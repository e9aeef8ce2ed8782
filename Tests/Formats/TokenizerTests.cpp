#include <algorithm>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "Formats/Editing.h"
#include "Support/Files.h"

import Keel.Formats;

// The expected values are the tokenizers library's, from Scripts/Fixtures/make_tokenizers.py.
namespace keel::test {
namespace {

using Ids = std::vector<std::int32_t>;
using nlohmann::json;

std::filesystem::path dataPath(const std::string& name) {
    return sourcePath("Tests/Data/Tokenizers") / name;
}

json readData(const std::string& name) {
    return json::parse(readFile(dataPath(name)));
}

Tokenizer tokenizerOf(std::string_view file) {
    const TemporaryFolder folder;
    writeFile(folder / "tokenizer.json", file);
    return Tokenizer{folder.path()};
}

Tokenizer patched(const std::string& name, std::string_view patch) {
    return tokenizerOf(patchJson(readFile(dataPath(name) / "tokenizer.json"), patch));
}

std::string splitPatch(const std::string& pattern) {
    return R"({"pre_tokenizer": {"type": "Split", "behavior": "Removed", "pattern": {"Regex": )" +
           json(pattern).dump() + "}}}";
}

std::string repeat(std::string_view unit, int count) {
    std::string text;
    for (int i = 0; i < count; ++i) text += unit;
    return text;
}

/// Also checks that each chunk is valid UTF-8, which encode() insists on.
std::string stream(const Tokenizer& tokenizer, const Ids& ids, DecodeOptions options = {}) {
    StreamingDecoder decoder{tokenizer, options};
    std::string text;
    for (const std::int32_t id : ids) {
        const std::string chunk = decoder.push(id);
        tokenizer.encode(chunk);
        text += chunk;
    }
    return text + decoder.finish();
}

void checkText(const Tokenizer& tokenizer, const json& expected) {
    const auto text = expected.at("text").get<std::string>();
    const auto ids = expected.at("ids").get<Ids>();
    const std::string decoded = expected.value("decoded", text);
    const std::string withSpecial = expected.value("decodedWithSpecial", decoded);
    CAPTURE(text);
    CHECK(tokenizer.encode(text) == ids);
    CHECK(tokenizer.encode(text, {.addSpecialTokens = false, .matchSpecialTokens = false}) ==
          expected.value("plainIds", ids));
    CHECK(tokenizer.decode(ids) == decoded);
    CHECK(tokenizer.decode(ids, {.skipSpecialTokens = false}) == withSpecial);
    CHECK(stream(tokenizer, ids) == decoded);
    CHECK(stream(tokenizer, ids, {.skipSpecialTokens = false}) == withSpecial);
}

void checkLongRun(const Tokenizer& tokenizer, const json& expected) {
    const auto unit = expected.at("unit").get<std::string>();
    CAPTURE(unit);
    const Ids ids = tokenizer.encode(repeat(unit, 100'000) + ".");
    std::uint64_t checksum = 0;
    for (std::size_t i = 0; i < ids.size(); ++i) checksum += (i + 1) * ids[i];
    CHECK(ids.size() == expected.at("count").get<std::size_t>());
    CHECK(checksum == expected.at("checksum").get<std::uint64_t>());
}

void checkAll(const Tokenizer& tokenizer, const json& cases) {
    CHECK(tokenizer.size() == cases.at(0).at("size").get<std::int64_t>());
    for (const json& expected : cases) {
        if (expected.contains("text")) checkText(tokenizer, expected);
        if (expected.contains("unit")) checkLongRun(tokenizer, expected);
    }
}

TEST_CASE("Each kind of tokenizer agrees with the tokenizers library", "[formats][tokenizer]") {
    const std::string name = GENERATE("gpt2", "smollm2", "llama3", "qwen2");
    CAPTURE(name);
    checkAll(Tokenizer{dataPath(name)}, readData(name + "/expected.json"));
}

TEST_CASE("Each tokenizer option agrees with the tokenizers library", "[formats][tokenizer]") {
    for (const json& variant : readData("plain/variants.json")) {
        INFO(variant.at("name").get<std::string>());
        checkText(patched("plain", variant.at("patch").dump()), variant);
    }
}

void checkPublished(const std::string& model, const std::string& expected) {
    std::filesystem::path folder;
    try {
        folder = findModelFolder(model);
    } catch (const std::runtime_error& error) {
        SKIP(error.what());
    }
    checkAll(Tokenizer{folder}, readData(expected));
}

TEST_CASE("GPT-2's tokenizer agrees with the tokenizers library", "[formats][tokenizer][real]") {
    checkPublished("openai-community/gpt2", "Published/gpt2.json");
}

TEST_CASE("SmolLM2's tokenizer agrees with the tokenizers library", "[formats][tokenizer][real]") {
    checkPublished("HuggingFaceTB/SmolLM2-135M-Instruct", "Published/smollm2.json");
}

TEST_CASE("Merges mean the same in both forms, and ignore_merges skips them", "[formats][tokenizer]") {
    const std::string merges = GENERATE(R"(["# #", "b c", "a b"])", R"([["#", "#"], ["b", "c"], ["a", "b"]])");
    const std::string file = R"({"decoder": {"type": "ByteLevel"}, "model": {"merges": )" + merges +
                             R"(, "vocab": {"a": 0, "b": 1, "c": 2, "ab": 3, "bc": 4, "abc": 5, "#": 6, "##": 7}}})";
    CHECK(tokenizerOf(file).encode("abc") == Ids{0, 4});
    CHECK(tokenizerOf(file).encode("###") == Ids{7, 6});
    CHECK(tokenizerOf(patchJson(file, R"({"model": {"ignore_merges": true}})")).encode("abc") == Ids{5});

    const char* const spaced = R"({"model": {"merges": [["a", " "]], "vocab": {" ": 8, "a ": 9}}})";
    CHECK(tokenizerOf(patchJson(file, spaced)).encode("a b") == Ids{9, 1});
}

TEST_CASE("Encoding a long run takes near-linear time", "[formats][tokenizer]") {
    const Tokenizer tokenizer{dataPath(GENERATE("smollm2", "qwen2"))};
    const std::string unit = GENERATE("\n", " ", "a", "7", "<|im_end|>");
    const auto ticksFor = [&](int count) {
        const std::string text = repeat(unit, count);
        std::vector<std::clock_t> ticks(3);
        for (std::clock_t& elapsed : ticks) {
            const std::clock_t start = std::clock();
            tokenizer.encode(text);
            elapsed = std::clock() - start;
        }
        return std::ranges::min(ticks);
    };
    // Fifty times the text would take 2,500 times as long at quadratic cost. The constant allows for a coarse clock.
    CAPTURE(unit);
    CHECK(ticksFor(100'000) < 400 * ticksFor(2'000) + CLOCKS_PER_SEC / 10);
}

TEST_CASE("A pattern that outgrows the compiled matcher's stack still matches", "[formats][tokenizer]") {
    const Tokenizer tokenizer = patched("plain", splitPatch("(?:a|ab)+c"));
    CHECK(tokenizer.encode(repeat("ab", 50'000) + "cd") == tokenizer.encode("d"));
}

TEST_CASE("Streaming holds back only an unfinished character", "[formats][tokenizer]") {
    // A token for each run of the bytes F0 9F 9A A2, which are a ship.
    const Tokenizer tokenizer = tokenizerOf(R"({"decoder": {"type": "ByteLevel"}, "model": {"merges": [], "vocab": {
        "ð": 0, "Łļ¢": 1, "ðŁ": 2, "ļ¢": 3, "ðŁļ": 4, "¢": 5, "a": 6, "aðŁ": 7, "ï¿½": 8}}})");
    StreamingDecoder decoder{tokenizer};
    for (const std::int32_t start : {0, 2, 4}) {
        CHECK(decoder.push(start).empty());
        CHECK(decoder.push(start + 1) == "🚢");
    }
    CHECK(decoder.push(8) == "\uFFFD");
    CHECK(decoder.push(7) == "a");
    CHECK(decoder.push(6) == "\uFFFDa");
    CHECK(decoder.push(3) == "\uFFFD\uFFFD");
    CHECK(decoder.push(4).empty());
    CHECK(decoder.finish() == "\uFFFD");
    CHECK(decoder.finish().empty());

    for (std::int32_t digits = 0; digits < 1000; ++digits) {
        const Ids ids{digits / 100, digits / 10 % 10, digits % 10};
        REQUIRE(stream(tokenizer, ids) == tokenizer.decode(ids));
    }
}

TEST_CASE("An id outside the tokenizer decodes to nothing", "[formats][tokenizer]") {
    const Tokenizer tokenizer{dataPath("gpt2/tokenizer.json")};
    Ids ids = tokenizer.encode("\U0001F9FF");
    REQUIRE(ids.size() > 1);
    ids.insert(ids.begin() + 1, {-1, static_cast<std::int32_t>(tokenizer.size()), INT32_MAX});
    CHECK(tokenizer.decode(ids) == "\U0001F9FF");
    CHECK(stream(tokenizer, ids) == "\U0001F9FF");
}

TEST_CASE("Encoding refuses invalid UTF-8", "[formats][tokenizer]") {
    const Tokenizer tokenizer{dataPath("gpt2")};
    CHECK_THROWS_AS(tokenizer.encode("\xE6\xAD"), std::invalid_argument);
    CHECK_THROWS_WITH(tokenizer.encode("ab \xE6\xAD"), says("not valid UTF-8 at byte 3"));
}

TEST_CASE("The file's truncation and padding are not applied", "[formats][tokenizer]") {
    const char* const patch = R"({"truncation": {"max_length": 2}, "padding": {"strategy": {"Fixed": 99}}})";
    CHECK(patched("gpt2", patch).encode("one two three") == Tokenizer{dataPath("gpt2")}.encode("one two three"));
}

TEST_CASE("Threads can share a tokenizer", "[formats][tokenizer]") {
    const Tokenizer tokenizer{dataPath("qwen2")};
    const json cases = readData("qwen2/expected.json");
    std::atomic<int> wrong = 0;
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
        thread = std::jthread{[&] {
            for (int round = 0; round < 50; ++round) {
                for (const json& each : cases) {
                    wrong += tokenizer.encode(each.value("text", "")) != each.value("ids", Ids{});
                }
            }
        }};
    }
    threads.clear();
    CHECK(wrong == 0);
}

TEST_CASE("Unknown components and damaged tables are refused by name", "[formats][tokenizer]") {
    const auto [patch, message] = GENERATE(table<std::string, std::string>({
        {R"({"model": {"type": "WordPiece"}})", R"(model.type is "WordPiece")"},
        {R"({"model": null})", "model.type is missing"},
        {R"({"model": {"byte_fallback": true}})", "model.byte_fallback is true"},
        {R"({"model": {"dropout": 0.1}})", "model.dropout"},
        {R"({"model": {"end_of_word_suffix": "</w>"}})", "model.end_of_word_suffix"},
        {R"({"model": {"unk_token": "<unk>"}})", "model.unk_token"},
        {R"({"model": {"merges": ["a b c"]}})", R"(model.merges[0] is "a b c"; expected two tokens)"},
        {R"({"model": {"merges": [["d", "d"]]}})", "model.merges[0] needs the token 'dd'"},
        {R"({"model": {"vocab": {"zz": 2000000000}}})", "model.vocab.zz is 2000000000"},
        {R"({"model": {"vocab": {"\u9999": 0}}})", "an id that no other token has"},
        {R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}})",
         R"(normalizer.normalizers[0].type is "NFKC")"},
        {R"({"pre_tokenizer": {"type": "Metaspace"}})", R"(pre_tokenizer.type is "Metaspace")"},
        {R"({"post_processor": {"type": "BertProcessing"}})", R"(post_processor.type is "BertProcessing")"},
        {R"({"post_processor": {"type": "TemplateProcessing", "single": []}})", "exactly once"},
        {R"({"decoder": {"type": "WordPiece"}})", R"(decoder.type is "WordPiece")"},
        {R"({"decoder": null})", "decoder.type is missing"},
        {R"({"added_tokens": [{"id": 9000, "content": "<pad>"}]})", "added_tokens[0].id is 9000"},
        {splitPatch("(a"), "missing closing parenthesis"},
        {splitPatch(R"(\w+)"), R"('\w')"},
        {splitPatch(R"(\p{N}{1,3}+)"), "'}+'"},
        {splitPatch("[a-z&&b]"), "'&&'"},
        {splitPatch("[^a[bc]]"), "'[['"},
    }));
    CHECK_THROWS_WITH(patched("plain", patch), says("tokenizer.json: ") && says(message));
}

TEST_CASE("A folder without a tokenizer.json says what it has", "[formats][tokenizer]") {
    const TemporaryFolder folder;
    CHECK_THROWS_WITH(Tokenizer{folder.path()}, says("has no tokenizer.json"));
    writeFile(folder / "tokenizer.model", "");
    CHECK_THROWS_WITH(Tokenizer{folder.path()}, says("has tokenizer.model but no tokenizer.json"));
}

}  // namespace
}  // namespace keel::test
