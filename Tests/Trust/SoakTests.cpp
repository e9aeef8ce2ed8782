// Long runs, in which memory must stay flat. Other work on the card disturbs them, so they run only when asked for.

#include <malloc.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <random>
#include <string>
#include <vector>

#if KEEL_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

#include "Support/Checks.h"
#include "Support/Faults.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

/// What the system says that the process holds.
struct Holdings {
    explicit Holdings([[maybe_unused]] DeviceId device) {
        malloc_trim(0);  // What malloc keeps in hand comes and goes by a few megabytes.
        std::int64_t size = 0;
        std::ifstream{"/proc/self/statm"} >> size >> residentBytes;
        residentBytes *= sysconf(_SC_PAGESIZE);
#if KEEL_HAS_CUDA
        std::size_t total = 0;
        if (device.type == DeviceType::Cuda) REQUIRE(cudaMemGetInfo(&freeOnCard, &total) == cudaSuccess);
#endif
    }

    std::int64_t residentBytes = 0;
    std::size_t freeOnCard = 0;
    std::int64_t resources = liveResources();
};

/// The first fifth of the rounds lets pools and caches fill.
void checkFlat(DeviceId device, int rounds, const std::function<void()>& round) {
    for (int done = 0; done < rounds / 5; ++done) round();
    const Holdings early{device};
    for (int done = rounds / 5; done < rounds; ++done) round();
    const Holdings late{device};
    CHECK(late.residentBytes - early.residentBytes < 1 << 20);
    CHECK(late.freeOnCard == early.freeOnCard);
    CHECK(late.resources == early.resources);
}

}  // namespace

TEMPLATE_TEST_CASE("Memory is flat over 100,000 tokens of requests that come and go", "[.soak]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Generator generator{*context, sourcePath("Tests/Data/Models/gemma3"), {.sequences = 8, .chunk = 64}};
    generator.warmUp();
    const std::size_t allocations = context->getMemoryUse().allocations;

    std::mt19937 random{1};
    std::map<SequenceId, std::int64_t> wanted;
    std::int64_t wrongLengths = 0;
    const auto step = [&] {
        if (wanted.size() < 12 && random() % 4 == 0) {
            const Request request{
                std::vector(1 + random() % 300, 3),
                static_cast<std::int64_t>(random() % 400),
                {.temperature = 1, .seed = random(), .repetitionPenalty = random() % 2 == 0 ? 1 : 1.2F},
                std::vector<std::int32_t>{}};
            wanted[generator.submit(request)] = request.maxTokens;
        }
        if (!wanted.empty() && random() % 100 == 0)
            generator.cancel(std::next(wanted.begin(), random() % wanted.size())->first);
        const Progress progress = generator.step();
        for (const Completion& completion : progress.completions) {
            const bool isWhole = std::ssize(completion.ids) == wanted.extract(completion.sequence).mapped();
            wrongLengths += isWhole || completion.stopReason == StopReason::Cancelled ? 0 : 1;
        }
        return progress.tokens.size();
    };
    checkFlat(TestType::id, 100, [&] {
        for (std::size_t tokens = 0; tokens < 1000;) tokens += step();
    });
    CHECK(wrongLengths == 0);
    CHECK(context->getMemoryUse().allocations == allocations);
}

TEMPLATE_TEST_CASE("Memory is flat over 100 loads", "[.soak]", Cpu, Cuda) {
    const auto generate = [] {
        const auto context = contextOn(TestType::id);
        return Generator{*context, sourcePath("Models/keel-tiny")}.generate({{5, 60, 700}, 8}).ids;
    };
    const std::vector<std::int32_t> expected = generate();
    checkFlat(TestType::id, 100, [&] { CHECK(generate() == expected); });
}
