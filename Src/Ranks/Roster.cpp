#include "Ranks/Roster.h"

#include <new>
#include <utility>

#include "Common/Format.h"

import Keel.Ranks;

namespace keel {
namespace {

double secondsIn(Roster::Clock::duration time) {
    return std::chrono::duration<double>(time).count();
}

}  // namespace

template <class Describe>
void Roster::blame(int rank, const Describe& describe, bool hasAborted) noexcept {
    if (hasFailed()) return;
    try {
        fail({rank, nameOf(rank) + ' ' + describe(), hasAborted});
    } catch (const std::bad_alloc&) {
        fail(Failure{rank});
    }
}

void Roster::setMachine(int rank, std::string_view name) {
    const std::scoped_lock lock{mutex_};
    entries_[rank].machine = name;
}

void Roster::hear(int rank, std::uint64_t begun) noexcept {
    entries_[rank].begun = begun;
    entries_[rank].heard = Clock::now();
}

void Roster::fail(Failure failure) noexcept {
    const std::scoped_lock lock{mutex_};
    if (hasFailed_) return;
    failure_ = std::move(failure);
    hasFailed_ = true;
}

void Roster::fail(int rank, std::string_view reason, bool hasAborted) noexcept {
    blame(rank, [&] { return formatted("failed: {}", reason); }, hasAborted);
}

void Roster::failBetweenRanks(int witness, std::string_view trouble) noexcept {
    int suspect = count() == 2 ? 1 - witness : -1;
    for (int rank = count() - 1; rank >= 0; --rank) {
        if (isSilentFor(rank, 2 * beat())) suspect = rank;
    }
    failToReach(suspect, witness, trouble);
}

void Roster::failToReach(int suspect, int witness, std::string_view trouble) noexcept {
    blame(suspect, [&] { return formatted("cannot be reached from {}: {}", nameOf(witness), trouble); });
}

std::optional<Roster::Failure> Roster::failure() const {
    const std::scoped_lock lock{mutex_};
    return hasFailed_ ? std::optional{failure_} : std::nullopt;
}

void Roster::requireWhole() const {
    if (!hasFailed()) return;
    const auto [rank, message, hasAborted] = failure().value();
    throw RankFailed{rank, message.empty() ? nameOf(rank) + " failed" : message, hasAborted};
}

void Roster::requireFirstToStay() const {
    if (hasLeft(0)) throw RankFailed{0, nameOf(0) + " has left the group"};
}

void Roster::checkWait(int waiter, std::uint64_t step, Clock::time_point since) noexcept {
    int slowest = waiter;
    for (int rank = 0; rank < count(); ++rank) {
        if (hasLeft(rank) && begun(rank) < step) {
            return blame(rank, [] { return "has left the group while others wait for it"; });
        }
        if (begun(rank) < begun(slowest)) slowest = rank;
    }
    if (Clock::now() - since < timeout_) return;
    if (slowest == waiter) return failBetweenRanks(waiter, "a collective did not end within the timeout");
    blame(slowest, [&] { return formatted("has kept the others waiting for {:g} s", secondsIn(timeout_)); });
}

void Roster::checkSilence(int rank) noexcept {
    if (!isSilentFor(rank, timeout_)) return;
    blame(rank, [&] { return formatted("has given no sign of life for {:g} s", secondsIn(timeout_)); });
}

bool Roster::isSilentFor(int rank, Clock::duration time) const noexcept {
    return !hasLeft(rank) && entries_[rank].heard.load() < Clock::now() - time;
}

std::string Roster::nameOf(int rank) const {
    if (rank < 0) return "a rank";
    const std::scoped_lock lock{mutex_};
    const std::string& machine = entries_[rank].machine;
    return machine.empty() ? formatted("rank {}", rank) : formatted("rank {} (on {})", rank, machine);
}

}  // namespace keel
