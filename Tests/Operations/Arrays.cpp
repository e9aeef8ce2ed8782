#include "Operations/Arrays.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>

namespace keel::reference {
namespace {

void forEachIndex(const Index& shape, const std::function<void(const Index&)>& visit) {
    Index index(shape.size());
    for (std::int64_t left = countOf(shape); left > 0; --left) {
        visit(index);
        for (std::size_t axis = shape.size(); axis-- > 0 && ++index[axis] == shape[axis];) index[axis] = 0;
    }
}

std::int64_t placeIn(const Index& shape, const Index& index) {
    std::int64_t place = 0;
    auto along = index.end() - std::ssize(shape);
    for (const std::int64_t extent : shape) place = place * extent + *along++ % extent;
    return place;
}

Index with(Index index, std::size_t axis, std::int64_t place) {
    index[axis] = place;
    return index;
}

}  // namespace

std::int64_t countOf(const Index& shape) {
    return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
}

double Array::operator[](const Index& index) const {
    return values[placeIn(shape, index)];
}

Array arrayOf(const Index& shape, const std::function<double(const Index&)>& element) {
    Array result{shape};
    forEachIndex(shape, [&](const Index& index) { result.values.push_back(element(index)); });
    return result;
}

Array transposed(const Array& x, const std::vector<int>& order) {
    Index shape;
    for (const int axis : order) shape.push_back(x.shape[axis]);
    Index source(order.size());
    return arrayOf(shape, [&](const Index& index) {
        for (std::size_t axis = 0; axis < order.size(); ++axis) source[order[axis]] = index[axis];
        return x[source];
    });
}

Array sliced(const Array& x, int axis, std::int64_t first, std::int64_t count) {
    return arrayOf(with(x.shape, axis, count), [&](const Index& at) { return x[with(at, axis, first + at[axis])]; });
}

Array concatenated(const Array& a, const Array& b, int axis) {
    return arrayOf(with(a.shape, axis, a.shape[axis] + b.shape[axis]), [&](const Index& at) {
        return at[axis] < a.shape[axis] ? a[at] : b[with(at, axis, at[axis] - a.shape[axis])];
    });
}

Array repeated(const Array& x, const Index& shape) {
    return arrayOf(shape, [&](const Index& at) { return x[at]; });
}

double applied(Unary function, double x) {
    const auto activation = [x](Activation which) { return activated({1, 1, {x}}, which)(0, 0); };
    switch (function) {
        case Unary::Negate: return -x;
        case Unary::Abs: return std::abs(x);
        case Unary::Sign: return x == 0 || std::isnan(x) ? x : std::copysign(1, x);
        case Unary::Floor: return std::floor(x);
        case Unary::Round: return std::nearbyint(x);
        case Unary::Sqrt: return std::sqrt(x);
        case Unary::Rsqrt: return 1 / std::sqrt(x);
        case Unary::Exp: return std::exp(x);
        case Unary::Log: return std::log(x);
        case Unary::Sin: return std::sin(x);
        case Unary::Cos: return std::cos(x);
        case Unary::Erf: return std::erf(x);
        case Unary::Sigmoid: return 1 / (1 + std::exp(-x));
        case Unary::Tanh: return std::tanh(x);
        case Unary::Relu: return x < 0 ? 0 : x;
        case Unary::Gelu: return activation(Activation::Gelu);
        case Unary::GeluTanh: return activation(Activation::GeluTanh);
        default: return activation(Activation::Silu);
    }
}

double applied(double a, Binary function, double b) {
    switch (function) {
        case Binary::Add: return a + b;
        case Binary::Subtract: return a - b;
        case Binary::Multiply: return a * b;
        case Binary::Divide: return a / b;
        case Binary::Power: return std::pow(a, b);
        case Binary::Min: return std::isunordered(a, b) ? a + b : std::min(a, b);
        case Binary::Max: return std::isunordered(a, b) ? a + b : std::max(a, b);
        case Binary::Equal: return a == b;
        case Binary::NotEqual: return a != b;
        case Binary::Less: return a < b;
        case Binary::LessOrEqual: return a <= b;
        case Binary::Greater: return a > b;
        default: return a >= b;
    }
}

Array reduced(const Array& x, Reduction reduction, const std::vector<int>& axes) {
    const Binary step = reduction == Reduction::Min   ? Binary::Min
                        : reduction == Reduction::Max ? Binary::Max
                                                      : Binary::Add;
    Index shape = x.shape;
    for (const int axis : axes) shape[axis] = 1;
    Array result = arrayOf(shape, [&](const Index& at) { return step == Binary::Add ? 0 : x[at]; });
    forEachIndex(x.shape, [&](const Index& at) {
        double& running = result.values[placeIn(shape, at)];
        running = applied(running, step, x[at]);
    });
    if (reduction != Reduction::Mean) return result;
    for (double& sum : result.values)
        sum *= static_cast<double>(countOf(shape)) / static_cast<double>(countOf(x.shape));
    return result;
}

Array rankedIndices(const Array& x, std::int64_t k) {
    Array result{with(x.shape, x.shape.size() - 1, k)};
    for (auto row = x.values.begin(); row != x.values.end(); row += x.shape.back()) {
        Index order(x.shape.back());
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, [&](std::int64_t i, std::int64_t j) {
            return row[i] > row[j] || (std::isnan(row[i]) && !std::isnan(row[j]));
        });
        result.values.insert(result.values.end(), order.begin(), order.begin() + k);
    }
    return result;
}

Array products(const Array& a, const Array& b, const Index& batch) {
    Index shape = batch;
    shape.push_back(a.shape.end()[-2]);
    shape.push_back(b.shape.back());
    return arrayOf(shape, [&](const Index& at) {
        Index left = at;
        Index right = at;
        double sum = 0;
        for (std::int64_t k = 0; k < a.shape.back(); ++k) {
            left.back() = right.end()[-2] = k;
            sum += a[left] * b[right];
        }
        return sum;
    });
}

}  // namespace keel::reference
