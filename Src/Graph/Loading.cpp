module;

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Common/Format.h"
#include "Compute/Arithmetic.h"
#include "Compute/Conversion.h"
#include "Compute/PackedWeights.h"
#include "Compute/QuantizedMatrix.h"

module Keel.Graph;

import :DerivedWeights;
import :Internals;
import :PackedParts;
import :Parts;
import :ReadAhead;

namespace keel {
namespace {

// Blocks of this size already hide the cost of a launch.
constexpr std::size_t usualStagingBytes = std::size_t{16} << 20;
constexpr std::size_t flagBytes = bufferAlignment;

/// The stored rows that quantizing must see, if they are wider than the weight's: those of formats with a row's scale.
std::optional<ColumnSlice> widerRowsOf(const TensorInfo& weight, const WeightOptions::Part& part) {
    if (!weight.isQuantized()) return std::nullopt;
    const bool hasRowScales = !weight.quantized().hasGroups() || weight.stored.quantization == Quantization::Nvfp4;
    return hasRowScales ? columnSliceOf(weight, part) : std::nullopt;
}

/// Lists what makes each weight, and then runs the list.
class Loader {
public:
    Loader(IExecutionContext& context, const PlanData& plan, const LoadProgress& onProgress)
        : context_(context),
          plan_(plan),
          steps_(context, plan.footprint.pinnedStaging),
          onProgress_(onProgress),
          stagingBytes_(plan.footprint.loadStaging) {
        for (const PlacedTensor& tensor : plan.named) {
            if (tensor.info.role == Role::Weight) totalBytes_ += tensor.info.bytes();
        }
        staging_ = static_cast<std::byte*>(context.getLoadStagingBuffer(stagingBytes_));
    }
    Loader(const Loader&) = delete;
    Loader& operator=(const Loader&) = delete;
    ~Loader() { context_.releaseLoadStaging(); }

    void load(const TensorInfo& weight, std::byte* to, const WeightsView& weights) {
        if (weight.isQuantized()) return loadQuantized(weight, to, weights.source());
        if (weight.type == DType::I32) return loadOrder(weight, to, weights.source());
        if (weights.isRandom()) {
            draw(weight, {to, weight.type, weight.shape});
            return report(weight.bytes());
        }
        for (const WeightOptions::Part& part : weight.stored.parts) {
            const std::size_t bytes = weight.bytes() / weight.shape[0] * part.rows;
            loadPart(*weights.source(), weight, part, to);
            to += bytes;
            report(bytes);
        }
    }

    /// Waits for the load.
    void finish() {
        steps_.run(readsInParallel_);
        std::int32_t failure = 0;
        if (!quantizedNames_.empty()) context_.download(std::as_writable_bytes(std::span{&failure, 1}), failureFlag());
        if (failure > 0) {
            throw std::runtime_error(formatted("tensor '{}' cannot be quantized: it has a value that is not finite",
                                               quantizedNames_[failure - 1]));
        }
        context_.synchronize();
    }

private:
    /// The last bytes of the staging say which tensor failed to quantize, so that no tensor waits for the answer.
    std::int32_t* failureFlag() const { return reinterpret_cast<std::int32_t*>(staging_ + stagingBytes_ - flagBytes); }

    void draw(const TensorInfo& weight, const TensorView& to) {
        steps_.then([this, &weight, to] { context_.fillNormal(to, weight.stored.mean, weight.stored.deviation); });
    }

    /// Without a source, the rows are random.
    void loadQuantized(const TensorInfo& weight, std::byte* to, const WeightSource* source) {
        if (source != nullptr) requireOneOrder(plan_, weight, *source);
        std::int64_t firstRow = 0;
        for (const WeightOptions::Part& part : weight.stored.parts) {
            if (source != nullptr && isPacked(plan_, weight, part, *source)) {
                copyPacked(*source, weight, part, to, firstRow);
            } else {
                quantizePart(source, weight, part, to, firstRow);
            }
            firstRow += part.rows;
        }
        report(weight.bytes());
    }

