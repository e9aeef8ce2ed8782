/// The ways to make contexts the ranks of a group. NCCL and MPI are loaded only here, and only if they are needed.
module;

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

export module Keel.Ranks:Groups;

import Keel.Compute;

export namespace keel {

struct GroupOptions {
    int cpuThreads = 0;  ///< Of each CPU rank. By default those on one machine share its cores.
    /// How long a rank may keep the others waiting, or give no sign of life.
    std::chrono::milliseconds timeout = std::chrono::minutes{2};
};

/// A rank on each of these devices, in this process. Returns the first one's context, which owns the others'. A lone
/// device needs no group, and gets none.
std::unique_ptr<IExecutionContext> makeGroup(std::span<const DeviceId> devices, const GroupOptions& options = {});

/// This process's rank, if mpirun or srun started it as one of several.
std::optional<Rank> launchedRank();

/// A context on the devices of a list such as "cuda:0,cuda:1", "cpu,cpu" or just "cuda".
///
/// In a process that has a launchedRank(), it is that one rank's. The ranks on a machine then take the devices in
/// turn, and "cuda" stands for all of its GPUs. An empty list means "cuda" if there is a GPU, and otherwise "cpu".
std::unique_ptr<IExecutionContext> joinRanks(std::string_view devices, const GroupOptions& options = {});

/// Makes a context one rank of the application's own group. All ranks call this. Keel works on a duplicate of the
/// communicator, so the application can go on using its own.
void joinNccl(IExecutionContext& context, void* ncclComm, const GroupOptions& options = {});
/// The same with the address of an MPI_Comm. MPI must have MPI_THREAD_MULTIPLE. GPUs then start NCCL between them.
void joinMpi(IExecutionContext& context, const void* mpiComm, const GroupOptions& options = {});

/// Calls `work` with this context, and with each that it owns on a thread of its own. If one throws, the group ends,
/// and this throws the first cause once all have returned. That keeps its type, and names its rank.
void forEachRank(IExecutionContext& context, const std::function<void(IExecutionContext&)>& work);

/// The device memory that NCCL has taken for this rank, of which ncclShare() is the estimate.
std::size_t measuredNcclBytes(IExecutionContext& context);

namespace detail {
/// For timing one rank's own work: collectives only copy their operands, and every rank's message is this one's.
void joinAbsentRanks(IExecutionContext& context, Rank rank);
}  // namespace detail

}  // namespace keel
