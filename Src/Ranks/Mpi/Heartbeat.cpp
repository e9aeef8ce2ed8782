#include "Ranks/Mpi/Heartbeat.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <exception>
#include <optional>
#include <string>

namespace keel::mpi {
namespace {

using Clock = Roster::Clock;

struct Notice {
    std::uint64_t begun = 0;
    std::uint64_t announced = 0;
    std::int32_t blamed = 0;
    std::uint8_t hasFailed = 0;
    std::uint8_t hasAborted = 0;
    std::uint16_t isLast = 0;
    std::array<char, 1000> message{};
};

}  // namespace

Heartbeat::Heartbeat(const Comm& comm, Roster& roster) : comm_(comm), roster_(roster) {
    for (int rank = 0; rank < comm.size(); ++rank) {
        if (rank == comm.rank()) continue;
        Peer& peer = peers_.emplace_back(Peer{rank, makeBytes(sizeof(Notice)), makeBytes(sizeof(Notice))});
        peer.receiving = comm.receive(peer.incoming, rank, tag);
        roster.hear(rank, 0);
    }
}

void Heartbeat::catchUp() noexcept {
    for (Peer& peer : peers_) {
        if (peer.isSettled) continue;
        try {
            listenTo(peer);
            speakTo(peer);
            peer.isSettled = peer.hasHadLast && peer.sending.isDone() && roster_.hasLeft(peer.rank);
            roster_.checkSilence(peer.rank);
        } catch (const std::exception& error) {
            roster_.fail(peer.rank, error.what(), false);
            peer.isSettled = true;
        }
    }
}

void Heartbeat::listenTo(Peer& peer) {
    while (!roster_.hasLeft(peer.rank) && peer.receiving.isDone()) {
        Notice notice;
        std::memcpy(&notice, peer.incoming->data(), sizeof notice);
        notice.message.back() = '\0';
        roster_.hear(peer.rank, notice.begun);
        if (peer.rank == 0) roster_.announced = notice.announced;
        if (notice.hasFailed != 0) {
            roster_.fail(
                {std::clamp(notice.blamed, -1, comm_.size() - 1), notice.message.data(), notice.hasAborted != 0});
        }
        if (notice.isLast != 0) return roster_.leave(peer.rank);
        peer.receiving = comm_.receive(peer.incoming, peer.rank, tag);
    }
}

void Heartbeat::speakTo(Peer& peer) {
    const bool isLast = isLeaving_ || roster_.hasLeft(peer.rank);
    const bool isDue = isLast || roster_.hasFailed() != peer.knowsOfFailure || Clock::now() >= peer.nextBeat;
    if (peer.hasHadLast || !isDue || !peer.sending.isDone()) return;

    Notice notice{.begun = roster_.begun(comm_.rank()), .announced = roster_.announced, .isLast = isLast};
    if (const std::optional<Roster::Failure> failure = roster_.failure()) {
        notice.hasFailed = 1;
        notice.hasAborted = failure->hasAborted ? 1 : 0;
        notice.blamed = failure->rank;
        failure->message.copy(notice.message.data(), notice.message.size() - 1);
    }
    std::memcpy(peer.outgoing->data(), &notice, sizeof notice);
    addressee_ = peer.rank;
    peer.sending = comm_.send(peer.outgoing, peer.rank, tag);
    addressee_ = -1;
    peer.nextBeat = Clock::now() + roster_.beat();
    peer.knowsOfFailure = notice.hasFailed != 0;
    peer.hasHadLast = isLast;
}

bool Heartbeat::hasLeft() const noexcept {
    return std::ranges::all_of(peers_, &Peer::isSettled);
}

}  // namespace keel::mpi
