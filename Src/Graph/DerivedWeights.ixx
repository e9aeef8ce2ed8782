module;

#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module Keel.Graph:DerivedWeights;

import Keel.Compute;
import :Internals;
import :Parameters;

namespace keel {

/// Stored tensors, and beside them those that a plan derives, so that the rest of a load cannot tell the two apart.
class DerivedWeights final : public WeightSource {
public:
    /// Throws std::runtime_error if the stored tensors cannot supply a derivation. It reads no tensor data.
    DerivedWeights(const WeightSource& stored, const PlanData& plan);

    std::string origin() const override { return stored_.origin(); }
    std::vector<std::string> names() const override;
    bool contains(std::string_view name) const override { return derived_.contains(name) || stored_.contains(name); }
    StoredTensor describe(std::string_view name) const override;
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override;
    bool allowsParallelReads() const noexcept override { return stored_.allowsParallelReads(); }

private:
    /// It is computed for its first reader and dropped after its last, so the host holds only a few at a time.
    struct Tensor {
        const Derivation* derivation = nullptr;
        TensorShape shape;
        std::mutex mutex;
        std::vector<float> values;
        std::size_t bytesRead = 0;
    };

    const WeightSource& stored_;
    mutable std::map<std::string, Tensor, std::less<>> derived_;
};

}  // namespace keel
