// The keel program, run as a user would.

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Faults.h"
#include "Support/Files.h"
#include "Support/Programs.h"

import Keel.Test;

using namespace keel::test;
using Catch::Matchers::ContainsSubstring;
using nlohmann::json;

namespace {

std::string model() {
    return sourcePath("Models/keel-tiny");
}

json fromTransformers() {
    return json::parse(readFile(sourcePath("Tests/Data/Models/Learnt/keel-tiny.json")));
}

/// Between the numbers of two lists, however each is nested.
double largestDifference(const json& found, const json& wanted) {
    const auto numbersOf = [](const json& list) {
        std::vector<double> numbers;
        for (const json& row : list) numbers.insert(numbers.end(), row.begin(), row.end());
        return numbers;
    };
    const std::vector<double> a = numbersOf(found);
    const std::vector<double> b = numbersOf(wanted);
    REQUIRE(a.size() == b.size());
    double largest = 0;
    for (std::size_t i = 0; i < a.size(); ++i) largest = std::max(largest, std::abs(a[i] - b[i]));
    return largest;
}

}  // namespace

TEMPLATE_TEST_CASE("keel generate gives transformers' text in the memory that keel footprint states", "[cli]", Cpu,
                   Cuda) {
    const std::string device = toString(contextOn(TestType::id)->getDeviceId());
    const json expected = fromTransformers();
    const std::vector<std::string> command{"generate",     model(), "--device",      device,
                                           "--weights",    "fp32",  "--prompt",      expected["prompt"],
                                           "--max-tokens", "32",    "--temperature", "0"};
    const json result = resultOf(command);
    CHECK(result["promptIds"] == expected["promptIds"]);
    CHECK(result["ids"] == expected["greedy"]);
    CHECK(result["text"] == expected["greedyText"]);
    CHECK(result["stopReason"] == "maxTokens");
    CHECK(result["allocatedBytes"] == result["plannedBytes"]);
    CHECK(result["allocationsWhileRunning"] == 0);
    CHECK(resultOf({"footprint", model(), "--device", device, "--weights", "fp32"})["total"] == result["plannedBytes"]);

    std::vector<std::string> threaded = command;
    threaded.insert(threaded.end(), {"--threads", "5"});
    const json onFive = resultOf(threaded);
    CHECK(onFive["ids"] == expected["greedy"]);
    CHECK(onFive["allocatedBytes"] ==
          resultOf({"footprint", model(), "--device", device, "--weights", "fp32", "--threads", "5"})["total"]);

    const Outcome streamed = runProgram("keel", command);
    CHECK(streamed.output == expected["greedyText"].get<std::string>() + "\n");
    CHECK_THAT(streamed.messages, ContainsSubstring(device) && ContainsSubstring("tokens/s"));
}

TEST_CASE("keel generate guesses ahead, and a draft model is in the footprint", "[cli]") {
    const auto run = [](const char* command, std::vector<std::string> words) {
        words.insert(words.begin(), {command, model(), "--weights", "fp32"});
        if (words.front() != "generate") return resultOf(words);
        words.insert(words.end(),
                     {"--prompt", "and so and so and so", "--temperature", "0", "--repetition-penalty", "0.1"});
        return resultOf(words);
    };
    const json plain = run("generate", {});
    const json guessed = run("generate", {"--speculate", "7"});
    CHECK(guessed["ids"] == plain["ids"]);
    CHECK(guessed["acceptedTokens"] > 32);

    const json drafted = run("generate", {"--draft", model()});
    CHECK(drafted["ids"] == plain["ids"]);
    CHECK(drafted["allocatedBytes"] > plain["allocatedBytes"]);
    CHECK(drafted["allocatedBytes"] == run("footprint", {"--draft", model()})["total"]);
}

