module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Compute/PackedWeights.h"
#include "Compute/QuantizedMatrix.h"
#include "Formats/CompanionFiles.h"
#include "Formats/Quantized/CompressedTensors.h"
#include "Formats/SafeTensorsHeader.h"
#include "Formats/Shards.h"
#include "Formats/Support/PendingFolder.h"
#include "Formats/Support/Text.h"

module Keel.Models;

import Keel.Compute;
import Keel.Devices;
import Keel.Formats;
import Keel.Graph;
import :Checkpoint;
import :DecoderPlan;
import :StackedExperts;
import :TextPlan;

namespace keel {
namespace {

namespace fs = std::filesystem;
using namespace formats;

constexpr std::uint64_t shardBytes = std::uint64_t{4} << 30;
constexpr std::size_t copiedAtOnce = std::size_t{8} << 20;

/// Notes the matrices whose sections a load asks for, which are those that it quantizes.
class WatchedWeights final : public WeightSource {
public:
    WatchedWeights(const WeightSource& weights, Quantization format, std::set<std::string>& quantized)
        : weights_(weights), suffix_(suffixOf(format)), quantized_(quantized) {}

    std::string origin() const override { return weights_.origin(); }
    std::vector<std::string> names() const override { return weights_.names(); }
    bool contains(std::string_view name) const override {
        if (name.ends_with(suffix_)) quantized_.emplace(splitSuffix(name).first);
        return weights_.contains(name);
    }
    StoredTensor describe(std::string_view name) const override { return weights_.describe(name); }
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        weights_.read(name, offset, bytes);
    }

private:
    const WeightSource& weights_;
    std::string suffix_;
    std::set<std::string>& quantized_;
};

/// A folder's weights as a load sees them. The real loader checks them, on a device with no memory to spare, so what is
/// quantized here cannot drift from what it would quantize.
struct DryLoad {
    DryLoad(IExecutionContext& context, const ModelConfig& model, const fs::path& folder, Quantization format)
        : stored(folder),
          names(model.generatesByDefault() ? model.spec().decoder.value().names
                                           : model.spec().textEncoder.value().names),
          hasOtherParts(!model.spec().omitted.empty()) {
        const DeviceSpec& target = context.getSpec();
        const GeneratorOptions ofDecoder{.context = 1, .quantization = format};
        const TextEncoderOptions ofEncoder{.context = 1, .chunk = 1, .quantization = format};
        const Plan plan = model.generatesByDefault()
                              ? DecoderPlan::make(target, model, Generator::resolve(target, model, ofDecoder)).plan
                              : TextPlan::make(target, model, TextEncoder::resolve(target, model, ofEncoder)).plan;
        require(plan.transposedNames().empty() && !names.interleavesExperts,
                "a {} model stores its matrices transposed, and no standard form holds those quantized",
                model.modelType);
        weights = openWithModules(model, names, plan, stored, moduleFiles);
        try {
            const Network network{context, plan, WatchedWeights{*weights, format, quantized}};
        } catch (const OutOfMemory&) {
            std::erase_if(quantized, [&](const std::string& name) { return !name.starts_with(names.blocks); });
        }
        // vLLM joins matrices that the model has no use for with those that it has, and needs them all in one form.
        for (const std::string& name : weights->names()) {
            const auto endsName = [&](const std::string& ending) { return name.ends_with(ending); };
            if (name.starts_with(names.blocks) && std::ranges::any_of(names.ignored, endsName)) quantized.insert(name);
        }
    }

