// The operators that make and combine the matrices of affine maps, such as WarpAffine takes.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <numbers>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Limits.h"
#include "Pipeline/Operators/Augment/Augment.h"
#include "Pipeline/Operators/BuiltIn.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {
namespace {

using Numbers = std::vector<double>;

/// Column `dimensions` is the offset.
struct Affine {
    static constexpr int mostDimensions = 6;

    int dimensions;
    double at[mostDimensions + 1][mostDimensions + 1]{};

    /// The identity.
    explicit Affine(std::int64_t count) : dimensions(static_cast<int>(count)) {
        if (count < 1 || count > mostDimensions) {
            throw std::invalid_argument(
                formatted("a transform has 1 to {} dimensions, found {}", mostDimensions, count));
        }
        for (int i = 0; i <= dimensions; ++i) at[i][i] = 1;
    }

    static Affine of(const TensorView& matrix) {
        requireTypeAmong("a transform", matrix.type, {DType::F32});
        if (matrix.shape.rank() != 2 || matrix.shape[1] != matrix.shape[0] + 1) {
            throw std::invalid_argument(
                formatted("a transform has the shape [n, n + 1], found {}", toString(matrix.shape)));
        }
        Affine map{matrix.shape[0]};
        for (int i = 0; i < map.dimensions; ++i)
            std::copy_n(matrix.as<float>() + i * matrix.shape[1], matrix.shape[1], map.at[i]);
        return map;
    }

    Affine after(const Affine& first) const {
        if (first.dimensions != dimensions) {
            throw std::invalid_argument(
                formatted("transforms of {} and {} dimensions cannot be combined", first.dimensions, dimensions));
        }
        Affine both{dimensions};
        for (int row = 0; row < dimensions; ++row) {
            for (int column = 0; column <= dimensions; ++column) {
                both.at[row][column] = 0;
                for (int i = 0; i <= dimensions; ++i) both.at[row][column] += at[row][i] * first.at[i][column];
            }
        }
        return both;
    }
};

/// One sample's arguments.
struct Given {
    const std::map<std::string, SampleArgument, std::less<>>& arguments;
    const Workspace& workspace;
    std::size_t sample;

    bool has(std::string_view name) const { return arguments.contains(name); }

    Numbers operator[](std::string_view name) const {
        if (!has(name)) OperatorSetup::refuse(name, "is required");
        return arguments.find(name)->second.values(workspace, sample);
    }

    /// With this many values. A single one is repeated if it may be.
    Numbers sized(std::string_view name, std::int64_t count, bool repeats = false) const {
        Numbers values = (*this)[name];
        if (repeats && values.size() == 1) return Numbers(count, values.front());
        if (std::ssize(values) == count) return values;
        OperatorSetup::refuse(name, formatted("needs {} values, found {}", count, values.size()));
    }
};

double radiansOf(double degrees) {
    return degrees * std::numbers::pi / 180;
}

Affine translation(const Given& given) {
    const Numbers offset = given["offset"];
    Affine map{std::ssize(offset)};
    for (int i = 0; i < map.dimensions; ++i) map.at[i][map.dimensions] = offset[i];
    return map;
}

Affine scale(const Given& given) {
    const std::span<const TensorListView> inputs = given.workspace.inputs;
    std::int64_t dimensions = std::ssize(given["scale"]);
    if (dimensions == 1 && !inputs.empty()) dimensions = Affine::of(inputs[0][given.sample]).dimensions;
    if (given.has("ndim")) dimensions = static_cast<std::int64_t>(std::clamp(given["ndim"].front(), -1e9, 1e9));
    Affine map{dimensions};
    const Numbers factors = given.sized("scale", dimensions, true);
    for (int i = 0; i < map.dimensions; ++i) map.at[i][i] = factors[i];
    return map;
}

Affine shear(const Given& given) {
    if (given.has("shear") == given.has("angles"))
        OperatorSetup::refuse("shear", "or 'angles' is required, and not both");
    const std::string_view name = given.has("shear") ? "shear" : "angles";
    Affine map{given[name].size() > 2 ? 3 : 2};
    const Numbers factors = given.sized(name, std::int64_t{map.dimensions} * (map.dimensions - 1));
    auto factor = factors.begin();
    for (int row = 0; row < map.dimensions; ++row) {
        for (int column = 0; column < map.dimensions; ++column) {
            if (column == row) continue;
            const double value = *factor++;
            if (name == "angles" && !(std::abs(value) <= 90)) {
                OperatorSetup::refuse(name, formatted("has {}; expected -90 to 90", value));
            }
            map.at[row][column] = name == "angles" ? std::tan(radiansOf(value)) : value;
        }
    }
    return map;
}

/// By Rodrigues' formula. A plane turns about the axis that it lacks.
Affine rotation(const Given& given) {
    const double angle = radiansOf(given.sized("angle", 1).front());
    const Numbers axis = given.has("axis") ? given.sized("axis", 3) : Numbers{0, 0, 1};
    const double length = std::hypot(axis[0], axis[1], axis[2]);
    if (length == 0) OperatorSetup::refuse("axis", "has no length");
    const double unit[]{axis[0] / length, axis[1] / length, axis[2] / length};
    const double cross[3][3]{{0, -unit[2], unit[1]}, {unit[2], 0, -unit[0]}, {-unit[1], unit[0], 0}};
    Affine map{given.has("axis") ? 3 : 2};
    for (int row = 0; row < map.dimensions; ++row) {
        for (int column = 0; column < map.dimensions; ++column) {
            map.at[row][column] = map.at[row][column] * std::cos(angle) + cross[row][column] * std::sin(angle) +
                                  unit[row] * unit[column] * (1 - std::cos(angle));
        }
    }
    return map;
}

/// Maps one box on to another.
Affine crop(const Given& given) {
    constexpr std::array names{"from_start", "from_end", "to_start", "to_end"};
    std::int64_t dimensions = 1;
    for (const char* const name : names) {
        if (given.has(name)) dimensions = std::max(dimensions, std::ssize(given[name]));
    }
    Affine map{dimensions};
    std::array<Numbers, names.size()> bounds;
    for (std::size_t i = 0; i < names.size(); ++i) {
        bounds[i] = given.has(names[i]) ? given.sized(names[i], dimensions, true)
                                        : Numbers(dimensions, static_cast<double>(i % 2));
    }
    auto& [fromStart, fromEnd, toStart, toEnd] = bounds;
    const bool sortsBounds = given.has("absolute") && given["absolute"].front() != 0;
    for (int i = 0; i < map.dimensions; ++i) {
        if (sortsBounds && fromStart[i] > fromEnd[i]) std::swap(fromStart[i], fromEnd[i]);
        if (sortsBounds && toStart[i] > toEnd[i]) std::swap(toStart[i], toEnd[i]);
        map.at[i][i] = (toEnd[i] - toStart[i]) / (fromEnd[i] - fromStart[i]);
        map.at[i][dimensions] = toStart[i] - map.at[i][i] * fromStart[i];
    }
    return map;
}

/// Applies the inputs' maps in order, and then its own if it has one.
class Transform final : public BatchOperator {
public:
    using Maker = Affine (*)(const Given& given);

