module;

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

module Keel.FineTuning:Processes;

import Keel.Compute;
import Keel.Ranks;

namespace keel {

/// The processes that share a run. There is only one if the context is alone, or owns the other ranks.
class Processes {
public:
    explicit Processes(IExecutionContext& context) : context_(context) {
        if (!context.getSpec().rank.isAlone() && communicatorOf(context).ownedRanks().empty())
            group_ = &communicatorOf(context);
    }

    bool areSeveral() const noexcept { return group_ != nullptr; }
    bool isFirst() const noexcept { return context_.getSpec().rank.isFirst(); }
    std::size_t ranksHere() const noexcept { return areSeveral() ? 1 : context_.getSpec().rank.count; }

    /// If `work` throws, the others learn why.
    void together(const std::function<void()>& work) const {
        areSeveral() ? forEachRank(context_, [&](IExecutionContext&) { work(); }) : work();
    }

    template <class T>
    T ofFirst(T own) const {
        static_assert(std::is_trivially_copyable_v<T>);
        if (!areSeveral()) return own;
        const Communicator::Message first = group_->exchange(std::as_bytes(std::span{&own, 1})).front();
        std::memcpy(&own, first.data(), std::min(first.size(), sizeof own));
        return own;
    }

    bool ofAny(bool own) const {
        if (!areSeveral()) return own;
        const Communicator::Message message(own ? 1 : 0);
        return !std::ranges::all_of(group_->exchange(message), [](const auto& one) { return one.empty(); });
    }

    void agree(std::string_view what, std::string_view text) const {
        if (areSeveral()) group_->agree(what, text);
    }

private:
    IExecutionContext& context_;
    Communicator* group_ = nullptr;
};

}  // namespace keel
