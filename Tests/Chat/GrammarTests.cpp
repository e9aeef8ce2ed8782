// What masks allow and refuse. check_answers.py shows that they allow nothing invalid.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Chat;
import Keel.Formats;
import Keel.Models;

using namespace keel;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;

/// A model whose vocabulary is padded past its tokenizer's.
struct Model {
    Model(const char* folder, const char* stop) : tokenizer(sourcePath(folder)), stopId(tokenizer.find(stop).value()) {}

    Ids allowedAfter(const TokenMask& mask, std::span<const std::int32_t> ids) const {
        std::vector<std::uint32_t> bits(static_cast<std::size_t>((size + 31) / 32), ~0U);
        mask(ids, bits);
        Ids allowed;
        for (std::int32_t id = 0; id < size; ++id) {
            if (bits[static_cast<std::size_t>(id / 32)] >> id % 32 & 1) allowed.push_back(id);
        }
        return allowed;
    }

    bool accepts(const TokenMask& mask, std::string_view text) const {
        Ids ids = tokenizer.encode(text, {.addSpecialTokens = false});
        ids.push_back(stopId);
        for (std::size_t i = 0; i < ids.size(); ++i) {
            if (std::ranges::count(allowedAfter(mask, std::span(ids).first(i)), ids[i]) == 0) return false;
        }
        return true;
    }

    TokenMask schema(const std::string& text) const { return compiler.compile(OutputFormat::jsonSchema(text)); }
    TokenMask regex(const std::string& text) const { return compiler.compile(OutputFormat::regex(text)); }

    Tokenizer tokenizer;
    std::int32_t stopId;
    std::int64_t size = tokenizer.size() + 45;
    GrammarCompiler compiler{tokenizer, size, {&stopId, 1}};
};

const Model& model() {
    static const Model model("Tests/Data/Tokenizers/qwen2", "<|endoftext|>");
    return model;
}

std::string times(int count, std::string_view text) {
    std::string all;
    for (int i = 0; i < count; ++i) all += text;
    return all;
}

}  // namespace

