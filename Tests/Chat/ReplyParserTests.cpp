#include <algorithm>
#include <cctype>
#include <cstddef>
#include <ctime>
#include <random>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Chat/Replies/ReplyParser.h"
#include "Support/Checks.h"

using namespace keel::chat;

namespace {

// Just enough of each family's template to know it by.
constexpr std::string_view qwen = R"(<think></think><tool_call>{"name": , "arguments": }</tool_call>)";
constexpr std::string_view qwenXml = "<think></think><tool_call><function=><parameter=>";
constexpr std::string_view llama = R"(ipython {"name": , "parameters": })";
constexpr std::string_view mistralList = "[TOOL_CALLS][";
constexpr std::string_view mistralNamed = "[THINK][TOOL_CALLS][CALL_ID][ARGS]";
constexpr std::string_view gemma = "<|channel>thought<|tool_call>call:";
constexpr std::string_view functionGemma = "<start_function_call>call:";
constexpr std::string_view harmony = "<|channel|><|message|>";

ReplyRules rulesOf(std::string_view source, std::string_view prompt = "") {
    ReplyRules rules = ReplyRules::after(prompt, ReplyFormat::detect(source));
    rules.tools = {Tool::fromJson(R"({"type": "function", "function": {"name": "f", "parameters": {"properties": {
                       "s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"},
                       "o": {"anyOf": [{"$ref": "#/properties/s"}, {"type": "null"}]}}}}})"),
                   Tool::fromJson(R"({"name": "g"})")};
    return rules;
}

ParsedReply parse(const ReplyRules& rules, const std::vector<std::string_view>& pieces) {
    ReplyParser parser(rules);
    ParsedReply whole;
    const auto add = [&](const ParsedReply& part) {
        whole.text += part.text;
        whole.reasoning += part.reasoning;
        whole.calls.insert(whole.calls.end(), part.calls.begin(), part.calls.end());
    };
    for (const std::string_view piece : pieces) add(parser.push(piece));
    add(parser.finish());
    return whole;
}

using Calls = std::vector<std::pair<std::string, std::string>>;

/// At every split.
void check(const ReplyRules& rules, std::string_view reply, std::string_view text, const Calls& calls = {},
           std::string_view reasoning = "") {
    INFO(reply);
    const ParsedReply parsed = parse(rules, {reply});
    Calls found;
    for (const ParsedCall& call : parsed.calls) found.emplace_back(call.name, call.arguments);
    CHECK(parsed.text == text);
    CHECK(parsed.reasoning == reasoning);
    CHECK(found == calls);
    for (std::size_t at = 1; at < reply.size(); ++at) {
        REQUIRE(parse(rules, {reply.substr(0, at), reply.substr(at)}) == parsed);
    }
}

void checkIsText(const ReplyRules& rules, std::string_view reply) {
    check(rules, reply, reply);
}

}  // namespace

TEST_CASE("Reasoning is set apart from the answer", "[replies]") {
    check(rulesOf(qwen), "<think>\nA < b.\n\nSo.\n</think>\n\nYes", "Yes", {}, "A < b.\n\nSo.");
    check(rulesOf(qwen, "assistant\n<think>\n"), "Hm </thin</think>Yes", "Yes", {}, "Hm </thin");
    check(rulesOf(qwen), "\n<think>\n\n</think>\n\nYes", "Yes");
    check(rulesOf(qwen), "<think>Cut off </th", "", {}, "Cut off </th");
    check(rulesOf(mistralNamed), "[THINK]Hm[/THINK]Yes", "Yes", {}, "Hm");
    check(rulesOf(gemma), "<|channel>thought\nHm\n<channel|>Yes", "Yes", {}, "Hm");
    check(rulesOf(gemma, "<|channel>thought\n<channel|>"), "Yes", "Yes");

    checkIsText(rulesOf(qwen), " Write <think> and </think>. ");
    checkIsText(rulesOf(qwen), "<thin");
    checkIsText(rulesOf(llama), "<think>Not a marker of this model's</think>");
}

