/// How a source of weights offers a matrix that is already quantized. Under its own name the matrix is floating-point
/// like any other. Under longer names, which the source does not list, are the sections of its QuantizedMatrix, each a
/// uint8 tensor with the matrix's rows. So whatever renames, slices or stacks rows works on them unchanged.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Compute/QuantizedMatrix.h"

namespace keel {

struct PackedSection {
    enum class Kind : std::uint8_t { Codes, Scales, Factors };

    Kind kind = Kind::Codes;
    std::int64_t offset = 0;  ///< In the QuantizedMatrix.
    std::int64_t rowBytes = 0;
};

inline std::vector<PackedSection> sectionsOf(const QuantizedMatrix& matrix) {
    using enum PackedSection::Kind;
    std::vector<PackedSection> sections{{Codes, 0, matrix.rowBytes()},
                                        {Scales, matrix.scalesOffset(), matrix.scalesPerRow() * 4}};
    if (matrix.format == Quantization::Nvfp4) sections.push_back({Factors, matrix.rowFactorsOffset(), 4});
    return sections;
}

/// Sections can be cut between columns only at multiples of this.
inline std::int64_t columnGrainOf(Quantization format) {
    if (format == Quantization::None) return 1;
    return QuantizedMatrix{format}.hasGroups() ? Int4Group::size : 16;
}

/// What follows the matrix's name, such as "#int4.codes".
inline std::string suffixOf(Quantization format, PackedSection::Kind kind = PackedSection::Kind::Codes) {
    constexpr std::array kinds{".codes", ".scales", ".factors"};
    return "#" + std::string{toString(format)} + kinds[static_cast<std::size_t>(kind)];
}

/// Where the sections have their columns in another order than the matrix, this int32 vector has each one's input.
inline constexpr const char* orderSuffix = "#order";
/// What the name of that vector ends with in a graph, where it follows the layer's.
inline constexpr std::string_view inputOrderEnding = ".input_order";

/// A name as that of the matrix and its suffix, which may be empty.
inline std::pair<std::string_view, std::string> splitSuffix(std::string_view name) {
    const std::string_view matrix = name.substr(0, name.rfind('#'));
    return {matrix, std::string{name.substr(matrix.size())}};
}

/// The format in which a source offers a matrix, or None.
template <class Source>
Quantization packedFormatOf(const Source& source, const std::string& matrix) {
    using enum Quantization;
    for (const Quantization format : {Fp8, Fp8Block, Int4, Int4Group64, Int4Group32, Mxfp4, Nvfp4}) {
        if (source.contains(matrix + suffixOf(format))) return format;
    }
    return None;
}

}  // namespace keel
