module;

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Devices/Cpu/Machine.h"
#include "Ranks/Roster.h"

module Keel.Ranks;

import Keel.Compute;
import Keel.Devices;
import :Member;

namespace keel {
namespace {

constexpr std::size_t mostRanksInProcess = 256;
constexpr std::chrono::days longestTimeout{365};

void check(const GroupOptions& options) {
    require(options.timeout.count() > 0 && options.timeout <= longestTimeout,
            "a group's timeout must be from a millisecond to a year, not {} ms", options.timeout.count());
}

void checkFreeToJoin(IExecutionContext& context, const void* communicator, const GroupOptions& options) {
    check(options);
    require(communicator != nullptr, "the communicator to join is null");
    if (memberOf(context) != nullptr) throw std::logic_error{"this context is already one rank of a group"};
}

void checkOneProcessCanUse(std::span<const DeviceId> devices) {
    require(!devices.empty() && devices.size() <= mostRanksInProcess, "a process can have 1 to {} ranks, not {}",
            mostRanksInProcess, devices.size());
    const bool gpusCanBeShared = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE") != nullptr;
    for (const DeviceId device : devices) {
        require(device.type == devices.front().type, "ranks must be all GPUs or all CPUs, not {} and {}",
                toString(devices.front()), toString(device));
        require(device.type == DeviceType::Cpu || gpusCanBeShared || std::ranges::count(devices, device) == 1,
                "{} is listed twice, and each rank needs a GPU of its own", toString(device));
    }
}

std::vector<DeviceId> parseDevices(std::string_view list) {
    std::vector<DeviceId> devices;
    for (std::size_t begin = 0, end = 0; end != std::string_view::npos; begin = end + 1) {
        end = list.find(',', begin);
        devices.push_back(DeviceId::parse(list.substr(begin, end - begin)));
    }
    return devices;
}

int threadsOfEach(int ranksSharingCores, const GroupOptions& options) {
    return options.cpuThreads != 0 ? options.cpuThreads : std::max(Machine{}.usableCores() / ranksSharingCores, 1);
}

void join(IExecutionContext& context, std::unique_ptr<Member> member) {
    const Rank rank = member->rank();
    detail::internalsOf(context).join(rank, std::move(member));
}

/// `host` carries a GPU's messages, and all that a CPU sends. All ranks call this.
void joinThrough(IExecutionContext& context, std::unique_ptr<Member> host) {
    const bool isGpu = context.getDeviceId().type == DeviceType::Cuda;
    host->abortOnError([&] { host->agree("the type of device", isGpu ? "cuda" : "cpu"); });
    join(context, isGpu ? makeNcclRank(context, std::move(host)) : std::move(host));
}

/// The devices that the ranks on one machine take in turn.
std::vector<DeviceId> devicesForLaunched(std::string_view list) {
    if (!list.empty() && list != "cuda") return parseDevices(list);
    std::vector<DeviceId> gpus = listDevices().devices;
    gpus.pop_back();
    if (gpus.empty()) return {list.empty() ? DeviceId::cpu() : DeviceId::cuda(0)};
    return gpus;
}

std::unique_ptr<IExecutionContext> joinLaunched(Rank launched, std::string_view list, const GroupOptions& options) {
    std::unique_ptr<Member> host = makeMpiRank(nullptr, options.timeout);
    if (host->rank().count != launched.count) {
        throw std::runtime_error(
            formatted("this process is one of {} ranks, but MPI sees {}. The MPI library must be the launcher's own: "
                      "name it in KEEL_MPI_LIBRARY, and with srun choose --mpi=pmix or --mpi=pmi2",
                      launched.count, host->rank().count));
    }
    std::unique_ptr<IExecutionContext> context;
    host->abortOnError([&] {
        const Neighbours neighbours = meetNeighbours(*host);
        const std::vector<DeviceId> devices = devicesForLaunched(list);
        context =
            makeContext(devices[neighbours.index % devices.size()], threadsOfEach(neighbours.sharingCores, options));
    });
    joinThrough(*context, std::move(host));
    return context;
}

}  // namespace

std::unique_ptr<IExecutionContext> makeGroup(std::span<const DeviceId> devices, const GroupOptions& options) {
    check(options);
    checkOneProcessCanUse(devices);
    if (devices.size() == 1) return makeContext(devices.front(), options.cpuThreads);

    const auto count = static_cast<int>(devices.size());
    const int threads = devices.front().type == DeviceType::Cpu ? threadsOfEach(count, options) : 1;
    std::vector<std::unique_ptr<IExecutionContext>> contexts;
    for (const DeviceId device : devices) contexts.push_back(makeContext(device, threads));

    const auto roster = std::make_shared<Roster>(count, options.timeout);
    auto hosts = makeThreadRanks(roster, count * threads <= Machine{}.usableCores());
    runTogether(*roster, 0, count, [&](int rank) { joinThrough(*contexts[rank], std::move(hosts[rank])); });

    std::unique_ptr<IExecutionContext> first = std::move(contexts.front());
    contexts.erase(contexts.begin());
    memberOf(*first)->owned = std::move(contexts);
    return first;
}

std::unique_ptr<IExecutionContext> joinRanks(std::string_view devices, const GroupOptions& options) {
    check(options);
    if (const std::optional<Rank> launched = launchedRank()) return joinLaunched(*launched, devices, options);
    if (devices.empty()) return makeBestContext(nullptr, options.cpuThreads);
    return makeGroup(parseDevices(devices), options);
}

void joinNccl(IExecutionContext& context, void* ncclComm, const GroupOptions& options) {
    checkFreeToJoin(context, ncclComm, options);
    require(context.getDeviceId().type == DeviceType::Cuda, "NCCL joins GPUs, and this context is on the CPU");
    join(context, makeNcclRank(context, ncclComm, options.timeout));
}

void joinMpi(IExecutionContext& context, const void* mpiComm, const GroupOptions& options) {
    checkFreeToJoin(context, mpiComm, options);
    std::unique_ptr<Member> host = makeMpiRank(mpiComm, options.timeout);
    meetNeighbours(*host);
    joinThrough(context, std::move(host));
}

std::size_t measuredNcclBytes(IExecutionContext& context) {
    const Member* const member = memberOf(context);
    return member != nullptr ? member->ncclBytes() : 0;
}

#if !KEEL_HAS_CUDA
// No context is on a GPU, so neither is ever called.
std::unique_ptr<Member> makeNcclRank(IExecutionContext& /*context*/, const std::shared_ptr<Member>& /*host*/) {
    throw std::runtime_error("this build of Keel has no CUDA");
}

std::unique_ptr<Member> makeNcclRank(IExecutionContext& /*context*/, void* /*ncclComm*/,
                                     std::chrono::milliseconds /*timeout*/) {
    throw std::runtime_error("this build of Keel has no CUDA");
}
#endif

}  // namespace keel
