#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "Pipeline/OperatorType.h"
#include "Pipeline/Operators/Rearrange/Interval.h"

namespace keel::pipeline {

/// The bounds of a slice. They are named arguments, or else a second and a third input on the host: an anchor and a
/// shape.
class SliceArguments {
public:
    static std::vector<Parameter> parameters();

    explicit SliceArguments(const OperatorSetup& setup);

    /// One for each axis. They may overhang.
    std::vector<Interval> intervalsOf(const TensorShape& shape, std::string_view layout, const Workspace& workspace,
                                      std::size_t sample) const;

private:
    /// Whichever is given of some arguments that exclude each other.
    struct Bound {
        std::string_view name;
        SampleArgument argument;

        Bound(const OperatorSetup& setup, std::initializer_list<std::string_view> names);

        bool isRelative() const { return name.starts_with("rel_"); }
        /// One for each axis, or none.
        std::vector<double> valuesOf(std::size_t axes, const Workspace& workspace, std::size_t sample) const;
    };

    /// Where a slice starts and ends on an axis, before rounding.
    struct Ends {
        double start = 0;
        double end = 0;
    };

    std::vector<int> axesOf(int rank, std::string_view layout, const Workspace& workspace, std::size_t sample) const;
    std::vector<Ends> namedEnds(const std::vector<double>& extents, const Workspace& workspace,
                                std::size_t sample) const;
    std::vector<Ends> endsFromInputs(const std::vector<double>& extents, const Workspace& workspace,
                                     std::size_t sample) const;

    SampleArgument axes_;
    std::string axisNames_;
    Bound start_;
    Bound end_;  ///< Or the shape.
    bool isAnchorRelative_;
    bool isShapeRelative_;
};

}  // namespace keel::pipeline
