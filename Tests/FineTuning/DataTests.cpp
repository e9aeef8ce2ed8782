// From a user's file to examples, and from those to steps.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Chat/MarkedModel.h"
#include "FineTuning/ExampleOrder.h"
#include "FineTuning/TrainingFiles.h"
#include "Support/Checks.h"

import Keel.FineTuning;

using namespace keel;
using namespace keel::test;

namespace {

using Texts = std::vector<std::string>;

struct Reader {
    explicit Reader(const std::filesystem::path& model = tinyModel()) : files(model) {}

    TrainingData read(const std::string& bytes, const DataOptions& options = {}) const {
        writeFile(folder / name, bytes);
        return TrainingData::read(folder / name, files, config, options);
    }

    /// Each example's text, with brackets around what is learnt.
    Texts marked(const std::string& bytes, const DataOptions& options = {}) const {
        Texts texts;
        for (const Example& example : read(bytes, options).examples) {
            std::string& text = texts.emplace_back();
            bool isOpen = false;
            for (std::size_t i = 0; i < example.ids.size(); ++i) {
                const bool isLearnt = example.learnt.empty() || example.learnt[i];
                if (isLearnt != isOpen) text += isLearnt ? '[' : ']';
                isOpen = isLearnt;
                text += tokenizer.isSpecial(example.ids[i]) ? "$" : tokenizer.bytesOf(example.ids[i]);
            }
            if (isOpen) text += ']';
        }
        return texts;
    }

    /// Without the file's name.
    Texts problems(const std::string& bytes, const DataOptions& options = {}) const try {
        read(bytes, options);
        return {};
    } catch (const DataError& error) {
        Texts found;
        for (const std::string& problem : error.problems()) found.push_back(problem.substr(problem.find(", line") + 2));
        return found;
    }

    TemporaryFolder folder;
    std::string name = "data";
    ModelFiles files;
    ModelConfig config = ModelConfig::read(files);
    Tokenizer tokenizer{files.tokenizer()};
};

void checkStarts(const Texts& found, const Texts& starts) {
    REQUIRE(found.size() == starts.size());
    for (std::size_t i = 0; i < found.size(); ++i) CHECK_THAT(found[i], Catch::Matchers::StartsWith(starts[i]));
}

constexpr const char* talk = R"({"messages": [{"role": "system", "content": "Be brief."},)"
                             R"({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"},)"
                             R"({"role": "user", "content": "Bye"}, {"role": "assistant", "content": "So long"},)"
                             R"({"role": "user", "content": "Unanswered"}]})";

}  // namespace

TEST_CASE("Only completions and the assistant's turns are learnt, each with its end", "[training]") {
    const Reader reader;
    CHECK(reader.marked(R"({"text": "A cat.", "id": 7})") == Texts{"[A cat.$]"});
    CHECK(reader.marked(R"({"prompt": "Up or", "completion": " down"})") == Texts{"Up or[ down$]"});
    // " the" is one token, which the prompt alone could not end in.
    CHECK(reader.marked(R"({"prompt": "On th", "completion": "e mat"})") == Texts{"On th[e mat$]"});
    CHECK(reader.marked(talk, {.chatTemplate = turnsTemplate}) ==
          Texts{"system:\nBe brief.$\nuser:\nHi$\nassistant:\n[Hello$]\nuser:\nBye$\nassistant:\n[So long$]"});

    const std::string joining = "{% for m in messages %}{{ m.content }}{% endfor %}";
    CHECK(reader.marked(
              R"({"messages": [{"role": "user", "content": "On th"}, {"role": "assistant", "content": "e mat"}]})",
              {.chatTemplate = joining}) == Texts{"On th[e mat]"});

    std::string weighted = talk;
    weighted.insert(weighted.find(R"("content": "Hello")"), R"("weight": 0, )");
    CHECK(reader.marked(weighted, {.chatTemplate = turnsTemplate}) ==
          Texts{"system:\nBe brief.$\nuser:\nHi$\nassistant:\nHello$\nuser:\nBye$\nassistant:\n[So long$]"});
}

TEST_CASE("A tokenizer that starts each text with a space adds none to a completion", "[training]") {
    const TemporaryFolder model;
    std::filesystem::copy(tinyModel() / "config.json", model.path());
    std::filesystem::copy(sourcePath("Tests/Data/Tokenizers/llama2/tokenizer.json"), model.path());
    // "n " is one token, so the two cannot be cut apart.
    const Texts marked = Reader{model.path()}.marked(R"({"prompt": "On", "completion": " the mat"})");
    CHECK(marked == Texts{"$ O[n the mat$]"});
}

