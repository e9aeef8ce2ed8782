// The keel program, run as a user would.

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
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
#include "Support/Files.h"

import Keel.Test;

using namespace keel::test;
using Catch::Matchers::ContainsSubstring;
using nlohmann::json;

namespace {

struct Outcome {
    int status = -1;
    std::string output;
    std::string messages;
};

/// Runs a program from the folder that the tests are in. If a signal ends it, the status is 128 more than its number,
/// as in a shell. Its output goes to `output` if that is a descriptor.
Outcome runProgram(const std::string& name, std::vector<std::string> arguments, int output = -1,
                   const std::function<void(pid_t)>& meanwhile = {}) {
    const TemporaryFolder folder;
    arguments.insert(arguments.begin(), std::filesystem::read_symlink("/proc/self/exe").replace_filename(name));
    std::vector<char*> argv(arguments.size() + 1);
    std::ranges::transform(arguments, argv.begin(), [](std::string& argument) { return argument.data(); });

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, (folder / "output").c_str(), O_WRONLY | O_CREAT, 0600);
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, (folder / "messages").c_str(), O_WRONLY | O_CREAT, 0600);
    if (output >= 0) posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    // Whatever runs the tests may ignore signals, and a child would inherit that.
    posix_spawnattr_t attributes;
    sigset_t signals;
    sigfillset(&signals);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
    pid_t child = 0;
    const int spawned = posix_spawn(&child, argv[0], &files, &attributes, argv.data(), environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    REQUIRE(spawned == 0);
    if (meanwhile) meanwhile(child);
    int status = 0;
    REQUIRE(waitpid(child, &status, 0) == child);
    return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), readFile(folder / "output"),
            readFile(folder / "messages")};
}

json resultOf(std::vector<std::string> arguments) {
    arguments.emplace_back("--json");
    const Outcome outcome = runProgram("keel", arguments);
    INFO(outcome.messages);
    REQUIRE(outcome.status == 0);
    return json::parse(outcome.output);
}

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

    const Outcome streamed = runProgram("keel", command);
    CHECK(streamed.output == expected["greedyText"].get<std::string>() + "\n");
    CHECK_THAT(streamed.messages, ContainsSubstring(device) && ContainsSubstring("tokens/s"));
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

    const std::string budget = std::to_string(whole["peak"].get<std::size_t>() + 1023);
    const json fitted =
        resultOf({"footprint", folder.path(), "--target", "h100", "--budget", budget, "--headroom", "1KiB"});
    CHECK(fitted["context"] < whole["context"]);
    CHECK(fitted["peak"] < whole["peak"]);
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
    CHECK(runProgram("sample-operator", {}).output == "relu(x^2 - 4): 0 0 5 12\n");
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
    check(2, "--weights", {"footprint", model(), "--weights", "fp64"});
    check(2, "--device", {"footprint", model(), "--device", "tpu"});
    check(2, "--budget", {"footprint", model(), "--budget", "lots"});
    CHECK_THAT(runProgram("keel", {"generate", "--help"}).output, ContainsSubstring("--top-p"));
}

TEST_CASE("A program that holds a model until it exits ends quietly", "[cuda]") {
    contextOn(Cuda::id);
    for (int round = 0; round < 20; ++round) {
        const Outcome outcome = runProgram("keel-test-exit", {model()});
        CHECK(outcome.status == 0);
        CHECK(outcome.output + outcome.messages == "");
    }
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

    const Outcome broken = runProgram("keel", {"classify", vit, image, folder / "lines"});
    CHECK(broken.status == 1);
    CHECK_THAT(broken.messages, ContainsSubstring(folder / "lines"));
    CHECK(runProgram("keel", {"classify", vit}).status == 2);
    CHECK_THAT(runProgram("keel", {"generate", vit, "--prompt", "a"}).messages,
               ContainsSubstring("does not generate text"));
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
    const Outcome interrupted = runProgram("keel", command, ends[1], [](pid_t child) {
        usleep(300'000);
        kill(child, SIGINT);
    });
    CHECK(interrupted.status == 128 + SIGINT);
    CHECK(interrupted.messages.empty());

    close(ends[0]);
    const Outcome unread = runProgram("keel", command, ends[1]);
    close(ends[1]);
    CHECK(unread.status == 128 + SIGPIPE);
    CHECK(unread.messages.empty());

    const int full = open("/dev/full", O_WRONLY | O_CLOEXEC);
    const Outcome unsaved = runProgram("keel", command, full);
    close(full);
    CHECK(unsaved.status == 1);
    CHECK(unsaved.messages == "keel: cannot write to standard output: No space left on device\n");
}
