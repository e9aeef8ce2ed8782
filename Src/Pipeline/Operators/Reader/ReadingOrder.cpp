#include "Pipeline/Operators/Reader/ReadingOrder.h"

#include <algorithm>

#include "Common/Format.h"
#include "Pipeline/Operators/Draws.h"

namespace keel::pipeline {
namespace {

/// Items are dealt to shards by this seed, as readers with seeds of their own must still agree on who reads what.
constexpr std::uint64_t dealingSeed = 0;

/// Where a random permutation of `count` places sends one of them: the swap-or-not shuffle. Each round pairs the
/// places off around a random pivot, and tosses one coin for each pair.
std::uint64_t permute(std::uint64_t place, std::uint64_t count, Draws draws) {
    constexpr int rounds = 64;
    for (int round = 0; round < rounds; ++round) {
        const std::uint64_t pivot = draws.below(count);
        const std::uint64_t partner = pivot >= place ? pivot - place : pivot + count - place;
        if (Draws{draws.next(), std::max(place, partner)}.below(2) == 1) place = partner;
    }
    return place;
}

}  // namespace

ReadingOrder::ReadingOrder(const OperatorSetup& setup, std::uint64_t items)
    : items_(items),
      shards_(setup.integer("num_shards", 1)),
      firstShard_(setup.integer("shard_id", 0)),
      batchSize_(setup.maxBatchSize()),
      shufflesShards_(setup.flag("random_shuffle", false)),
      redealsShards_(setup.flag("shuffle_after_epoch", false)),
      sticks_(setup.flag("stick_to_shard", false) || redealsShards_),
      pads_(setup.flag("pad_last_batch", false)) {
    if (shards_ == 0 || shards_ > items_) {
        OperatorSetup::refuse("num_shards", formatted("is {}; expected 1 to {}, the number of samples",
                                                      static_cast<std::int64_t>(shards_), items_));
    }
    if (firstShard_ >= shards_) {
        OperatorSetup::refuse(
            "shard_id", formatted("is {}; expected 0 to {}", static_cast<std::int64_t>(firstShard_), shards_ - 1));
    }
    for (const char* const other : {"random_shuffle", "stick_to_shard"}) {
        if (redealsShards_ && setup.flag(other, false)) {
            OperatorSetup::refuse("shuffle_after_epoch", formatted("cannot be set with '{}'", other));
        }
    }
}

ReadingOrder::Place ReadingOrder::placeOf(std::uint64_t sample) const {
    if (pads_) {
        const std::uint64_t length = (largestShard() + batchSize_ - 1) / batchSize_ * batchSize_;
        const std::uint64_t epoch = sample / length;
        const std::uint64_t shard = sticks_ ? firstShard_ : (firstShard_ + epoch) % shards_;
        return {epoch, shard, std::min(sample % length, sizeOf(shard) - 1)};
    }
    if (sticks_) return {sample / sizeOf(firstShard_), firstShard_, sample % sizeOf(firstShard_)};

    const std::uint64_t travelled = startOf(firstShard_) + sample;
    const std::uint64_t position = travelled % items_;
    const std::uint64_t shard = ((position + 1) * shards_ - 1) / items_;
    return {travelled / items_ * shards_ + shard - firstShard_, shard, position - startOf(shard)};
}

std::uint64_t ReadingOrder::itemOf(std::uint64_t sample, std::uint64_t seed) const {
    const auto [epoch, shard, offset] = placeOf(sample);
    const std::uint64_t start = startOf(shard);
    if (redealsShards_) return permute(start + offset, items_, {dealingSeed, epoch});
    if (!shufflesShards_) return start + offset;
    // Dealing once keeps a shard from holding only a few of the classes.
    return permute(start + permute(offset, sizeOf(shard), {seed, epoch}), items_, {dealingSeed, UINT64_MAX});
}

ReaderInfo ReadingOrder::info() const {
    return {.samples = static_cast<std::int64_t>(items_),
            .paddedSamples = static_cast<std::int64_t>(pads_ ? largestShard() * shards_ : items_),
            .shards = static_cast<int>(shards_),
            .shard = static_cast<int>(firstShard_),
            .padsLastBatch = pads_,
            .sticksToShard = sticks_};
}

}  // namespace keel::pipeline