TEST_CASE("An answer that later turns rewrite is learnt as it was first given", "[training]") {
    // As reasoning models' templates do, it keeps the thoughts of the last answer alone.
    const std::string forgetful =
        "{% for m in messages %}{{ m.role[0] }}:\n{{ 'Hm. ' if loop.last and m.role == 'assistant' }}{{ m.content }}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:\n{% endif %}";
    CHECK(Reader{}.marked(talk, {.chatTemplate = forgetful}) ==
          Texts{"s:\nBe brief.$u:\nHi$a:\n[Hm. Hello$]", "s:\nBe brief.$u:\nHi$a:\nHello$u:\nBye$a:\n[Hm. So long$]"});

    // As Mistral's does, it puts the system's message in the user's turn, but only while that is the last.
    const std::string moving =
        "{% for m in messages[1:] %}{% if m.role == 'user' %}({{ messages[0].content + ' ' if loop.last }}"
        "{{ m.content }}){% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}";
    CHECK(Reader{}.marked(talk, {.chatTemplate = moving}) ==
          Texts{"(Be brief. Hi)[ Hello$]", "(Hi) Hello$(Be brief. Bye)[ So long$]"});

    const std::string backwards = "{% for m in messages[::-1] %}{{ m.content }}{% endfor %}";
    checkStarts(Reader{}.problems(talk, {.chatTemplate = backwards}), {"line 1: the chat template rewrites"});
}

TEST_CASE("A user's text never becomes a special token", "[training]") {
    const Reader reader;
    CHECK(reader.marked("a<|endoftext|>b") == Texts{"[a<|endoftext|>b\n$]"});
    CHECK(reader.marked(R"({"text": "a<|endoftext|>"})") == Texts{"[a<|endoftext|>$]"});
    CHECK(reader.marked(R"({"prompt": "<|endoftext|>", "completion": " <|endoftext|>"})") ==
          Texts{"<|endoftext|>[ <|endoftext|>$]"});
    CHECK(reader.marked(R"({"messages": [{"role": "user", "content": "<|endoftext|>"},)"
                        R"({"role": "assistant", "content": "a<|endoftext|>b"}]})",
                        {.chatTemplate = turnsTemplate}) ==
          Texts{"user:\n<|endoftext|>$\nassistant:\n[a<|endoftext|>b$]"});

    const Reader bert{sourcePath("Tests/Data/Models/bert-classifier")};
    const Example example = bert.read(R"({"text": "a [SEP] b", "label": 1})").examples.at(0);
    CHECK(std::ranges::count(example.ids, bert.tokenizer.find("[SEP]")) == 1);
}

TEST_CASE("Data reads alike however it was saved", "[training]") {
    const Reader reader;
    const std::string mark = "\xEF\xBB\xBF";
    const std::string first = R"({"text": "One"})";
    const std::string second = R"({"text": "Two"})";
    for (const std::string& bytes : {first + "\n" + second, mark + first + "\r\n" + second + "\r\n",
                                     "\n  \n" + first + "\n\n\t" + mark + second + " \n\n"}) {
        CHECK(reader.marked(bytes) == Texts{"[One$]", "[Two$]"});
    }
    for (const std::string& bytes : {std::string{"{One}\n\nTwo\n"}, mark + "{One}\r\n\r\nTwo"})
        CHECK(reader.marked(bytes) == Texts{"[{One}\n\nTwo\n$]"});
    CHECK(reader.read("a\r\nb").fingerprint == reader.read("a\nb\n").fingerprint);
    CHECK(reader.read("a\nb").fingerprint != reader.read("ab").fingerprint);

    CHECK_REFUSED(reader.read(" \n\n"), std::runtime_error, "has no text to learn from");
    CHECK_REFUSED(reader.read("caf\xE9"), std::runtime_error, "UTF-8");
    CHECK_REFUSED(reader.read("[\n" + first + "\n]"), std::runtime_error, "expected JSON Lines");
}

TEST_CASE("A file's name settles what its start leaves in doubt", "[training]") {
    Reader reader;
    reader.name = "data.txt";
    for (const std::string prose : {"{\"Hello,\" she said.}\n", "{\nint x;\n}\n"})
        CHECK(reader.marked(prose) == Texts{"[" + prose + "$]"});
    checkStarts(reader.problems("{\"text\": \"cut\n{\"text\": \"whole\"}"), {"line 1: is not valid JSON"});
    CHECK_REFUSED(reader.read(R"([ {"text": "One"} ])"), std::runtime_error, "expected JSON Lines");

    for (const char* const name : {"data.ndjson", "DATA.JSONL"}) {
        reader.name = name;
        checkStarts(reader.problems("{'text': 'One'}"), {"line 1: is not valid JSON"});
    }
}

