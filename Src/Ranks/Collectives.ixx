/// The nodes that move data between the ranks of a graph's target. Every rank must add the same ones in the same order,
/// with the same types and shapes. They replay like any other, and on a lone rank they return their operand.
///
/// Sums take a floating type. Gradients are those of the sum of all ranks' losses.
module;

#include <string_view>

export module Keel.Ranks:Collectives;

import Keel.Graph;

export namespace keel {

/// The sum over all ranks. Each gets the same bits, on every run.
Value allReduce(const Value& x, std::string_view name);
/// Every rank's x, joined along the first axis in the order of the ranks.
Value allGather(const Value& x, std::string_view name);
/// This rank's equal part of the sum, along the first axis.
Value reduceScatter(const Value& x, std::string_view name);
/// One rank's x, on all.
Value broadcastFrom(int rank, const Value& x, std::string_view name);

/// A collective that runs beside the nodes that follow it. Its graph must finish it, and keeps its operand till then.
/// It has no gradient.
class PendingCollective {
public:
    static PendingCollective allReduce(const Value& x, std::string_view name);
    static PendingCollective reduceScatter(const Value& x, std::string_view name);

    /// Adds the node that waits for it.
    Value finish() const;

private:
    PendingCollective(const Value& operand, const Value& result) : operand_(operand), result_(result) {}

    Value operand_;
    Value result_;
};

}  // namespace keel
