#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

#include "Compute/Tensor.h"

namespace keel {

/// The shapes of a ragged batch. Its samples have one rank, and any extents.
class TensorListShape {
public:
    TensorListShape() = default;
    /// Throws std::invalid_argument if the ranks differ, or on more than 2^56 elements in all.
    TensorListShape(std::vector<TensorShape> samples);  // NOLINT(google-explicit-constructor)
    TensorListShape(std::initializer_list<TensorShape> samples);
    static TensorListShape uniform(std::size_t samples, const TensorShape& shape);

    std::size_t size() const noexcept { return samples_.size(); }
    const TensorShape& operator[](std::size_t sample) const noexcept { return samples_[sample]; }
    auto begin() const noexcept { return samples_.begin(); }
    auto end() const noexcept { return samples_.end(); }

    /// Zero for an empty batch.
    int rank() const noexcept { return samples_.empty() ? 0 : samples_.front().rank(); }
    std::int64_t elements() const noexcept { return elements_; }
    bool isUniform() const noexcept;

    bool operator==(const TensorListShape&) const = default;

private:
    std::vector<TensorShape> samples_;
    std::int64_t elements_ = 0;
};

/// A ragged batch in memory that the view does not own. Each sample is dense.
class TensorListView {
public:
    TensorListView() = default;
    /// Samples that lie back to back.
    TensorListView(void* data, DType type, TensorListShape shape);
    /// Samples that lie anywhere. Throws std::invalid_argument unless there is an address for each.
    TensorListView(std::vector<void*> samples, DType type, TensorListShape shape);

    DType type() const noexcept { return type_; }
    const TensorListShape& shape() const noexcept { return shape_; }
    std::size_t size() const noexcept { return samples_.size(); }
    TensorView operator[](std::size_t sample) const noexcept { return {samples_[sample], type_, shape_[sample]}; }

    std::size_t bytes() const noexcept { return static_cast<std::size_t>(shape_.elements()) * sizeOf(type_); }
    /// Whether the samples lie back to back, so that one copy moves them all.
    bool isContiguous() const noexcept;

private:
    DType type_ = DType::F32;
    TensorListShape shape_;
    std::vector<void*> samples_;
};

}  // namespace keel