    void quantizePart(const WeightSource* source, const TensorInfo& weight, const WeightOptions::Part& part,
                      std::byte* to, std::int64_t firstRow) {
        if (quantizedNames_.empty()) context_.fillBytes(failureFlag(), 0, flagBytes);
        quantizedNames_.push_back(part.name);
        const std::optional<ColumnSlice> wider = widerRowsOf(weight, part);
        const auto [before, columns] = wider.value_or(ColumnSlice{0, weight.shape[1]});
        RowsToQuantize block{.fromType = source != nullptr ? source->describe(part.name).type : weight.type,
                             .firstRow = firstRow,
                             .layout = weight.quantized(),
                             .to = to,
                             .failure = failureFlag(),
                             .failureTag = static_cast<std::int32_t>(quantizedNames_.size()),
                             .columnsBefore = before,
                             .columnsAfter = columns - before - weight.shape[1]};
        const std::int64_t rows = part.rows;
        const std::size_t size = sizeOf(block.fromType);
        const Runs stored = wider ? Runs{0, rows * columns * size} : runsOf(weight, part, block.fromType);
        const auto blockRows = static_cast<std::int64_t>((stagingBytes_ - flagBytes) / (columns * size));
        for (std::int64_t first = 0; first < rows; first += block.rows, block.firstRow += block.rows) {
            block.rows = std::min(blockRows, rows - first);
            block.rowStride = weight.stored.transposed ? 1 : columns;
            block.columnStride = weight.stored.transposed ? block.rows : 1;
            block.from = staging_ + before * block.columnStride * size;
            if (source == nullptr) {
                draw(weight, {staging_, block.fromType, {block.rows, columns}});
            } else if (weight.stored.transposed) {
                uploadRuns(staging_, *source, part.name, stored,
                           {first * size, block.rows * size, rows * size, columns});
            } else {
                uploadRuns(staging_, *source, part.name, stored, {first * columns * size, block.rows * columns * size});
            }
            steps_.then([this, block] { detail::internalsOf(context_).quantize(block); });
        }
    }

    void copyPacked(const WeightSource& source, const TensorInfo& weight, const WeightOptions::Part& part,
                    std::byte* to, std::int64_t firstRow) {
        readsInParallel_ = source.allowsParallelReads();
        for (const PackedSection& section : sectionsOf(weight.quantized())) {
            steps_.upload(to + section.offset + firstRow * section.rowBytes, part.rows * section.rowBytes, false,
                          [&, section](std::size_t offset, std::span<std::byte> piece) {
                              readPacked(weight, part, section, source, offset, piece);
                          });
        }
    }

    void loadOrder(const TensorInfo& order, std::byte* to, const WeightSource* source) {
        const auto inputs = std::make_shared<const std::vector<std::int32_t>>(readOrder(order, source));
        steps_.upload(to, order.bytes(), false, [inputs](std::size_t offset, std::span<std::byte> piece) {
            std::memcpy(piece.data(), std::as_bytes(std::span{*inputs}).data() + offset, piece.size());
        });
        report(order.bytes());
    }

    /// The runs are those of a part, which is itself the `stored` runs of a tensor.
    void uploadRuns(std::byte* to, const WeightSource& source, const std::string& name, const Runs& stored,
                    const Runs& runs) {
        readsInParallel_ = source.allowsParallelReads();
        const auto readStored = [&source, name](std::size_t offset, std::span<std::byte> piece) {
            source.read(name, offset, piece);
        };
        const auto readPart = [=](std::size_t offset, std::span<std::byte> piece) {
            stored.forEachIn(offset, piece, readStored);
        };
        steps_.upload(to, runs.bytes(), to == staging_,
                      [=](std::size_t offset, std::span<std::byte> piece) { runs.forEachIn(offset, piece, readPart); });
    }

