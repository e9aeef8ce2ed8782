#include <algorithm>
#include <array>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "Formats/Editing.h"
#include "Formats/Places.h"
#include "Formats/Support/Utf8.h"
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
    const std::vector<PlacedToken> placed = tokenizer.encodeWithOffsets(text);
    CHECK(std::ranges::equal(placed, ids, {}, &PlacedToken::id));
    CHECK(placesOf(placed) == expected.at("places").get<std::vector<std::int64_t>>());
    CHECK(tokenizer.encode(text, {.addSpecialTokens = false, .matchSpecialTokens = false}) ==
          expected.value("plainIds", ids));
    if (expected.contains("lowercaseIds")) {
        CHECK(tokenizer.encode(text, {.lowercase = true}) == expected.at("lowercaseIds").get<Ids>());
    }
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

void checkPair(const Tokenizer& tokenizer, const json& expected) {
    CAPTURE(expected.dump());
    EncodeOptions options{.addSpecialTokens = expected.at("special").get<bool>()};
    if (!expected.at("limit").is_null()) options.truncateTo = expected.at("limit").get<std::size_t>();
    const auto first = expected.at("first").get<std::string>();
    const Encoding pair = tokenizer.encodePair(first, expected.at("second").get<std::string>(), options);
    CHECK(pair.ids == expected.at("pairIds").get<Ids>());
    CHECK(pair.segments == expected.at("segments").get<Ids>());
    CHECK(tokenizer.encode(first, options) == expected.at("firstIds").get<Ids>());
}

void check(const Tokenizer& tokenizer, const json& expected) {
    if (expected.contains("size")) CHECK(tokenizer.size() == expected.at("size").get<std::int64_t>());
    if (expected.contains("text")) checkText(tokenizer, expected);
    if (expected.contains("unit")) checkLongRun(tokenizer, expected);
    if (expected.contains("first")) checkPair(tokenizer, expected);
    if (expected.contains("sequence")) {
        CHECK(stream(tokenizer, expected.at("sequence").get<Ids>()) == expected.at("decoded").get<std::string>());
    }
}

void checkAll(const Tokenizer& tokenizer, const json& cases) {
    for (const json& expected : cases) check(tokenizer, expected);
}

TEST_CASE("Each kind of tokenizer agrees with the tokenizers library", "[formats][tokenizer]") {
    const std::string name =
        GENERATE("gpt2", "smollm2", "llama3", "qwen2", "llama2", "mistral", "gemma3", "bert", "xlmr");
    CAPTURE(name);
    checkAll(Tokenizer{dataPath(name)}, readData(name + "/expected.json"));
}

TEST_CASE("Each tokenizer option agrees with the tokenizers library", "[formats][tokenizer]") {
    const std::string name = GENERATE("plain", "bert", "mistral", "xlmr");
    for (const json& variant : readData(name + "/variants.json")) {
        INFO(variant.at("name").get<std::string>());
        check(patched(name, variant.at("patch").dump()), variant);
    }
}