    SafeTensors stored;
    const CheckpointNames& names;
    bool hasOtherParts;
    std::deque<SafeTensors> moduleFiles;
    std::unique_ptr<const detail::RenamedWeights> weights;
    std::set<std::string> quantized;
};

/// Rows of a graph's tensor that are written as one matrix.
struct Matrix {
    std::string source;
    std::string name;
    DType type = DType::F32;
    std::int64_t firstRow = 0;
    std::int64_t rows = 0;
    std::int64_t columns = 0;
};

/// Experts are written one by one, which is how other libraries read them quantized.
std::vector<Matrix> matricesOf(const DryLoad& load, const std::string& source) {
    const StoredTensor tensor = load.weights->describe(source);
    const std::string whole = load.weights->storedName(source);
    const std::int64_t columns = tensor.shape.width();
    if (piecesOf(source, 0).empty() || tensor.shape.rank() != 3) {
        if (tensor.shape.rank() != 2 || !whole.ends_with(".weight")) return {};
        return {{source, whole, tensor.type, 0, tensor.shape[0], columns}};
    }
    std::vector<Matrix> matrices;
    const bool isStacked = load.stored.contains(whole);
    for (std::int64_t expert = 0; expert < tensor.shape[0]; ++expert) {
        const std::vector<std::string> pieces = piecesOf(isStacked ? whole : source, expert);
        const std::int64_t rows = tensor.shape[1] / std::ssize(pieces);
        for (const std::string& piece : pieces) {
            matrices.push_back({source, isStacked ? piece : load.weights->storedName(piece), tensor.type,
                                std::ssize(matrices) * rows, rows, columns});
        }
    }
    return matrices;
}

/// Where a model has several parts, each library renames the start of its layers' names in a way of its own.
std::string patternFor(const DryLoad& load, std::string_view layer) {
    const std::string inBlocks = load.weights->storedName(load.names.blocks);
    const std::string prefix = inBlocks.substr(0, inBlocks.size() - load.names.blocks.size());
    const std::string_view start = layer.starts_with(prefix) ? std::string_view{prefix} : "model.";
    return formatted(R"(re:(.*\.)?{}$)", layer.substr(layer.starts_with(start) ? start.size() : 0));
}

/// Lists what the folder's weights become, and makes them as they are written.
class Converter {
public:
    Converter(IExecutionContext& context, const DryLoad& load, Quantization format, const LoadProgress& onProgress)
        : form{format, QuantizedMatrix{format}.groupSize()}, context_(context), load_(load), onProgress_(onProgress) {
        const std::int64_t grain = format == Quantization::Fp8 ? 1 : CompressedForm::smallestGroup;
        std::map<std::string, std::vector<Matrix>> replaced;
        for (const std::string& source : load.quantized) {
            const std::vector<Matrix> matrices = matricesOf(load, source);
            // Other libraries need both of the experts' stacks in one form, and one's rows are the other's columns.
            if (matrices.empty() || matrices[0].columns % grain != 0 ||
                (!piecesOf(source, 0).empty() && matrices[0].rows % grain != 0)) {
                continue;
            }
            form.groupSize = std::gcd(form.groupSize, matrices[0].columns);
            const std::string whole = load.weights->storedName(source);
            for (const Matrix& matrix : matrices)
                replaced[load.stored.contains(whole) ? whole : matrix.name].push_back(matrix);
        }
        require(!replaced.empty(), "{} needs matrices whose widths are multiples of {}, and this model has none",
                toString(format), grain);

        if (!load.stored.contains(load.names.head + ".weight")) ignored.push_back(load.names.head);
        for (const std::string& name : load.stored.names()) {
            const StoredTensor tensor = load.stored.describe(name);
            totalBytes_ += tensor.shape.elements() * sizeOf(tensor.type);
            if (!replaced.contains(name)) addCopy(name, tensor);
            for (const Matrix& matrix : replaced[name]) {
                groups.push_back(compressedTensorsOf(matrix.name, matrix.rows, matrix.columns,
                                                     matrix.type == DType::F16 ? DType::F16 : DType::BF16, form,
                                                     std::bind_front(&Converter::quantize, this, matrix)));
            }
        }
    }
    Converter(const Converter&) = delete;
    Converter& operator=(const Converter&) = delete;

