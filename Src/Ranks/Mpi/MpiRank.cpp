// MPI only moves bytes here. Its own sums have no fixed order, and no bf16.
module;

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "Compute/Arithmetic.h"
#include "Compute/ThreadPool.h"
#include "Ranks/Mpi/Comm.h"
#include "Ranks/Mpi/Heartbeat.h"
#include "Ranks/Mpi/Session.h"
#include "Ranks/Roster.h"
#include "Ranks/Sum.h"
#include "Ranks/Transfer.h"
#include "Ranks/Waiting.h"

module Keel.Ranks;

import Keel.Compute;
import Keel.Cpu;
import :Member;

namespace keel {
namespace {

using Clock = Roster::Clock;

constexpr int announcementTag = mpi::Heartbeat::tag + 1;
constexpr std::size_t stagingBytesEachWay = std::size_t{2} << 20;
/// Up to this size, a sum is quicker in one round than with less traffic in two.
constexpr std::size_t smallSumBytes = std::size_t{32} << 10;

/// Calls body(offset, size) for each piece of some bytes.
template <class Body>
void forPieces(std::size_t bytes, std::size_t piece, const Body& body) {
    for (std::size_t offset = 0; offset < bytes; offset += piece) body(offset, std::min(piece, bytes - offset));
}

class MpiRank final : public Member {
public:
    MpiRank(const mpi::Comm& comm, std::chrono::milliseconds timeout)
        : Member(comm.rank(), std::make_shared<Roster>(comm.size(), timeout)),
          comm_(comm),
          ranks_(comm.size()),
          piece_(roundUp(stagingBytesEachWay / ranks_ + 1, sizeof(std::uint64_t))),
          staging_(mpi::makeBytes(2 * ranks_ * piece_)),
          sent_(staging_->data()),
          received_(sent_ + ranks_ * piece_),
          terms_(ranks_),
          heartbeat_(comm_, *roster()),
          lastWords_([this] { leave(); }) {}

    void requireWholeGroup() const override {
        heartbeat_.catchUp();
        roster()->requireWhole();
    }

    void run(const Transfer& transfer, IExecutionContext& context) override {
        ThreadPool& threads = dynamic_cast<CpuExecutionContext&>(context).getThreads();
        switch (transfer.collective) {
            case Collective::AllReduce: return allReduce(Operands{transfer}, threads);
            case Collective::ReduceScatter: return reduceScatter(Operands{transfer}, threads);
            default: return pass(transfer);
        }
    }

    void pass(const Transfer& transfer) override {
        if (transfer.collective == Collective::AllGather) return allGather(Operands{transfer});
        broadcast(Operands{transfer}, transfer.root);
    }

    void send(std::span<const std::byte> announcement) override {
        const auto bytes = std::make_shared<Message>(announcement.begin(), announcement.end());
        ++roster()->announced;
        withMpi([&] {
            for (int rank = 1; rank < comm_.size(); ++rank) {
                if (!roster()->hasLeft(rank)) announcing_.push_back({rank, comm_.send(bytes, rank, announcementTag)});
            }
            forgetDelivered();
        });
    }

    Message receive() override {
        mpi::Bytes bytes;
        withMpi([&] {
            std::optional<std::size_t> size;
            pollUntil([&] { return (size = comm_.probe(0, announcementTag)).has_value(); },
                      [&](Clock::time_point since) {
                          roster()->requireWhole();
                          const bool isOnItsWay = roster()->hasLeft(0) && roster()->announced > announcementsTaken_;
                          if (!isOnItsWay || Clock::now() - since > roster()->timeout()) roster()->requireFirstToStay();
                      });
            bytes = mpi::makeBytes(*size);
            await(comm_.receive(bytes, 0, announcementTag), 0);
        });
        ++announcementsTaken_;
        return std::move(*bytes);
    }

private:
    struct Operands {
        explicit Operands(const Transfer& transfer)
            : type(transfer.type),
              from(static_cast<const std::byte*>(transfer.from)),
              to(static_cast<std::byte*>(transfer.to)),
              bytes(transfer.bytes()) {}

        DType type;
        const std::byte* from;
        std::byte* to;
        std::size_t bytes;
    };

    struct Announcing {
        int to;
        mpi::Request request;
    };

    /// An error of MPI's ends the group.
    template <class Calls>
    void withMpi(const Calls& calls) {
        roster()->requireWhole();
        try {
            calls();
        } catch (const RankFailed&) {
            throw;
        } catch (const std::runtime_error& error) {
            std::this_thread::sleep_for(3 * roster()->beat());  // Lets a dead rank's silence show.
            roster()->failBetweenRanks(comm_.rank(), error.what());
            roster()->requireWhole();
        }
    }

