/// The parts of quantized weights that a source offers in their layout, as Compute/PackedWeights.h describes.
module;

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Compute/PackedWeights.h"

module Keel.Graph:PackedParts;

import Keel.Compute;
import :Internals;
import :Parameters;
import :Parts;

namespace keel {

/// Whether the part can be copied from its sections. If not, it is quantized as it loads.
bool isPacked(const PlanData& plan, const TensorInfo& weight, const WeightOptions::Part& part,
              const WeightSource& source);
/// Throws std::runtime_error if the source's sections cannot supply the part.
void checkPacked(const TensorInfo& weight, const WeightOptions::Part& part, const WeightSource& source);
/// Fills `piece` from the part's share of a section, starting `offset` bytes in.
void readPacked(const TensorInfo& weight, const WeightOptions::Part& part, const PackedSection& section,
                const WeightSource& source, std::size_t offset, std::span<std::byte> piece);

/// Throws std::runtime_error unless the source has the int32 vector that this order is read from.
void checkOrder(const TensorInfo& order, const WeightSource& source);
/// Without a source, each column has its own input. Throws std::runtime_error unless it is a permutation.
std::vector<std::int32_t> readOrder(const TensorInfo& order, const WeightSource* source);
/// Joined layers read their inputs once, so the orders of all that are packed must be the same.
void requireOneOrder(const PlanData& plan, const TensorInfo& weight, const WeightSource& source);

}  // namespace keel