TEST_CASE("Truncation agrees with the tokenizers library", "[formats][tokenizer]") {
    checkAll(Tokenizer{dataPath("bert")}, readData("bert/truncation.json"));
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

TEST_CASE("GPT-2's tokenizer agrees with AutoTokenizer", "[formats][tokenizer][real]") {
    checkPublished("openai-community/gpt2", "Published/gpt2.json");
}

TEST_CASE("SmolLM2's tokenizer agrees with AutoTokenizer", "[formats][tokenizer][real]") {
    checkPublished("HuggingFaceTB/SmolLM2-135M-Instruct", "Published/smollm2.json");
}

TEST_CASE("MiniLM's tokenizer agrees with AutoTokenizer", "[formats][tokenizer][real]") {
    checkPublished("sentence-transformers/all-MiniLM-L6-v2", "Published/minilm.json");
}

TEST_CASE("Multilingual MiniLM's tokenizer agrees with AutoTokenizer", "[formats][tokenizer][real]") {
    checkPublished("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "Published/multilingual-minilm.json");
}

TEST_CASE("Offsets follow the options", "[formats][tokenizer]") {
    const Tokenizer tokenizer{dataPath("xlmr")};
    const std::vector<PlacedToken> whole = tokenizer.encodeWithOffsets("été <s> keel");
    CHECK(tokenizer.encodeWithOffsets("ÉTÉ <s> KEEL", {.lowercase = true}) == whole);
    CHECK(tokenizer.encodeWithOffsets("été <s> keel", {.truncateTo = 4}) ==
          std::vector{whole[0], whole[1], whole[2], whole.back()});
    CHECK(tokenizer.encodeWithOffsets("été <s> keel", {.addSpecialTokens = false, .truncateTo = 2}) ==
          std::vector{whole[1], whole[2]});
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

/// Characters of every UTF-8 length, among spaces, controls, marks and the text of added tokens.
std::string randomText(std::mt19937& random) {
    constexpr std::array parts{" ", "  ", "\n", "\r\n", "\t", "the", "'s", "123", "<s>", "<|endoftext|>", "<0x41>"};
    constexpr std::array<char32_t, 4> limits{0x80, 0x800, 0x10000, 0x110000};
    std::string text;
    for (auto count = random() % 24; count > 0; --count) {
        const char32_t limit = limits[random() % limits.size()];
        const auto code = static_cast<char32_t>(random() % limit);
        // SentencePiece writes a space as U+2581, so that character cannot come back.
        if (random() % 3 == 0 || (code >= 0xD800 && code <= 0xDFFF) || code == 0x2581) {
            text += parts[random() % parts.size()];
        } else {
            formats::appendUtf8(text, code);
        }
    }
    return text;
}

TEST_CASE("Decoding inverts encoding, whole and streamed", "[formats][tokenizer]") {
    // The others drop or change characters by design: BERT's, SmolLM2's, and Qwen's through NFC.
    const auto [name, patch] = GENERATE(table<std::string, std::string>({{"gpt2", "{}"},
                                                                         {"llama3", "{}"},
                                                                         {"qwen2", R"({"normalizer": null})"},
                                                                         {"llama2", "{}"},
                                                                         {"mistral", "{}"},
                                                                         {"gemma3", "{}"}}));
    const Tokenizer tokenizer = patched(name, patch);
    std::mt19937 random{1};
    for (int round = 0; round < 300; ++round) {
        // Mistral's takes a leading space for the one that it adds, and Llama 2's adds one after each special token.
        const std::string text = (name == "mistral" ? "." : "") + randomText(random);
        CAPTURE(name, text);
        const Ids ids = tokenizer.encode(text, {.addSpecialTokens = false, .matchSpecialTokens = name != "llama2"});
        REQUIRE(tokenizer.decode(ids, {.skipSpecialTokens = false}) == text);
        REQUIRE(stream(tokenizer, ids, {.skipSpecialTokens = false}) == text);
    }
}

TEST_CASE("Offsets are whole characters of any text, in order", "[formats][tokenizer]") {
    const Tokenizer tokenizer{dataPath(GENERATE("gpt2", "smollm2", "qwen2", "llama2", "gemma3", "bert", "xlmr"))};
    std::mt19937 random{2};
    for (int round = 0; round < 200; ++round) {
        const std::string text = randomText(random);
        CAPTURE(text);
        const std::vector<PlacedToken> tokens = tokenizer.encodeWithOffsets(text, {.addSpecialTokens = false});
        REQUIRE(std::ranges::equal(tokens, tokenizer.encode(text, {.addSpecialTokens = false}), {}, &PlacedToken::id));
        REQUIRE(std::ranges::is_sorted(tokens, {}, &PlacedToken::word));
        for (const auto& [id, range, word] : tokens) {
            REQUIRE((word && range.begin <= range.end && range.end <= text.size()));
            REQUIRE((formats::startsCharacter(text[range.begin]) && formats::startsCharacter(text[range.end])));
        }
    }
}

TEST_CASE("A text that has its own beginning token need not get a second", "[formats][tokenizer]") {
    const Tokenizer tokenizer{dataPath("llama3")};
    const std::string templated = "<|begin_of_text|>The keel";
    Ids ids = tokenizer.encode("The keel");
    CHECK(tokenizer.encode(templated, {.addSpecialTokens = false}) == ids);
    ids.insert(ids.begin(), tokenizer.encode("").at(0));
    CHECK(tokenizer.encode(templated) == ids);  // As in the library.
}

TEST_CASE("Encoding a long run takes near-linear time", "[formats][tokenizer]") {
    const Tokenizer tokenizer{dataPath(GENERATE("smollm2", "qwen2", "mistral", "bert", "xlmr"))};
    const std::string unit = GENERATE("\n", " ", "a", "7", "<|im_end|>", "\u0301\u0323");
    const auto ticksFor = [&](int count) {
        const std::string text = repeat(unit, count);
        std::vector<std::clock_t> ticks(3);
        for (std::clock_t& elapsed : ticks) {
            const std::clock_t start = std::clock();
            tokenizer.encode(text);
            tokenizer.encodeWithOffsets(text);
            elapsed = std::clock() - start;
        }
        return std::ranges::min(ticks);
    };
    // Fifty times the text would take 2,500 times as long at quadratic cost. The constant allows for a coarse clock.
    CAPTURE(unit);
    CHECK(ticksFor(100'000) < 400 * ticksFor(2'000) + CLOCKS_PER_SEC / 10);
}

TEST_CASE("A pattern that outgrows the compiled matcher's stack still matches", "[formats][tokenizer]") {
    const Tokenizer tokenizer = patched(
        "plain", R"({"pre_tokenizer": {"type": "Split", "behavior": "Removed", "pattern": {"Regex": "(?:a|ab)+c"}}})");
    CHECK(tokenizer.encode(repeat("ab", 50'000) + "cd") == tokenizer.encode("d"));
}

TEST_CASE("Ids that continue a text keep the space before them", "[formats][tokenizer]") {
    const Tokenizer tokenizer{dataPath(GENERATE("llama2", "mistral", "gpt2", "bert"))};
    const Ids whole = tokenizer.encode("the end", {.addSpecialTokens = false});
    const Ids rest(whole.begin() + std::ssize(tokenizer.encode("the", {.addSpecialTokens = false})), whole.end());
    CHECK(tokenizer.decode(rest, {.continues = true}) == " end");

    StreamingDecoder decoder{tokenizer, {.continues = true}};
    decoder.finish();
    CHECK(decoder.push(rest.at(0)).starts_with(' '));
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

TEST_CASE("Streaming holds back a run of byte tokens, and starts afresh after finishing", "[formats][tokenizer]") {
    const Tokenizer tokenizer{dataPath("mistral")};
    const Ids ids = tokenizer.encode("a\U0001F9FFa", {.addSpecialTokens = false});
    StreamingDecoder decoder{tokenizer};
    for (int round = 0; round < 2; ++round) {
        std::vector<std::string> chunks;
        for (const std::int32_t id : ids) chunks.push_back(decoder.push(id));
        std::erase(chunks, "");
        CHECK(chunks == std::vector<std::string>{"a", "\U0001F9FFa"});
        CHECK(decoder.finish().empty());
    }
}

TEST_CASE("A special token is skipped even if normalizing changes it", "[formats][tokenizer]") {
    const Tokenizer tokenizer =
        patched("llama2", R"({"added_tokens": [{"id": 1, "content": "<s>", "special": true, "normalized": true}]})");
    CHECK(tokenizer.decode(tokenizer.encode("the keel")) == "the keel");
}

TEST_CASE("An id outside the tokenizer decodes to nothing", "[formats][tokenizer]") {
    const Tokenizer tokenizer{dataPath("gpt2/tokenizer.json")};
    Ids ids = tokenizer.encode("\U0001F9FF");
    REQUIRE(ids.size() > 1);
    ids.insert(ids.begin() + 1, {-1, static_cast<std::int32_t>(tokenizer.size()), INT32_MAX});
    CHECK(tokenizer.decode(ids) == "\U0001F9FF");
    CHECK(stream(tokenizer, ids) == "\U0001F9FF");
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

}  // namespace
}  // namespace keel::test
