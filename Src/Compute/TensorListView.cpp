#include "Compute/TensorListView.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

namespace keel {
namespace {

std::string checked(std::string layout, const TensorListShape& shape) {
    if (!layout.empty() && shape.size() > 0 && std::ssize(layout) != shape.rank()) {
        throw std::invalid_argument("the layout '" + layout + "' does not suit samples of rank " +
                                    std::to_string(shape.rank()));
    }
    return layout;
}

}  // namespace

TensorListShape::TensorListShape(std::vector<TensorShape> samples) : samples_(std::move(samples)) {
    for (const TensorShape& sample : samples_) {
        if (sample.rank() != rank()) {
            throw std::invalid_argument("the samples of a batch need one rank, found " + toString(samples_.front()) +
                                        " and " + toString(sample));
        }
        elements_ += sample.elements();
        if (elements_ > TensorShape::maxElements) throw std::invalid_argument("a batch has more than 2^56 elements");
    }
}

TensorListShape::TensorListShape(std::initializer_list<TensorShape> samples) : TensorListShape(std::vector(samples)) {}

TensorListShape TensorListShape::uniform(std::size_t samples, const TensorShape& shape) {
    return std::vector(samples, shape);
}

bool TensorListShape::isUniform() const noexcept {
    return std::ranges::adjacent_find(samples_, std::not_equal_to{}) == samples_.end();
}

TensorListView::TensorListView(void* data, DType type, TensorListShape shape, std::string layout)
    : type_(type), shape_(std::move(shape)), layout_(checked(std::move(layout), shape_)) {
    samples_.reserve(shape_.size());
    for (const TensorShape& sample : shape_) {
        samples_.push_back(data);
        if (data != nullptr) data = static_cast<std::byte*>(data) + sample.elements() * sizeOf(type);
    }
}

TensorListView::TensorListView(std::vector<void*> samples, DType type, TensorListShape shape, std::string layout)
    : type_(type), shape_(std::move(shape)), layout_(checked(std::move(layout), shape_)), samples_(std::move(samples)) {
    if (samples_.size() != shape_.size()) {
        throw std::invalid_argument("a batch of " + std::to_string(shape_.size()) + " samples was given " +
                                    std::to_string(samples_.size()) + " addresses");
    }
}

bool TensorListView::isContiguous() const noexcept {
    for (std::size_t i = 1; i < size(); ++i) {
        const TensorView before = (*this)[i - 1];
        // As numbers, since a sample that is skipped has a null address.
        if (reinterpret_cast<std::uintptr_t>(before.data) + before.bytes() !=
            reinterpret_cast<std::uintptr_t>(samples_[i]))
            return false;
    }
    return true;
}

}  // namespace keel
