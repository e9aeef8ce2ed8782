// The keel program's prompts, token vectors and entities, and its table of families.

#include <cmath>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <regex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "Formats/Editing.h"
#include "Support/Checks.h"
#include "Support/Files.h"
#include "Support/Programs.h"

#include "Models/Agreement.h"

using namespace keel;
using namespace keel::test;
using nlohmann::json;

namespace {

using Words = std::vector<std::string>;

/// A tiny model, and a file of some texts.
struct Lines {
    explicit Lines(const std::string& name) : model(sourcePath("Tests/Data/Models/Text/" + name)) {
        write(expected["texts"]);
    }

    void write(const Words& texts) const {
        std::string lines;
        for (const std::string& text : texts) lines += text + '\n';
        writeFile(folder / "lines.txt", lines);
    }

    Words command(const std::string& name, Words options) const {
        options.insert(options.begin(),
                       {name, model, "--file", folder / "lines.txt", "--device", "cpu", "--weights", "fp32"});
        return options;
    }

    std::string model;
    json expected = json::parse(readFile(model + "/expected.json"));
    TemporaryFolder folder;
};

}  // namespace

TEST_CASE("keel embed takes prompts and dimensions, and gives each token's vector", "[cli]") {
    const Lines lines{"qwen3-embedder"};
    const std::vector<Words> calls{
        {"--prompt-name", "query"}, {"--prompt", "Zoë: "}, {"--dimensions", "5"}, {"--dimensions", "5", "--normalize"}};
    for (std::size_t i = 0; i < calls.size(); ++i) {
        const json result = resultOf(lines.command("embed", calls[i]));
        checkAgainst(lines.expected["calls"][i], DType::F32, result["embeddings"]);
        CHECK(result["plannedBytes"] ==
              resultOf({"footprint", lines.model, "--device", "cpu", "--weights", "fp32"})["total"]);
    }
    CHECK_THAT(runProgram("keel", lines.command("embed", {"--prompt-name", "title"})).messages,
               says("it has document, query"));

    const json& wanted = lines.expected["tokens"];
    lines.write({wanted["text"].get<std::string>()});
    const json tokens = resultOf(lines.command("embed", {"--tokens"}))["embeddings"].at(0);
    Rows vectors;
    for (const json& token : tokens) {
        CHECK(token["id"] == wanted["ids"][vectors.size()]);
        CHECK(json::array({token["start"], token["end"]}) == wanted["offsets"][vectors.size()]);
        vectors.push_back(token["embedding"]);
    }
    checkAgainst(wanted, DType::F32, vectors);
}

TEST_CASE("keel classify gives a token classifier's entities", "[cli]") {
    const Lines lines{"distilbert-tokens"};
    for (const auto& [aggregation, options] : {std::pair{"simple", Words{}}, {"max", {"--aggregation", "max"}}}) {
        const json results = resultOf(lines.command("classify", options))["results"];
        const json& wanted = lines.expected["entities"][aggregation];
        REQUIRE(results.size() == wanted.size());
        for (std::size_t line = 0; line < wanted.size(); ++line) {
            REQUIRE(results[line]["entities"].size() == wanted[line].size());
            for (std::size_t i = 0; i < wanted[line].size(); ++i) {
                const json& found = results[line]["entities"][i];
                CHECK(json{found["label"], wanted[line][i][1], found["start"], found["end"]} == wanted[line][i]);
                CHECK(std::abs(found["score"].get<double>() - wanted[line][i][1].get<double>()) < 1e-5);
            }
        }
        const json& first = results[0]["entities"].at(0);
        const std::string text = results[0]["text"].get<std::string>().substr(0, first["end"]).substr(first["start"]);
        CHECK(first["text"] == text);
        CHECK_THAT(runProgram("keel", lines.command("classify", options)).output,
                   says(first["label"].get<std::string>() + "  " + text + "\n"));
    }
    CHECK_THAT(runProgram("keel", lines.command("classify", {"--top", "1"})).messages, says("--top is for"));
    CHECK_THAT(runProgram("keel", Lines{"mpnet"}.command("embed", {"--tokens", "--normalize"})).messages,
               says("excludes"));
}

TEST_CASE("The manual's table of families is that of keel --help", "[cli]") {
    const std::string help = runProgram("keel", {"--help"}).output;
    const std::string manual = std::regex_replace(readFile(sourcePath("Docs/formats.md")), std::regex{"`"}, "");
    std::istringstream rows{help.substr(help.find("FAMILIES"))};
    std::string row;
    std::getline(rows, row);
    std::size_t families = 0;
    for (; std::getline(rows, row) && !row.empty(); ++families)
        CHECK_THAT(manual, says(std::regex_replace(row, std::regex{"  +"}, " | ") + " |"));
    CHECK(families == builtInFamilies().size());
}