TEST_CASE("Qwen's calls in JSON are read", "[replies]") {
    check(
        rulesOf(qwen),
        "<think>Hm</think>\n\nOn it.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"}</tool_call>\\\"é\"}}\n"
        "</tool_call>\n<tool_call>{\"arguments\": {\"n\": 123456789012345678901234567890}, \"name\": "
        "\"g\"}</tool_call>\n",
        "On it.", {{"f", R"({"s": "}</tool_call>\"é"})"}, {"g", R"({"n": 123456789012345678901234567890})"}}, "Hm");
    check(rulesOf(qwen), R"(<tool_call>{"name": "g"}</tool_call> Done.)", " Done.", {{"g", "{}"}});
    check(rulesOf(qwen), R"(<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}</tool_call>)", "",
          {{"f", R"({"n": 1})"}});
}

TEST_CASE("Qwen's calls in tags take their types from the schema", "[replies]") {
    const auto checkValue = [](const std::string& key, const std::string& written, const std::string& json) {
        check(rulesOf(qwenXml),
              "<tool_call>\n<function=f>\n<parameter=" + key + ">\n" + written +
                  "\n</parameter>\n</function>\n</tool_call>",
              "", {{"f", "{\"" + key + "\": " + json + "}"}});
    };
    checkValue("s", "12", R"("12")");
    checkValue("s", "\n  \"two\" </tool_call>\n", R"("\n  \"two\" </tool_call>\n")");
    checkValue("n", "12", "12");
    checkValue("n", "twelve", R"("twelve")");
    checkValue("b", "True", "true");
    checkValue("o", "None", "null");
    checkValue("o", "[1]", R"("[1]")");
    checkValue("unknown", R"({"a": ["</parameter>"]})", R"({"a": ["</parameter>"]})");
    checkValue("s", R"([")", R"("[\"")");
    check(rulesOf(qwenXml),
          "<tool_call><function=f><parameter=n>1</parameter><parameter=s></parameter></function></tool_call>", "",
          {{"f", R"({"n": 1, "s": ""})"}});
}

TEST_CASE("Llama's calls need no marker", "[replies]") {
    check(rulesOf(llama), R"({"name": "f", "parameters": {"n": 1}})", "", {{"f", R"({"n": 1})"}});
    check(rulesOf(llama),
          R"(<|python_tag|>{"type": "function", "name": "f", "parameters": {}}; {"name": "g", "parameters": {}})", "",
          {{"f", "{}"}, {"g", "{}"}});
    checkIsText(rulesOf(llama), R"({"name": "f"})");
    checkIsText(rulesOf(llama), R"({"name": "Ada", "parameters": {}})");
    checkIsText(rulesOf(llama), R"(Such as {"name": "f", "parameters": {}})");
    checkIsText(rulesOf(llama), "<|python_tag|>print(1)");
}

TEST_CASE("Mistral's calls are read in both forms", "[replies]") {
    const Calls calls{{"f", R"({"s": "]"})"}, {"g", "{}"}};
    check(rulesOf(mistralList),
          R"([TOOL_CALLS] [{"name": "f", "arguments": {"s": "]"}, "id": "abcdefghi"}, {"name": "g", "arguments": {}}])",
          "", calls);
    check(rulesOf(mistralNamed), R"(Well.[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"s": "]"}[TOOL_CALLS]g[ARGS]{})",
          "Well.", calls);
}

