module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Ranks/Roster.h"
#include "Ranks/Transfer.h"

module Keel.Ranks;

import Keel.Compute;
import :Member;

namespace keel {
namespace {

std::string_view asText(const Communicator::Message& message) {
    return {reinterpret_cast<const char*>(message.data()), message.size()};
}

/// The line that holds this place.
std::string lineAt(std::string_view text, std::size_t place) {
    constexpr std::size_t shownEachSide = 100;
    const std::size_t lineStart = text.substr(0, place).rfind('\n') + 1;
    const std::size_t begin = std::max(lineStart, place - std::min(place, shownEachSide));
    const std::size_t end = std::min({text.find('\n', place), text.size(), place + shownEachSide});
    return begin == end ? "nothing" : formatted("'{}'", text.substr(begin, end - begin));
}

class AbsentRanks final : public Member {
public:
    explicit AbsentRanks(Rank rank)
        : Member(rank.index, std::make_shared<Roster>(rank.count, GroupOptions{}.timeout)) {}

    void run(const Transfer& transfer, IExecutionContext& context) override {
        repeat(transfer, [&](void* to) { context.copy(to, transfer.from, transfer.bytes()); });
    }
    void pass(const Transfer& transfer) override {
        repeat(transfer, [&](void* to) { std::memcpy(to, transfer.from, transfer.bytes()); });
    }
    void send(std::span<const std::byte> /*announcement*/) override {}
    Message receive() override { throw RankFailed(0, "rank 0 is absent"); }

private:
    /// Fills the result with the operand, so that later work meets likely values.
    template <class CopyTo>
    void repeat(const Transfer& transfer, const CopyTo& copyTo) const {
        const int parts = transfer.collective == Collective::AllGather ? rank().count : 1;
        for (int part = 0; part < parts; ++part) {
            std::byte* const to = static_cast<std::byte*>(transfer.to) + part * transfer.bytes();
            if (to != transfer.from) copyTo(to);
        }
    }
};

}  // namespace

void Communicator::agree(std::string_view what, std::string_view text) {
    const std::vector<Message> all = exchange(std::as_bytes(std::span{text}));
    const std::string_view first = asText(all.front());
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
        const std::string_view other = asText(all[rank]);
        if (other == first) continue;
        const auto place = static_cast<std::size_t>(std::ranges::mismatch(first, other).in1 - first.begin());
        refuse("the ranks must agree on {}, but rank {} has {} where rank 0 has {}", what, rank, lineAt(other, place),
               lineAt(first, place));
    }
}

Communicator& communicatorOf(IExecutionContext& context) {
    Member* const member = memberOf(context);
    if (member == nullptr) refuse("this context on {} is no rank of a group", toString(context.getDeviceId()));
    return *member;
}

Member* memberOf(IExecutionContext& context) noexcept {
    return dynamic_cast<Member*>(detail::internalsOf(context).membership());
}

void detail::joinAbsentRanks(IExecutionContext& context, Rank rank) {
    require(rank.index >= 0 && rank.index < rank.count, "there is no rank {} among {}", rank.index, rank.count);
    internalsOf(context).join(rank, std::make_unique<AbsentRanks>(rank));
}

Member::Member(int index, std::shared_ptr<Roster> roster) : index_(index), roster_(std::move(roster)) {}

Member::~Member() = default;

std::vector<Communicator::Message> Member::exchange(std::span<const std::byte> message) {
    constexpr std::int64_t mostToPad = 16 << 10;
    const std::vector<std::int64_t> sizes = gather<std::int64_t>(std::ssize(message));
    const std::int64_t largest = std::ranges::max(sizes);
    std::vector<Message> all(sizes.size());

    if (largest > mostToPad) {
        for (int root = 0; root < rank().count; ++root) {
            all[root].resize(sizes[root]);
            if (sizes[root] > 0)
                pass({Collective::Broadcast, DType::U8, sizes[root], message.data(), all[root].data(), root});
        }
    } else if (largest > 0) {
        Message padded(largest * sizes.size());
        std::byte* const own = padded.data() + index_ * largest;
        std::ranges::copy(message, own);
        pass({Collective::AllGather, DType::U8, largest, own, padded.data()});
        for (int index = 0; index < rank().count; ++index) {
            const std::byte* const begin = padded.data() + index * largest;
            all[index].assign(begin, begin + sizes[index]);
        }
    }
    return all;
}

void Member::announce(std::span<const std::byte> message) {
    if (!rank().isFirst()) throw std::logic_error("only the first rank makes announcements");
    roster_->requireWhole();
    send(message);
}

Communicator::Message Member::awaitAnnouncement() {
    if (rank().isFirst()) throw std::logic_error("the first rank cannot await its own announcements");
    roster_->requireWhole();
    return receive();
}

std::span<const std::unique_ptr<IExecutionContext>> Member::ownedRanks() const noexcept {
    if (areOwnedAtWork) return {};
    return owned;
}

void Member::abortOnError(const std::function<void()>& work) {
    try {
        work();
    } catch (const std::exception& error) {
        abort(error.what());
        throw;
    }
}

}  // namespace keel
