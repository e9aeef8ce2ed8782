module;

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Compute/QuantizedMatrix.h"

module Keel.Graph;

import :Internals;
import :Parts;

namespace keel {
namespace {

/// One part of a weight on the device.
struct LoadedPart {
    DType storedType() const { return weight->isQuantized() ? DType::F32 : weight->type; }
    bool isAsStored() const { return !weight->stored.transposed && !weight->isQuantized(); }
    const std::byte* start() const { return weightData + weight->bytes() / weight->shape[0] * firstRow; }

    /// Its bytes as they were read, before any transposing or quantizing.
    std::vector<std::byte> restore(IExecutionContext& context) const {
        const TensorShape shape = shapeOf(*weight, *part);
        const std::size_t size = sizeOf(storedType());
        std::vector<std::byte> restored(shape.elements() * size);
        if (isAsStored()) {
            context.download(restored, start());
            return restored;
        }
        const bool isQuantized = weight->isQuantized();
        std::vector<std::byte> loaded(isQuantized ? weight->bytes() : restored.size());
        context.download(loaded, isQuantized ? weightData : start());
        if (isQuantized) {
            place(restored, [&, matrix = weight->quantized()](std::int64_t row, std::int64_t column) {
                return matrix.at(loaded.data(), firstRow + row, column);
            });
        } else {
            size == sizeof(float) ? turn<std::uint32_t>(loaded, restored) : turn<std::uint16_t>(loaded, restored);
        }
        return restored;
    }

    template <class Bits>
    void turn(std::span<const std::byte> loaded, std::span<std::byte> restored) const {
        place(restored, [loaded, columns = weight->shape[1]](std::int64_t row, std::int64_t column) {
            Bits bits = 0;
            std::memcpy(&bits, &loaded[(row * columns + column) * sizeof bits], sizeof bits);
            return bits;
        });
    }

    /// Puts each element where it was stored. A few rows at a time keep both sides of a transpose in the cache.
    template <class ElementAt>
    void place(std::span<std::byte> restored, const ElementAt& elementAt) const {
        constexpr std::int64_t band = 8;
        const std::int64_t rows = part->rows;
        const std::int64_t columns = weight->shape[1];
        const std::int64_t rowStride = weight->stored.transposed ? 1 : columns;
        const std::int64_t columnStride = weight->stored.transposed ? rows : 1;
        for (std::int64_t first = 0; first < rows; first += band) {
            for (std::int64_t column = 0; column < columns; ++column) {
                for (std::int64_t row = first; row < std::min(rows, first + band); ++row) {
                    const auto element = elementAt(row, column);
                    std::memcpy(&restored[(row * rowStride + column * columnStride) * sizeof element], &element,
                                sizeof element);
                }
            }
        }
    }

    const TensorInfo* weight = nullptr;
    const WeightOptions::Part* part = nullptr;
    const std::byte* weightData = nullptr;
    std::int64_t firstRow = 0;
};

/// The inverse of loading: joined weights are read as their parts, slices are put back together, transposed weights are
/// turned back, and quantized ones are unpacked.
class StoredWeights final : public WeightSource {
public:
    StoredWeights(IExecutionContext& context, std::shared_ptr<const PlanData> plan,
                  std::shared_ptr<const LoadedWeights> weights)
        : context_(context), plan_(std::move(plan)), weights_(std::move(weights)) {
        for (const auto& [weight, location] : plan_->named) {
            std::int64_t firstRow = 0;
            for (const WeightOptions::Part& part : weight.stored.parts) {
                // A part that is the whole tensor needs no other. Of twins the later stands, as master weights do.
                Parts& parts = tensors_[part.name];
                std::erase_if(parts, [&](const LoadedPart& other) { return !part.slice || *other.part == part; });
                if (parts.empty() || parts.front().part->slice) {
                    parts.push_back({&weight, &part, weights_->addressOf(weight), firstRow});
                }
                firstRow += part.rows;
            }
        }
    }

    std::string origin() const override { return "the network"; }

    std::vector<std::string> names() const override {
        std::vector<std::string> names;
        names.reserve(tensors_.size());
        for (const auto& [name, parts] : tensors_) names.push_back(name);
        return names;
    }

    bool contains(std::string_view name) const override { return tensors_.contains(name); }
    bool allowsParallelReads() const noexcept override { return false; }

    StoredTensor describe(std::string_view name) const override {
        const auto describeBy = [](const LoadedPart& loaded) {
            const std::optional<Slice>& slice = loaded.part->slice;
            return StoredTensor{loaded.storedType(), slice ? slice->shape : shapeOf(*loaded.weight, *loaded.part)};
        };
        const Parts& parts = find(name);
        const StoredTensor tensor = describeBy(parts.front());
        for (const LoadedPart& loaded : parts) {
            const StoredTensor other = describeBy(loaded);
            if (other.type == tensor.type && other.shape.elements() == tensor.shape.elements()) continue;
            throw std::runtime_error(
                formatted("the slices of '{}' differ in type or size, so it cannot be saved", name));
        }
        return tensor;
    }

    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        const auto [type, shape, byteFormat] = describe(name);
        const std::size_t size = shape.elements() * sizeOf(type);
        if (offset > size || bytes.size() > size - offset) {
            throw std::out_of_range(formatted("a read runs past the end of '{}'", name));
        }
        const Parts& parts = find(name);
        if (const LoadedPart& only = parts.front(); !only.part->slice && only.isAsStored()) {
            return context_.download(bytes, only.start() + offset);
        }
        if (restoredParts_ != &parts) restore(parts, size);
        std::ranges::copy(std::span{restored_}.subspan(offset, bytes.size()), bytes.begin());
    }

private:
    using Parts = std::vector<LoadedPart>;

    const Parts& find(std::string_view name) const {
        const auto found = tensors_.find(name);
        if (found == tensors_.end()) throw std::runtime_error(formatted("the network has no weight '{}'", name));
        return found->second;
    }

    /// Keeps the last restored tensor, since it is usually read in several pieces.
    void restore(const Parts& parts, std::size_t size) const {
        restoredParts_ = nullptr;
        restored_.assign(size, std::byte{0});
        for (const LoadedPart& loaded : parts) {
            std::vector<std::byte> bytes = loaded.restore(context_);
            runsOf(*loaded.weight, *loaded.part, loaded.storedType())
                .forEachIn(0, bytes, [&](std::size_t offset, auto run) { std::ranges::copy(run, &restored_[offset]); });
        }
        restoredParts_ = &parts;
    }

    IExecutionContext& context_;
    std::shared_ptr<const PlanData> plan_;
    std::shared_ptr<const LoadedWeights> weights_;
    std::map<std::string, Parts, std::less<>> tensors_;
    mutable const Parts* restoredParts_ = nullptr;
    mutable std::vector<std::byte> restored_;
};

}  // namespace

std::unique_ptr<WeightSource> readBackWeights(IExecutionContext& context, std::shared_ptr<const PlanData> plan,
                                              std::shared_ptr<const LoadedWeights> weights) {
    return std::make_unique<StoredWeights>(context, std::move(plan), std::move(weights));
}

}  // namespace keel
