module;

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <utility>

#include "Pipeline/BatchOperator.h"

module Keel.Pipeline;

import :Storage;

namespace keel::pipeline {

std::size_t bytesOf(const OutputDescription& description) noexcept {
    return description.shape.elements() * sizeOf(description.type);
}

void raiseTo(std::atomic<std::size_t>& mark, std::size_t value) noexcept {
    for (std::size_t seen = mark; seen < value && !mark.compare_exchange_weak(seen, value);) {
    }
}

Buffer Storage::take(Buffer& buffer) noexcept {
    held_ -= buffer.size();
    return std::exchange(buffer, {});
}

TensorListView Storage::fit(Buffer& buffer, OutputDescription description) {
    const std::size_t bytes = bytesOf(description);
    if (bytes > buffer.size()) {
        // Batches of one size get exactly that. Once sizes are seen to vary, slack keeps growth rare.
        const std::size_t usual = usualSize_;
        const bool isUsual = bytes <= usual && bytes >= usual / 2;
        const std::size_t wanted = isCapped_ || usual == 0 ? bytes : isUsual ? usual : bytes + bytes / 4;
        free(buffer);
        buffer = context_.allocate(wanted, kind_);
        held_ += wanted;
        raiseTo(usualSize_, wanted);
    }
    return place(buffer.data(), std::move(description));
}

TensorListView Storage::place(void* data, OutputDescription description) {
    raiseTo(largestBatch_, bytesOf(description));
    std::int64_t elements = 0;
    for (const TensorShape& sample : description.shape) elements = std::max(elements, sample.elements());
    raiseTo(largestSample_, elements * sizeOf(description.type));
    return {data, description.type, std::move(description.shape), std::move(description.layout)};
}

}  // namespace keel::pipeline