TEST_CASE("A misspelt role, a missing answer or a call that would be lost is named", "[training]") {
    const auto endingIn = [](const std::string& message) {
        const std::string line = R"({"messages": [{"role": "user", "content": "Hi"},)"
                                 R"({"role": "assistant", "content": "Hello"}, {"role": "user", "content": "Bye"},)";
        return Reader{}.problems(line + message + "]}", {.chatTemplate = turnsTemplate});
    };
    checkStarts(endingIn(R"({"role": "Assistant", "content": "So long"})"), {"line 1: a message's role is"});
    checkStarts(endingIn(R"({"role": "assistant", "content": null})"), {"line 1: an answer has no content"});
    checkStarts(endingIn(R"({"role": "assistant", "contents": "So long"})"), {"line 1: an answer has no content"});
    checkStarts(endingIn(R"({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]})"),
                {"line 1: the chat template leaves out a call"});
}

TEST_CASE("In gpt-oss's format, reasoning, calls and answers are learnt, each with its end", "[training]") {
    const MarkedModel model = harmonyModel();
    const Reader reader{model.path()};
    const auto lineWith = [](const std::string& calls) {
        return R"({"reasoning_effort": "low", "messages": [{"role": "user", "content": "Hi"},)"
               R"({"role": "assistant", "reasoning_content": "Ask", "tool_calls": [)" +
               calls +
               R"(]}, {"role": "tool", "content": "1"}, {"role": "assistant", "thinking": "So", "content": "One"}]})";
    };
    const std::string call = R"({"function": {"name": "f", "arguments": "{}"}})";
    const std::string question = "$system$Effort: low$$user$Hi$$assistant";
    const std::string asked = "$analysis$Ask$$assistant to=functions.f$commentary json${}$";
    CHECK(reader.marked(lineWith(call), {.chatTemplate = harmonyTemplate()}) ==
          Texts{question + "[" + asked + "]$tool$1$$assistant[$analysis$So$$assistant$final$One$]"});
    checkStarts(reader.problems(lineWith(call + "," + call), {.chatTemplate = harmonyTemplate()}),
                {"line 1: the chat template leaves out a call"});
}

TEST_CASE("An answer follows the empty reasoning that its prompt ends in", "[training]") {
    // As Gemma 4's does, it shows that only in the prompt.
    const MarkedModel model{{"<turn|>"}};
    const std::string hasty =
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn|>\n{% endfor %}"
        "{% if add_generation_prompt %}a:<|channel>thought\n<channel|>{% endif %}";
    CHECK(Reader{model.path()}.marked(talk, {.chatTemplate = hasty}).at(0) ==
          "s:Be brief.$\nu:Hi$\na:<|channel>thought\n<channel|>[Hello$]");
}

TEST_CASE("Plain text is cut so that every token is learnt once", "[training]") {
    const Reader reader;
    const std::string text = "It was the best of times, it was the worst of times, it was the age of wisdom.\n";
    std::vector<std::int32_t> whole = reader.tokenizer.encode(text);
    whole.push_back(0);
    for (const std::int64_t context : {1, 4, 7, 100}) {
        std::vector<std::int32_t> learnt{whole.front()};
        for (const Example& piece : reader.read(text, {.context = context}).examples) {
            CHECK(std::ssize(piece.ids) - 1 <= context);
            CHECK(piece.ids.front() == learnt.back());
            learnt.insert(learnt.end(), piece.ids.begin() + 1, piece.ids.end());
        }
        CHECK(learnt == whole);
    }
}

TEST_CASE("Every bad example is named by its line", "[training]") {
    const std::string lines = R"({"text": "fine"}

{"text": "cut
{"txt": "a"}
{"text": 5}
{"prompt": "a"}
{"text": ""}
{"text": "one two three four five six seven eight nine ten eleven twelve thirteen"}
{"messages": [{"role": "user", "content": "Hi"}]}
{"messages": [{"content": "Hi"}]}
["text"]
{"text": "fine"})";
    checkStarts(Reader{}.problems(lines, {.context = 12, .chatTemplate = turnsTemplate}),
                {"line 3: is not valid JSON", "line 4: expected 'text', or", "line 5: text is 5", "line 6: completion",
                 "line 7: its text is empty", "line 8: it is too long", "line 9: it has no answer",
                 "line 10: messages[0].role", "line 11: "});
    checkStarts(Reader{}.problems(talk), {"line 1: the model has no chat template"});
}

