/// Include it after every standard header.
#pragma once

#include <memory>
#include <type_traits>
#include <vector>

import Keel.Test;

namespace keel::test {

inline std::unique_ptr<IExecutionContext> cpuRanks(int count) {
    return makeGroup(std::vector(count, DeviceId::cpu()), {.cpuThreads = 1});
}

/// What each of so many ranks returns. Catch2 is not for threads, so check it afterwards.
template <class Work>
auto onCpuRanks(int count, const Work& work) {
    std::vector<std::invoke_result_t<Work, IExecutionContext&>> results(count);
    forEachRank(*cpuRanks(count), [&](IExecutionContext& rank) { results[rank.getSpec().rank.index] = work(rank); });
    return results;
}

}  // namespace keel::test
