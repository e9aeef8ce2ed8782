module;

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Compute/QuantizedMatrix.h"
#include "Substitutes/Formatted.h"

module Keel.Graph;

import :Internals;

namespace keel {
namespace {

/// The inverse of loading: joined weights are read as their parts, transposed ones are turned back, and
/// quantized ones are unpacked.
class StoredWeights final : public WeightSource {
public:
    StoredWeights(IExecutionContext& context, const PlanData& plan, std::span<std::byte* const> addresses)
        : context_(context) {
        for (std::size_t i = 0; i < plan.named.size(); ++i) {
            const TensorInfo& weight = plan.named[i].info;
            std::int64_t firstRow = 0;
            for (const WeightOptions::Part& part : weight.stored.parts) {
                const StoredTensor stored{weight.isQuantized() ? DType::F32 : weight.type, storedShape(weight, part)};
                parts_[part.name] = {stored, &weight, addresses[i], firstRow,
                                     stored.shape.elements() * sizeOf(stored.type)};
                firstRow += part.rows;
            }
        }
    }

    std::string origin() const override { return "the network"; }

    std::vector<std::string> names() const override {
        std::vector<std::string> names;
        names.reserve(parts_.size());
        for (const auto& [name, part] : parts_) names.push_back(name);
        return names;
    }

    bool contains(std::string_view name) const override { return parts_.contains(name); }
    StoredTensor describe(std::string_view name) const override { return find(name).stored; }
    bool allowsParallelReads() const noexcept override { return false; }

    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        const Part& part = find(name);
        if (offset > part.bytes || bytes.size() > part.bytes - offset) {
            throw std::out_of_range(formatted("a read runs past the end of '{}'", name));
        }
        if (const TensorInfo& weight = *part.weight; !weight.stored.transposed && !weight.isQuantized()) {
            return context_.download(bytes,
                                     part.weightData + weight.bytes() / weight.shape[0] * part.firstRow + offset);
        }
        if (restoredPart_ != &part) restore(part);
        std::ranges::copy(std::span{restored_}.subspan(offset, bytes.size()), bytes.begin());
    }

private:
    struct Part {
        StoredTensor stored;
        const TensorInfo* weight = nullptr;
        const std::byte* weightData = nullptr;
        std::int64_t firstRow = 0;
        std::size_t bytes = 0;
    };

    const Part& find(std::string_view name) const {
        const auto found = parts_.find(name);
        if (found == parts_.end()) throw std::runtime_error(formatted("the network has no weight '{}'", name));
        return found->second;
    }

    /// Keeps the last restored part, since it is usually read in several pieces.
    void restore(const Part& part) const {
        const TensorInfo& weight = *part.weight;
        std::vector<std::byte> loaded(weight.bytes());
        context_.download(loaded, part.weightData);
        restored_.resize(part.bytes);
        const std::size_t size = sizeOf(part.stored.type);
        const std::int64_t width = part.stored.shape[1];
        for (std::int64_t i = 0; i < part.stored.shape.elements(); ++i) {
            const std::int64_t row = part.firstRow + (weight.stored.transposed ? i % width : i / width);
            const std::int64_t column = weight.stored.transposed ? i / width : i % width;
            if (weight.isQuantized()) {
                const float value = weight.quantized().at(loaded.data(), row, column);
                std::memcpy(&restored_[i * size], &value, size);
            } else {
                std::memcpy(&restored_[i * size], &loaded[(row * weight.shape[1] + column) * size], size);
            }
        }
        restoredPart_ = &part;
    }

    IExecutionContext& context_;
    std::map<std::string, Part, std::less<>> parts_;
    mutable const Part* restoredPart_ = nullptr;
    mutable std::vector<std::byte> restored_;
};

}  // namespace

std::unique_ptr<WeightSource> readBackWeights(IExecutionContext& context, const PlanData& plan,
                                              std::span<std::byte* const> addresses) {
    return std::make_unique<StoredWeights>(context, plan, addresses);
}

}  // namespace keel
