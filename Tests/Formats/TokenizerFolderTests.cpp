// A folder's tokenizer. The expected values are AutoTokenizer's, from Scripts/Fixtures/make_tokenizer_folders.py.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Editing.h"
#include "Formats/Places.h"
#include "Formats/TextSettings.h"
#include "Support/Files.h"

import Keel.Formats;

namespace keel::test {
namespace {

using Ids = std::vector<std::int32_t>;
using nlohmann::json;

std::string readData(const std::string& name) {
    return readFile(sourcePath("Tests/Data/Tokenizers") / name);
}

std::string sampleText() {
    const std::string line = readData("Folders/text.txt");
    return line.substr(0, line.size() - 1);
}

json expectedOf(std::string_view name) {
    for (const json& expected : json::parse(readData("Folders/expected.json"))) {
        if (expected.at("name").get<std::string>() == name) return expected;
    }
    return {};
}

struct Folder : TemporaryFolder {
    explicit Folder(const json& expected) {
        for (const auto& [name, source] : expected.at("copied").items()) writeFile(*this / name, readData(source));
        for (const auto& [name, text] : expected.at("written").items())
            writeFile(*this / name, text.get<std::string>());
        if (const int fillers = expected.at("fillers"); fillers > 0) {
            json numbers;
            for (int id = fillers; id < 2 * fillers; ++id) numbers["<" + std::to_string(id) + ">"] = id;
            writeFile(*this / "added_tokens.json", numbers.dump());
        }
    }
};

void check(const Folder& folder, const json& expected) {
    const Tokenizer tokenizer{folder.path()};
    const auto ids = expected.at("ids").get<Ids>();
    CHECK(tokenizer.size() == expected.at("size").get<std::int64_t>());
    CHECK(tokenizer.encode(sampleText()) == ids);
    CHECK(placesOf(tokenizer.encodeWithOffsets(sampleText())) ==
          expected.at("places").get<std::vector<std::int64_t>>());
    CHECK(tokenizer.decode(ids) == expected.at("decoded").get<std::string>());
    const Encoding pair = tokenizer.encodePair(" a", "b");
    CHECK(pair.ids == expected.at("pairIds").get<Ids>());
    CHECK(pair.segments == expected.at("segments").get<Ids>());
}

TEST_CASE("A folder's tokenizer agrees with AutoTokenizer", "[formats][tokenizer]") {
    for (const json& expected : json::parse(readData("Folders/expected.json"))) {
        INFO(expected.at("name").get<std::string>());
        check(Folder{expected}, expected);
    }
}

TEST_CASE("Qwen3.5 keeps a mark in its word, and Qwen2 does not", "[formats][tokenizer]") {
    const auto lastWordIn = [](std::string_view name) {
        return Tokenizer{Folder{expectedOf(name)}.path()}.encodeWithOffsets("कि").back().word.value();
    };
    CHECK(lastWordIn("Qwen3.5 forces its class") == 0);
    CHECK(lastWordIn("Qwen2 forces its class") == 1);
}

TEST_CASE("Vocabulary files mean the same as Windows saves them", "[formats][tokenizer]") {
    const json expected = expectedOf(GENERATE("merges.txt of GPT-2", "merges.txt of Qwen2", "vocab.txt"));
    const Folder folder{expected};
    for (const auto& [name, source] : expected.at("copied").items()) {
        const std::string blankLine = name == "merges.txt" ? "\n" : "";
        writeFile(folder / name, withWindowsLineEnds("\uFEFF" + readData(source) + blankLine));
    }
    check(folder, expected);
}

TEST_CASE("A vocab.txt with nothing beside it is BERT's", "[formats][tokenizer]") {
    const json expected = expectedOf("vocab.txt");
    const Folder folder{expected};
    std::filesystem::remove(folder / "config.json");
    check(folder, expected);
}

TEST_CASE("A lone tokenizer.json is read without the files beside it", "[formats][tokenizer]") {
    const Folder folder{expectedOf("GPT-2 with a prefix")};
    CHECK(Tokenizer{folder / "tokenizer.json"}.encode("keel") ==
          Tokenizer{sourcePath("Tests/Data/Tokenizers/smollm2")}.encode("keel"));
    CHECK(Tokenizer{folder.path()}.encode("keel") == Tokenizer{folder / "tokenizer.json"}.encode(" keel"));
}

TEST_CASE("The pattern in tekken.json replaces that of tokenizer.json", "[formats][tokenizer]") {
    const Folder folder{expectedOf("the fix is for large vocabularies")};
    writeFile(folder / "tekken.json", R"({"config": {"pattern": "."}, "vocab": []})");
    CHECK(Tokenizer{folder.path()}.encode("The keel", {.addSpecialTokens = false}).size() == 8);
}

TEST_CASE("The class and tokenizer.json set the defaults for an encoder", "[formats][tokenizer]") {
    const Folder folder{expectedOf("BERT, cased")};
    CHECK(formats::TextSettings::read(folder.path()).sendsSegments);
    CHECK_FALSE(formats::TextSettings::read(folder.path()).truncatesStart);
    writeFile(folder / "tokenizer_config.json", R"({"tokenizer_class": "DistilBertTokenizer"})");
    writeFile(folder / "tokenizer.json", R"({"truncation": {"direction": "Left"}})");
    CHECK_FALSE(formats::TextSettings::read(folder.path()).sendsSegments);
    CHECK(formats::TextSettings::read(folder.path()).truncatesStart);
}

TEST_CASE("Settings that Keel cannot follow are refused by name", "[formats][tokenizer]") {
    const auto [name, config, message] = GENERATE(table<std::string, std::string, std::string>({
        {"vocab.txt", R"({"tokenizer_class": "BertJapaneseTokenizer"})", R"(class is "BertJapaneseTokenizer")"},
        {"Llama", R"({"tokenizer_class": "Mine", "auto_map": ["mine.Mine", null]})", R"(tokenizer_class is "Mine")"},
        {"Llama", R"({"tokenizer_class": "BertTokenizer"})", "model is BPE, which BertTokenizer cannot use"},
        {"Unigram with no class", R"({"tokenizer_class": "LlamaTokenizer"})",
         "is Unigram, which LlamaTokenizer cannot"},
        {"pieces of T5", R"({"extra_ids": 1000000})", "extra_ids is 1000000"},
        {"Llama", R"({"fast_tokenizer_files": ["tokenizer.4.0.json"]})", "fast_tokenizer_files is"},
        {"Llama", R"({"eos_token": 2})", "eos_token is 2; expected a string"},
        {"Llama", R"({"added_tokens_decoder": {"x": {"content": "b"}}})", "a key that is not an id"},
        {"Llama",
         R"({"clean_up_tokenization_spaces": true,
             "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": true})",
         "corrupt_output is true"},
        {"vocab.txt", R"({"unk_token": null})", "unk_token is null; expected a token"},
        {"vocab.txt", R"({"unk_token": "<unk>"})", R"(vocab.txt: model.unk_token is "<unk>")"},
        {"merges.txt of GPT-2", R"({"tokenizer_class": "LlamaTokenizer"})", "LlamaTokenizer does not read vocab.json"},
    }));
    const Folder folder{expectedOf(name)};
    writeFile(folder / "tokenizer_config.json", config);
    CHECK_THROWS_WITH(Tokenizer{folder.path()}, says(message));
}

