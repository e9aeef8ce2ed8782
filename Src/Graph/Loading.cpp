module;

#include <algorithm>
#include <array>
#include <format>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Compute/Arithmetic.h"

module Keel.Graph;

import :Internals;

namespace keel {
namespace {

// Blocks of this size already hide the cost of a launch.
constexpr std::size_t usualStagingBytes = std::size_t{16} << 20;

class Loader {
public:
    Loader(IExecutionContext& context, const PlanData& plan, const LoadProgress& onProgress)
        : context_(context), onProgress_(onProgress), stagingBytes_(plan.footprint.loadStaging) {
        for (const PlacedTensor& tensor : plan.named) {
            if (tensor.info.role == Role::Weight) totalBytes_ += tensor.info.bytes();
        }
        staging_ = context.getLoadStagingBuffer(stagingBytes_);
    }
    Loader(const Loader&) = delete;
    Loader& operator=(const Loader&) = delete;
    ~Loader() { context_.releaseLoadStaging(); }

    void load(const TensorInfo& weight, std::byte* to, const Weights& weights) {
        if (weights.isRandom()) {
            context_.fillNormal({to, weight.type, weight.shape}, weight.stored.mean, weight.stored.deviation);
            return report(weight.bytes());
        }
        for (const WeightOptions::Part& part : weight.stored.parts) {
            const std::size_t bytes = weight.bytes() / weight.shape[0] * part.rows;
            loadPart(*weights.source(), part.name, weight, to);
            to += bytes;
            report(bytes);
        }
    }

private:
    /// A tensor that is stored as it is used goes straight to its place. Any other is fitted in blocks of rows.
    void loadPart(const WeightSource& source, const std::string& name, const TensorInfo& weight, std::byte* to) {
        const StoredTensor stored = source.describe(name);
        const bool transposed = weight.stored.transposed;
        const std::int64_t rows = stored.shape[0];
        const std::int64_t columns = stored.shape.elements() / rows;
        const std::size_t rowBytes = columns * sizeOf(stored.type);
        const auto uploadRows = [&](void* place, std::int64_t first, std::int64_t count) {
            context_.upload(place, count * rowBytes, [&](std::size_t offset, std::span<std::byte> piece) {
                source.read(name, first * rowBytes + offset, piece);
            });
        };
        if (stored.type == weight.type && !transposed) return uploadRows(to, 0, rows);

        const std::int64_t rowStride = transposed ? 1 : columns;
        const auto blockRows = static_cast<std::int64_t>(stagingBytes_ / rowBytes);
        for (std::int64_t first = 0; first < rows; first += blockRows) {
            const std::int64_t count = std::min(blockRows, rows - first);
            uploadRows(staging_, first, count);
            context_.convert({.from = staging_,
                              .fromType = stored.type,
                              .rows = count,
                              .columns = columns,
                              .to = to + first * rowStride * sizeOf(weight.type),
                              .toType = weight.type,
                              .toRowStride = rowStride,
                              .toColumnStride = transposed ? rows : 1});
        }
    }

    void report(std::size_t bytes) {
        doneBytes_ += bytes;
        if (onProgress_) onProgress_(doneBytes_, totalBytes_);
    }

    IExecutionContext& context_;
    const LoadProgress& onProgress_;
    std::size_t stagingBytes_;
    void* staging_ = nullptr;
    std::size_t doneBytes_ = 0;
    std::size_t totalBytes_ = 0;
};

}  // namespace

TensorShape storedShape(const TensorInfo& weight, const WeightOptions::Part& part) {
    if (weight.stored.transposed) return {weight.shape[1], part.rows};
    std::vector extents(weight.shape.extents().begin(), weight.shape.extents().end());
    extents[0] = part.rows;
    return TensorShape{extents};
}

std::size_t loadStagingFor(const TensorInfo& weight) {
    std::size_t staging = 0;
    for (const WeightOptions::Part& part : weight.stored.parts) {
        const TensorShape shape = storedShape(weight, part);
        const std::size_t bytes = shape.elements() * sizeOf(DType::F32);
        staging = std::max({staging, std::min(bytes, usualStagingBytes), bytes / static_cast<std::size_t>(shape[0])});
    }
    return roundUp(staging, bufferAlignment);
}

void checkWeights(const PlanData& plan, const Weights& weights) {
    if (weights.isRandom()) return;
    for (const PlacedTensor& weight : plan.named) {
        for (const WeightOptions::Part& part : weight.info.stored.parts) {
            if (weights.source() == nullptr) {
                throw std::invalid_argument(std::format("the plan needs weights, such as '{}'", part.name));
            }
            const StoredTensor stored = weights.source()->describe(part.name);
            if (const TensorShape wanted = storedShape(weight.info, part);
                stored.shape != wanted || !isFloating(stored.type)) {
                throw std::runtime_error(std::format("{}: expected tensor '{}' to be floating-point {}, found {} {}",
                                                     weights.source()->origin(), part.name, toString(wanted),
                                                     toString(stored.type), toString(stored.shape)));
            }
        }
    }
}

void loadWeights(IExecutionContext& context, const PlanData& plan, const BlockAddresses& blocks, const Weights& weights,
                 const LoadProgress& onProgress) {
    Loader loader{context, plan, onProgress};
    for (const auto& [info, location] : plan.named) {
        if (info.role == Role::Weight) loader.load(info, location.in(blocks), weights);
        if (info.role == Role::Constant) context.upload(location.in(blocks), info.constant);
    }
    context.synchronize();
}

}  // namespace keel
