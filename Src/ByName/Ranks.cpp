module;

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "Common/Require.h"

module Keel.ByName;

import Keel.Devices;
import Keel.Ranks;

namespace keel {

DeviceSpec asRank(DeviceSpec target, Rank rank) {
    constexpr int mostRanks = 1024;
    require(rank.count > 0 && rank.count <= mostRanks, "expected 1 to {} ranks, found {}", mostRanks, rank.count);
    require(rank.index >= 0 && rank.index < rank.count, "there is no rank {}: there are {}", rank.index, rank.count);
    target.rank = rank;
    return target;
}

std::unique_ptr<IExecutionContext> contextOn(std::string_view devices, const GroupOptions& options,
                                             bool joinsLaunched) {
    if (joinsLaunched && launchedRank()) return joinRanks(devices == "auto" ? "" : devices, options);
    if (devices == "auto") return makeBestContext(nullptr, options.cpuThreads);
    std::vector<DeviceId> list;
    for (std::size_t start = 0, end = 0; start <= devices.size(); start = end + 1) {
        end = std::min(devices.find(',', start), devices.size());
        list.push_back(DeviceId::parse(devices.substr(start, end - start)));
    }
    return makeGroup(list, options);
}

}  // namespace keel
