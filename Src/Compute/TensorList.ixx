module;

#include <cstddef>
#include <string>

#include "Compute/MemoryKind.h"
#include "Compute/TensorListView.h"

export module Keel.Compute:TensorList;

import :IExecutionContext;
import :Memory;

export namespace keel {

/// A ragged batch that owns its memory, with its samples back to back. Its context must outlive it.
class TensorList {
public:
    explicit TensorList(IExecutionContext& context, MemoryKind kind = MemoryKind::Device) noexcept;
    TensorList(TensorList&&) noexcept = default;
    TensorList& operator=(TensorList&& other) noexcept;
    /// Waits for the context.
    ~TensorList();

    /// Leaves the contents undefined. Memory only grows, and growing waits for the context.
    void resize(DType type, TensorListShape shape, std::string layout = {});

    const TensorListView& view() const noexcept { return view_; }
    DType type() const noexcept { return view_.type(); }
    const TensorListShape& shape() const noexcept { return view_.shape(); }
    const std::string& layout() const noexcept { return view_.layout(); }
    std::size_t size() const noexcept { return view_.size(); }
    TensorView operator[](std::size_t sample) const noexcept { return view_[sample]; }

    MemoryKind kind() const noexcept { return kind_; }
    void* data() const noexcept { return buffer_.data(); }

private:
    void release() noexcept;

    IExecutionContext* context_;
    MemoryKind kind_;
    Buffer buffer_;
    TensorListView view_;
};

}  // namespace keel
