module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <iterator>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

module Keel.Training;

import Keel.Operations;
import Keel.Ranks;
import :Bucket;
import :DataParallel;
import :OptimizerNodes;

namespace keel {
namespace {

/// With only one, the backward pass would wait whenever a small bucket followed a large one.
constexpr std::size_t mostBucketsUnderWay = 2;

/// A bucket for each type of weight, with a value for each member.
class OpenBuckets {
public:
    struct Open {
        Bucket bucket;
        std::vector<Value> values;
    };

    template <class Weight>
    Open& add(const Weight& weight, const Value& value) {
        Open& open = byType[weight.value.type()];
        open.bucket.type = weight.value.type();
        open.bucket.rank = value.graph().target().rank;
        open.bucket.add(weight.name, weight.value.shape(), weight.stored);
        open.values.push_back(value);
        return open;
    }

    std::map<DType, Open> byType;
};

/// Cuts the update of a share where vectors meet matrices, since weight decay may tell them apart.
std::vector<Update> splitByDecay(const Bucket& bucket, const Update& share) {
    std::vector<Update> stretches;
    for (std::size_t i = 0; i < bucket.members.size(); ++i) {
        const std::int64_t first = std::max<std::int64_t>(bucket.members[i].first - bucket.shareStart(), 0);
        const std::int64_t end = std::min(bucket.paddedEndOf(i) - bucket.shareStart(), bucket.shareSize());
        if (first >= end) continue;
        const bool isVector = bucket.members[i].shape.rank() == 1;
        if (stretches.empty() || stretches.back().isVector != isVector) {
            stretches.push_back(share);
            stretches.back().first = first;
            stretches.back().isVector = isVector;
        }
        stretches.back().count = end - stretches.back().first;
    }
    return stretches;
}

}  // namespace

std::vector<Bucket> reduceGradients(const Value& loss, std::span<const TrainableWeight> parameters,
                                    const TrainerOptions& options, const std::function<void(const Value&)>& onShare) {
    std::vector<Bucket> buckets;
    std::deque<PendingCollective> underWay;
    const auto finishAllBut = [&](std::size_t left) {
        for (; underWay.size() > left; underWay.pop_front()) onShare(underWay.front().finish());
    };
    const auto close = [&](OpenBuckets::Open full) {
        finishAllBut(mostBucketsUnderWay - 1);
        underWay.push_back(PendingCollective::reduceScatter(full.bucket.pack(full.values), "bucket.reduce"));
        buckets.push_back(std::move(full.bucket));
    };

    OpenBuckets filling;
    const auto onGradient = [&](std::size_t index, const Value& gradient) {
        OpenBuckets::Open& open = filling.add(parameters[index], gradient);
        if (open.bucket.filled * sizeof(float) >= options.bucketBytes) close(std::exchange(open, {}));
    };
    std::vector<Value> values;
    for (const TrainableWeight& parameter : parameters) values.push_back(parameter.value);
    gradients(loss, values, {.recomputed = options.recomputed, .onGradient = onGradient});
    for (auto& [type, open] : filling.byType) {
        if (!open.values.empty()) close(std::move(open));
    }
    finishAllBut(0);
    return buckets;
}

void updateShares(const Optimizer& optimizer, std::span<const Bucket> buckets, std::span<const Update> shares,
                  const Value& outcome) {
    std::vector<Update> stretches;
    for (std::size_t i = 0; i < buckets.size(); ++i)
        std::ranges::copy(splitByDecay(buckets[i], shares[i]), std::back_inserter(stretches));
    addUpdate(optimizer, stretches, outcome);
    for (std::size_t i = 0; i < buckets.size(); ++i) {
        const Value& masters = shares[i].weight;
        const DType type = buckets[i].type;
        buckets[i].unpack(
            allGather(type == DType::F32 ? masters : cast(masters, type, "bucket.narrow"), "bucket.gather"));
    }
}

Value meanOverRanks(const Value& x) {
    const Rank rank = x.graph().target().rank;
    return rank.isAlone() ? x : allReduce(x, "ranks.sum") / static_cast<double>(rank.count);
}

void averageStatistics(Graph& graph, std::span<const KeptTensor> statistics) {
    OpenBuckets all;
    for (const KeptTensor& tensor : statistics)
        all.add(tensor, graph.weight(tensor.name, tensor.value.type(), tensor.value.shape(), tensor.stored));
    for (const auto& [type, open] : all.byType) open.bucket.unpack(meanOverRanks(open.bucket.pack(open.values)));
}

}  // namespace keel
