module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Ranks/Transfer.h"

module Keel.Ranks;

import Keel.Compute;
import Keel.Graph;
import :Member;

namespace keel {
namespace {

Rank rankOf(const Value& x) {
    return x.graph().target().rank;
}

Member& plannedMember(const LaunchContext& at, Rank planned) {
    Member* const member = memberOf(at.context());
    const Rank rank = at.context().getSpec().rank;
    require(member != nullptr && rank == planned, "a plan made for rank {} of {} cannot run on rank {} of {}",
            planned.index, planned.count, rank.index, rank.count);
    return *member;
}

TensorShape resultShape(const NodeSetup& node, Collective collective, const TensorShape& shape) {
    if (collective == Collective::AllReduce || collective == Collective::Broadcast) return shape;
    if (shape.rank() == 0) node.refuse("a scalar has no first axis");
    const int ranks = node.target().rank.count;
    if (collective == Collective::ReduceScatter && shape[0] % ranks != 0) {
        node.refuse(formatted("the first axis of {} does not divide among {} ranks", toString(shape), ranks));
    }
    std::vector<std::int64_t> extents{shape.extents().begin(), shape.extents().end()};
    extents[0] = collective == Collective::AllGather ? extents[0] * ranks : extents[0] / ranks;
    return TensorShape{extents};
}

using Enqueue = void (Member::*)(const Transfer&, IExecutionContext&);

Value addCollective(Collective collective, const Value& x, std::string_view name, Enqueue enqueue, int root = 0) {
    const auto setUp = [&](NodeSetup& node) -> Launch {
        const Rank rank = node.target().rank;
        const bool sums = collective == Collective::AllReduce || collective == Collective::ReduceScatter;
        if (sums && !isFloating(x.type())) {
            node.refuse(formatted("a sum over ranks needs a floating type, not {}", toString(x.type())));
        }
        const TensorShape shape = resultShape(node, collective, x.shape());
        const Transfer planned{.collective = collective,
                               .type = x.type(),
                               .elements = (collective == Collective::AllGather ? x.shape() : shape).elements(),
                               .root = root};
        const Slot from = node.read(x);
        const Slot to = node.output(x.type(), shape);
        if (collective == Collective::AllGather) node.mayOverlay(from, to, rank.index * planned.bytes());
        if (collective == Collective::Broadcast && rank.index == root) node.mayOverlay(to, from);

        return [=](const LaunchContext& at) {
            Transfer transfer = planned;
            transfer.from = at[from];
            transfer.to = at[to];
            if (transfer.elements > 0) (plannedMember(at, rank).*enqueue)(transfer, at.context());
        };
    };
    return x.graph().add(name, setUp).front();
}

/// The gradient of a collective is another, of its result's gradient.
Value withGradient(const Value& x, const Value& y, Value (*adjoint)(const Value&, std::string_view),
                   bool isUsed = true) {
    x.graph().defineGradient(y, [=](Backward& backward) {
        const Value gradient = adjoint(backward.of(y), "ranks");
        isUsed ? backward.add(x, gradient) : backward.skip(x);
    });
    return y;
}

}  // namespace

Value allReduce(const Value& x, std::string_view name) {
    if (rankOf(x).isAlone()) return x;
    return withGradient(x, addCollective(Collective::AllReduce, x, name, &Member::run), allReduce);
}

Value allGather(const Value& x, std::string_view name) {
    if (rankOf(x).isAlone()) return x;
    return withGradient(x, addCollective(Collective::AllGather, x, name, &Member::run), reduceScatter);
}

Value reduceScatter(const Value& x, std::string_view name) {
    if (rankOf(x).isAlone()) return x;
    return withGradient(x, addCollective(Collective::ReduceScatter, x, name, &Member::run), allGather);
}

Value broadcastFrom(int rank, const Value& x, std::string_view name) {
    const Rank own = rankOf(x);
    require(rank >= 0 && rank < own.count, "node '{}': there is no rank {} among {}", name, rank, own.count);
    if (own.isAlone()) return x;
    return withGradient(x, addCollective(Collective::Broadcast, x, name, &Member::run, rank), allReduce,
                        own.index == rank);
}

PendingCollective PendingCollective::allReduce(const Value& x, std::string_view name) {
    return {x, rankOf(x).isAlone() ? x : addCollective(Collective::AllReduce, x, name, &Member::start)};
}

PendingCollective PendingCollective::reduceScatter(const Value& x, std::string_view name) {
    return {x, rankOf(x).isAlone() ? x : addCollective(Collective::ReduceScatter, x, name, &Member::start)};
}

Value PendingCollective::finish() const {
    const Rank rank = rankOf(result_);
    if (rank.isAlone()) return result_;
    const auto setUp = [&](NodeSetup& node) -> Launch {
        node.read(operand_);  // Keeps its memory from being reused while the collective reads it.
        const Slot pending = node.read(result_);
        const Slot result = node.output(result_.type(), result_.shape());
        node.mayOverlay(result, pending);
        node.setTraffic(0);
        return [=](const LaunchContext& at) {
            const std::size_t bytes = at.memory(result).size();
            if (bytes > 0) plannedMember(at, rank).finish(at[pending]);
            if (at[result] != at[pending]) at.context().copy(at[result], at[pending], bytes);
        };
    };
    return result_.graph().add("finish_collective", setUp).front();
}

}  // namespace keel
