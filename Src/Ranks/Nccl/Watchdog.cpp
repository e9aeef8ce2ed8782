#include "Ranks/Nccl/Watchdog.h"

#include <chrono>
#include <exception>
#include <optional>
#include <string>
#include <utility>

#include "Common/StartThread.h"
#include "Devices/Cuda/Driver.h"

namespace keel {
namespace {

using namespace std::chrono_literals;
using Clock = Roster::Clock;

constexpr auto period = 10ms;
/// An aborted kernel may pass garbage to its peers, so news of the failure gets a start on it.
constexpr auto headStart = 200ms;
/// A call that takes longer is waiting for a peer, and only the abort will end it.
constexpr auto longestCall = 1s;

}  // namespace

Watchdog::Watchdog(int device, NcclComm& comm, Roster& roster, int rank) : comm_(comm), roster_(roster), rank_(rank) {
    void* reached = nullptr;
    checkCuda(cudaHostAlloc(&reached, sizeof(std::uint32_t), cudaHostAllocMapped), "allocating");
    reached_ = {static_cast<std::uint32_t*>(reached), {device}};
    *reached_ = 0;
    startThread(thread_, [this] {
        try {
            watch();
        } catch (const std::exception& error) {
            roster_.fail(rank_, error.what());
        }
        if (!roster_.hasFailed()) return;
        std::this_thread::sleep_for(headStart);
        const std::unique_lock lock{calling_, longestCall};
        comm_.abort();
    });
}

void Watchdog::stop() noexcept {
    isStopping_ = true;
    thread_.clear();
}

void Watchdog::call(const Transfer& transfer, cudaStream_t stream) {
    const std::scoped_lock lock{calling_};
    roster_.requireWhole();
    ++callEdges_;
    try {
        comm_.enqueue(transfer, stream);
    } catch (const std::exception& error) {
        roster_.requireWhole();
        roster_.fail(rank_, error.what());
        throw;
    }
    ++callEdges_;
}

void Watchdog::markEnd(cudaStream_t stream) {
    const auto address = reinterpret_cast<CUdeviceptr>(reached_.get());
    const CUresult result = KEEL_DRIVER(cuStreamWriteValue32, 12000)(stream, address, static_cast<cuuint32_t>(due_), 0);
    checkCuda(static_cast<cudaError_t>(result), "marking a collective's end");
}

void Watchdog::watch() {
    std::uint64_t lastProgress = 0;
    Clock::time_point since = Clock::now();
    while (sleep(period)) {
        if (const std::optional<std::string> trouble = comm_.trouble()) {
            if (sleep(3 * roster_.beat())) roster_.failBetweenRanks(rank_, *trouble);  // A dead rank's silence shows.
            return;
        }
        const std::uint64_t due = due_;
        const std::uint64_t edges = callEdges_;
        const std::uint32_t reached = std::atomic_ref{*reached_}.load();
        const bool isWaiting = !isPatient && (reached != static_cast<std::uint32_t>(due) || edges % 2 == 1);
        if (std::exchange(lastProgress, reached + edges) != reached + edges || !isWaiting) {
            since = Clock::now();
        } else {
            roster_.checkWait(rank_, due, since);
        }
    }
}

bool Watchdog::sleep(Clock::duration time) const {
    for (const auto end = Clock::now() + time; Clock::now() < end;) {
        std::this_thread::sleep_for(period);
        if (isStopping_ || roster_.hasFailed() || cudaIsUnloading()) return false;
    }
    return true;
}

}  // namespace keel