TEST_CASE("keel generate repeats a seed, and keeps a prompt as text", "[cli]") {
    const std::string prompt = "\"She said\" \\ $(no) — ü\n";
    const auto run = [&](const char* seed) {
        return resultOf(
            {"generate", model(), "--prompt", prompt, "--top-p", "0.9", "--max-tokens", "20", "--seed", seed});
    };
    CHECK(run("1")["ids"] == run("1")["ids"]);
    CHECK(run("1")["ids"] != run("2")["ids"]);
    CHECK(keel::Tokenizer{model()}.decode(run("1")["promptIds"].get<std::vector<int>>()) == prompt);

    const auto promptOf = [](std::vector<std::string> words) {
        words.insert(words.begin(), {"generate", model(), "--max-tokens", "0"});
        return keel::Tokenizer{model()}.decode(resultOf(words)["promptIds"].get<std::vector<int>>());
    };
    for (const std::string bracketed : {"[[11]]", "[a, b]", "[]"}) {
        CHECK(promptOf({"--prompt", bracketed}) == bracketed);
        CHECK(promptOf({"--prompt=" + bracketed}) == bracketed);
    }
}

TEST_CASE("keel tokenize and keel score read a file with a byte order mark", "[cli]") {
    const json expected = fromTransformers();
    const TemporaryFolder folder;
    const std::string file = folder / "a téxt.txt";
    writeFile(file, "\xEF\xBB\xBF" + expected["text"].get<std::string>());
    CHECK(resultOf({"tokenize", model(), "--file", file})["ids"] == expected["ids"]);

    const json scored = resultOf({"score", model(), "--file", file, "--weights", "fp32"});
    double sum = 0;
    for (const double logProb : expected["logProbs"]) sum += logProb;
    CHECK(scored["ids"] == expected["ids"]);
    CHECK(scored["logProbs"].size() == expected["logProbs"].size());
    CHECK(std::abs(std::log(scored["perplexity"].get<double>()) + sum / expected["logProbs"].size()) < 1e-4);
}

TEST_CASE("keel tokenize and keel score read a Windows file's lines as a clean one's", "[cli]") {
    const std::string command = GENERATE("tokenize", "score");
    const TemporaryFolder folder;
    const auto textOf = [&](const std::string& file, const std::string& flag = "--no-special-tokens") {
        writeFile(folder / "text", file);
        const json ids = resultOf({command, model(), "--file", folder / "text", flag})["ids"];
        return keel::Tokenizer{model()}.decode(ids.get<std::vector<int>>());
    };
    CHECK(textOf("It was\r\n\r\nlate\r\n") == "It was\n\nlate\n");
    CHECK(textOf("It was\r\nlate\r\n", "--keep-line-ends") == "It was\r\nlate\r\n");
    CHECK(textOf("It was\r\nlate\n") == "It was\r\nlate\n");
    CHECK_THAT(runProgram("keel", {command, model(), "--file", folder / "text"}).messages,
               ContainsSubstring("only some lines end in CRLF"));
}

TEST_CASE("keel generate keeps the space between a prompt and its continuation", "[cli]") {
    const TemporaryFolder folder{model()};
    json tokenizer = json::parse(readFile(folder / "tokenizer.json"));
    const json strip{{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}};
    tokenizer["decoder"] = {{"type", "Sequence"}, {"decoders", json::array({tokenizer["decoder"], strip})}};
    writeFile(folder / "tokenizer.json", tokenizer.dump());
    const std::vector<std::string> command{"generate",     folder.path(), "--prompt",      "It was a fine morning,",
                                           "--max-tokens", "2",           "--temperature", "0"};
    CHECK(resultOf(command)["text"] == " and the");
    CHECK(runProgram("keel", command).output == " and the\n");
}

TEST_CASE("keel adds no second start token to a text that has its own", "[cli]") {
    const TemporaryFolder folder{model()};
    json tokenizer = json::parse(readFile(folder / "tokenizer.json"));
    tokenizer["post_processor"]["single"] = json::parse(R"([{"SpecialToken": {"id": "start", "type_id": 0}},
                                                            {"Sequence": {"id": "A", "type_id": 0}}])");
    tokenizer["post_processor"]["special_tokens"]["start"] = json::parse(R"({"id": "start", "ids": [0]})");
    writeFile(folder / "tokenizer.json", tokenizer.dump());
    const std::string text = "<|endoftext|>It was";
    writeFile(folder / "text", text);

    const json once = resultOf({"generate", folder.path(), "--prompt", "It was", "--max-tokens", "0"})["promptIds"];
    CHECK(once.at(0) == 0);
    CHECK(resultOf({"generate", folder.path(), "--prompt", text, "--no-special-tokens"})["promptIds"] == once);
    for (const std::string command : {"score", "tokenize"}) {
        CHECK(resultOf({command, folder.path(), "--file", folder / "text", "--no-special-tokens"})["ids"] == once);
    }
}

