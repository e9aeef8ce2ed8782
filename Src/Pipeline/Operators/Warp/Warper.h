#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "Pipeline/Kernels/Warp/Warp.h"
#include "Pipeline/OperatorType.h"

namespace keel::pipeline {

/// An operator that warps each image or volume of a sample by an affine map.
class Warper : public BatchOperator {
public:
    /// An operator's own parameters, with those of the output's size and type, the filter and the border.
    static std::vector<Parameter> parametersWith(std::vector<Parameter> own);

    std::vector<OutputDescription> setup(const Workspace& workspace) const final;
    void run(const Workspace& workspace) final;

protected:
    /// Along x, y and z.
    using Extents = std::array<int, 3>;

    /// One sample.
    struct Frames {
        int rank = 2;
        std::int64_t count = 1;
        Extents extents{1, 1, 1};

        /// Whether an argument has `each` values for every frame, or as many for them all. Refuses any other number.
        bool haveTheirOwn(std::string_view name, std::size_t values, int each) const;
    };

    struct Geometry {
        Extents extents;
        std::vector<kernels::AffineMap> maps;  ///< One for all frames, or one for each.
    };

    explicit Warper(const OperatorSetup& setup);

private:
    /// `size` is what the argument of that name gives. Asked during both set-up and run, and must give the same.
    virtual Geometry geometryOf(const Workspace& workspace, std::size_t sample, const Frames& frames,
                                std::optional<Extents> size) const = 0;

    static Frames framesOf(const TensorShape& shape, std::string_view layout);
    std::optional<Extents> wantedSize(const Workspace& workspace, std::size_t sample, int rank) const;

    SampleArgument size_;
    std::optional<DType> type_;
    kernels::WarpRule rule_;
};

OperatorType warpAffineType();
OperatorType rotateType();

}  // namespace keel::pipeline
