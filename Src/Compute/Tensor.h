#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace keel {

/// Networks compute in the first three. Bool is a byte that holds 0 or 1.
enum class DType : std::uint8_t { F32, BF16, F16, I32, I64, U8, I8, I16, U16, U32, U64, F64, Bool };

inline constexpr std::array everyDType{DType::F32, DType::BF16, DType::F16, DType::I32, DType::I64,
                                       DType::U8,  DType::I8,   DType::I16, DType::U16, DType::U32,
                                       DType::U64, DType::F64,  DType::Bool};

constexpr std::size_t sizeOf(DType type) noexcept {
    switch (type) {
        case DType::F64:
        case DType::I64:
        case DType::U64: return 8;
        case DType::F32:
        case DType::I32:
        case DType::U32: return 4;
        case DType::BF16:
        case DType::F16:
        case DType::I16:
        case DType::U16: return 2;
        case DType::I8:
        case DType::U8:
        case DType::Bool: return 1;
    }
    return 0;
}

/// Whether it is a floating type that networks compute in, which fp64 is not.
constexpr bool isFloating(DType type) noexcept {
    return type == DType::F32 || type == DType::BF16 || type == DType::F16;
}

/// "fp32", "bf16", "int64", "uint8", "bool" and so on.
std::string_view toString(DType type) noexcept;

/// The extents of a dense, row-major tensor. No extents is a scalar.
class TensorShape {
public:
    static constexpr int maxRank = 8;
    /// Leaves room to multiply by an element size and to add tensors up without overflow.
    static constexpr std::int64_t maxElements = std::int64_t{1} << 56;

    TensorShape() = default;
    /// Throws std::invalid_argument on a negative extent, a rank past maxRank, or more than 2^56 elements.
    TensorShape(std::initializer_list<std::int64_t> extents);
    explicit TensorShape(std::span<const std::int64_t> extents);

    int rank() const noexcept { return rank_; }
    std::span<const std::int64_t> extents() const noexcept { return std::span{extents_}.first(rank_); }
    std::int64_t operator[](int axis) const noexcept { return extents_[axis]; }

    std::int64_t elements() const noexcept { return rows() * width(); }
    /// Operations see a tensor as a matrix: the last axis is its width, and the others together are its rows.
    std::int64_t width() const noexcept { return rank_ == 0 ? 1 : extents_[rank_ - 1]; }
    std::int64_t rows() const noexcept;
    TensorShape withWidth(std::int64_t width) const;

    bool operator==(const TensorShape&) const = default;

private:
    std::array<std::int64_t, maxRank> extents_{};
    int rank_ = 0;
};

/// "[2, 3]".
std::string toString(const TensorShape& shape);

/// Dense memory on some device, which the view does not own.
struct TensorView {
    void* data = nullptr;
    DType type = DType::F32;
    TensorShape shape;

    std::size_t bytes() const noexcept { return static_cast<std::size_t>(shape.elements()) * sizeOf(type); }

    template <class T>
    T* as() const noexcept {
        return static_cast<T*>(data);
    }
};

}  // namespace keel
