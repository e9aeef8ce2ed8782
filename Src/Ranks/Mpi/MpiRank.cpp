// MPI only moves bytes here. Its own sums have no fixed order, and no bf16.
module;

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "Compute/Arithmetic.h"
#include "Compute/ThreadPool.h"
#include "Ranks/Mpi/Comm.h"
#include "Ranks/Mpi/Courier.h"
#include "Ranks/Mpi/Session.h"
#include "Ranks/Roster.h"
#include "Ranks/Sum.h"
#include "Ranks/Transfer.h"

module Keel.Ranks;

import Keel.Compute;
import Keel.Cpu;
import :Member;

namespace keel {
namespace {

using Errand = mpi::Courier::Errand;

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
          ranks_(comm.size()),
          piece_(roundUp(stagingBytesEachWay / ranks_ + 1, sizeof(std::uint64_t))),
          staging_(mpi::makeBytes(2 * ranks_ * piece_)),
          sent_(staging_->data()),
          received_(sent_ + ranks_ * piece_),
          terms_(ranks_),
          courier_(mpi::Courier::start(comm, roster(), staging_)),
          lastWords_([this] { leave(); }) {}

    void requireWholeGroup() const override {
        courier_->awaitNews();
        roster()->requireWhole();
    }

    void run(const Transfer& transfer, IExecutionContext& context) override {
        roster()->requireWhole();  // After a failure, MPI may still be using the staging.
        ThreadPool& threads = dynamic_cast<CpuExecutionContext&>(context).getThreads();
        switch (transfer.collective) {
            case Collective::AllReduce: return allReduce(Operands{transfer}, threads);
            case Collective::ReduceScatter: return reduceScatter(Operands{transfer}, threads);
            default: return pass(transfer);
        }
    }

    void pass(const Transfer& transfer) override {
        roster()->requireWhole();
        if (transfer.collective == Collective::AllGather) return allGather(Operands{transfer});
        broadcast(Operands{transfer}, transfer.root);
    }

    void send(std::span<const std::byte> announcement) override {
        courier_->announce(std::make_shared<Message>(announcement.begin(), announcement.end()));
    }

    Message receive() override { return std::move(*courier_->awaitAnnouncement()); }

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

    /// Adds up what came from each rank.
    void sumReceived(DType type, std::size_t bytesOfEach, void* to, ThreadPool& threads) {
        for (std::size_t rank = 0; rank < ranks_; ++rank) terms_[rank] = received_ + rank * bytesOfEach;
        cpu::sumRanks(threads, {type, static_cast<std::int64_t>(bytesOfEach / sizeOf(type)), terms_, 0, {&to, 1}});
    }

    void allReduce(const Operands& x, ThreadPool& threads) {
        if (x.bytes <= std::min(smallSumBytes, piece_)) {
            std::memcpy(sent_, x.from, x.bytes);
            courier_->runCollective(Errand::AllGather, x.bytes);
            return sumReceived(x.type, x.bytes, x.to, threads);
        }
        forPieces(x.bytes, ranks_ * piece_, [&](std::size_t offset, std::size_t size) {
            const std::size_t share = roundUp(ceilDiv(size, ranks_), sizeOf(x.type));
            std::memcpy(sent_, x.from + offset, size);
            courier_->runCollective(Errand::AllToAll, share);
            sumReceived(x.type, share, sent_, threads);
            courier_->runCollective(Errand::AllGather, share);
            std::memcpy(x.to + offset, received_, size);
        });
    }

    void reduceScatter(const Operands& x, ThreadPool& threads) {
        forPieces(x.bytes, piece_, [&](std::size_t offset, std::size_t size) {
            for (std::size_t rank = 0; rank < ranks_; ++rank) {
                std::memcpy(sent_ + rank * size, x.from + rank * x.bytes + offset, size);
            }
            courier_->runCollective(Errand::AllToAll, size);
            sumReceived(x.type, size, x.to + offset, threads);
        });
    }

    void allGather(const Operands& x) {
        forPieces(x.bytes, piece_, [&](std::size_t offset, std::size_t size) {
            std::memcpy(sent_, x.from + offset, size);
            courier_->runCollective(Errand::AllGather, size);
            for (std::size_t rank = 0; rank < ranks_; ++rank) {
                std::memcpy(x.to + rank * x.bytes + offset, received_ + rank * size, size);
            }
        });
    }

    void broadcast(const Operands& x, int root) {
        forPieces(x.bytes, ranks_ * piece_, [&](std::size_t offset, std::size_t size) {
            if (rank().index == root) std::memcpy(sent_, x.from + offset, size);
            courier_->runCollective(Errand::Broadcast, size, root);
            if (rank().index != root || x.to != x.from) std::memcpy(x.to + offset, sent_, size);
        });
    }

    void leave() noexcept {
        courier_->leave();
        abort("MPI has been finalized");  // Only then can anyone be left to see this.
    }

    std::size_t ranks_;
    std::size_t piece_;  ///< The most bytes that one call moves between two ranks.
    mpi::Bytes staging_;
    std::byte* sent_;
    std::byte* received_;
    std::vector<const void*> terms_;
    std::shared_ptr<mpi::Courier> courier_;
    mpi::LastWords lastWords_;
};

}  // namespace

std::unique_ptr<Member> makeMpiRank(const void* mpiComm, std::chrono::milliseconds timeout) {
    const mpi::Handle original = mpiComm != nullptr ? mpi::borrow(mpiComm) : mpi::startWorld(timeout);
    return std::make_unique<MpiRank>(mpi::Comm{original, timeout}, timeout);
}

}  // namespace keel
