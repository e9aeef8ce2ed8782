#include "Compute/Tensor.h"

#include <algorithm>
#include <stdexcept>

namespace keel {
namespace {

std::string describe(std::span<const std::int64_t> extents) {
    std::string text;
    for (const std::int64_t extent : extents) text += (text.empty() ? "" : ", ") + std::to_string(extent);
    return "[" + text + "]";
}

}  // namespace

std::string_view toString(DType type) noexcept {
    switch (type) {
        case DType::F32: return "fp32";
        case DType::BF16: return "bf16";
        case DType::F16: return "fp16";
        case DType::I32: return "int32";
        case DType::I64: return "int64";
        case DType::U8: return "uint8";
        case DType::I8: return "int8";
        case DType::I16: return "int16";
        case DType::U16: return "uint16";
        case DType::U32: return "uint32";
        case DType::U64: return "uint64";
        case DType::F64: return "fp64";
        case DType::Bool: return "bool";
    }
    return "unknown";
}

TensorShape::TensorShape(std::initializer_list<std::int64_t> extents)
    : TensorShape(std::span{extents.begin(), extents.size()}) {}

TensorShape::TensorShape(std::span<const std::int64_t> extents) : rank_(static_cast<int>(extents.size())) {
    if (extents.size() > maxRank) {
        throw std::invalid_argument("shape " + describe(extents) + " has more than " + std::to_string(maxRank) +
                                    " axes");
    }
    std::int64_t elements = 1;
    for (const std::int64_t extent : extents) {
        if (extent < 0) throw std::invalid_argument("shape " + describe(extents) + " has a negative extent");
        if (extent > maxElements / elements) {
            throw std::invalid_argument("shape " + describe(extents) + " has more than 2^56 elements");
        }
        elements *= std::max<std::int64_t>(extent, 1);
    }
    std::ranges::copy(extents, extents_.begin());
}

std::int64_t TensorShape::rows() const noexcept {
    std::int64_t product = 1;
    for (int axis = 0; axis + 1 < rank_; ++axis) product *= extents_[axis];
    return product;
}

TensorShape TensorShape::withWidth(std::int64_t width) const {
    auto extents = extents_;
    const int rank = std::max(rank_, 1);
    extents[rank - 1] = width;
    return TensorShape{std::span{extents}.first(rank)};
}

std::string toString(const TensorShape& shape) {
    return describe(shape.extents());
}

}  // namespace keel