TEST_CASE("A schema's mask allows the valid answers that a model would write", "[grammar]") {
    const auto check = [](const std::string& schema, const std::vector<std::string>& good,
                          const std::vector<std::string>& bad) {
        const TokenMask mask = model().schema(schema);
        const auto accepts = [&](const std::string& text) { return model().accepts(mask, text); };
        std::vector<std::string> accepted;
        std::ranges::copy_if(good, std::back_inserter(accepted), accepts);
        std::ranges::copy_if(bad, std::back_inserter(accepted), accepts);
        INFO(schema);
        CHECK(accepted == good);
    };
    check(R"({"type": "object"})", {"{}", R"({"a": [1, -0.5, 1e-7, null], "":{"é⛵😀":"\n\"\u00e9\ud83d\ude00"}})"},
          {"[]", "{ }", R"({"a":  1})", "{\"a\": \"\t\"}", R"({"a": "\ud83d"})", R"({"a": 01})", "{} ", "{"});
    check(R"({"properties": {"z": {}, "b": {}, "a": {}}, "required": ["b"]})",
          {R"({"b": 1})", R"({"z": 1, "b": 2})", R"({"b":2,"a":3})"}, {"{}", R"({"z": 1})", R"({"b": 1, "c": 2})"});
    check(R"({"type": "array", "minItems": 1, "maxItems": 200})", {"[1]", "[" + times(199, "1, ") + "1]"},
          {"[]", "[" + times(200, "1, ") + "1]"});
    check(R"({"minLength": 2, "maxLength": 300})", {R"("長崎")", '"' + times(150, "é ") + '"'},
          {R"("長")", '"' + times(301, "e") + '"'});
    check(R"({"minLength": 1})", {R"("\"a\"\n")"}, {R"("")"});
    check(R"({"pattern": "^https://"})", {R"("https://a b")"}, {R"("http://")"});
    check(R"({"pattern": "\\.txt$"})", {R"("notes.txt")"}, {R"("notes.txt.")"});
    check(R"({"format": "date"})", {R"("2024-02-29")", R"("2000-02-29")", R"("1999-12-31")"},
          {R"("2023-02-29")", R"("1900-02-29")", R"("2024-04-31")"});
    check(R"({"anyOf": [{"$ref": "#"}, {"type": "null"}]})", {"null"}, {"1"});
}

TEST_CASE("A range allows exactly its numbers", "[grammar]") {
    std::mt19937 random(5);
    for (int round = 0; round < 24; ++round) {
        // Counted in tenths.
        const int low = static_cast<int>(random() % 2400) - 1200;
        const int high = low + 100 + static_cast<int>(random() % 1200);
        const int step = std::vector{1, 10, 30, 50}[round % 4];
        const auto decimal = [](int tenths) {
            const int size = tenths < 0 ? -tenths : tenths;
            return (tenths < 0 ? "-" : "") + std::to_string(size / 10) +
                   (size % 10 ? "." + std::to_string(size % 10) : "");
        };
        const std::string schema = R"({"exclusiveMinimum": )" + decimal(low) + R"(, "maximum": )" + decimal(high) +
                                   (step > 1 ? R"(, "multipleOf": )" + decimal(step) : "") + "}";
        const TokenMask mask = model().schema(schema);
        for (int value = low - 30; value <= high + 30; ++value) {
            if (value % 10 != 0 && value > low + 10 && value < high - 10) continue;
            INFO(decimal(value) << " in " << schema);
            REQUIRE(model().accepts(mask, decimal(value)) == (value > low && value <= high && value % step == 0));
        }
    }
}

TEST_CASE("A mask depends only on the tokens so far", "[grammar]") {
    const TokenMask mask = model().regex("[ab]{2}c|bd");
    const auto idsOf = [](std::string_view letters) {
        Ids ids;
        for (const char letter : letters) ids.push_back(model().tokenizer.find({&letter, 1}).value());
        return ids;
    };
    const Ids first = model().allowedAfter(mask, {});
    CHECK(model().allowedAfter(mask, idsOf("ab")) == idsOf("c"));
    CHECK(model().allowedAfter(mask, idsOf("ab")) == idsOf("c"));

    TokenMask copy;
    copy = mask;
    CHECK(model().allowedAfter(copy, idsOf("bd")) == Ids{model().stopId});
    CHECK(model().allowedAfter(mask, idsOf("abc")) == Ids{model().stopId});
    CHECK_REFUSED(model().allowedAfter(mask, idsOf("ad")), std::invalid_argument, "at position 1");
    CHECK(model().allowedAfter(mask, {}) == first);

    std::vector<std::uint32_t> bits(static_cast<std::size_t>((model().size + 31) / 32));
    mask({}, bits);
    CHECK(std::ranges::count(bits, 0U) == std::ssize(bits));
    CHECK_FALSE(model().compiler.compile({}));
}

TEST_CASE("Special tokens and padding are never allowed, and a stop token only at the end", "[grammar]") {
    const Ids allowed = model().allowedAfter(model().regex(R"([\s\S]+)"), {});
    CHECK(std::ssize(allowed) > model().tokenizer.size() / 2);
    CHECK(allowed.back() < model().tokenizer.size());
    CHECK(std::ranges::none_of(allowed, [](std::int32_t id) { return model().tokenizer.isSpecial(id); }));

    const Model plainStop("Tests/Data/Tokenizers/qwen2", "a");
    const Ids letters = plainStop.allowedAfter(plainStop.regex("[ab]"), {});
    CHECK(letters == Ids{plainStop.tokenizer.find("b").value()});
    CHECK_REFUSED(GrammarCompiler(model().tokenizer, model().size, {}).compile(OutputFormat::jsonObject()),
                  std::invalid_argument, "needs a stop token");
}

TEST_CASE("A leading space counts, though SentencePiece would drop it", "[grammar]") {
    const Model llama("Tests/Data/Tokenizers/llama2", "</s>");
    const Ids allowed = llama.allowedAfter(llama.regex(" [a-z]+"), {});
    CHECK(allowed.size() > 2);
    for (const std::int32_t id : allowed) CHECK(llama.tokenizer.decode(Ids{id}, {.continues = true}).starts_with(' '));
    for (const std::int32_t id : llama.allowedAfter(llama.regex("[a-z]+"), {})) {
        CHECK_FALSE(llama.tokenizer.decode(Ids{id}, {.continues = true}).starts_with(' '));
    }
}

TEST_CASE("Threads share a compiler", "[grammar][overlap]") {
    const Model fresh("Tests/Data/Tokenizers/qwen2", "<|endoftext|>");
    std::vector<int> accepted(4);
    {
        std::vector<std::jthread> threads;
        for (int& count : accepted) {
            threads.emplace_back([&] {
                for (const std::string key : {"a", "b", "c"}) {
                    count +=
                        fresh.accepts(fresh.schema(R"({"required": [")" + key + "\"]}"), "{\"" + key + "\": \"x\"}");
                }
            });
        }
    }
    CHECK(accepted == std::vector{3, 3, 3, 3});
}

TEST_CASE("What a mask cannot ensure in a schema is refused by name", "[grammar]") {
    const auto [schema, words] = GENERATE(table<std::string, std::string>({
        {"{", "not valid JSON"},
        {"3", "object or a boolean"},
        {R"({"type": "text"})", "'type'"},
        {R"({"minLength": "3"})", "'minLength' has the wrong type"},
        {R"({"properties": {"a": {"items": {"not": {"type": "null"}}}}})", "at .a[]: 'not'"},
        {R"({"if": {}, "then": {}})", "'if'"},
        {R"({"contains": {}})", "'contains'"},
        {R"({"dependentRequired": {"a": ["b"]}})", "'dependentRequired'"},
        {R"({"uniqueItems": true})", "'uniqueItems'"},
        {R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})", "'oneOf'"},
        {R"({"allOf": [{"pattern": "a"}, {"pattern": "b"}]})", "'pattern'"},
        {R"({"allOf": [{"additionalProperties": false}, {"properties": {"a": {}}}]})", "'additionalProperties'"},
        {R"({"multipleOf": 0.1})", "'multipleOf'"},
        {R"({"multipleOf": 7})", "'multipleOf'"},
        {R"({"pattern": "^a+b+$", "maxLength": 5})", "maxLength"},
        {R"({"format": "colour"})", "'colour'"},
        {R"({"enum": ["a", "bb"], "minLength": 2})", "'minLength'"},
        {R"({"minProperties": 2})", "'minProperties'"},
        {R"({"$ref": "other.json"})", "'$ref'"},
        {R"({"$ref": "#", "minimum": 1})", "circle"},
        {"false", "no answer"},
        {R"({"minimum": 2, "maximum": 1})", "no answer"},
        {R"({"properties": {"a": {"$ref": "#"}}, "required": ["a"]})", "no answer"},
    }));
    INFO(schema);
    CHECK_REFUSED(model().schema(schema), std::invalid_argument, words);
}

TEST_CASE("What a mask cannot ensure in a regex is refused by name", "[grammar]") {
    const auto [regex, words] = GENERATE(table<std::string, std::string>({
        {"(?=a)a", "lookahead"},
        {"(?<!a)b", "lookbehind"},
        {R"((a)\1)", "backreference"},
        {R"(a\b)", "word boundary"},
        {R"(\p{L})", "Unicode property"},
        {"(?i)a", "flags"},
        {"a^b", "'^'"},
        {"(a", "never closed"},
        {"a)", "closes nothing"},
        {"[a", "unfinished"},
        {"[z-a]", "backwards"},
        {"a{3,1}", "damaged count"},
        {"a*+", "nothing to repeat"},
        {"\xFF", "UTF-8"},
        {R"(\ud800)", "no answer"},
    }));
    INFO(regex);
    CHECK_REFUSED(model().regex(regex), std::invalid_argument, words);
}

TEST_CASE("A format that would be slow to compile is refused", "[grammar][limits]") {
    const auto refuses = [](const OutputFormat& format, const char* words) {
        CHECK_REFUSED(model().compiler.compile(format), std::invalid_argument, words);
    };
    refuses(OutputFormat::regex(times(9000, "a")), "8192 bytes");
    refuses(OutputFormat::regex(times(4000, "(")), "32 deep");
    refuses(OutputFormat::regex("((a{999}){999}){999}"), "too large");
    refuses(OutputFormat::regex("((){999999999}){999999999}"), "too large");
    refuses(OutputFormat::regex(".{1,300}"), "256 letters");
    refuses(OutputFormat::regex("(.*a?){40}"), "too many ways");

    refuses(OutputFormat::jsonSchema(times(300'000, " ")), "262144 bytes");
    refuses(OutputFormat::jsonSchema(times(100'000, "[")), "64 deep");
    refuses(OutputFormat::jsonSchema("{" + times(2000, "\"a\": 1,")), "1024 members");
    refuses(OutputFormat::jsonSchema(R"({"const": ")" + times(200'000, "a") + "\"}"), "100000 states");
    refuses(OutputFormat::jsonSchema(R"({"anyOf": [)" + times(5000, R"({"pattern": "1{3000}"},)") + "{}]}"), "repeats");

    // Each definition uses the next twice.
    const auto doubling = [](int count, std::string_view keyword) {
        std::string schema = R"({"$ref": "#/d0")";
        for (int i = 0; i < count; ++i) {
            const std::string next = R"({"$ref": "#/d)" + std::to_string(i + 1) + "\"}";
            schema +=
                ", \"d" + std::to_string(i) + "\": {\"" + std::string(keyword) + "\": [" + next + "," + next + "]}";
        }
        return OutputFormat::jsonSchema(schema + ", \"d" + std::to_string(count) + "\": {}}");
    };
    refuses(doubling(28, "allOf"), "too large");
    refuses(doubling(500, "prefixItems"), "64 deep");
    CHECK(model().compiler.compile(doubling(28, "prefixItems")));
}
