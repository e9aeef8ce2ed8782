#pragma once

#include <cstdint>

#include "Pipeline/OperatorType.h"

namespace keel::pipeline {

/// Which item of a data set each sample is, under a reader's arguments for sharding, padding and shuffling. An epoch
/// is one pass over one shard. Any sample's item takes the same short time to find, so there is no state to restore.
class ReadingOrder {
public:
    ReadingOrder(const OperatorSetup& setup, std::uint64_t items);

    /// Checkpoints rely on this never changing.
    std::uint64_t itemOf(std::uint64_t sample, std::uint64_t seed) const;
    ReaderInfo info() const;

private:
    struct Place {
        std::uint64_t epoch;
        std::uint64_t shard;
        std::uint64_t offset;
    };

    Place placeOf(std::uint64_t sample) const;
    std::uint64_t startOf(std::uint64_t shard) const { return items_ * shard / shards_; }
    std::uint64_t sizeOf(std::uint64_t shard) const { return startOf(shard + 1) - startOf(shard); }
    std::uint64_t largestShard() const { return (items_ + shards_ - 1) / shards_; }

    std::uint64_t items_;
    std::uint64_t shards_;
    std::uint64_t firstShard_;
    std::uint64_t batchSize_;
    bool shufflesShards_;
    bool redealsShards_;
    bool sticks_;
    bool pads_;
};

}  // namespace keel::pipeline
