#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <span>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/RoundedProduct.h"
#include "Pipeline/Operators/Warp/Warper.h"

// Numbers are fp32 or fp64 where they are in DALI, so that sizes and sources round as they do there.
namespace keel::pipeline {
namespace {

using kernels::roundedProduct;

template <class T>
using Matrix = std::array<std::array<T, 3>, 3>;

struct Turn {
    std::array<float, 3> axis;  ///< Of length one.
    float radians;

    /// Rodrigues' formula.
    template <class T>
    Matrix<T> matrix() const {
        if (radians == 0) return {{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}};
        const T cosine = std::cos(T{radians});
        const T sine = std::sin(T{radians});
        const auto product = [&](int i, int j) { return roundedProduct(T{axis[i]}, T{axis[j]}); };
        Matrix<T> turned;
        for (int i = 0; i < 3; ++i) {
            const int j = (i + 1) % 3;
            const int k = (i + 2) % 3;
            turned[i][i] = product(i, i) + roundedProduct(product(j, j) + product(k, k), cosine);
            turned[i][j] = roundedProduct(product(i, j), 1 - cosine) - roundedProduct(T{axis[k]}, sine);
            turned[j][i] = roundedProduct(product(i, j), 1 - cosine) + roundedProduct(T{axis[k]}, sine);
        }
        return turned;
    }
};

std::array<float, 3> directionOf(std::span<const double> given) {
    std::array<float, 3> axis{};
    float squares = 0;
    for (int i = 0; i < 3; ++i) {
        axis[i] = static_cast<float>(given[i]);
        squares += roundedProduct(axis[i], axis[i]);
    }
    if (!(squares > 0 && squares <= FLT_MAX)) {
        OperatorSetup::refuse("axis", formatted("is [{}, {}, {}], which is no direction", axis[0], axis[1], axis[2]));
    }
    for (float& part : axis) part /= std::sqrt(squares);
    return axis;
}

class Rotate final : public Warper {
public:
    explicit Rotate(const OperatorSetup& setup)
        : Warper(setup),
          angle_(setup.perSample("angle")),
          axis_(setup.perSample("axis")),
          keepsSize_(setup.flag("keep_size", false)) {
        if (!angle_.isGiven()) OperatorSetup::refuse("angle", "is missing");
    }

private:
    Geometry geometryOf(const Workspace& workspace, std::size_t sample, const Frames& frames,
                        std::optional<Extents> size) const override {
        const std::vector<Turn> turns = turnsOf(workspace, sample, frames);
        Geometry geometry{size               ? *size
                          : keepsSize_       ? frames.extents
                          : frames.rank == 2 ? canvasFor<double>(turns, frames)
                                             : canvasFor<float>(turns, frames)};
        // Each map takes the output's centre to the source's.
        for (const Turn& turn : turns) {
            const Matrix<float> matrix = turn.matrix<float>();
            kernels::AffineMap& map = geometry.maps.emplace_back();
            for (int i = 0; i < frames.rank; ++i) {
                for (int j = 0; j < frames.rank; ++j) {
                    map.linear[i][j] = matrix[i][j];
                    map.shift[i] -= roundedProduct(matrix[i][j], static_cast<float>(geometry.extents[j]) / 2);
                }
                map.shift[i] += static_cast<float>(frames.extents[i]) / 2;
            }
        }
        return geometry;
    }

    /// From the output back to the source: one for all frames, or one for each.
    std::vector<Turn> turnsOf(const Workspace& workspace, std::size_t sample, const Frames& frames) const {
        const std::vector<double> angles = angle_.values(workspace, sample);
        // An image turns anticlockwise, which with y running down is about -z.
        const std::vector<double> axes =
            frames.rank == 2 ? std::vector<double>{0, 0, -1} : axis_.values(workspace, sample);
        const bool anglesVary = frames.haveTheirOwn("angle", angles.size(), 1);
        const bool axesVary = frames.haveTheirOwn("axis", axes.size(), 3);
        std::vector<Turn> turns;
        for (std::int64_t i = 0; i < (anglesVary || axesVary ? frames.count : 1); ++i) {
            const double degrees = angles[anglesVary ? i : 0];
            if (!(std::abs(degrees) <= FLT_MAX)) {
                OperatorSetup::refuse("angle", formatted("is {}; expected a finite number", degrees));
            }
            turns.push_back({directionOf(std::span{axes}.subspan(axesVary ? 3 * i : 0)),
                             static_cast<float>(-degrees) * static_cast<float>(std::numbers::pi / 180)});
        }
        return turns;
    }

    /// The least that holds every frame. A side is odd if in most frames the source's side that lies most nearly along
    /// it is odd, so that pixels near the centre stay sharp.
    template <class T>
    static Extents canvasFor(const std::vector<Turn>& turns, const Frames& frames) {
        constexpr auto slack = static_cast<T>(0.01);
        Extents canvas{1, 1, 1};
        for (int i = 0; i < frames.rank; ++i) {
            int side = 0;
            std::size_t odd = 0;
            for (const Turn& turn : turns) {
                const Matrix<T> matrix = turn.matrix<T>();
                T length = 0;
                int nearest = i;
                for (int j = 0; j < frames.rank; ++j) {
                    length += roundedProduct(std::abs(matrix[j][i]), static_cast<T>(frames.extents[j]));
                    if (std::abs(matrix[j][i]) > std::abs(matrix[nearest][i])) nearest = j;
                }
                side = std::max(side, static_cast<int>(std::ceil(length - slack)));
                odd += frames.extents[nearest] % 2;
            }
            canvas[i] = side + (side + (2 * odd > turns.size() ? 1 : 0)) % 2;
        }
        return canvas;
    }

    SampleArgument angle_;
    SampleArgument axis_;
    bool keepsSize_;
};

}  // namespace

OperatorType rotateType() {
    using enum Parameter::Kind;
    constexpr auto perSample = Parameter::PerSample;
    return {"Rotate", makeOperator<Rotate>,
            Warper::parametersWith({{"angle", Real, perSample}, {"axis", Reals, perSample}, {"keep_size", Flag}})};
}

}  // namespace keel::pipeline