    CompressedForm form;
    std::vector<TensorGroup> groups;
    std::vector<std::string> ignored;

private:
    void addCopy(const std::string& name, const StoredTensor& tensor) {
        const std::string layer = name.substr(0, name.rfind('.'));
        if (tensor.shape.rank() == 2 && name.ends_with(".weight"))
            ignored.push_back(load_.hasOtherParts ? patternFor(load_, layer) : layer);
        if (tensor.shape.rank() == 3 && name.ends_with(".down_proj")) ignored.push_back("re:" + layer);

        const std::size_t size = tensor.shape.elements() * sizeOf(tensor.type);
        const TensorEntry entry{.name = name,
                                .typeName = byteTypeNames[static_cast<std::size_t>(tensor.byteFormat)],
                                .type = tensor.type,
                                .extents = {tensor.shape.extents().begin(), tensor.shape.extents().end()},
                                .bytes = size};
        groups.push_back({{entry}, [this, name, size](const TensorGroup::Append& append) {
                              for (std::size_t offset = 0; offset < size; offset += buffer_.size()) {
                                  buffer_.resize(std::min(copiedAtOnce, size - offset));
                                  load_.stored.read(name, offset, buffer_);
                                  append(0, buffer_);
                                  report();
                              }
                          }});
    }

    void quantize(const Matrix& matrix, std::int64_t first, const QuantizedMatrix& rows, std::span<std::byte> to) {
        const std::size_t rowBytes = matrix.columns * sizeOf(matrix.type);
        buffer_.resize(rows.rows * rowBytes);
        load_.weights->read(matrix.source, (matrix.firstRow + first) * rowBytes, buffer_);
        std::int32_t failure = 0;
        detail::internalsOf(context_).quantize({.from = buffer_.data(),
                                                .fromType = matrix.type,
                                                .rowStride = matrix.columns,
                                                .rows = rows.rows,
                                                .layout = rows,
                                                .to = to.data(),
                                                .failure = &failure,
                                                .failureTag = 1});
        context_.synchronize();
        if (failure != 0) {
            throw std::runtime_error(
                formatted("tensor '{}' cannot be quantized: it has a value that is not finite", matrix.name));
        }
        report();
    }

    void report() {
        doneBytes_ += buffer_.size();
        if (onProgress_) onProgress_(doneBytes_, totalBytes_);
    }

    IExecutionContext& context_;
    const DryLoad& load_;
    const LoadProgress& onProgress_;
    std::vector<std::byte> buffer_;
    std::size_t doneBytes_ = 0;
    std::size_t totalBytes_ = 0;
};

}  // namespace

void saveQuantized(const ModelFiles& files, const fs::path& folder, Quantization quantization,
                   const LoadProgress& onProgress, const std::vector<ModelFamily>& families) {
    require(quantization == Quantization::Fp8 || QuantizedMatrix{quantization}.isInt4(),
            "a model can be saved in fp8, int4, int4-g64 or int4-g32, not in {}",
            quantization == Quantization::None ? "a floating type" : toString(quantization));
    require(
        !files.adapter(),
        "a model with an adapter cannot be saved quantized; quantize its base model, and load the adapter with that");
    const ModelConfig model = ModelConfig::read(files, families);
    require(model.storedQuantization().empty(), "{} is already quantized, by {}; use the model's original weights",
            files.base().string(), model.storedQuantization());
    require(model.isDecoder() || model.isTextEncoder(), "only a model of text can be saved quantized, and a {} is not",
            model.modelType);

    const auto context = makeContext(DeviceId::cpu());
    detail::internalsOf(*context).capMemory(
        {.device = std::make_shared<detail::MemoryCap>(context->getMemoryUse().deviceBytes)});
    const DryLoad load{*context, model, files.base(), quantization};
    Converter converter{*context, load, quantization, onProgress};
    const std::string config = withQuantizationConfig(files.base() / "config.json", converter.form, converter.ignored);

    PendingFolder pending{folder};
    copyCompanionFiles(files.base(), pending.temporary());
    writeText(pending.temporary() / "config.json", config);
    writeShards(pending.temporary(), converter.groups, shardBytes);
    const ModelConfig saved = ModelConfig::read(pending.temporary(), families);
    const DryLoad check{*context, saved, pending.temporary(), quantization};
    pending.commit();
}

}  // namespace keel