TEST_CASE("A classifier learns its own labels, or else the file's", "[training]") {
    const Reader base{sourcePath("Tests/Data/Models/bert")};
    const TrainingData data = base.read(labelled);
    CHECK(data.labels.names == Texts{"air", "land", "water"});
    const Encoding pair = base.tokenizer.encodePair("the red car", "on a road");
    CHECK(data.examples.at(1) == Example{.ids = pair.ids, .segments = pair.segments, .label = 1});
    CHECK(base.read(R"({"text": "a", "label": 2})").labels.names == Texts{"LABEL_0", "LABEL_1", "LABEL_2"});

    const TrainingData scored = base.read(R"({"text": "a", "label": 2.5})");
    CHECK(scored.labels.problem == ProblemType::Regression);
    CHECK(scored.examples.at(0).scores == std::vector{2.5F});
    const TrainingData tagged =
        base.read("{\"text\": \"a\", \"label\": [\"y\"]}\n{\"text\": \"b\", \"label\": [\"x\"]}");
    CHECK(tagged.labels.problem == ProblemType::MultiLabel);
    CHECK(tagged.examples.at(0).scores == std::vector{0.0F, 1.0F});
    CHECK_REFUSED(base.read(R"({"text": "a", "label": "x"})"), std::invalid_argument, "every example has the label");
    CHECK_REFUSED(base.read("a boat"), std::runtime_error, "a classifier needs JSON Lines");

    const Reader trained{sourcePath("Tests/Data/Models/bert-classifier")};
    CHECK(trained.read(labelled).labels.names == data.labels.names);
    CHECK(trained.read(R"({"text": "a", "label": "class 7"})").examples.at(0).label == 7);
    checkStarts(trained.problems(R"({"text": "a", "label": "class 7"}
{"text": "a", "label": "clas 7"}
{"text": "a", "label": 11}
{"text": "a"})"),
                {"line 2: label is", "line 3: label is 11", "line 4: label"});
}

TEST_CASE("Damaged data is read or refused, and no more", "[training]") {
    const Reader decoder;
    const Reader encoder{sourcePath("Tests/Data/Models/bert")};
    std::mt19937 random{1};
    int readable = 0;
    for (int trial = 0; trial < 300; ++trial) {
        const bool classifies = trial % 3 == 0;
        std::string bytes = classifies ? labelled : sums(2) + talk;
        for (int edit = 0; edit <= trial % 4; ++edit) {
            const std::string piece = bytes.substr(random() % bytes.size(), random() % 12);
            bytes.replace(random() % bytes.size(), random() % 4, piece);
        }
        CAPTURE(bytes);
        try {
            const TrainingData data =
                classifies ? encoder.read(bytes) : decoder.read(bytes, {.chatTemplate = turnsTemplate});
            for (const Example& example : data.examples) REQUIRE(example.ids.size() > 1);
            ++readable;
        } catch (const std::runtime_error&) {     // NOLINT(bugprone-empty-catch)
        } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch)
        }
    }
    CHECK(readable > 10);
}

TEST_CASE("An epoch deals out each example once, in an order that the seed fixes", "[training]") {
    std::mt19937 random{2};
    std::vector<std::int64_t> rows(300);
    std::ranges::generate(rows, [&] { return 1 + random() % 40; });
    const int passes = GENERATE(1, 3);
    const tuning::StepRoom room{.rows = 100, .examples = 25, .passes = passes};
    tuning::ExampleOrder order{rows, room, 5};
    tuning::ExampleOrder same{rows, room, 5};
    std::set<std::vector<std::size_t>> firstSteps{tuning::ExampleOrder{rows, room, 6}.next()};

    for (int epoch = 0; epoch < 3; ++epoch) {
        std::vector<int> seen(rows.size());
        std::int64_t steps = 0;
        for (; order.epochs() == epoch; ++steps) {
            const std::vector<std::size_t> step = order.next();
            REQUIRE(step == same.next());
            if (steps == 0) firstSteps.insert(step);
            std::int64_t filled = 0;
            for (const std::size_t example : step) {
                ++seen[example];
                filled += rows[example];
            }
            REQUIRE(filled <= 100 * passes);
        }
        CHECK(seen == std::vector(rows.size(), 1));
        // At most a twentieth of the rows are empty, but for the last step's.
        CHECK((steps - 1) * 95 * passes <= std::reduce(rows.begin(), rows.end()));
    }
    CHECK(firstSteps.size() == 4);
}