TEST_CASE("keel footprint needs only config.json, and fits a budget", "[cli]") {
    const TemporaryFolder folder;
    std::filesystem::copy(model() + "/config.json", folder.path());
    const json whole = resultOf({"footprint", folder.path(), "--target", "h100"});
    std::size_t sum = 0;
    for (const char* key : {"weights", "state", "activations", "scratch", "workspace"})
        sum += whole[key].get<std::size_t>();
    CHECK(whole["total"] == sum);
    CHECK(whole["peak"] == sum + whole["loadStaging"].get<std::size_t>());
    CHECK(whole["pinned"] > 0);
    for (const std::string weights : {"int4", "int4-g64", "int4-g32"})
        CHECK(resultOf({"footprint", folder.path(), "--weights", weights})["weightFormat"] == weights);
    CHECK(resultOf({"footprint", folder.path(), "--target", "cpu", "--threads", "5"})["workspace"] == 5 << 20);

    const std::string budget = std::to_string(whole["peak"].get<std::size_t>() + 1023);
    const json fitted =
        resultOf({"footprint", folder.path(), "--target", "h100", "--budget", budget, "--headroom", "1KiB"});
    CHECK(fitted["context"] < whole["context"]);
    CHECK(fitted["peak"] < whole["peak"]);
}

TEST_CASE("keel says which parts of a folder it leaves out", "[cli]") {
    const TemporaryFolder folder;
    std::filesystem::copy(sourcePath("Tests/Data/Models/qwen3.5/config.json"), folder.path());
    const Outcome run = runProgram("keel", {"footprint", folder.path(), "--target", "h100", "--json"});
    CHECK(json::parse(run.output)["omitted"] == json::array({"vision", "multi-token prediction"}));
    CHECK(run.messages ==
          folder.path().string() + ": using only its text model, with no vision or multi-token prediction\n");
}

TEST_CASE("keel footprint shows what a recurrent state takes", "[cli]") {
    const TemporaryFolder folder;
    std::filesystem::copy(sourcePath("Tests/Data/Models/qwen3.5/config.json"), folder.path());
    const json none = resultOf({"footprint", folder.path(), "--snapshots", "0"});
    const json many = resultOf({"footprint", folder.path(), "--snapshots", "64"});
    // Two layers of six heads, each with an fp32 matrix and the last three inputs of its convolution.
    constexpr int bytes = 2 * 6 * (32 * 16 * 4 + 3 * 80 * 2);
    CHECK(many["state"].get<int>() - none["state"].get<int>() == 64 * bytes);
    CHECK(std::abs(many["recurrentState"].get<int>() - bytes) < 512);
    CHECK_THAT(runProgram("keel", {"footprint", folder.path(), "--sequences", "2"}).output,
               ContainsSubstring("2 running, and --snapshots 10"));
}

TEST_CASE("keel footprint counts the driver in its verdict and in a budget", "[cli]") {
    const TemporaryFolder llama8b;
    writeFile(llama8b / "config.json", R"({"model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256,
        "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072})");
    const auto on = [&](const char* target, const char* option, const std::string& value) {
        return resultOf({"footprint", llama8b.path(), "--target", target, option, value});
    };
    const json tight = on("rtx4090", "--context", "71000");
    CHECK(tight["peak"] < tight["capacity"]);
    CHECK(tight["fits"] == false);
    CHECK_THAT(runProgram("keel", {"footprint", llama8b.path(), "--target", "rtx4090", "--context", "71000"}).output,
               ContainsSubstring("does not fit") && ContainsSubstring("KV cache"));

    const json longest = on("rtx4090", "--budget", "24GiB");
    CHECK(longest["fits"] == true);
    CHECK(on("rtx4090", "--context", std::to_string(longest["context"].get<int>() + 64))["fits"] == false);
    CHECK(on("cpu", "--context", "8")["driver"] == 0);
    CHECK(on("16GiB", "--weights", "bf16")["fits"] == false);
    CHECK(on("16GiB", "--weights", "fp8")["fits"] == true);
}

