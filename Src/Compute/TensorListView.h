#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include "Tensor.h"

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

/// A ragged batch in memory that the view does not own. Each sample is dense. A layout such as "HWC" has a letter for
/// each axis, or is empty; anything else throws std::invalid_argument.
class TensorListView {
public:
    TensorListView() = default;
    /// Samples that lie back to back.
    TensorListView(void* data, DType type, TensorListShape shape, std::string layout = {});
    /// Samples that lie anywhere. Throws std::invalid_argument unless there is an address for each.
    TensorListView(std::vector<void*> samples, DType type, TensorListShape shape, std::string layout = {});

    DType type() const noexcept { return type_; }
    const TensorListShape& shape() const noexcept { return shape_; }
    const std::string& layout() const noexcept { return layout_; }
    std::size_t size() const noexcept { return samples_.size(); }
    TensorView operator[](std::size_t sample) const noexcept { return {samples_[sample], type_, shape_[sample]}; }

    std::size_t bytes() const noexcept { return static_cast<std::size_t>(shape_.elements()) * sizeOf(type_); }
    /// Whether the samples lie back to back, so that one copy moves them all.
    bool isContiguous() const noexcept;

private:
    DType type_ = DType::F32;
    TensorListShape shape_;
    std::string layout_;
    std::vector<void*> samples_;
};

}  // namespace keel
