#include <algorithm>
#include <array>
#include <cstddef>
#include <format>
#include <numeric>
#include <optional>
#include <random>
#include <vector>

#include "Bench.h"

import Keel;

namespace keel::bench {
namespace {

constexpr int scratchpads = 100'000;

/// Times single calls. Each time includes one reading of the clock.
class Timings {
public:
    template <class Call>
    void time(Call call) {
        const Clock::time_point start = Clock::now();
        call();
        const Clock::time_point end = Clock::now();
        nanoseconds_.push_back(static_cast<float>(secondsBetween(start, end) * 1e9));
    }

    void report(Run& run, const std::string& name) {
        std::ranges::sort(nanoseconds_);
        const auto percentile = [&](std::size_t percent) { return nanoseconds_[nanoseconds_.size() * percent / 100]; };
        const double mean = std::accumulate(nanoseconds_.begin(), nanoseconds_.end(), 0.0) / nanoseconds_.size();
        run.add({name, percentile(50), "ns", "median"});
        run.add({name + ".p90", percentile(90), "ns"});
        run.add({name + ".p99", percentile(99), "ns"});
        run.add({name + ".mean", mean, "ns"});
    }

private:
    std::vector<float> nanoseconds_;
};

}  // namespace

void measureScratchpad(Run& run) {
    if (!run.wantsAnyOf("scratchpad.")) return;
    CudaExecutionContext first{DeviceId::parse(run.device)};
    CudaExecutionContext second{first.getDeviceId()};
    second.setScratchPool(first.getScratchPool());

    std::mt19937_64 random{1234};
    std::uniform_int_distribution counts{1, 100};
    std::poisson_distribution<std::size_t> sizes{1024};
    constexpr std::array kinds{MemoryKind::Host, MemoryKind::Pinned, MemoryKind::Device};
    std::array<Timings, kinds.size()> allocations;
    Timings creation;
    Timings destruction;
    Timings clock;
    for (int round = 0; round < scratchpads; ++round) {
        std::optional<DynamicScratchpad> scratchpad;
        creation.time([&] { scratchpad.emplace(round % 2 == 0 ? first : second); });
        for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
            for (int left = counts(random); left > 0; --left) {
                const std::size_t bytes = std::min(sizes(random), std::size_t{64} << 20);
                allocations[kind].time([&] { scratchpad->allocate(kinds[kind], bytes, alignof(std::max_align_t)); });
            }
        }
        destruction.time([&] { scratchpad.reset(); });
        clock.time([] {});
    }
    allocations[0].report(run, "scratchpad.host");
    allocations[1].report(run, "scratchpad.pinned");
    allocations[2].report(run, "scratchpad.device");
    creation.report(run, "scratchpad.create");
    destruction.report(run, "scratchpad.destroy");
    clock.report(run, "scratchpad.clock");
}

}  // namespace keel::bench