TEST_CASE("keel takes an adapter by its option, or by its own folder", "[cli]") {
    const TemporaryFolder adapter{sourcePath("Tests/Data/Adapters/embedder")};
    const std::string bert = sourcePath("Tests/Data/Models/bert");
    writeFile(adapter / "text", "the keel\n");
    const auto vectorsOf = [&](std::vector<std::string> words) {
        words.insert(words.begin(), {"embed", "--device", "cpu", "--file", adapter / "text"});
        return resultOf(words)["embeddings"];
    };
    keel::CpuExecutionContext context;
    keel::TextEncoder adapted{context, {bert, adapter.path()}};
    const json wanted = adapted.embed(std::vector<std::string>{"the keel"});
    CHECK(largestDifference(vectorsOf({bert}), wanted) > 1e-3);
    CHECK(largestDifference(vectorsOf({bert, "--adapter", adapter.path()}), wanted) < 1e-7);

    json config = json::parse(readFile(adapter / "adapter_config.json"));
    config["base_model_name_or_path"] = bert;
    writeFile(adapter / "adapter_config.json", config.dump());
    CHECK(largestDifference(vectorsOf({adapter.path()}), wanted) < 1e-7);
}

TEST_CASE("keel generate profiles on request, and reads numbers as decimal", "[cli]") {
    const std::vector<std::string> command{"generate", model(), "--prompt", "It", "--max-tokens", "010", "--profile"};
    const json result = resultOf(command);
    CHECK(result["ids"].size() == 10);
    CHECK(result["profile"]["step"].front()["name"] == "embed_tokens");
    CHECK(result["profile"]["prefill"].front()["seconds"] > 0);
    CHECK_THAT(runProgram("keel", command).messages, ContainsSubstring("layers.*.mlp.down_proj"));
}

TEST_CASE("The sample that replays its own graph gets every frame right", "[cuda]") {
    contextOn(Cuda::id);
    CHECK(runProgram("sample-host-graph", {}).output == "10000 frames, 0 wrong values, 0 allocations\n");
    CHECK(runProgram("sample-operator", {}).output == "relu(x^2 - 4): 0 0 5 12\nits slopes: 0 0 6 8\n");
}

TEST_CASE("keel devices ends with the CPU", "[cli]") {
    const json result = resultOf({"devices"});
    CHECK(result["devices"].back()["id"] == "cpu");
    CHECK(result.contains("whyNoGpu") == (result["devices"].size() == 1));
}

TEST_CASE("keel answers bad input with 1, bad usage with 2, and either with one line", "[cli]") {
    const auto check = [](int status, const std::string& words, const std::vector<std::string>& arguments) {
        const Outcome outcome = runProgram("keel", arguments);
        CHECK_THAT(outcome.messages, ContainsSubstring(words));
        CHECK(outcome.status == status);
        CHECK(outcome.output.empty());
        CHECK(std::ranges::count(outcome.messages, '\n') == 1);
    };
    check(1, "no-such-model", {"footprint", "no-such-model"});
    check(1, "no-such-file", {"score", model(), "--file", "no-such-file"});
    check(1, "past the context of 2", {"generate", model(), "--prompt", "one two three", "--context", "2"});
    check(1, "no context fits", {"footprint", model(), "--budget", "0.5MB"});
    check(1, "unknown target", {"footprint", model(), "--target", "h1"});
    check(2, "unknown command 'generat'", {"generat"});
    check(2, "--prompt", {"generate", model()});
    check(2, "unknown option '--promt'", {"generate", model(), "--promt", "It"});
    check(2, "expected a command first", {"--json", "devices"});
    check(1, "--headroom is more than", {"footprint", model(), "--budget", "1GiB", "--headroom", "2GiB"});
    const std::string vit = sourcePath("Tests/Data/Models/vit");
    check(1, "without --file", {"classify", vit, "--file", sourcePath("Tests/Data/Vision/wide.jpg")});
    check(1, "with --file", {"classify", sourcePath("Tests/Data/Models/bert-classifier"), "lines.txt"});
    check(1, "[a,b.jpg]: no such file", {"classify", vit, "[a,b.jpg]"});
    check(2, "--weights", {"footprint", model(), "--weights", "fp64"});
    check(2, "--device", {"footprint", model(), "--device", "tpu"});
    check(2, "--budget", {"footprint", model(), "--budget", "lots"});
    CHECK_THAT(runProgram("keel", {"generate", "--help"}).output, ContainsSubstring("--top-p"));
}

