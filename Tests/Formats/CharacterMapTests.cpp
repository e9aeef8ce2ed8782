// A table of replacements comes from a stranger's file. TokenizerTests.cpp compares a sound one with the library.

#include <simdutf.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <nlohmann/json.hpp>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Editing.h"
#include "Formats/Support/JsonFile.h"
#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/CharacterMap.h"
#include "Support/Files.h"

namespace keel::test {
namespace {

using namespace formats;

CharacterMap mapOf(std::string_view bytes) {
    std::string text(simdutf::base64_length_from_binary(bytes.size()), ' ');
    simdutf::binary_to_base64(bytes.data(), bytes.size(), text.data());
    return CharacterMap{parseJson('"' + text + '"', "table")};
}

/// Its one rule is for U+0001, whose node is the second unit. The third says where the replacement starts.
std::string tableWith(const std::string& replacements, std::uint32_t start = 0, std::uint32_t valuePlace = 2) {
    const std::vector<std::uint32_t> words{12, 0, (1 ^ valuePlace) << 10 | 0x101, 1U << 31 | start};
    std::string bytes(words.size() * sizeof words[0], '\0');
    std::memcpy(bytes.data(), words.data(), bytes.size());
    return bytes + replacements;
}

TEST_CASE("A table of replacements may be as small as one rule", "[formats][tokenizer]") {
    CHECK(mapOf(tableWith("né", 1))({"a\x01\x7F船"}).text == "aé\x7F船");
    CHECK(mapOf(tableWith(std::string(255, 'x')))({"\x01"}).text.size() == 255);
}

TEST_CASE("A damaged table of replacements is refused", "[formats][tokenizer]") {
    const auto [bytes, message] = GENERATE(table<std::string, std::string>({
        {"", "cut off"},
        {"\x04", "cut off"},
        {std::string(8, '\0'), "cut off"},
        {tableWith("").substr(0, 15), "cut off"},
        {"\xFC\xFF\xFF\xFF" + tableWith("a"), "cut off"},
        {tableWith("\xFF"), "not UTF-8"},
        {tableWith(std::string(256, 'x')), "limit of 255 bytes"},
        {tableWith("a", 1), "leads to no replacement"},
        {tableWith("é", 1), "leads to no replacement"},
        {tableWith("a", 0, 3), "leads to no replacement"},
    }));
    CHECK_THROWS_WITH(mapOf(bytes), says(message));
    CHECK_THROWS_WITH(CharacterMap{parseJson(R"("?")", "table")}, says("is not base64"));
}

TEST_CASE("A table with random damage is refused, or gives text with an origin for each byte", "[formats][tokenizer]") {
    const auto file = nlohmann::json::parse(readFile(sourcePath("Tests/Data/Tokenizers/xlmr/tokenizer.json")));
    const auto encoded = file.at("normalizer").at("precompiled_charsmap").get<std::string>();
    std::string sound(encoded.size(), '\0');
    sound.resize(simdutf::base64_to_binary(encoded.data(), encoded.size(), sound.data()).count);
    constexpr std::string_view text = "\x01\x07 a\r\n\uFB01½²𝕂 e\u0301\u0323 \u1112\u1161\u0958\u3000\x7F";
    const std::vector<Origin> origins = ownOrigins(text);

    std::mt19937 random{1};
    int accepted = 0;
    for (int round = 0; round < 2000; ++round) {
        std::string bytes = sound;
        for (auto count = 1 + random() % 8; count > 0; --count) bytes[random() % bytes.size()] ^= 1 << random() % 8;
        try {
            const TracedText normal = mapOf(bytes)({text, origins.data()});
            REQUIRE_FALSE(findInvalidUtf8(normal.text));
            REQUIRE(normal.origins.size() == normal.text.size());
            ++accepted;
        } catch (const std::runtime_error& error) {
            REQUIRE(std::string_view{error.what()}.starts_with("table: "));
        }
    }
    CHECK(accepted > 200);
    CHECK(accepted < 1900);
}

}  // namespace
}  // namespace keel::test