    Transform(const OperatorSetup& setup, const std::vector<Parameter>& parameters, Maker maker)
        : maker_(maker), isReversed_(setup.flag("reverse_order", false)) {
        for (const Parameter& parameter : parameters) {
            if (setup.has(parameter.name)) arguments_[parameter.name] = setup.perSample(parameter.name);
        }
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        refuseArgumentsByFrame(workspace);
        const int dimensions = mapOf(workspace, 0).dimensions;
        return {{DType::F32, TensorListShape::uniform(workspace.batchSize, {dimensions, dimensions + 1})}};
    }

    void run(const Workspace& workspace) override {
        for (std::size_t i = 0; i < workspace.batchSize; ++i) {
            const Affine map = mapOf(workspace, i);
            const TensorView output = workspace.outputs[0][i];
            if (map.dimensions != output.shape[0]) {
                throw SampleError(
                    i, formatted("it has {} dimensions, and the batch's first {}", map.dimensions, output.shape[0]));
            }
            for (int row = 0; row < map.dimensions; ++row) {
                std::copy_n(map.at[row], output.shape[1], output.as<float>() + row * output.shape[1]);
            }
        }
    }

private:
    Affine mapOf(const Workspace& workspace, std::size_t sample) const {
        return blameSample(sample, [&] {
            std::optional<Affine> all;
            const auto append = [&](const Affine& next) {
                all = !all ? next : isReversed_ ? all->after(next) : next.after(*all);
            };
            for (const TensorListView& input : workspace.inputs) append(Affine::of(input[sample]));
            if (maker_ != nullptr) append(aboutCentre({arguments_, workspace, sample}));
            return *all;
        });
    }

    Affine aboutCentre(const Given& given) const {
        Affine map = maker_(given);
        if (!given.has("center")) return map;
        const Numbers centre = given.sized("center", map.dimensions);
        for (int row = 0; row < map.dimensions; ++row) {
            double& offset = map.at[row][map.dimensions] = centre[row];
            for (int i = 0; i < map.dimensions; ++i) offset -= map.at[row][i] * centre[i];
        }
        return map;
    }

    Maker maker_;
    bool isReversed_;
    std::map<std::string, SampleArgument, std::less<>> arguments_;
};

OperatorType transformType(const char* name, Transform::Maker maker, std::initializer_list<const char*> lists,
                           std::vector<Parameter> parameters = {}) {
    for (const char* const list : lists) parameters.push_back({list, Parameter::Reals, Parameter::PerSample});
    parameters.push_back({"reverse_order", Parameter::Flag});
    return {
        .name = name,
        .make = [=](const OperatorSetup& setup) { return std::make_unique<Transform>(setup, parameters, maker); },
        .parameters = parameters,
        .inputs = maker != nullptr ? OperatorType::Count{0, 1} : OperatorType::Count{2, limits::operatorInputs.most},
        .backends = {Backend::Cpu}};
}

}  // namespace

std::vector<OperatorType> transformOperators() {
    return {transformType("transforms__Translation", translation, {"offset"}),
            transformType("transforms__Scale", scale, {"scale", "center"}, {{"ndim", Parameter::Integer}}),
            transformType("transforms__Shear", shear, {"shear", "angles", "center"}),
            transformType("transforms__Rotation", rotation, {"axis", "center"},
                          {{"angle", Parameter::Real, Parameter::PerSample}}),
            transformType("transforms__Crop", crop, {"from_start", "from_end", "to_start", "to_end"},
                          {{"absolute", Parameter::Flag}}),
            transformType("transforms__Combine", nullptr, {})};
}

}  // namespace keel::pipeline