TEMPLATE_TEST_CASE("keel embed gives a vector for each line, however lines end", "[cli]", Cpu, Cuda) {
    const std::string device = toString(contextOn(TestType::id)->getDeviceId());
    const std::string bert = sourcePath("Tests/Data/Models/bert");
    const json expected = json::parse(readFile(bert + "/expected.json"));
    const TemporaryFolder folder;
    const std::string file = folder / "lines.txt";
    const std::vector<std::string> command{"embed", bert, "--file", file, "--device", device, "--weights", "fp32"};
    for (const std::string ending : {"\n", "\r\n", "\r"}) {
        std::string text = "\xEF\xBB\xBF";
        for (const json& line : expected["texts"]) text += line.get<std::string>() + ending;
        writeFile(file, ending == "\n" ? text.substr(0, text.size() - 1) : text);
        const json result = resultOf(command);
        CHECK(largestDifference(result["embeddings"], expected["values"]) < 2e-5);
        CHECK(result["allocationsWhileRunning"] == 0);
        CHECK(result["allocatedBytes"] ==
              resultOf({"footprint", bert, "--device", device, "--weights", "fp32"})["total"]);
    }
    CHECK(std::ranges::count(runProgram("keel", command).output, '\n') == std::ssize(expected["texts"]));

    const Outcome tooLong = runProgram("keel", {"embed", bert, "--file", file, "--context", "20"});
    CHECK(tooLong.status == 1);
    CHECK_THAT(tooLong.messages, ContainsSubstring("lines.txt: line 1 has") && ContainsSubstring("--truncate"));
    const json cut = resultOf({"embed", bert, "--file", file, "--context", "20", "--truncate", "--weights", "fp32"});
    CHECK(largestDifference(cut["embeddings"], expected["variants"]["short"]["values"]) < 2e-5);
}

TEST_CASE("keel classify gives the likeliest labels of lines and of images", "[cli]") {
    const std::string bert = sourcePath("Tests/Data/Models/bert-classifier");
    const json expected = json::parse(readFile(bert + "/expected.json"));
    const TemporaryFolder folder;
    writeFile(folder / "lines", expected["texts"][0].get<std::string>() + "\n");
    const json labels = resultOf(
        {"classify", bert, "--file", folder / "lines", "--top", "2", "--weights", "fp32"})["results"][0]["labels"];
    const std::vector<double> wanted = expected["probabilities"][0];
    const auto best = std::ranges::max_element(wanted);
    REQUIRE(labels.size() == 2);
    CHECK(labels[0]["label"] == "class " + std::to_string(best - wanted.begin()));
    CHECK(std::abs(labels[0]["probability"].get<double>() - *best) < 1e-5);

    const std::string vit = sourcePath("Tests/Data/Models/vit");
    const std::string image = folder / "a \"phöto\".jpg";
    std::filesystem::copy(sourcePath("Tests/Data/Vision/wide.jpg"), image);
    keel::CpuExecutionContext context;
    const keel::Classification answer =
        keel::ImageClassifier{context, vit}.classify(std::vector<std::filesystem::path>{image}).at(0);
    const json results = resultOf({"classify", vit, image, image, "--device", "cpu", "--sequences", "1"})["results"];
    REQUIRE(results.size() == 2);
    CHECK(results[1]["file"] == image);
    CHECK(results[1]["labels"].size() == 5);
    CHECK(results[1]["labels"][4]["label"] == "class " + std::to_string(answer.top(5).back()));

    CHECK(runProgram("keel", {"classify", vit}).status == 2);
    CHECK_THAT(runProgram("keel", {"generate", vit, "--prompt", "a"}).messages,
               ContainsSubstring("does not generate text"));
}

