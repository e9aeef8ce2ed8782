module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Compute/Arithmetic.h"
#include "Kernels/Optimizer/Optimizer.h"

module Keel.Training;

import Keel.Graph;
import Keel.Kernels;
import :Bucket;

namespace keel {
namespace {

using kernels::TransferProblem;

/// In elements, of which these are 16 bytes or more.
constexpr std::int64_t alignment = 8;

/// A member's bytes.
struct Place {
    Slot tensor;
    std::int64_t offset = 0;
    std::int64_t bytes = 0;
    std::int64_t padding = 0;
};

Place placeOf(const Bucket& bucket, std::size_t index, DType type, Slot tensor) {
    const auto size = static_cast<std::int64_t>(sizeOf(type));
    const Bucket::Member& member = bucket.members[index];
    const std::int64_t count = member.shape.elements();
    return {tensor, member.first * size, count * size, (bucket.paddedEndOf(index) - member.first - count) * size};
}

template <class Locate>
void transfer(const LaunchContext& at, const std::vector<Place>& places, const Locate& locate) {
    TransferProblem problem;
    for (const Place& place : places) {
        const TransferProblem::Tensor tensor = locate(place);
        if (tensor.from != tensor.to) problem.group.add(tensor);
        if (problem.group.size < problem.group.capacity && &place != &places.back()) continue;
        kernels::run(at.context(), problem);
        problem.group.size = 0;
    }
}

}  // namespace

void Bucket::add(const std::string& name, const TensorShape& shape, const WeightOptions& stored) {
    members.push_back({name, shape, stored, filled});
    filled += roundUp(shape.elements(), alignment);
}

std::int64_t Bucket::shareSize() const noexcept {
    return roundUp(ceilDiv(filled, rank.count), alignment);
}

std::int64_t Bucket::paddedEndOf(std::size_t member) const noexcept {
    return member + 1 < members.size() ? members[member + 1].first : shareSize() * rank.count;
}

Value Bucket::pack(std::span<const Value> values) const {
    const auto setup = [&](NodeSetup& node) -> Launch {
        const DType element = values.front().type();
        const Slot packed = node.output(element, {shareSize() * rank.count});
        std::vector<Place> places;
        for (std::size_t i = 0; i < values.size(); ++i) {
            const Place& place = places.emplace_back(placeOf(*this, i, element, node.read(values[i])));
            node.mayOverlay(place.tensor, packed, place.offset);
        }
        return [places, packed](const LaunchContext& at) {
            auto* const start = at.as<std::uint8_t>(packed);
            for (const auto& [tensor, offset, bytes, padding] : places) {
                if (padding > 0) at.context().fillBytes(start + offset + bytes, 0, padding);
            }
            transfer(at, places, [&](const Place& place) {
                return TransferProblem::Tensor{place.bytes, at.as<std::uint8_t>(place.tensor), start + place.offset};
            });
        };
    };
    return values.front().graph().add("bucket.pack", setup).front();
}

void Bucket::unpack(const Value& packed) const {
    Graph graph = packed.graph();
    graph.add("bucket.unpack", [&](NodeSetup& node) -> Launch {
        std::vector<Place> places;
        for (const Member& member : members) {
            const Slot weight = node.update(graph.weight(member.name, type, member.shape, member.stored));
            places.push_back(placeOf(*this, places.size(), type, weight));
        }
        return [places, from = node.read(packed)](const LaunchContext& at) {
            transfer(at, places, [&](const Place& place) {
                return TransferProblem::Tensor{place.bytes, at.as<std::uint8_t>(from) + place.offset,
                                               at.as<std::uint8_t>(place.tensor)};
            });
        };
    });
}

std::string nameOfShare(std::string_view prefix, std::size_t bucket) {
    return formatted("{}keel.share.{}", prefix, bucket);
}

}  // namespace keel