TEST_CASE("A folder that lacks a tokenizer's files says so", "[formats][tokenizer]") {
    const Folder folder{expectedOf("merges.txt of GPT-2")};
    writeFile(folder / "merges.txt", "#version: 0.2\nno such\n");
    CHECK_THROWS_WITH(Tokenizer{folder.path()}, says("merges.txt: merges[1] needs the token"));
    std::filesystem::remove(folder / "merges.txt");
    CHECK_THROWS_WITH(Tokenizer{folder.path()}, says("merges.txt: no such file"));
    std::filesystem::remove(folder / "vocab.json");
    CHECK_THROWS_WITH(Tokenizer{folder.path()}, says("has no tokenizer.json or vocab.json"));
    writeFile(folder / "tekken.json", "{}");
    CHECK_THROWS_WITH(Tokenizer{folder.path()}, says("does not read the vocabulary in tekken.json"));
}

TEST_CASE("A tokenizer.model that Keel cannot read is named for what it is", "[formats][tokenizer]") {
    const std::string whole = readData("Folders/llama.model");
    // A message that follows another is merged into it, so these change one field or add one piece.
    const auto [bytes, message] = GENERATE_COPY(table<std::string, std::string>({
        {"", "is empty"},
        {"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"},
        {"IQ== 0\nIg== 1\n", "is a tiktoken file"},
        {whole.substr(0, whole.size() / 2), "cut off"},
        {whole + "\x12\x02\x18\x03", "is a word or character model"},
        {whole + "\x1A\x06\x0A\x01N\x12\x01M", "is not a table of replacements"},
        {whole + "\x0A\x03\x0A\x01\xFF", "which is not text"},
        {whole + "\x0A\x08\x0A\x01Z\x15\xFF\xFF\xFF\x7F", "has no score for the piece 'Z'"},
        {whole + "\x0A\x84\x10\x0A\x81\x10" + std::string(2049, 'z'), "the limit is 2048"},
    }));
    const TemporaryFolder folder;
    writeFile(folder / "tokenizer.model", bytes);
    CHECK_THROWS_WITH(Tokenizer{folder.path()}, says("tokenizer.model: ") && says(message));
}

}  // namespace
}  // namespace keel::test
