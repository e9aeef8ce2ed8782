/// How a source of weights offers a matrix that is already quantized. Under its own name the matrix is floating-point
/// like any other. Under longer names, which the source does not list, are the sections of its QuantizedMatrix, each a
/// uint8 tensor with the matrix's rows. So whatever renames, slices or stacks rows works on them unchanged.
#pragma once

#include <array>
#include <cinttypes>
#include <cstdint>
#include <cstdio>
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

/// Some of a matrix's rows and columns. It may follow a section's name, so that a source can read less. A count of zero
/// stands for all.
struct PackedWindow {
    /// Takes one off the end of a suffix, if it has one.
    static PackedWindow takeFrom(std::string& suffix) {
        PackedWindow window;
        const std::size_t start = suffix.find('[');
        if (start == std::string::npos) return window;
        std::sscanf(&suffix[start], "[%" SCNd64 "+%" SCNd64 ",%" SCNd64 "+%" SCNd64, &window.firstRow, &window.rows,
                    &window.firstColumn, &window.columns);
        suffix.erase(start);
        return window;
    }

    std::string suffix() const {
        using std::to_string;
        if (rows == 0 && columns == 0) return {};
        return "[" + to_string(firstRow) + "+" + to_string(rows) + "," + to_string(firstColumn) + "+" +
               to_string(columns) + "]";
    }

    /// Only a hint: the tensor keeps all its rows, but the reader will want these of each stored matrix.
    std::int64_t firstRow = 0;
    std::int64_t rows = 0;
    /// The tensor has only these columns, which must be whole blocks. It is for codes that have no order.
    std::int64_t firstColumn = 0;
    std::int64_t columns = 0;
};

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
