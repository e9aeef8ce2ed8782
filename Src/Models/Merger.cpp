module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Models/LowRank.h"

module Keel.Models;

import :Merger;

namespace keel {
namespace {

/// A load's threads read neighbouring pieces, and so work on a few tensors at a time.
constexpr std::size_t productsKept = 8;

void readFloats(const WeightSource& source, const std::string& name, std::size_t first, std::span<float> to) {
    const DType type = source.describe(name).type;
    std::vector<std::byte> stored(to.size() * sizeOf(type));
    source.read(name, first * sizeOf(type), stored);
    cpu::widen(stored.data(), type, to);
}

std::vector<float> readMatrix(const WeightSource& source, const std::string& name, bool transpose) {
    const TensorShape shape = source.describe(name).shape;
    std::vector<float> matrix(shape.elements());
    readFloats(source, name, 0, matrix);
    if (!transpose) return matrix;
    std::vector<float> transposed(matrix.size());
    const std::int64_t columns = shape.elements() / shape[0];
    for (std::int64_t i = 0; i < shape.elements(); ++i) transposed[i % columns * shape[0] + i / columns] = matrix[i];
    return transposed;
}

bool takesTranspose(const AdaptedTensor& tensor) {
    return tensor.isTransposed || tensor.update->isOfEmbedding;
}

}  // namespace

StoredTensor Merger::describe(const AdaptedTensor& tensor) const {
    const auto [type, shape, byteFormat] = tensor.source->describe(tensor.name);
    if (!isFloating(type)) return {type, shape};  // For the load to refuse.
    const TensorShape a = factors_.describe(tensor.update->a).shape;
    const TensorShape b = factors_.describe(tensor.update->b).shape;
    // A convolution's A has its kernel's axes too, which count as inputs.
    const std::int64_t inputs = a.elements() / a[0];
    const std::int64_t outputs = b.elements() / b[1];
    const auto [rows, columns] = takesTranspose(tensor) ? std::pair{inputs, outputs} : std::pair{outputs, inputs};
    if (outputs == b[0] && shape.rank() >= 2 && shape[0] == rows && shape.elements() == rows * columns)
        return {DType::F32, shape};
    throw std::runtime_error(
        formatted("{}: the update to '{}' is [{}, {}], but that tensor is {}, so the adapter is "
                  "for another model",
                  factors_.origin(), tensor.name, rows, columns, toString(shape)));
}

void Merger::read(const AdaptedTensor& tensor, std::size_t offset, std::span<std::byte> bytes) const {
    std::span sums{reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)};
    std::size_t element = offset / sizeof(float);
    readFloats(*tensor.source, tensor.name, element, sums);

    const std::shared_ptr<const Product> product = productOf(tensor);
    const auto rank = static_cast<std::size_t>(product->rank);
    const std::size_t columns = product->right.size() / rank;
    while (!sums.empty()) {
        const std::size_t column = element % columns;
        const std::size_t count = std::min(columns - column, sums.size());
        cpu::addProductRow(sums.first(count), std::span{product->left}.subspan(element / columns * rank, rank),
                           &product->right[column], static_cast<std::int64_t>(columns));
        element += count;
        sums = sums.subspan(count);
    }
}

std::shared_ptr<const Merger::Product> Merger::productOf(const AdaptedTensor& tensor) const {
    const LowRankUpdate& update = *tensor.update;
    const std::scoped_lock lock{mutex_};
    const auto known = std::ranges::find(recent_, &update, &Product::update);
    if (known != recent_.end()) return *known;

    const bool transpose = takesTranspose(tensor);
    Product product{.update = &update,
                    .rank = factors_.describe(update.a).shape[0],
                    .left = readMatrix(factors_, transpose ? update.a : update.b, transpose),
                    .right = readMatrix(factors_, transpose ? update.b : update.a, transpose)};
    for (float& element : product.left) element *= update.scale;
    if (recent_.size() == productsKept) recent_.pop_front();
    return recent_.emplace_back(std::make_shared<const Product>(std::move(product)));
}

}  // namespace keel
