#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Compute/Tensor.h"
#include "Formats/Support/File.h"

namespace keel::formats {

// Floats of eight bits, which are read as uint8.
inline constexpr std::string_view e4m3TypeName = "F8_E4M3";
inline constexpr std::string_view e8m0TypeName = "F8_E8M0";
/// The type's name for each ByteFormat, where that is not the usual one.
inline constexpr std::array<std::string_view, 3> byteTypeNames{"", e4m3TypeName, e8m0TypeName};

struct TensorEntry {
    std::string name;
    std::string_view typeName;  ///< As the format spells it: "F8_E4M3".
    std::optional<DType> type;  ///< Absent where Keel has no such type.
    std::vector<std::int64_t> extents;
    std::uint64_t offset = 0;  ///< From the start of the file.
    std::uint64_t bytes = 0;
};

/// The tensors of one safetensors file, checked to tile the rest of it exactly.
std::vector<TensorEntry> readSafeTensorsHeader(const File& file);

/// Starts a file whose tensors will follow in this order. Their `offset` is not read, and `typeName` may be empty.
void writeSafeTensorsHeader(PendingFile& file, std::span<const TensorEntry> entries);

}  // namespace keel::formats