TEST_CASE("Gemma's calls become JSON", "[replies]") {
    check(rulesOf(gemma),
          "<|tool_call>call:f{a:[1,-2.5,{b:true}],n:None,s:<|\"|>x:\"y\",\n<tool_call|><|\"|>}<tool_call|>"
          "<|tool_call>call:g{}<tool_call|>",
          "", {{"f", R"({"a":[1,-2.5,{"b":true}],"n":null,"s":"x:\"y\",\n<tool_call|>"})"}, {"g", "{}"}});
    check(rulesOf(functionGemma), "<start_function_call>call:f{s:<escape>x<escape>}<end_function_call>", "",
          {{"f", R"({"s":"x"})"}});
}

TEST_CASE("gpt-oss's channels and calls are sorted", "[replies]") {
    const ReplyRules rules = rulesOf(harmony, "<|start|>assistant");
    const std::string next = "<|end|><|start|>assistant";
    const std::string thought = "<|channel|>analysis<|message|>A <| b\n" + next;
    check(rules, thought + "<|channel|>final<|message|> Yes<|return|>", " Yes", {}, "A <| b\n");
    check(rules, thought + thought + "<|channel|>final <|constrain|>json<|message|>{}", "{}", {}, "A <| b\n\nA <| b\n");
    check(rules, "<|channel|>commentary<|message|>On it." + next + "<|channel|>final<|message|>Done", "On it.\nDone");
    const Calls call{{"f", R"({"s": "<|call|>"})"}};
    for (const std::string header :
         {"<|channel|>commentary to=functions.f <|constrain|>json", " to=functions.f<|channel|>commentary json",
          "<|channel|>commentary to=functions.f<|constrain|>json", "<|channel|>analysis to=f"}) {
        for (const char* const end : {"", "<|call|>", "\n<|end|>"})
            check(rules, thought + header + "<|message|>" + call[0].second + end, "", call, "A <| b\n");
    }

    check(rulesOf(harmony, "<|channel|>final<|message|>"), "to=f", "to=f");
    check(rulesOf(harmony, "<|channel|>analysis<|message|>"), "Hm" + next + "<|channel|>final<|message|>No", "No", {},
          "Hm");
    check(rules, thought + "<|channel|>fin", "", {}, "A <| b\n");
    check(rules, "<|channel|>final<|message|>Write <|end|> last <|en", "Write <|end|> last <|en");
    for (const std::string_view reply :
         {"No header", "to", " to=functions.f<|channel|>commentary<|message|>{\"s\": \"cut",
          "<|channel|>analysis to=python code<|message|>print(1)",
          "<|channel|>commentary to=functions.h<|message|>{}"}) {
        checkIsText(rules, reply);
    }

    ReplyRules formatted = rules;
    formatted.hasOutputFormat = true;
    check(formatted, "<|channel|>analysis<|message|><|return|>" + next + "<|channel|>final<|message|>" + thought,
          thought, {}, "<|return|>");

    ReplyParser parser(rules);
    CHECK(parser.push("<|channel|>analysis<|message|>a <").reasoning == "a ");
    CHECK(parser.push("|end|><|start|>assistant<|channel|>final<|message|>b").text == "b");
}

TEST_CASE("What is not a whole call comes back as text", "[replies]") {
    for (const std::string_view reply :
         {"Use <tool_call> tags. ", "a\n\n<tool_", R"(<tool_call>{"name": "f", "arguments": {"s": "cut)",
          R"(<tool_call>{"name": "f", "arguments": {}})", R"( <tool_call>{"name": "f", "arguments": {,}}</tool_call> )",
          R"(<tool_call>{"name": "other", "arguments": {}}</tool_call>)",
          R"(<tool_call>{"name": "f", "arguments": [1]}</tool_call>)",
          R"(<tool_call>{"name": "f", "n": 1}</tool_call>)"}) {
        checkIsText(rulesOf(qwen), reply);
    }
    checkIsText(rulesOf(qwenXml), "<tool_call><function=f>stray</function></tool_call>");
    checkIsText(rulesOf(mistralList), R"([TOOL_CALLS][{"name": "g", "arguments": {}}, 3])");
    checkIsText(rulesOf(mistralNamed), "[TOOL_CALLS]f{}");
    checkIsText(rulesOf(gemma), "<|tool_call>call:f{s:bare}<tool_call|>");

    const std::string call = R"(<tool_call>{"name": "g"}</tool_call>)";
    check(rulesOf(qwen), "<tool_call>{\"name\": " + call, "<tool_call>{\"name\": ", {{"g", "{}"}});

    ReplyRules rules = rulesOf(qwen);
    rules.allowsSeveralCalls = false;
    check(rules, call + call, call, {{"g", "{}"}});
    rules.tools.clear();
    checkIsText(rules, call);
}

TEST_CASE("Markers within a formatted answer are text", "[replies]") {
    ReplyRules rules = rulesOf(qwen);
    rules.hasOutputFormat = true;
    checkIsText(rules, R"( x <tool_call>{"name": "g"}</tool_call>)");
    checkIsText(rules, " <think>a</think>");
    check(rules, "<think>a</think>\n\n\n<think>", "\n<think>", {}, "a");
    check(rules, R"(<tool_call>{"name": "g"}</tool_call>)", "", {{"g", "{}"}});
}

