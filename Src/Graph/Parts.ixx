/// Where the parts of a weight lie in their stored tensors.
module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

module Keel.Graph:Parts;

import Keel.Compute;
import :Internals;
import :Parameters;

namespace keel {

/// Equal, evenly spaced stretches of a tensor, in bytes.
struct Runs {
    std::size_t start = 0;
    std::size_t length = 0;
    std::size_t stride = length;
    std::int64_t count = 1;

    std::size_t bytes() const noexcept { return length * count; }

    /// For a piece that starts `offset` bytes into the runs, calls `use(offset in the tensor, bytes)` on each stretch.
    template <class Use>
    void forEachIn(std::size_t offset, std::span<std::byte> piece, const Use& use) const {
        if (stride == length) return use(start + offset, piece);
        while (!piece.empty()) {
            const std::size_t taken = std::min(piece.size(), length - offset % length);
            use(start + offset / length * stride + offset % length, piece.first(taken));
            piece = piece.subspan(taken);
            offset += taken;
        }
    }
};

/// The part as it is read: sliced, and not yet transposed.
TensorShape shapeOf(const TensorInfo& weight, const WeightOptions::Part& part);
Runs runsOf(const TensorInfo& weight, const WeightOptions::Part& part, DType storedType);

/// Where a matrix's columns lie in the rows of a wider one.
struct ColumnSlice {
    std::int64_t first = 0;
    std::int64_t storedColumns = 0;
};

/// Nothing unless the part has every row of a stored matrix, and only some of its columns.
std::optional<ColumnSlice> columnSliceOf(const TensorInfo& weight, const WeightOptions::Part& part);

/// Throws std::invalid_argument if the part has a slice that cannot fill it.
void checkSlice(const TensorInfo& weight, const WeightOptions::Part& part);
/// Throws std::runtime_error if the source's tensor cannot supply the part.
void checkStored(const TensorInfo& weight, const WeightOptions::Part& part, const WeightSource& source);
void checkStored(const Derivation::Source& wanted, const WeightSource& source);

}  // namespace keel