TEMPLATE_TEST_CASE("keel classify takes a folder, reports each bad image and gives the rest", "[cli]", Cpu, Cuda) {
    const std::string device = toString(contextOn(TestType::id)->getDeviceId());
    const std::string vit = sourcePath("Tests/Data/Models/vit");
    const std::string photo = readFile(sourcePath("Tests/Data/Vision/wide.jpg"));
    const TemporaryFolder folder;
    CHECK_THAT(runProgram("keel", {"classify", vit, folder.path()}).messages, ContainsSubstring("has no images"));
    for (const char* const name : {"a.jpg", "c.jpg", "e.JPG", "._a.jpg"}) writeFile(folder / name, photo);
    writeFile(folder / "b.jpg", photo.substr(0, photo.size() / 2));
    writeFile(folder / "d.png", "");
    writeFile(folder / "notes.txt", "not an image");

    const Outcome outcome =
        runProgram("keel", {"classify", vit, folder.path(), "absent", "--device", device, "--json"});
    CHECK(outcome.status == 1);
    CHECK_THAT(outcome.messages,
               ContainsSubstring("b.jpg") && ContainsSubstring("d.png") && ContainsSubstring("3 of 6"));
    const json results = json::parse(outcome.output)["results"];
    REQUIRE(results.size() == 6);
    for (std::size_t i = 0; i < results.size(); ++i) CHECK(results[i].contains(i % 2 == 0 ? "labels" : "error"));
    CHECK(results[4]["file"] == (folder / "e.JPG").string());
    CHECK(results[4]["labels"][0]["index"] == results[0]["labels"][0]["index"]);
}

TEST_CASE("keel embed gives a vector for each image, and reports a bad one", "[cli]") {
    const std::string dinov2 = sourcePath("Tests/Data/Models/dinov2");
    const json expected = json::parse(readFile(dinov2 + "/expected.json"));
    const std::string image = sourcePath("Tests/Data") / expected["images"][0].get<std::string>();
    const std::vector<double> wanted = expected["embeddings"]["values"][0];
    const Outcome outcome = runProgram("keel", {"embed", dinov2, "absent", image, "--weights", "fp32", "--json"});
    CHECK(outcome.status == 1);
    CHECK_THAT(outcome.messages, ContainsSubstring("1 of 2 images could not be embedded"));
    const json results = json::parse(outcome.output)["embeddings"];
    CHECK(results.at(0).contains("error"));
    CHECK(results.at(1)["file"] == image);
    REQUIRE(results[1]["embedding"].size() == wanted.size());
    for (std::size_t i = 0; i < wanted.size(); ++i)
        CHECK(std::abs(results[1]["embedding"][i].get<double>() - wanted[i]) < 2e-5);

    const std::string row = runProgram("keel", {"embed", dinov2, image}).output;
    CHECK(row.starts_with(image + '\t'));
    CHECK(std::ranges::count(row.substr(image.size()), ' ') + 1 == std::ssize(wanted));
    CHECK_THAT(runProgram("keel", {"embed", dinov2, "--file", image}).messages, ContainsSubstring("embeds images"));
    CHECK_THAT(runProgram("keel", {"embed", sourcePath("Tests/Data/Models/bert"), image}).messages,
               ContainsSubstring("embeds the lines of a text"));
}

