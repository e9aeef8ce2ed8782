module;

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module Keel.Training:Bucket;

import Keel.Graph;

namespace keel {

/// Weights of one type, laid end to end so that one collective serves them all. Each rank's share is an equal stretch
/// of the bucket, and may begin or end within a weight.
struct Bucket {
    struct Member {
        std::string name;
        TensorShape shape;
        WeightOptions stored;
        std::int64_t first = 0;
    };

    void add(const std::string& name, const TensorShape& shape, const WeightOptions& stored);

    // These count elements.

    std::int64_t shareSize() const noexcept;
    std::int64_t shareStart() const noexcept { return rank.index * shareSize(); }
    /// Where the zeros that follow a member end.
    std::int64_t paddedEndOf(std::size_t member) const noexcept;

    /// Joins a value for each member, such as its gradient. The plan puts large ones in place from the start.
    Value pack(std::span<const Value> values) const;
    /// Overwrites the members.
    void unpack(const Value& packed) const;

    DType type = DType::F32;
    Rank rank;
    std::vector<Member> members;
    std::int64_t filled = 0;
};

/// The weight that is a rank's share of a bucket's masters, or with a prefix of one of its moments.
std::string nameOfShare(std::string_view prefix, std::size_t bucket);

}  // namespace keel
