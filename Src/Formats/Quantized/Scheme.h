/// A folder's quantization_config, as transformers and vLLM read it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Compute/LayerOptions.h"
#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/Regex.h"

namespace keel::formats {

/// Which tensors hold a matrix, and how its codes lie in them.
enum class Packing : std::uint8_t { Fp8, Awq, Gptq, GptqV2, CompressedInt4, CompressedFp4, Mxfp4Blocks };

/// How one matrix is stored.
struct MatrixEncoding {
    Packing packing = Packing::Fp8;
    Quantization format = Quantization::Fp8;  ///< The layout of Keel's that holds its values.
    std::int64_t groupSize = 0;               ///< The columns that share a scale. Zero means all.
    std::int64_t blockRows = 1;               ///< The rows that do. Zero means as many as the scales' shape implies.
    bool needsZeros = false;
    bool isReordered = false;  ///< Whether a group's columns may lie anywhere, as activation order leaves them.

    bool operator==(const MatrixEncoding&) const = default;
};

/// Layers, by their stored names.
struct LayerSet {
    std::set<std::string, std::less<>> names;
    std::set<std::string, std::less<>> parts;  ///< Each stands for any name that has it between dots.
    std::vector<Regex> patterns;

    bool contains(std::string_view layer) const;
};

enum class LayerKind : std::uint8_t { InBlock, Experts, Head, Other };

struct QuantizationScheme {
    struct Rule {
        LayerSet layers;
        std::optional<MatrixEncoding> encoding;  ///< Without one they are left alone.
    };

    /// The version of what `keel quantize` records in the configuration.
    static constexpr int recordVersion = 1;

    /// Throws std::runtime_error, naming the setting, for any scheme that Keel cannot hold.
    static QuantizationScheme read(const JsonValue& config);

    /// What the configuration alone says of a linear layer, which goes by one of these names.
    std::optional<MatrixEncoding> encodingOf(std::span<const std::string> names, LayerKind kind) const;
    /// For a layer whose tensors show that it is quantized, whatever the lists of names say.
    std::optional<MatrixEncoding> encodingOfQuantized(const std::string& layer) const;

    std::string method;       ///< As quant_method spells it.
    std::vector<Rule> rules;  ///< The first that has a layer decides.
    /// Of the other layers, if they are of a kind that the method reaches.
    std::optional<MatrixEncoding> usual;
    std::set<LayerKind> reach;
    /// The format that `keel quantize` was given, if it wrote the folder.
    std::optional<Quantization> writtenAs;
};

}  // namespace keel::formats
