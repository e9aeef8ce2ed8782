// The keel program, run as a user would.

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>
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

/// Runs a program from the folder that the tests are in.
Outcome runProgram(const std::string& name, std::vector<std::string> arguments) {
    const TemporaryFolder folder;
    arguments.insert(arguments.begin(), std::filesystem::read_symlink("/proc/self/exe").replace_filename(name));
    std::vector<char*> argv(arguments.size() + 1);
    std::ranges::transform(arguments, argv.begin(), [](std::string& argument) { return argument.data(); });

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, (folder / "output").c_str(), O_WRONLY | O_CREAT, 0600);
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, (folder / "messages").c_str(), O_WRONLY | O_CREAT, 0600);
    pid_t child = 0;
    const int spawned = posix_spawn(&child, argv[0], &files, nullptr, argv.data(), environ);
    posix_spawn_file_actions_destroy(&files);
    REQUIRE(spawned == 0);
    int status = 0;
    REQUIRE(waitpid(child, &status, 0) == child);
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, readFile(folder / "output"), readFile(folder / "messages")};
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