    void await(mpi::Request request, std::uint64_t step) {
        pollUntil([&] { return request.isDone(); },
                  [&](Clock::time_point since) {
                      roster()->checkWait(comm_.rank(), step, since);
                      roster()->requireWhole();
                  });
    }

    template <class Start>
    void step(const Start& start) {
        withMpi([&] {
            const std::uint64_t number = roster()->begin(comm_.rank());
            await(start(), number);
        });
    }

    /// Adds up what came from each rank.
    void sumReceived(DType type, std::size_t bytesOfEach, void* to, ThreadPool& threads) {
        for (std::size_t rank = 0; rank < ranks_; ++rank) terms_[rank] = received_ + rank * bytesOfEach;
        cpu::sumRanks(threads, {type, static_cast<std::int64_t>(bytesOfEach / sizeOf(type)), terms_, 0, {&to, 1}});
    }

    void allReduce(const Operands& x, ThreadPool& threads) {
        if (x.bytes <= std::min(smallSumBytes, piece_)) {
            std::memcpy(sent_, x.from, x.bytes);
            step([&] { return comm_.allGather(staging_, x.bytes); });
            return sumReceived(x.type, x.bytes, x.to, threads);
        }
        forPieces(x.bytes, ranks_ * piece_, [&](std::size_t offset, std::size_t size) {
            const std::size_t share = roundUp(ceilDiv(size, ranks_), sizeOf(x.type));
            std::memcpy(sent_, x.from + offset, size);
            step([&] { return comm_.allToAll(staging_, share); });
            sumReceived(x.type, share, sent_, threads);
            step([&] { return comm_.allGather(staging_, share); });
            std::memcpy(x.to + offset, received_, size);
        });
    }

    void reduceScatter(const Operands& x, ThreadPool& threads) {
        forPieces(x.bytes, piece_, [&](std::size_t offset, std::size_t size) {
            for (std::size_t rank = 0; rank < ranks_; ++rank) {
                std::memcpy(sent_ + rank * size, x.from + rank * x.bytes + offset, size);
            }
            step([&] { return comm_.allToAll(staging_, size); });
            sumReceived(x.type, size, x.to + offset, threads);
        });
    }

    void allGather(const Operands& x) {
        forPieces(x.bytes, piece_, [&](std::size_t offset, std::size_t size) {
            std::memcpy(sent_, x.from + offset, size);
            step([&] { return comm_.allGather(staging_, size); });
            for (std::size_t rank = 0; rank < ranks_; ++rank) {
                std::memcpy(x.to + rank * x.bytes + offset, received_ + rank * size, size);
            }
        });
    }

    void broadcast(const Operands& x, int root) {
        forPieces(x.bytes, ranks_ * piece_, [&](std::size_t offset, std::size_t size) {
            if (comm_.rank() == root) std::memcpy(sent_, x.from + offset, size);
            step([&] { return comm_.broadcast(staging_, size, root); });
            if (comm_.rank() != root || x.to != x.from) std::memcpy(x.to + offset, sent_, size);
        });
    }

    void forgetDelivered() {
        while (!announcing_.empty() &&
               (announcing_.front().request.isDone() || roster()->hasLeft(announcing_.front().to))) {
            announcing_.pop_front();
        }
    }

    void leave() noexcept {
        try {
            const auto areDelivered = [&] {
                forgetDelivered();
                return announcing_.empty();
            };
            pollUntil(areDelivered, [&](Clock::time_point since) {
                roster()->checkWait(comm_.rank(), 0, since);
                roster()->requireWhole();
            });
        } catch (const std::exception& error) {
            abort(error.what());
        }
        announcing_.clear();
        heartbeat_.leave();
        if (roster()->hasFailed()) mpi::abandon(staging_);  // Another rank's calls may be unfinished, if ours are not.
        comm_.close();
        abort("MPI has been finalized");  // Only then can anyone be left to see this.
    }

    mpi::Comm comm_;
    std::size_t ranks_;
    std::size_t piece_;  ///< The most bytes that one call moves between two ranks.
    mpi::Bytes staging_;
    std::byte* sent_;
    std::byte* received_;
    std::vector<const void*> terms_;
    std::deque<Announcing> announcing_;
    std::uint64_t announcementsTaken_ = 0;
    mutable mpi::Heartbeat heartbeat_;
    mpi::LastWords lastWords_;
};

}  // namespace

std::unique_ptr<Member> makeMpiRank(const void* mpiComm, std::chrono::milliseconds timeout) {
    const mpi::Handle original = mpiComm != nullptr ? mpi::borrow(mpiComm) : mpi::startWorld(timeout);
    return std::make_unique<MpiRank>(mpi::Comm{original, timeout}, timeout);
}

}  // namespace keel
