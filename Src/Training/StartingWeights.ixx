module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module Keel.Training:StartingWeights;

import Keel.Graph;
import :TrainingPlan;
import :Trainer;

namespace keel {

/// What a trainer loads: a checkpoint's tensors if it resumes, then the caller's, and draws for those that are new.
/// Its arguments must outlive it.
class StartingWeights final : public WeightSource {
public:
    StartingWeights(const StoredWeightsByName& wanted, const WeightsView& given, const WeightSource* resumed,
                    const TrainerOptions& options);

    /// Tells one base model from another of the same shape, by up to so many bytes of each frozen tensor.
    std::uint64_t checksumOfFrozen(std::size_t mostBytes = SIZE_MAX) const;

    std::string origin() const override;
    std::vector<std::string> names() const override;
    bool contains(std::string_view name) const override;
    StoredTensor describe(std::string_view name) const override;
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override;
    bool allowsParallelReads() const noexcept override;

private:
    bool isGiven(std::string_view name) const { return given_ != nullptr && given_->contains(name); }
    /// Null for a tensor that is drawn.
    const WeightSource* sourceOf(std::string_view name) const;

    const StoredWeightsByName& wanted_;
    const WeightSource* given_;
    std::uint64_t seed_;
    std::map<std::string, const WeightSource*, std::less<>> notGiven_;
};

/// Of every tensor of a source.
std::uint64_t checksumOfAll(const WeightSource& source);

}  // namespace keel
