#include "Ranks/Mpi/Courier.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <optional>
#include <thread>
#include <utility>

#include "Ranks/Mpi/Session.h"
#include "Ranks/Waiting.h"

namespace keel::mpi {
namespace {

using namespace std::chrono_literals;

constexpr int announcementTag = Heartbeat::tag + 1;
constexpr auto listeningPeriod = 10ms;
constexpr auto oldestNews = 100ms;
constexpr auto farewellAfterFailure = 1s;

/// A wait's end, which comes early once the group has failed.
class Deadline {
public:
    Deadline(const Roster& roster, int waits) : roster_(roster), waits_(waits) {}

    bool hasPassed() {
        const Roster::Clock::time_point now = Roster::Clock::now();
        if (roster_.hasFailed()) end_ = std::min(end_, now + waits_ * farewellAfterFailure);
        return now >= end_;
    }

private:
    const Roster& roster_;
    int waits_;
    Roster::Clock::time_point end_ = Roster::Clock::now() + waits_ * roster_.timeout();
};

}  // namespace

std::shared_ptr<Courier> Courier::start(const Comm& comm, std::shared_ptr<Roster> roster, Bytes staging) {
    auto courier = std::make_shared<Courier>(comm, std::move(roster), std::move(staging));
    runDetached([courier] { courier->serve(); });
    return courier;
}

Courier::Courier(const Comm& comm, std::shared_ptr<Roster> roster, Bytes staging)
    : comm_(comm), roster_(std::move(roster)), staging_(std::move(staging)), heartbeat_(comm_, *roster_) {}

void Courier::runCollective(Errand errand, std::size_t bytes, int root) {
    await({errand, bytes, root}, roster_->begin(comm_.rank()));
}

void Courier::announce(Bytes message) {
    const std::scoped_lock lock{outboxMutex_};
    outbox_.push_back(std::move(message));
    hasOutgoing_ = true;
    bell_.ring();
}

Bytes Courier::awaitAnnouncement() {
    await({Errand::Receive}, 0);
    if (!received_) roster_->requireFirstToStay();
    return std::move(received_);
}

void Courier::awaitNews() const {
    pollUntil([this] { return Clock::now() - listened_.load() < oldestNews || roster_->hasFailed(); },
              [this](Clock::time_point) { checkNotStuck(); });
}

void Courier::leave() noexcept {
    isLeaving_ = true;
    bell_.ring();
    Deadline deadline{*roster_, 2};  // Longer than the courier's own.
    pollUntil([&] { return hasLeft_ || deadline.hasPassed(); }, [this](Clock::time_point) { checkNotStuck(); });
    // Another rank's calls may be unfinished, even if none of ours is.
    if (roster_->hasFailed() || !hasLeft_) abandon(staging_);
}

void Courier::await(const Order& order, std::uint64_t step) {
    roster_->requireWhole();
    order_ = order;
    hasOrder_ = true;
    bell_.ring();
    bell_.await([this] { return !hasOrder_; },
                [&](Clock::time_point since) {
                    // With no news, the others would all seem to lag.
                    const bool hasNews =
                        Clock::now() - listened_.load() < std::max<Clock::duration>(roster_->beat(), oldestNews);
                    if (hasNews && order.errand != Errand::Receive) roster_->checkWait(comm_.rank(), step, since);
                    checkNotStuck();
                    roster_->requireWhole();
                });
}

void Courier::checkNotStuck() const noexcept {
    const Clock::time_point listened = listened_;
    if (roster_->hasFailed() || Clock::now() - listened < roster_->timeout()) return;
    std::this_thread::sleep_for(oldestNews);  // It may be the whole process that was stopped.
    if (listened_.load() != listened) return;
    const int suspect = comm_.size() == 2 ? 1 - comm_.rank() : heartbeat_.addressee();
    roster_->failToReach(suspect, comm_.rank(), "a call to MPI has not returned within the timeout");
}

void Courier::serve() {
    while (!isLeaving_) {
        try {
            serveOnce();
        } catch (const std::exception& error) {
            // Lets a dead rank's silence show.
            const Clock::time_point end = Clock::now() + 3 * roster_->beat();
            pollUntil([&] { return roster_->hasFailed() || Clock::now() > end; }, [this](auto) { listen(); });
            roster_->failBetweenRanks(comm_.rank(), error.what());
        }
    }
    takeLeave();
    hasLeft_ = true;
}

void Courier::serveOnce() {
    const auto hasWork = [this] { return isLeaving_ || (!roster_->hasFailed() && (hasOrder_ || hasOutgoing_)); };
    bell_.await(hasWork, [this](auto) { listen(); });
    listen();
    pollUntil([this] { return roster_->hasFailed() || deliver() || hasOrder_ || isLeaving_; },
              [this](auto) { listen(); });
    if (!hasOrder_ || roster_->hasFailed()) return;
    deliver();
    carryOut(order_);
    hasOrder_ = false;
    bell_.ring();
}

void Courier::carryOut(const Order& order) {
    switch (order.errand) {
        case Errand::AllGather: return complete(comm_.allGather(staging_, order.bytes));
        case Errand::AllToAll: return complete(comm_.allToAll(staging_, order.bytes));
        case Errand::Broadcast: return complete(comm_.broadcast(staging_, order.bytes, order.root));
        case Errand::Receive: received_ = receive();
    }
}

/// Null if the first rank has left, and no more will come.
Bytes Courier::receive() {
    std::optional<std::size_t> size;
    const auto isOver = [this] { return roster_->hasLeft(0) && roster_->announced <= announcementsTaken_; };
    pollUntil([&] { return (size = comm_.probe(0, announcementTag)) || isOver(); }, [this](auto) { checkErrand(); });
    if (!size) return nullptr;
    Bytes message = makeBytes(*size);
    Request request = comm_.receive(message, 0, announcementTag);
    pollUntil([&] { return request.isDone(); },
              [this](Clock::time_point since) {
                  roster_->checkWait(comm_.rank(), 0, since);
                  checkErrand();
              });
    ++announcementsTaken_;
    return message;
}

void Courier::complete(Request request) {
    pollUntil([&] { return request.isDone(); }, [this](auto) { checkErrand(); });
}

void Courier::checkErrand() {
    listen();
    if (isLeaving_) roster_->fail(comm_.rank(), "MPI has been finalized");  // Nothing else ends a waiting rank.
    roster_->requireWhole();
}

bool Courier::deliver() {
    if (hasOutgoing_) {
        std::unique_lock lock{outboxMutex_};
        const std::vector<Bytes> messages = std::exchange(outbox_, {});
        hasOutgoing_ = false;
        lock.unlock();
        for (const Bytes& message : messages) {
            ++roster_->announced;
            for (int rank = 1; rank < comm_.size(); ++rank) {
                if (!roster_->hasLeft(rank)) deliveries_.push_back({rank, comm_.send(message, rank, announcementTag)});
            }
        }
    }
    const auto isOver = [this](Delivery& delivery) {
        return delivery.request.isDone() || roster_->hasLeft(delivery.to);
    };
    while (!deliveries_.empty() && isOver(deliveries_.front())) deliveries_.pop_front();
    return deliveries_.empty();
}

void Courier::listen() noexcept {
    if (Clock::now() - listened_.load() < listeningPeriod) return;
    heartbeat_.catchUp();
    listened_ = Clock::now();
}

void Courier::takeLeave() {
    Deadline deadline{*roster_, 1};
    try {
        pollUntil([&] { return roster_->hasFailed() || deliver() || deadline.hasPassed(); },
                  [this](auto) { listen(); });
    } catch (const std::exception& error) {
        roster_->failBetweenRanks(comm_.rank(), error.what());
    }
    deliveries_.clear();
    heartbeat_.beginToLeave();
    pollUntil([&] { return heartbeat_.hasLeft() || deadline.hasPassed(); }, [this](auto) { listen(); });
    heartbeat_.end();
    if (!roster_->hasFailed()) comm_.close();
}

}  // namespace keel::mpi
