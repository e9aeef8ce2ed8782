// Language models that are split over several devices.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "Common/Require.h"

#include "CApi/Model.h"

import Keel.ByName;

using namespace keel;
using namespace keel::capi;

std::unique_ptr<IExecutionContext> capi::contextOf(const char* device, int threads, const KeelGroupOptions* group) {
    const KeelGroupOptions given = readStruct(group, "group");
    const int lent = (given.ncclComm != nullptr ? 1 : 0) + (given.mpiComm != nullptr ? 1 : 0);
    require(lent + (given.launched != 0 ? 1 : 0) <= 1,
            "a group takes only one of 'launched', 'ncclComm' and 'mpiComm'");
    GroupOptions options{.cpuThreads = threads};
    if (given.timeout != 0) options.timeout = std::chrono::milliseconds{given.timeout};
    if (lent == 0) return contextOn(device != nullptr ? device : "auto", options, given.launched != 0);

    auto context =
        device != nullptr ? makeContext(DeviceId::parse(device), threads) : makeBestContext(nullptr, threads);
    given.ncclComm != nullptr ? joinNccl(*context, given.ncclComm, options) : joinMpi(*context, given.mpiComm, options);
    return context;
}

void capi::writeRankMemory(KeelRankMemory* memory, const std::vector<RankMemory>& ranks, std::int32_t rank) {
    const RankMemory& own = entryOf(ranks, rank, "rank");
    writeStruct(
        memory, "memory",
        {.ranks = ranks.size(), .planned = own.plannedBytes, .allocated = own.allocatedBytes, .nccl = own.ncclBytes});
}

KeelStatus keelLaunchedRank(int32_t* rank, int32_t* ranks) {
    return guarded([&] {
        const Rank own = launchedRank().value_or(Rank{});
        *required(rank, "rank") = own.index;
        *required(ranks, "ranks") = own.count;
    });
}

KeelStatus keelModelFewestRanks(const char* folder, const char* target, const KeelModelOptions* options,
                                int32_t* ranks) {
    return guarded([&] {
        *required(ranks, "ranks") = 0;
        const KeelModelOptions given = readStruct(options, "options");
        const DeviceSpec card = describeTarget(required(target, "target"), given.threads);
        *ranks = Generator::fewestRanks(card, ModelConfig::read(filesOf(folder, given)), generatorOptionsOf(given))
                     .value_or(0);
    });
}

KeelStatus keelModelFollow(const char* folder, const char* device, const KeelModelOptions* options) {
    return guarded([&] {
        const KeelModelOptions given = readStruct(options, "options");
        const auto context = contextOf(device, given.threads, given.group);
        Generator::follow(*context, filesOf(folder, given));
    });
}

KeelStatus keelModelRankMemory(KeelModel* model, int32_t rank, KeelRankMemory* memory) {
    return guarded([&] { writeRankMemory(memory, runnerOf<Generator>(model, "be split").rankMemory(), rank); });
}
