/// Comparing an encoder's results with stored ones. Include it after every standard header.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <vector>

#include "Support/Checks.h"

import Keel.Test;

namespace keel::test {

using Rows = std::vector<std::vector<float>>;

inline constexpr std::array allTypes{DType::F32, DType::BF16, DType::F16};

struct Errors {
    double worst = 0;
    double rootMeanSquare = 0;
};

/// There may be fewer rows than are wanted.
inline Errors errorsOf(const Rows& found, const Rows& wanted) {
    Errors errors;
    for (std::size_t row = 0; row < found.size(); ++row) {
        REQUIRE(found[row].size() == wanted.at(row).size());
        for (std::size_t i = 0; i < found[row].size(); ++i) {
            const double error = std::abs(found[row][i] - wanted[row][i]);
            errors.worst = std::max(errors.worst, error);
            errors.rootMeanSquare += error * error / static_cast<double>(found.size() * found[row].size());
        }
    }
    REQUIRE(std::isfinite(errors.rootMeanSquare));
    return {errors.worst, std::sqrt(errors.rootMeanSquare)};
}

/// In fp32 every number is close. In 16 bits the error is at most half as large again as the library's own.
inline void checkAgainst(const nlohmann::json& expected, DType type, const Rows& found) {
    REQUIRE(found.size() == expected["values"].size());
    const Errors errors = errorsOf(found, expected["values"]);
    if (type == DType::F32) {
        CHECK(errors.worst < 2e-5);
    } else {
        CHECK(errors.rootMeanSquare <= 1.5 * expected[type == DType::BF16 ? "bf16Error" : "fp16Error"].get<double>());
    }
}

inline Rows rowsOf(const std::vector<Classification>& answers,
                   std::vector<float> Classification::* member = &Classification::logits) {
    Rows rows(answers.size());
    std::ranges::transform(answers, rows.begin(), member);
    return rows;
}

}  // namespace keel::test