TEST_CASE("Only what may start a marker is held back", "[replies]") {
    ReplyParser parser(rulesOf(qwen));
    CHECK(parser.push("<think>a <").reasoning == "a");
    CHECK(parser.push("b").reasoning == " <b");
    CHECK(parser.push("</think>x\n<tool").text == "x");
    CHECK(parser.push("s").text == "\n<tools");
    CHECK(parser.push("<tool_call> i").text == "<tool_call> i");
    CHECK(parser.push(R"(<tool_call>{"name": "g"}</tool_call>)").calls.size() == 1);
    CHECK(ReplyParser(rulesOf(llama)).push(R"({"city": "Na)").text == R"({"city": "Na)");
    CHECK(ReplyParser().push(" <think> ").text == " <think> ");

    CHECK(ReplyParser(rulesOf(gemma)).isMarker("<|channel>"));
    CHECK(ReplyParser(rulesOf(gemma)).isMarker("<|\"|>"));
    CHECK_FALSE(ReplyParser(rulesOf(gemma)).isMarker("<turn|>"));
    CHECK_FALSE(ReplyParser(ReplyRules::after("", ReplyFormat::detect(mistralList))).isMarker("[TOOL_CALLS]"));
}

TEST_CASE("Calls have distinct ids of nine letters and digits", "[replies]") {
    std::set<std::string> ids;
    for (const unsigned seed : {1U, 2U}) {
        const ParsedReply reply =
            ReplyParser(rulesOf(mistralNamed), seed).push("[TOOL_CALLS]g[ARGS]{}[TOOL_CALLS]g[ARGS]{}");
        for (const ParsedCall& call : reply.calls) {
            CHECK(std::ranges::count_if(call.id, [](unsigned char c) { return std::isalnum(c); }) == 9);
            ids.insert(call.id);
        }
    }
    CHECK(ids.size() == 4);
}

TEST_CASE("A jumble of markers loses nothing, however it is split", "[replies]") {
    const std::vector<std::string_view> parts{"<tool_call>",
                                              "</tool_call>",
                                              "<tool_",
                                              "<function=g>",
                                              "</function>",
                                              "<parameter=s>",
                                              "</parameter>",
                                              "[TOOL_CALLS]",
                                              "[ARGS]",
                                              "g",
                                              "<|tool_call>",
                                              "call:g",
                                              "<tool_call|>",
                                              "<|\"|>",
                                              "<|python_tag|>",
                                              R"({"name": "g", "parameters": {}})",
                                              "{}",
                                              "{",
                                              "}",
                                              "[",
                                              "]",
                                              "\"",
                                              "\\",
                                              "\n",
                                              " ",
                                              "é"};
    std::mt19937 random(3);
    int withCalls = 0;
    for (const std::string_view source : {qwen, qwenXml, llama, mistralList, mistralNamed, gemma}) {
        const ReplyRules rules = rulesOf(source);
        for (int round = 0; round < 1500; ++round) {
            std::vector<std::string_view> pieces(random() % 10);
            std::string reply;
            for (std::string_view& piece : pieces) reply += piece = parts[random() % parts.size()];
            INFO(reply);
            const ParsedReply parsed = parse(rules, pieces);
            REQUIRE(parsed == parse(rules, {reply}));
            if (parsed.calls.empty()) REQUIRE(parsed.text == reply);
            withCalls += parsed.calls.empty() ? 0 : 1;
        }
    }
    CHECK(withCalls > 20);
}

TEST_CASE("A reply is parsed in linear time", "[replies][scaling]") {
    const auto [source, start, unit] = GENERATE(table<std::string_view, std::string, std::string>({
        {qwen, "", "<tool_call>{"},
        {qwen, "<tool_call>{\"a\":", "["},
        {qwen, "<think>a", " "},
        {qwenXml, "", "<tool_call><function=f><parameter="},
        {mistralNamed, "", "[TOOL_CALLS]"},
        {gemma, "<|tool_call>call:f{", "a:1,"},
        {harmony, "", "<|start|><|end|>"},
        {harmony, "to=f<|message|>", "<|"},
    }));
    const auto ticksFor = [&](int count) {
        std::string reply = start;
        for (int i = 0; i < count; ++i) reply += unit;
        const std::clock_t before = std::clock();
        parse(rulesOf(source), {reply, "}<tool_call|>"});
        return std::clock() - before;
    };
    CHECK(ticksFor(100'000) < 30 * ticksFor(10'000) + CLOCKS_PER_SEC / 20);
}
