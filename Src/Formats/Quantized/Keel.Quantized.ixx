/// Checkpoints that are already quantized. Only the library imports this.
module;

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Quantized/Scheme.h"
#include "Formats/Support/SharedReads.h"

export module Keel.Quantized;

import Keel.Compute;

export namespace keel::formats {

/// Stored weights, with each quantized matrix as one fp32 tensor under the name that it had before it was quantized,
/// and with its sections as Compute/PackedWeights.h describes. Scales for activations and for the KV cache are left
/// out, since Keel quantizes neither by them.
///
/// A matrix is checked only as it is used, so the parts of a model that are not loaded may be stored in any way.
class QuantizedWeights final : public WeightSource {
public:
    /// The stored weights must outlive it.
    QuantizedWeights(const WeightSource& stored, const QuantizationScheme& scheme);

    std::string origin() const override { return stored_.origin(); }
    std::vector<std::string> names() const override { return {names_.begin(), names_.end()}; }
    bool contains(std::string_view name) const override;
    StoredTensor describe(std::string_view name) const override;
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override;
    bool allowsParallelReads() const noexcept override { return stored_.allowsParallelReads(); }

private:
    const WeightSource& stored_;
    std::set<std::string, std::less<>> names_;
    /// A matrix has no encoding if the scheme has several, and gives it none of them.
    std::map<std::string, std::optional<MatrixEncoding>, std::less<>> matrices_;
    mutable SharedReads transposed_;
};

}  // namespace keel::formats