    /// A tensor that is stored as it is used goes straight to its place. Any other is converted in blocks of rows.
    void loadPart(const WeightSource& source, const TensorInfo& weight, const WeightOptions::Part& part,
                  std::byte* to) {
        const StoredTensor stored{source.describe(part.name).type, shapeOf(weight, part)};
        const bool transposed = weight.stored.transposed;
        const std::int64_t rows = stored.shape[0];
        const std::int64_t columns = stored.shape.elements() / rows;
        const std::size_t rowBytes = columns * sizeOf(stored.type);
        const auto uploadRows = [&](std::byte* place, std::int64_t first, std::int64_t count) {
            uploadRuns(place, source, part.name, runsOf(weight, part, stored.type),
                       {first * rowBytes, count * rowBytes});
        };
        if (stored.type == weight.type && !transposed) return uploadRows(to, 0, rows);

        const std::int64_t rowStride = transposed ? 1 : columns;
        const auto blockRows = static_cast<std::int64_t>((stagingBytes_ - flagBytes) / rowBytes);
        for (std::int64_t first = 0; first < rows; first += blockRows) {
            const std::int64_t count = std::min(blockRows, rows - first);
            uploadRows(staging_, first, count);
            const Conversion conversion{.from = staging_,
                                        .fromType = stored.type,
                                        .rows = count,
                                        .columns = columns,
                                        .to = to + first * rowStride * sizeOf(weight.type),
                                        .toType = weight.type,
                                        .toRowStride = rowStride,
                                        .toColumnStride = transposed ? rows : 1};
            steps_.then([this, conversion] { detail::internalsOf(context_).convert(conversion); });
        }
    }

    void report(std::size_t bytes) {
        doneBytes_ += bytes;
        if (onProgress_) steps_.then([this, done = doneBytes_] { onProgress_(done, totalBytes_); });
    }

    IExecutionContext& context_;
    const PlanData& plan_;
    ReadAhead steps_;
    bool readsInParallel_ = true;
    const LoadProgress& onProgress_;
    std::size_t stagingBytes_;
    std::byte* staging_ = nullptr;
    std::vector<std::string> quantizedNames_;
    std::size_t doneBytes_ = 0;
    std::size_t totalBytes_ = 0;
};

}  // namespace

std::size_t loadStagingFor(const TensorInfo& weight) {
    std::size_t staging = 0;
    for (const WeightOptions::Part& part : weight.stored.parts) {
        const std::optional<ColumnSlice> wider = widerRowsOf(weight, part);
        const TensorShape shape = wider ? TensorShape{part.rows, wider->storedColumns} : shapeOf(weight, part);
        const std::size_t bytes = shape.elements() * sizeOf(DType::F32);
        const auto smallestBlock = bytes / static_cast<std::size_t>(weight.isQuantized() ? part.rows : shape[0]);
        staging = std::max({staging, std::min(bytes, usualStagingBytes - flagBytes), smallestBlock});
    }
    return roundUp(staging, bufferAlignment) + flagBytes;
}

void checkWeights(const PlanData& plan, const WeightsView& weights) {
    if (weights.isRandom()) return;
    std::optional<DerivedWeights> source;
    if (weights.source() != nullptr) source.emplace(*weights.source(), plan);
    for (const PlacedTensor& weight : plan.named) {
        for (const WeightOptions::Part& part : weight.info.stored.parts) {
            if (!source) throw std::invalid_argument(formatted("the plan needs weights, such as '{}'", part.name));
            if (weight.info.type == DType::I32) {
                checkOrder(weight.info, *source);
                continue;
            }
            checkStored(weight.info, part, *source);
            if (isPacked(plan, weight.info, part, *source)) checkPacked(weight.info, part, *source);
        }
    }
}

void loadWeights(IExecutionContext& context, const PlanData& plan, const BlockAddresses& blocks,
                 const WeightsView& weights, const LoadProgress& onProgress) {
    std::optional<DerivedWeights> source;
    if (weights.source() != nullptr) source.emplace(*weights.source(), plan);
    Loader loader{context, plan, onProgress};
    for (const auto& [info, location] : plan.named) {
        if (info.role == Role::Weight) loader.load(info, location.in(blocks), source ? *source : weights);
    }
    loader.finish();
}

}  // namespace keel
