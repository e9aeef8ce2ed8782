#include <algorithm>
#include <cfloat>
#include <cmath>
#include <span>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Kernels/Batch/RoundedProduct.h"
#include "Pipeline/Operators/Warp/Warper.h"

namespace keel::pipeline {
namespace {

using kernels::AffineMap;
using kernels::roundedProduct;

/// From a matrix of `rank` rows, whose last column is the shift.
AffineMap mapOf(std::span<const double> matrix, int rank) {
    AffineMap map;
    for (int row = 0, next = 0; row < rank; ++row) {
        for (int column = 0; column < rank; ++column) map.linear[row][column] = static_cast<float>(matrix[next++]);
        map.shift[row] = static_cast<float>(matrix[next++]);
    }
    return map;
}

/// By cofactors, in fp32, which for an image gives DALI's bits.
AffineMap inverseOf(const AffineMap& map) {
    const auto cofactor = [&](int row, int column) {
        const auto at = [&](int down, int across) { return map.linear[(row + down) % 3][(column + across) % 3]; };
        return roundedProduct(at(1, 1), at(2, 2)) - roundedProduct(at(1, 2), at(2, 1));
    };
    float determinant = 0;
    for (int column = 0; column < 3; ++column)
        determinant += roundedProduct(map.linear[0][column], cofactor(0, column));
    if (determinant == 0) OperatorSetup::refuse("inverse_map", "is false, and the matrix has no inverse");

    AffineMap inverse;
    for (int i = 0; i < 3; ++i) {
        for (int j = 0; j < 3; ++j) {
            inverse.linear[i][j] = cofactor(j, i) / determinant;
            inverse.shift[i] -= roundedProduct(inverse.linear[i][j], map.shift[j]);
        }
    }
    return inverse;
}

class WarpAffine final : public Warper {
public:
    explicit WarpAffine(const OperatorSetup& setup)
        : Warper(setup), matrix_(setup.perSample("matrix")), leadsToSource_(setup.flag("inverse_map", true)) {
        if (matrix_.isGiven() == (setup.spec().inputs.size() == 2)) {
            OperatorSetup::refuse("matrix", matrix_.isGiven() ? "cannot be given with a second input"
                                                              : "is missing, and there is no second input");
        }
    }

private:
    Geometry geometryOf(const Workspace& workspace, std::size_t sample, const Frames& frames,
                        std::optional<Extents> size) const override {
        const std::vector<double> values = matricesOf(workspace, sample, frames.rank);
        const int each = frames.rank * (frames.rank + 1);
        const std::int64_t count = frames.haveTheirOwn("matrix", values.size(), each) ? frames.count : 1;
        Geometry geometry{size.value_or(frames.extents)};
        for (std::int64_t i = 0; i < count; ++i) {
            const AffineMap map = mapOf(std::span{values}.subspan(i * each), frames.rank);
            geometry.maps.push_back(leadsToSource_ ? map : inverseOf(map));
        }
        return geometry;
    }

    std::vector<double> matricesOf(const Workspace& workspace, std::size_t sample, int rank) const {
        std::vector<double> values = matrix_.values(workspace, sample);
        TensorShape shape = matrix_.shape(workspace, sample);
        if (!matrix_.isGiven()) {
            const TensorView input = workspace.inputs[1][sample];
            shape = input.shape;
            for (std::int64_t i = 0; i < shape.elements(); ++i) {
                values.push_back(kernels::loadAs<double>(input.type, input.data, i));
            }
        }
        if (shape.rank() > 1 && shape.extents().back() != rank + 1) {
            OperatorSetup::refuse("matrix",
                                  formatted("has the shape {}; expected [{}, {}]", toString(shape), rank, rank + 1));
        }
        const auto wrong = std::ranges::find_if_not(values, [](double value) { return std::abs(value) <= FLT_MAX; });
        if (wrong != values.end())
            OperatorSetup::refuse("matrix", formatted("has {}; expected finite numbers", *wrong));
        return values;
    }

    SampleArgument matrix_;
    bool leadsToSource_;
};

}  // namespace

OperatorType warpAffineType() {
    return {.name = "WarpAffine",
            .make = makeOperator<WarpAffine>,
            .parameters = Warper::parametersWith(
                {{"matrix", Parameter::Reals, Parameter::PerSample}, {"inverse_map", Parameter::Flag}}),
            .inputs = {1, 2},
            .inputPlaces = {InputPlace::WithOperator, InputPlace::Host}};
}

}  // namespace keel::pipeline
