/// Keel's own FP8 and Int4, written as the compressed-tensors library stores them.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "Compute/QuantizedMatrix.h"
#include "Formats/Shards.h"

namespace keel::formats {

struct CompressedForm {
    /// The smallest group. A matrix whose width is no multiple of it cannot be written in Int4.
    static constexpr std::int64_t smallestGroup = 32;

    Quantization format = Quantization::Fp8;
    /// Of Int4 as it is written. The library needs whole groups, so this may be less than the format's, whose scales
    /// are then repeated.
    std::int64_t groupSize = 0;
};

/// Fills `to` with some rows of a matrix, as a QuantizedMatrix of their own.
using QuantizeRows = std::function<void(std::int64_t first, const QuantizedMatrix& rows, std::span<std::byte> to)>;

/// The tensors that stand for the matrix `name`. Its scales must be exact in `scaleType`, which has 16 bits.
TensorGroup compressedTensorsOf(const std::string& name, std::int64_t rows, std::int64_t columns, DType scaleType,
                                const CompressedForm& form, QuantizeRows quantize);

/// The text of a config.json with the quantization_config added. `ignored` names the layers that are left alone.
std::string withQuantizationConfig(const std::filesystem::path& config, const CompressedForm& form,
                                   const std::vector<std::string>& ignored);

}  // namespace keel::formats
