module;

#include <hwy/base.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Common/Format.h"
#include "Compute/PackedWeights.h"
#include "Compute/QuantizedMatrix.h"
#include "Compute/Shapes.h"
#include "Compute/Widen.h"
#include "Formats/Limits.h"
#include "Formats/Quantized/Nibbles.h"
#include "Formats/Quantized/Scheme.h"
#include "Formats/Support/File.h"
#include "Formats/Support/SharedReads.h"

module Keel.Quantized;

import Keel.Compute;
import :StoredMatrix;

namespace keel::formats {
namespace {

constexpr std::uint8_t nanOfE8M0 = 0xff;

constexpr bool isNanOfE4M3(std::uint8_t code) {
    return (code & 0x7f) == 0x7f;
}

template <class Element>
Element elementAt(const std::byte* bytes, std::int64_t index) {
    Element element;
    std::memcpy(&element, bytes + index * sizeof element, sizeof element);
    return element;
}

float floatAt(const std::byte* bytes, DType type, std::int64_t index) {
    if (type == DType::F32) return elementAt<float>(bytes, index);
    return type == DType::F16 ? hwy::F32FromF16Mem(bytes + 2 * index) : hwy::F32FromBF16Mem(bytes + 2 * index);
}

}  // namespace

MatrixTensors MatrixTensors::of(const WeightSource& stored, const std::string& matrix, Packing packing) {
    const std::string layer = matrix.substr(0, matrix.rfind('.'));
    switch (packing) {
        case Packing::Fp8: return {matrix, matrix + (stored.contains(matrix + "_scale") ? "_scale" : "_scale_inv")};
        case Packing::Awq: return {layer + ".qweight", layer + ".scales", layer + ".qzeros"};
        case Packing::Gptq:
        case Packing::GptqV2: return {layer + ".qweight", layer + ".scales", layer + ".qzeros", layer + ".g_idx"};
        case Packing::CompressedInt4:
            return {matrix + "_packed", matrix + "_scale", matrix + "_zero_point", matrix + "_g_idx",
                    matrix + "_shape"};
        case Packing::CompressedFp4:
            return {.codes = matrix + "_packed", .scales = matrix + "_scale", .globalScale = matrix + "_global_scale"};
        case Packing::Mxfp4Blocks: break;
    }
    return {matrix + "_blocks", matrix + "_scales"};
}

StoredMatrix::StoredMatrix(const WeightSource& stored, const std::string& name, const MatrixEncoding& encoding,
                           SharedReads& transposed, const PackedWindow& window)
    : tensors(MatrixTensors::of(stored, name, encoding.packing)),
      stored_(stored),
      encoding_(encoding),
      transposed_(transposed),
      shape_(readShape()),
      window_(window) {
    if (shape_.width() > maxWidth) fail(tensors.codes, formatted("has more than {} columns", maxWidth));
    encoding_.packing == Packing::Fp8 ? checkFp8Scales() : checkGroups();
}

void StoredMatrix::fail(const std::string& tensor, const std::string& problem) const {
    throw std::runtime_error(formatted("{}: tensor {} {}", stored_.origin(), quote(tensor), problem));
}

void StoredMatrix::expect(const std::string& tensor, bool hasItsType, const char* type,
                          const TensorShape& shape) const {
    const StoredTensor found = stored_.describe(tensor);
    if (hasItsType && found.shape == shape) return;
    fail(tensor, formatted("is {} {}; for a matrix of {} in groups of {}, expected {} {}", toString(found.type),
                           toString(found.shape), toString(shape_), groupSize(), type, toString(shape)));
}

bool StoredMatrix::isTransposed() const noexcept {
    return encoding_.packing == Packing::Awq || encoding_.packing == Packing::Gptq ||
           encoding_.packing == Packing::GptqV2;
}

TensorShape StoredMatrix::readShape() const {
    const StoredTensor codes = stored_.describe(tensors.codes);
    const TensorShape& packed = codes.shape;
    const auto requireForm = [&](bool holds, const char* expected) {
        if (holds && packed.elements() > 0 && packed.elements() <= TensorShape::maxElements / 8) return;
        fail(tensors.codes, formatted("is {} {}; expected {}", toString(codes.type), toString(packed), expected));
    };
    const bool isBytes = codes.type == DType::U8 && codes.byteFormat == ByteFormat::Integer;
    if (encoding_.packing == Packing::Fp8) {
        requireForm(codes.byteFormat == ByteFormat::E4M3 && packed.rank() >= 2, "matrices of F8_E4M3");
        return packed;
    }
    if (encoding_.packing == Packing::Mxfp4Blocks) {
        requireForm(isBytes && packed.rank() >= 3 && packed.width() == 16, "rows of uint8 in blocks of 16");
        const TensorShape blocks{packed.extents().first(packed.rank() - 1)};
        return blocks.withWidth(blocks.width() * 32);
    }
    if (encoding_.packing == Packing::CompressedFp4) {
        requireForm(isBytes && packed.rank() == 2 && packed[1] * 2 % encoding_.groupSize == 0,
                    "a matrix of uint8 in whole groups");
        return {packed[0], packed[1] * 2};
    }
    requireForm(codes.type == DType::I32 && packed.rank() == 2, "a matrix of int32");
    if (encoding_.packing == Packing::Awq) return {packed[1] * 8, packed[0]};
    if (isTransposed()) return {packed[1], packed[0] * 8};
    if (!stored_.contains(tensors.shape)) return {packed[0], packed[1] * 8};

    const StoredTensor stated = stored_.describe(tensors.shape);
    if (stated.shape.elements() != 2 || (stated.type != DType::I64 && stated.type != DType::I32))
        fail(tensors.shape, "is not two integers");
    const auto side = [&](int axis) {
        return stated.type == DType::I64 ? readElements<std::int64_t>(tensors.shape, axis, 1).front()
                                         : readElements<std::int32_t>(tensors.shape, axis, 1).front();
    };
    const std::int64_t columns = side(1);
    if (side(0) != packed[0] || columns > packed[1] * 8 || columns <= packed[1] * 8 - 8)
        fail(tensors.shape, formatted("says [{}, {}], but the codes are int32 {}", side(0), columns, toString(packed)));
    return {packed[0], columns};
}

void StoredMatrix::checkFp8Scales() {
    const StoredTensor scales = stored_.describe(tensors.scales);
    const bool hasItsType = isFloating(scales.type) || scales.byteFormat == ByteFormat::E8M0;
    const int axis = shape_.rank() - 2;
    const std::int64_t height = shape_[axis];
    if (encoding_.blockRows == 0) {
        // Writers differ on axes of one. A scale may be a row's, a matrix's, or that of one of several that are joined.
        const std::int64_t count = scales.shape.elements() / (shape_.rows() / height);
        const bool isColumn = scales.shape.rank() < shape_.rank() || scales.shape.width() == 1;
        const bool divides = isColumn && count > 0 && height % count == 0;
        encoding_.blockRows = divides ? height / count : 1;
        if (hasItsType && divides && scales.shape.elements() * encoding_.blockRows == shape_.rows()) return;
    }
    expect(tensors.scales, hasItsType, "floating-point",
           withExtent(shape_, axis, ceilDiv(height, encoding_.blockRows)).withWidth(groups()));
}

void StoredMatrix::checkGroups() const {
    const StoredTensor scales = stored_.describe(tensors.scales);
    if (encoding_.format == Quantization::Mxfp4) {
        return expect(tensors.scales, scales.type == DType::U8 && scales.byteFormat != ByteFormat::E4M3, "uint8",
                      shape_.withWidth(groups()));
    }
    if (encoding_.format == Quantization::Nvfp4) {
        const StoredTensor global = stored_.describe(tensors.globalScale);
        if (!isFloating(global.type) || global.shape.elements() != 1) fail(tensors.globalScale, "is not one number");
        return expect(tensors.scales, scales.byteFormat == ByteFormat::E4M3, "F8_E4M3", shape_.withWidth(groups()));
    }
    const auto oriented = [&](std::int64_t rows) {
        return isTransposed() ? TensorShape{groups(), rows} : TensorShape{rows, groups()};
    };
    expect(tensors.scales, isFloating(scales.type), "floating-point", oriented(shape_[0]));
    if (encoding_.needsZeros || stored_.contains(tensors.zeros)) {
        // Early versions of compressed-tensors did not pack them.
        const DType type = stored_.describe(tensors.zeros).type;
        if (type == DType::I8 && !isTransposed()) {
            expect(tensors.zeros, true, "int8", oriented(shape_[0]));
        } else {
            expect(tensors.zeros, type == DType::I32, "int32", oriented(ceilDiv(shape_[0], 8)));
        }
    }
    if (encoding_.isReordered || (!tensors.groups.empty() && stored_.contains(tensors.groups)))
        expect(tensors.groups, stored_.describe(tensors.groups).type == DType::I32, "int32", {shape_[1]});
}

template <class Element>
std::vector<Element> StoredMatrix::readElements(const std::string& tensor, std::int64_t first,
                                                std::int64_t count) const {
    std::vector<Element> elements(count);
    stored_.read(tensor, first * sizeof(Element), std::as_writable_bytes(std::span{elements}));
    return elements;
}

std::vector<float> StoredMatrix::readFloats(const std::string& tensor, std::int64_t first, std::int64_t count) const {
    std::vector<float> floats(count);
    if (const DType type = stored_.describe(tensor).type; isFloating(type)) {
        readWidened(type, floats,
                    [&](std::span<std::byte> bytes) { stored_.read(tensor, first * sizeOf(type), bytes); });
        return floats;
    }
    std::ranges::transform(readElements<std::uint8_t>(tensor, first, count), floats.begin(),
                           [](std::uint8_t code) { return code == nanOfE8M0 ? NAN : decodePowerOfTwo(code); });
    return floats;
}

StoredMatrix::Outputs StoredMatrix::readOutputs(const std::string& tensor, Range wanted, Range lines,
                                                std::int64_t bytesOfEight) const {
    const std::int64_t windowEnd = window_.firstRow + window_.rows;
    const bool isInWindow = wanted.first >= window_.firstRow && wanted.first + wanted.count <= windowEnd;
    const std::int64_t first = isInWindow ? window_.firstRow / 8 * 8 : 0;
    const std::int64_t count = (isInWindow ? std::min(roundUp(windowEnd, 8), shape_[0]) : shape_[0]) - first;

    const StoredTensor found = stored_.describe(tensor);
    const std::size_t storedBytes = found.shape.width() * sizeOf(found.type);
    const std::size_t skipped = first / 8 * bytesOfEight;
    const std::size_t lineBytes = std::min<std::size_t>(ceilDiv(count, 8) * bytesOfEight, storedBytes - skipped);
    const auto read = [&](std::size_t offset, std::span<std::byte> bytes) {
        if (lineBytes == storedBytes) return stored_.read(tensor, lines.first * storedBytes + offset, bytes);
        while (!bytes.empty()) {
            const std::size_t taken = std::min(bytes.size(), lineBytes - offset % lineBytes);
            stored_.read(tensor, (lines.first + offset / lineBytes) * storedBytes + skipped + offset % lineBytes,
                         bytes.first(taken));
            offset += taken;
            bytes = bytes.subspan(taken);
        }
    };
    const std::string key = formatted("{}[{}+{},{}+{}]", tensor, first, count, lines.first, lines.count);
    return {transposed_.get(key, lines.count * lineBytes, read), first, count};
}

void StoredMatrix::readCodes(std::int64_t first, std::span<std::byte> rows) const {
    const std::int64_t rowBytes = layout().rowBytes();
    const std::int64_t columns = layout().columns;
    const std::int64_t count = std::ssize(rows) / rowBytes;
    if (isTransposed()) {
        const bool isAwq = encoding_.packing == Packing::Awq;
        const Range lines = isAwq ? Range{window_.firstColumn, columns} : Range{window_.firstColumn / 8, columns / 8};
        const Outputs words = readOutputs(tensors.codes, {first, count}, lines, isAwq ? 4 : 32);
        return transposeCodes({words.lines.get(), words.count, columns, isAwq}, first - words.first, rows, rowBytes);
    }
    const auto bytesOf = [&](std::int64_t codes) { return layout().hasFourBits() ? roundUp(codes, 8) / 2 : codes; };
    const std::int64_t storedBytes = bytesOf(shape_.width());
    const std::int64_t ownBytes = bytesOf(columns);
    if (ownBytes == storedBytes) {
        stored_.read(tensors.codes, first * storedBytes, rows.first(count * ownBytes));
    } else {
        for (std::int64_t row = 0; row < count; ++row) {
            stored_.read(tensors.codes, (first + row) * storedBytes + bytesOf(window_.firstColumn),
                         rows.subspan(row * ownBytes, ownBytes));
        }
    }
    for (std::int64_t row = count - 1; row >= 0 && ownBytes < rowBytes; --row) {
        std::memmove(&rows[row * rowBytes], &rows[row * ownBytes], ownBytes);
        std::memset(&rows[row * rowBytes + ownBytes], 0, rowBytes - ownBytes);
    }
    if (layout().hasFourBits()) return;
    // With no early exit, this is vectorised.
    std::uint8_t largest = 0;
    for (const std::byte code : rows)
        largest = std::max(largest, std::to_integer<std::uint8_t>(code & std::byte{0x7f}));
    if (isNanOfE4M3(largest)) fail(tensors.codes, "has a weight that is NaN");
}

std::vector<std::uint8_t> StoredMatrix::scaleCodes(std::int64_t first, std::int64_t rows) const {
    std::vector codes = readElements<std::uint8_t>(tensors.scales, first * groups(), rows * groups());
    const auto nans = encoding_.format == Quantization::Mxfp4
                          ? std::ranges::count(codes, nanOfE8M0)
                          : std::ranges::count_if(codes, [](std::uint8_t code) { return isNanOfE4M3(code); });
    if (nans > 0) fail(tensors.scales, "has a scale that is not finite");
    return codes;
}

std::vector<float> StoredMatrix::scales(std::int64_t first, std::int64_t rows) const {
    const std::int64_t width = groups();
    std::vector<float> scales(rows * width);
    if (layout().isFp4()) {
        std::ranges::transform(scaleCodes(first, rows), scales.begin(),
                               encoding_.format == Quantization::Mxfp4 ? decodePowerOfTwo : decodeFp8);
    } else if (isTransposed()) {
        const DType type = stored_.describe(tensors.scales).type;
        const Outputs all = readOutputs(tensors.scales, {first, rows}, {0, width}, 8 * sizeOf(type));
        for (std::int64_t group = 0; group < width; ++group) {
            for (std::int64_t row = 0; row < rows; ++row)
                scales[row * width + group] =
                    floatAt(all.lines.get(), type, group * all.count + first - all.first + row);
        }
    } else {
        // Each matrix of a stack starts a new block.
        const auto blockOf = [height = shape_[shape_.rank() - 2], side = encoding_.blockRows](std::int64_t row) {
            return row / height * ceilDiv(height, side) + row % height / side;
        };
        const std::int64_t top = blockOf(first);
        const std::vector blocks =
            readFloats(tensors.scales, top * width, (blockOf(first + rows - 1) + 1 - top) * width);
        for (std::int64_t row = 0; row < rows; ++row)
            std::copy_n(&blocks[(blockOf(first + row) - top) * width], width, &scales[row * width]);
    }
    if (std::ranges::count_if(scales, [](float scale) { return !std::isfinite(scale); }) > 0)
        fail(tensors.scales, "has a scale that is not finite");
    return scales;
}

std::vector<std::uint8_t> StoredMatrix::zeros(std::int64_t first, std::int64_t rows) const {
    const std::int64_t width = groups();
    // compressed-tensors counts its codes and its zero points from -8.
    constexpr int middle = 8;
    std::vector<std::uint8_t> zeros(rows * width, middle);
    const auto fill = [&](const auto& zeroAt) {
        for (std::int64_t row = 0; row < rows; ++row) {
            for (std::int64_t group = 0; group < width; ++group)
                zeros[row * width + group] = zeroAt(first + row, group);
        }
    };
    if (!stored_.contains(tensors.zeros)) return zeros;
    if (isTransposed()) {
        const Outputs all = readOutputs(tensors.zeros, {first, rows}, {0, width}, 4);
        // GPTQ's first format took one from every code of a word in one subtraction, borrows and all.
        const std::uint32_t taken = encoding_.packing == Packing::Gptq ? 0x11111111 : 0;
        fill([&, words = ceilDiv(all.count, 8)](std::int64_t row, std::int64_t group) {
            const std::int64_t place = encoding_.packing == Packing::Awq ? awqPlaceOf(row) : row % 8;
            return (elementAt<std::uint32_t>(all.lines.get(), group * words + (row - all.first) / 8) + taken) >>
                       4 * place &
                   15;
        });
    } else if (stored_.describe(tensors.zeros).type == DType::I8) {
        const std::vector unpacked = readElements<std::int8_t>(tensors.zeros, first * width, rows * width);
        if (const auto [low, high] = std::ranges::minmax(unpacked); low < -middle || high >= middle)
            fail(tensors.zeros, "has a zero point of more than four bits");
        fill([&](std::int64_t row, std::int64_t group) { return unpacked[(row - first) * width + group] + middle; });
    } else {
        const std::int64_t top = first / 8;
        const auto words =
            readElements<std::uint32_t>(tensors.zeros, top * width, (ceilDiv(first + rows, 8) - top) * width);
        fill([&](std::int64_t row, std::int64_t group) {
            return words[(row / 8 - top) * width + group] >> row % 8 * 4 & 15;
        });
    }
    return zeros;
}

float StoredMatrix::globalScale() const {
    if (encoding_.format != Quantization::Nvfp4) return 1;
    const float scale = readFloats(tensors.globalScale, 0, 1).front();
    if (!std::isnormal(scale)) fail(tensors.globalScale, formatted("is {}, which scales cannot be divided by", scale));
    return scale;
}

std::vector<std::int32_t> StoredMatrix::order() const {
    if (tensors.groups.empty() || !stored_.contains(tensors.groups)) return {};
    const auto columns = static_cast<std::int32_t>(shape_.width());
    const std::vector groupOf = readElements<std::int32_t>(tensors.groups, 0, columns);
    const std::int64_t size = groupSize();
    std::vector<std::int32_t> order(columns);
    std::vector<std::int32_t> members(groups());
    for (std::int32_t column = 0; column < columns; ++column) {
        const std::int32_t group = groupOf[column];
        if (group < 0 || group >= std::ssize(members))
            fail(tensors.groups, formatted("names group {}, but there are {}", group, members.size()));
        const std::int64_t place = group * size + members[group]++;
        if (members[group] > size || place >= columns)
            fail(tensors.groups, formatted("gives group {} too many columns for groups of {}", group, size));
        order[place] = column;
    }
    if (encoding_.isReordered) return order;
    if (!std::ranges::is_sorted(order))
        fail(tensors.groups, "has an activation order, but quantization_config says that there is none");
    return {};
}

}  // namespace keel::formats
