// Ranks in one process read and write each other's tensors where they lie, so a collective needs no staging.
module;

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Compute/Arithmetic.h"
#include "Compute/ThreadPool.h"
#include "Ranks/Bell.h"
#include "Ranks/Roster.h"
#include "Ranks/Sum.h"
#include "Ranks/Transfer.h"

module Keel.Ranks;

import Keel.Compute;
import Keel.Cpu;
import :Member;

namespace keel {
namespace {

using namespace std::chrono_literals;
using Clock = Roster::Clock;

/// What the ranks share.
struct Table {
    Table(int count, Clock::duration spinFor)
        : bell(spinFor), transfers(count), from(count), to(count), unread(count) {}

    /// A bit of `arrivals`, set by a rank that gives up waiting. No collective begins after that.
    static constexpr std::uint64_t closed = std::uint64_t{1} << 63;

    alignas(128) std::atomic<std::uint64_t> arrivals{0};
    alignas(128) std::atomic<std::uint64_t> departures{0};
    alignas(128) Bell bell;

    // Each rank writes its own element before it arrives.
    std::vector<Transfer> transfers;
    std::vector<const void*> from;
    std::vector<void*> to;

    std::mutex unreadMutex;
    std::vector<std::deque<Communicator::Message>> unread;
};

bool match(const Transfer& first, const Transfer& second) {
    return first.collective == second.collective && first.type == second.type && first.elements == second.elements &&
           first.root == second.root;
}

void copyUnlessInPlace(void* to, const void* from, std::size_t bytes) {
    if (to != from) std::memcpy(to, from, bytes);
}

class ThreadRank final : public Member {
public:
    ThreadRank(int index, std::shared_ptr<Roster> roster, std::shared_ptr<Table> table)
        : Member(index, std::move(roster)), table_(std::move(table)) {}
    ~ThreadRank() override { roster()->leave(rank().index); }

    void run(const Transfer& transfer, IExecutionContext& context) override {
        ThreadPool& threads = dynamic_cast<CpuExecutionContext&>(context).getThreads();
        switch (transfer.collective) {
            case Collective::AllReduce: return together(transfer, [&] { allReduce(transfer, threads); });
            case Collective::ReduceScatter: return together(transfer, [&] { reduceScatter(transfer, threads); });
            default: return pass(transfer);
        }
    }

    void pass(const Transfer& transfer) override {
        if (transfer.collective == Collective::AllGather) return together(transfer, [&] { allGather(transfer); });
        together(transfer, [&] { copyUnlessInPlace(transfer.to, table_->from[transfer.root], transfer.bytes()); });
    }

    void send(std::span<const std::byte> announcement) override {
        {
            const std::scoped_lock lock{table_->unreadMutex};
            for (int index = 1; index < rank().count; ++index) {
                table_->unread[index].emplace_back(announcement.begin(), announcement.end());
            }
        }
        ++roster()->announced;
        table_->bell.ring();
    }

    Message receive() override {
        const auto hasNews = [&] { return roster()->announced > received_; };
        table_->bell.await(hasNews, [&](Clock::time_point) {
            roster()->requireWhole();
            if (roster()->hasLeft(0) && !hasNews()) roster()->requireFirstToStay();
        });
        ++received_;
        const std::scoped_lock lock{table_->unreadMutex};
        std::deque<Message>& unread = table_->unread[rank().index];
        Message message = std::move(unread.front());
        unread.pop_front();
        return message;
    }

private:
    /// Calls `work` while all ranks' tensors are known to be in place. It is all or none: a rank that left early, even
    /// by an exception, could free what another is still reading.
    template <class Work>
    void together(const Transfer& transfer, const Work& work) {
        roster()->requireWhole();
        const int index = rank().index;
        table_->transfers[index] = transfer;
        table_->from[index] = transfer.from;
        table_->to[index] = transfer.to;
        const std::uint64_t everyone = ++meetings_ * rank().count;
        arrive(everyone);

        const std::vector<Transfer>& all = table_->transfers;
        const auto odd = std::ranges::find_if(all, [&](const Transfer& each) { return !match(each, all.front()); });
        const auto oddRank = static_cast<int>(odd - all.begin());
        if (oddRank == rank().count) work();

        if (++table_->departures == everyone) table_->bell.ring();
        table_->bell.await([&] { return table_->departures >= everyone; }, [](Clock::time_point) {});
        if (oddRank == rank().count) return;
        roster()->fail(oddRank, "it ran another collective than rank 0 did, or one of another size or type");
        roster()->requireWhole();
    }

    void arrive(std::uint64_t everyone) {
        const std::uint64_t step = roster()->begin(rank().index);
        std::atomic<std::uint64_t>& arrivals = table_->arrivals;
        if (++arrivals == everyone) table_->bell.ring();
        table_->bell.await([&] { return arrivals >= everyone; },
                           [&](Clock::time_point since) {
                               roster()->checkWait(rank().index, step, since);
                               std::uint64_t seen = arrivals;
                               if (!roster()->hasFailed() || seen >= everyone) return;
                               arrivals.compare_exchange_strong(seen, seen | Table::closed);
                           });
        if ((arrivals & Table::closed) != 0) roster()->requireWhole();
    }

    /// Each rank sums its own stretch, for all.
    void allReduce(const Transfer& transfer, ThreadPool& threads) const {
        constexpr std::int64_t cacheLines = 64;  // In elements, so that no two ranks write the same line.
        const std::int64_t share = roundUp(ceilDiv(transfer.elements, std::int64_t{rank().count}), cacheLines);
        const std::int64_t first = rank().index * share;
        cpu::sumRanks(threads, {transfer.type, std::min(share, transfer.elements - first), table_->from, first,
                                table_->to, first});
    }

    void reduceScatter(const Transfer& transfer, ThreadPool& threads) const {
        cpu::sumRanks(threads, {transfer.type, transfer.elements, table_->from, rank().index * transfer.elements,
                                std::span{&transfer.to, 1}});
    }

    void allGather(const Transfer& transfer) const {
        auto* to = static_cast<std::byte*>(transfer.to);
        for (const void* const part : table_->from) {
            copyUnlessInPlace(to, part, transfer.bytes());
            to += transfer.bytes();
        }
    }

    std::shared_ptr<Table> table_;
    std::uint64_t meetings_ = 0;
    std::uint64_t received_ = 0;
};

}  // namespace

std::vector<std::unique_ptr<Member>> makeThreadRanks(const std::shared_ptr<Roster>& roster, bool haveOwnCores) {
    const auto table = std::make_shared<Table>(roster->count(), haveOwnCores ? 200us : 0us);
    std::vector<std::unique_ptr<Member>> members;
    for (int index = 0; index < roster->count(); ++index) {
        members.push_back(std::make_unique<ThreadRank>(index, roster, table));
    }
    return members;
}

}  // namespace keel