TEST_CASE("keel states an image model's bound, and keeps to it", "[cli]") {
    const std::string vit = sourcePath("Tests/Data/Models/vit");
    const json usual = resultOf({"footprint", vit, "--target", "l4"});
    const json small = resultOf({"footprint", vit, "--target", "l4", "--image-memory", "24MiB"});
    CHECK(small["images"] == 24 << 20);
    CHECK(usual["peak"].get<std::size_t>() - small["peak"].get<std::size_t>() == 1000 << 20);

    const TemporaryFolder folder;
    writeFile(folder / "long.jpg", readFile(sourcePath("Tests/Data/Vision/wide.jpg")) + std::string(25 << 20, '\0'));
    std::vector<std::string> command{"classify", vit, folder / "long.jpg", "--device", "cpu"};
    CHECK(runProgram("keel", command).status == 0);
    command.insert(command.end(), {"--image-memory", "24MiB"});
    CHECK_THAT(runProgram("keel", command).messages, ContainsSubstring("--image-memory"));
}

TEST_CASE("keel rerank orders lines by a real reranker's scores", "[cli][real]") {
    const json expected = json::parse(readFile(sourcePath("Tests/Data/Models/Learnt/ms-marco.json")));
    const TemporaryFolder folder;
    std::string text;
    for (const json& line : expected["passages"]) text += line.get<std::string>() + "\n";
    writeFile(folder / "lines", text);
    try {
        keel::findModelFolder(expected["model"].get<std::string>());
    } catch (const std::runtime_error& error) {
        SKIP(error.what());
    }
    const json result =
        resultOf({"rerank", expected["model"], "--query", expected["query"], "--file", folder / "lines", "--top", "1"});
    CHECK(largestDifference(result["scores"], expected["values"]) < 1e-4);
    REQUIRE(result["results"].size() == 1);
    CHECK(result["results"][0]["line"] ==
          std::ranges::max_element(expected["values"]) - expected["values"].begin() + 1);
}

TEST_CASE("Ctrl-C, a closed pipe and a full disk end keel cleanly", "[cli]") {
    const std::vector<std::string> command{"generate", model(), "--prompt", "It was", "--temperature", "0"};
    std::array<int, 2> ends{};
    REQUIRE(pipe2(ends.data(), O_CLOEXEC) == 0);
    // With the pipe full, the command cannot finish before it is interrupted.
    const std::string filling(fcntl(ends[1], F_GETPIPE_SZ), 'x');
    REQUIRE(write(ends[1], filling.data(), filling.size()) == std::ssize(filling));
    const Outcome interrupted = runProgram("keel", command, {.output = ends[1]}, [](pid_t child) {
        usleep(300'000);
        kill(child, SIGINT);
    });
    CHECK(interrupted.status == 128 + SIGINT);
    CHECK(interrupted.messages.empty());

    close(ends[0]);
    const Outcome unread = runProgram("keel", command, {.output = ends[1]});
    close(ends[1]);
    CHECK(unread.status == 128 + SIGPIPE);
    CHECK(unread.messages.empty());

    const int full = open("/dev/full", O_WRONLY | O_CLOEXEC);
    const Outcome unsaved = runProgram("keel", command, {.output = full});
    CHECK(runProgram("keel", {"--help"}, {.output = full}).status == 1);
    close(full);
    CHECK(unsaved.status == 1);
    CHECK(unsaved.messages == "keel: cannot write to standard output: No space left on device\n");
}

TEST_CASE("keel says when the host is out of memory", "[cli]") {
    if (KEEL_IS_SANITIZED) SKIP("a sanitizer has taken over malloc");
    const std::string tokenizer = sourcePath("Tests/Data/Tokenizers/gpt2");
    const TemporaryFolder folder;
    const std::string endless = folder / "text";
    std::string words;
    while (words.size() < 100'000'000) words += "\x01 ";
    writeFile(endless, words);
    const Outcome outcome = runProgram("keel", {"tokenize", tokenizer, "--file", endless}, {}, [](pid_t child) {
        constexpr rlimit cap{512U << 20, 512U << 20};
        CHECK(prlimit(child, RLIMIT_DATA, &cap, nullptr) == 0);
    });
    CHECK(outcome.status == 1);
    CHECK(outcome.messages == "keel: the host is out of memory\n");
}
