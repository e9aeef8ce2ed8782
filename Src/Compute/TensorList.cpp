module;

#include <string>
#include <utility>

module Keel.Compute;

namespace keel {

TensorList::TensorList(IExecutionContext& context, MemoryKind kind) noexcept : context_(&context), kind_(kind) {}

TensorList& TensorList::operator=(TensorList&& other) noexcept {
    if (this == &other) return *this;
    release();
    context_ = other.context_;
    kind_ = other.kind_;
    buffer_ = std::move(other.buffer_);
    view_ = std::exchange(other.view_, {});
    return *this;
}

TensorList::~TensorList() {
    release();
}

void TensorList::resize(DType type, TensorListShape shape, std::string layout) {
    if (const std::size_t bytes = shape.elements() * sizeOf(type); bytes > buffer_.size()) {
        release();
        buffer_ = context_->allocate(bytes, kind_);
    }
    view_ = {buffer_.data(), type, std::move(shape), std::move(layout)};
}

void TensorList::release() noexcept {
    if (buffer_.size() > 0) detail::internalsOf(*context_).synchronizeQuietly();
    buffer_ = {};
    view_ = {};
}

}  // namespace keel
