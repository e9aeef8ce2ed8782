// keel train, and its footprint.

#include <fcntl.h>
#include <sys/types.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "FineTuning/TrainingFiles.h"
#include "Support/Checks.h"
#include "Support/FileSizeLimit.h"
#include "Support/Programs.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;
using Catch::Matchers::ContainsSubstring;
using nlohmann::json;

namespace {

using Words = std::vector<std::string>;

Words operator+(Words first, const Words& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

struct Job {
    explicit Job(const std::string& lines = sums(12)) { writeFile(data, lines); }

    Words train(const std::string& output, const Words& options) const {
        return Words{"train", tinyModel(), "--file", data, "--output", folder / output} + options;
    }

    /// Until the run's log has grown to this many steps, or for ten seconds.
    void awaitSteps(const std::string& output, std::ptrdiff_t steps) const {
        const std::filesystem::path log = folder / output / "log.jsonl";
        for (int wait = 0; wait < 10'000 && !(exists(log) && std::ranges::count(readFile(log), '\n') >= steps); ++wait)
            std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }

    /// As two ranks under mpiexec.
    Outcome launch(const Words& arguments, const std::function<void(pid_t)>& meanwhile = {}) const {
        const Words launcher{"mpiexec",
                             "-n",
                             "2",
                             "sh",
                             "-c",
                             R"(echo $$ > "$0${PMI_RANK:-$OMPI_COMM_WORLD_RANK}"; exec "$@")",
                             folder / "rank",
                             std::filesystem::read_symlink("/proc/self/exe").replace_filename("keel")};
        Outcome outcome =
            runProgram("/usr/bin/env", launcher + arguments + Words{"--device", "cpu", "--json"}, {}, meanwhile);
        if (outcome.status == 127) SKIP("there is no mpiexec");
        return outcome;
    }

    void signalRank(int rank, int signal) const {
        const std::filesystem::path file = folder / ("rank" + std::to_string(rank));
        if (exists(file)) kill(std::stoi(readFile(file)), signal);
    }

    TemporaryFolder folder;
    std::filesystem::path data = folder / "data.jsonl";
};

void checkSameLosses(const json& found, const json& expected) {
    REQUIRE(found["losses"].size() == expected["losses"].size());
    for (std::size_t step = 0; step < found["losses"].size(); ++step)
        CHECK(std::abs(found["losses"][step].get<double>() - expected["losses"][step].get<double>()) < 1e-3);
}

}  // namespace

TEMPLATE_TEST_CASE("keel train teaches answers, in the memory that keel footprint states", "[cli][training]", Cpu,
                   Cuda) {
    contextOn(TestType::id);
    const Job job{sums(5)};
    const Words options{"--device", toString(TestType::id), "--lora", "8", "--context", "16", "--sequences", "3"};
    const json result = resultOf(job.train("tuned", options + Words{"--steps", "60", "--learning-rate", "5e-3"}));
    REQUIRE(result["losses"].size() == 60);
    CHECK(result["losses"].back() < 0.1);
    CHECK(result["allocatedBytes"] == result["plannedBytes"]);
    CHECK(result["allocationsWhileRunning"] == 0);
    CHECK(resultOf({"generate", job.folder / "tuned", "--raw", "--prompt", "Twice 16 is"})["text"] == " 32");

    const json planned = resultOf(Words{"footprint", tinyModel(), "--train"} + options);
    CHECK(planned["total"] == result["plannedBytes"]);
    std::size_t sum = 0;
    for (const char* const part : {"weights", "gradients", "optimizer", "activations"}) {
        CHECK(planned[part] > 0);
        sum += planned[part].get<std::size_t>();
    }
    CHECK(planned["total"] == sum);
}

TEST_CASE("keel train needs no options, and shows its progress", "[cli][training]") {
    const Job job;
    const Outcome outcome = runProgram("keel", job.train("tuned", {"--validate", job.data}));
    CHECK(outcome.status == 0);
    CHECK_THAT(outcome.messages, ContainsSubstring("12 examples, 3 steps") && ContainsSubstring("step 3/3: loss") &&
                                     ContainsSubstring("tokens/s, 0s left") && ContainsSubstring("validation loss"));
    CHECK_THAT(outcome.output, ContainsSubstring("The model is in"));
}

TEST_CASE("keel footprint --train needs only config.json, and fits a budget", "[cli][training]") {
    const TemporaryFolder folder;
    writeFile(folder / "config.json", R"({"model_type": "gpt2"})");
    const Words plan{"footprint", folder.path(), "--train", "--target", "h100", "--weights", "bf16"};
    const json small = resultOf(plan + Words{"--budget", "4GiB", "--context", "1024"});
    CHECK(small["parameters"] == 124'439'808);
    CHECK(small["peak"].get<std::size_t>() + small["driver"].get<std::size_t>() <= std::size_t{4} << 30);
    CHECK(resultOf(plan + Words{"--budget", "16GiB"})["sequences"] > small["sequences"]);
    CHECK_THAT(runProgram("keel", plan + Words{"--budget", "300MiB"}).messages,
               ContainsSubstring("no training step fits in 300") && ContainsSubstring("is left for the driver"));
    CHECK(runProgram("keel", {"footprint", folder.path(), "--lora", "4"}).status == 2);

    writeFile(folder / "config.json", R"({"model_type": "gpt2", "n_embd": 2400})");
    const Words onSmallCards{"footprint", folder.path(), "--train", "--target", "12GiB", "--chunk", "64", "--ranks"};
    const json fewest = resultOf(onSmallCards + Words{"fewest"});
    CHECK(fewest["fits"] == true);
    CHECK(resultOf(onSmallCards + Words{std::to_string(fewest["rankCount"].get<int>() - 1)})["fits"] == false);
}

TEST_CASE("keel train names every bad line, and makes nothing", "[cli][training]") {
    std::string lines = sums(2);
    for (int line = 3; line <= 30; ++line) lines += "{\"txet\": \"\\u001b[2J\"}\n";
    const Job job{lines};
    const Outcome outcome = runProgram("keel", job.train("tuned", {}));
    CHECK(outcome.status == 1);
    CHECK(std::ranges::count(outcome.messages, '\n') == 28);
    CHECK_THAT(outcome.messages, ContainsSubstring("data.jsonl, line 3: ") && ContainsSubstring("line 30: "));
    CHECK(!exists(job.folder / "tuned"));
    CHECK(runProgram("keel", job.train("tuned", {"--steps", "2", "--epochs", "2"})).status == 2);
}

TEST_CASE("Ctrl-C saves first", "[cli][training]") {
    const Job job;
    const Words options{"--device", "cpu", "--lora", "2", "--chunk", "16", "--schedule", "constant", "--json"};
    const int signal = GENERATE(SIGINT, SIGTERM, SIGHUP);
    const Outcome stopped =
        runProgram("keel", job.train("tuned", options + Words{"--steps", "5000"}), {}, [&](pid_t run) {
            job.awaitSteps("tuned", 2);
            kill(run, signal);
        });
    CHECK(stopped.status == 130);
    const std::size_t steps = json::parse(stopped.output)["losses"].size();
    CHECK(!exists(job.folder / "tuned/adapter_model.safetensors"));

    const Outcome resumed =
        runProgram("keel", job.train("tuned", options + Words{"--steps", std::to_string(steps + 1), "--resume"}));
    CHECK(resumed.status == 0);
    CHECK_THAT(resumed.messages, ContainsSubstring("resuming after step " + std::to_string(steps)));
}

TEST_CASE("Under nohup, a run goes on past a hang-up", "[cli][training]") {
    const Job job;
    const Words keel{std::filesystem::read_symlink("/proc/self/exe").replace_filename("keel")};
    const Words options{"--device", "cpu", "--lora", "2", "--chunk", "16", "--steps", "40"};
    const Outcome outcome = runProgram("/usr/bin/nohup", keel + job.train("tuned", options), {}, [&](pid_t run) {
        job.awaitSteps("tuned", 1);
        kill(run, SIGHUP);
    });
    CHECK(outcome.status == 0);
    CHECK(exists(job.folder / "tuned/adapter_model.safetensors"));
}

TEST_CASE("keel train warns of a loss that has blown up", "[cli][training]") {
    const Job job{R"({"text": "It was a fine morning."})"};
    const Words options{"--device", "cpu", "--steps", "3", "--schedule", "constant", "--json", "--learning-rate"};
    const Outcome wild = runProgram("keel", job.train("wild", options + Words{"1"}));
    CHECK(wild.status == 0);
    CHECK_THAT(wild.messages, ContainsSubstring("warning: the loss blew up at step 2"));
    CHECK(json::parse(wild.output).contains("warning"));
    CHECK(!json::parse(runProgram("keel", job.train("tame", options + Words{"1e-4"})).output).contains("warning"));
}

TEST_CASE("Ctrl-C saves though it has ended the reader of the messages too", "[cli][training]") {
    const Job job;
    std::array<int, 2> ends{};
    REQUIRE(pipe2(ends.data(), O_CLOEXEC) == 0);
    close(ends[0]);
    const Words options{"--device", "cpu", "--lora", "2", "--chunk", "16", "--steps", "5000"};
    const Outcome stopped = runProgram("keel", job.train("tuned", options), {.messages = ends[1]}, [&](pid_t run) {
        job.awaitSteps("tuned", 2);
        kill(run, SIGINT);
    });
    close(ends[1]);
    CHECK(stopped.status == 130);
    CHECK(exists(job.folder / "tuned/training.checkpoint"));
}

TEST_CASE("keel train names a file that it cannot write", "[cli][training]") {
    const Job job;
    const FileSizeLimit limit{1 << 20};
    const Outcome outcome = runProgram("keel", job.train("tuned", {"--device", "cpu", "--steps", "1"}));
    CHECK(outcome.status == 1);
    CHECK_THAT(outcome.messages, ContainsSubstring("model.safetensors: cannot be written"));
}

TEST_CASE("A run that is killed at random moments always resumes, to the same bytes", "[cli][training]") {
    const Job job;
    const Words options{"--device",  "cpu", "--threads", "1",  "--lora",       "4", "--chunk", "16",
                        "--dropout", "0.1", "--steps",   "24", "--save-every", "1", "--resume"};
    resultOf(job.train("whole", options));

    std::mt19937 random{3};
    for (std::ptrdiff_t steps = 0; steps <= 24; steps += 2) {
        const Outcome outcome = runProgram("keel", job.train("tuned", options), {}, [&](pid_t run) {
            if (steps > 0) job.awaitSteps("tuned", steps);
            std::this_thread::sleep_for(std::chrono::microseconds{random() % (steps > 0 ? 8'000 : 40'000)});
            kill(run, SIGKILL);
        });
        INFO(outcome.messages);
        REQUIRE((outcome.status == 128 + SIGKILL || outcome.status == 0));
    }
    resultOf(job.train("tuned", options));
    CHECK((contentsOf(job.folder / "tuned") == contentsOf(job.folder / "whole")));
}

TEST_CASE("keel train gives one rank's losses on two, in one process and under mpiexec", "[cli][training][ranks]") {
    const Job job;
    const Words sizes{"--threads", "1", "--weights", "fp32", "--chunk", "24"};
    const Words options = sizes + Words{"--steps", "3"};
    const json together = resultOf(job.train("together", options + Words{"--device", "cpu,cpu"}));
    checkSameLosses(together, resultOf(job.train("alone", options + Words{"--device", "cpu", "--accumulate", "2"})));
    const json planned =
        resultOf(Words{"footprint", tinyModel(), "--train", "--device", "cpu", "--ranks", "2"} + sizes);
    REQUIRE(together["ranks"].size() == 2);
    for (const json& rank : together["ranks"]) {
        CHECK(rank["plannedBytes"] == planned["total"]);
        CHECK(rank["allocatedBytes"] == planned["total"]);
    }

    const Outcome launched = job.launch(job.train("launched", options));
    INFO(launched.messages);
    REQUIRE(launched.status == 0);
    CHECK(json::parse(launched.output)["ranks"] == together["ranks"]);
    CHECK(launched.messages.find("12 examples") == launched.messages.rfind("12 examples"));
    CHECK((contentsOf(job.folder / "launched") == contentsOf(job.folder / "together")));
}

TEST_CASE("A run resumes on three ranks after one of two was stopped or killed", "[cli][training][ranks]") {
    const Job job;
    const int signal = GENERATE(SIGINT, SIGKILL);
    const Words options{"--threads", "1",  "--weights",  "fp32",     "--lora",  "2",
                        "--chunk",   "16", "--schedule", "constant", "--resume"};
    const Words saving{"--steps", "5000", "--rank-timeout", "20", "--save-every", signal == SIGKILL ? "1" : "5000"};
    const Outcome stopped = job.launch(job.train("tuned", options + saving), [&](pid_t) {
        job.awaitSteps("tuned", 3);
        job.signalRank(1, signal);
    });
    INFO(stopped.messages);
    REQUIRE(stopped.status != 0);
    const std::int64_t saved = TrainingCheckpoint{job.folder / "tuned/training.checkpoint"}.steps();
    CHECK(saved >= 2);
    if (signal == SIGINT)
        CHECK_THAT(stopped.messages, ContainsSubstring("stopped after step " + std::to_string(saved)));

    const Words rest = options + Words{"--steps", std::to_string(saved + 2), "--device"};
    checkSameLosses(resultOf(job.train("tuned", rest + Words{"cpu,cpu,cpu"})),
                    resultOf(job.train("whole", rest + Words{"cpu", "--accumulate", "2"})));
}
