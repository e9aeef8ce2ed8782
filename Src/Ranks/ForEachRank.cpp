module;

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "Common/Format.h"
#include "Common/StartThread.h"
#include "Ranks/Roster.h"

module Keel.Ranks;

import Keel.Compute;
import :Member;

namespace keel {
namespace {

/// How one rank's work ended.
struct Ending {
    std::exception_ptr error;
    const char* reason = nullptr;  ///< It lives in the error. Null if there is none, or if another rank caused it.
};

template <class Work>
Ending attempt(Roster& roster, int rank, const Work& work) noexcept {
    const auto end = [&](const char* reason, bool isOwn) {
        roster.fail(rank, reason);
        return Ending{std::current_exception(), isOwn ? reason : nullptr};
    };
    try {
        work();
        return {};
    } catch (const RankFailed& error) {
        return end(error.what(), false);
    } catch (const std::exception& error) {
        return end(error.what(), true);
    } catch (...) {
        return end("an unknown exception", true);
    }
}

/// Callers tell errors apart by their types, so only the message changes.
[[noreturn]] void rethrowNaming(int rank, const Ending& ending, bool isCallers) {
    const auto message = [&] {
        // An inner forEachRank may have named it already.
        const std::string prefix = formatted("rank {} failed: ", rank);
        return std::string_view{ending.reason}.starts_with(prefix) ? ending.reason : prefix + ending.reason;
    };
    try {
        std::rethrow_exception(ending.error);
    } catch (const OutOfMemory& error) {
        throw OutOfMemory{message(), error.wantedBytes(), error.freeBytes()};
    } catch (const FatalDeviceError&) {
        throw FatalDeviceError{message()};
    } catch (const std::invalid_argument&) {
        if (isCallers) throw;
        throw std::invalid_argument{message()};
    } catch (const std::logic_error&) {
        if (isCallers) throw;
        throw std::logic_error{message()};
    } catch (const std::runtime_error&) {
        if (isCallers) throw;
        throw RankFailed{rank, message()};
    }
}

void throwFirstCause(const Roster& roster, int firstRank, std::span<const Ending> endings) {
    if (!roster.hasFailed()) return;
    const int blamed = roster.failure().value().rank;
    const Ending* cause = nullptr;
    for (const Ending& ending : endings) {
        if (ending.reason != nullptr && (cause == nullptr || firstRank + (&ending - endings.data()) == blamed)) {
            cause = &ending;
        }
    }
    if (cause != nullptr) {
        // What the caller's own rank also met, such as a bad option, is no one rank's fault.
        const Ending& own = endings.front();
        if (own.reason != nullptr && std::string_view{own.reason} == cause->reason) cause = &own;
        rethrowNaming(firstRank + static_cast<int>(cause - endings.data()), *cause, cause == &own);
    }
    for (const Ending& ending : endings) {
        if (ending.error) std::rethrow_exception(ending.error);
    }
}

}  // namespace

void runTogether(Roster& roster, int firstRank, int count, const std::function<void(int)>& work) {
    std::vector<Ending> endings(count);
    std::vector<std::jthread> threads;
    endings.front() = attempt(roster, firstRank, [&] {
        for (int i = 1; i < count; ++i) {
            startThread(threads, [&, i] { endings[i] = attempt(roster, firstRank + i, [&] { work(i); }); });
        }
        work(0);
    });
    threads.clear();
    throwFirstCause(roster, firstRank, endings);
}

void forEachRank(IExecutionContext& context, const std::function<void(IExecutionContext&)>& work) {
    Member* const member = memberOf(context);
    if (member == nullptr) return work(context);

    const std::span others = member->ownedRanks();
    const auto release = [](Member* owner) { owner->areOwnedAtWork = false; };
    const std::unique_ptr<Member, decltype(release)> atWork{others.empty() ? nullptr : member};
    if (atWork) member->areOwnedAtWork = true;
    runTogether(*member->roster(), member->rank().index, 1 + static_cast<int>(others.size()),
                [&](int i) { work(i == 0 ? context : *others[i - 1]); });
}

}  // namespace keel
