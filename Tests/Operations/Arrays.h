#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "Kernels/Functions.h"
#include "Operations/Reference.h"

// The general operations in float64, on any number of axes. Each finds an element by its index, and knows no strides.
namespace keel::reference {

/// An extent or a place for each axis.
using Index = std::vector<std::int64_t>;

std::int64_t countOf(const Index& shape);

struct Array {
    Index shape;
    std::vector<double> values;

    /// The index may be one of a shape that this broadcasts to.
    double operator[](const Index& index) const;
    Matrix flat() const { return {1, countOf(shape), values}; }
};

Array arrayOf(const Index& shape, const std::function<double(const Index&)>& element);

Array transposed(const Array& x, const std::vector<int>& order);
Array sliced(const Array& x, int axis, std::int64_t first, std::int64_t count);
Array concatenated(const Array& a, const Array& b, int axis);
Array repeated(const Array& x, const Index& shape);

double applied(Unary function, double x);
double applied(double a, Binary function, double b);

/// The reduced axes stay, as ones.
Array reduced(const Array& x, Reduction reduction, const std::vector<int>& axes);
/// For each row, the indices of its k largest elements.
Array rankedIndices(const Array& x, std::int64_t k);
/// [..., rows, depth] times [..., depth, columns], where `batch` is what the leading axes broadcast to.
Array products(const Array& a, const Array& b, const Index& batch);

}  // namespace keel::reference
