#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "Compute/LayerOptions.h"

// The operations in float64, written from their definitions and sharing no code with the kernels.
namespace keel::reference {

struct Matrix {
    std::int64_t rows = 0;
    std::int64_t width = 0;
    std::vector<double> values = std::vector<double>(rows * width);

    double& operator()(std::int64_t row, std::int64_t column) { return values[row * width + column]; }
    double operator()(std::int64_t row, std::int64_t column) const { return values[row * width + column]; }
};

double rootMeanSquare(const std::vector<double>& values);

Matrix tabulate(std::int64_t rows, std::int64_t width,
                const std::function<double(std::int64_t, std::int64_t)>& element);
Matrix transpose(const Matrix& x);
Matrix columns(const Matrix& x, std::int64_t first, std::int64_t count);

/// Element by element. A second operand of one row serves every row.
Matrix operator+(const Matrix& a, const Matrix& b);
Matrix operator*(const Matrix& a, const Matrix& b);

/// x * weight^T.
Matrix product(const Matrix& x, const Matrix& weight);
Matrix activated(const Matrix& x, Activation activation);
/// Without a gain or a bias.
Matrix normalized(const Matrix& x, NormKind kind, double epsilon);
Matrix probabilities(const Matrix& x);
Matrix rotated(const Matrix& x, const std::vector<std::int32_t>& positions, int headSize, const Rotary& rotary);
/// Rounds each head to E4M3, under the smallest power of two from 2^-15 on that brings it within 448. Each value is
/// first moved by `nudge` times its head's largest magnitude.
Matrix roundedToFp8(const Matrix& x, int headSize, double nudge = 0);
/// Causal attention over one whole sequence. A row sees the last `window` keys, its own included.
Matrix attended(const Matrix& queries, const Matrix& keys, const Matrix& values, int headSize, double scale,
                std::optional<std::int64_t> window = {});

}  // namespace keel::reference
