#include "Pipeline/Kernels/Random/Random.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/BuiltIn.h"
#include "Pipeline/Operators/Draws.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {
namespace {

using kernels::Distribution;

TensorShape shapeOf(const std::vector<double>& values) {
    const std::vector<std::int64_t> extents = wholeNumbers("shape", values);
    for (const std::int64_t extent : extents) {
        if (extent < 0) OperatorSetup::refuse("shape", formatted("has {}; expected zero or more", extent));
    }
    return TensorShape{extents};
}

/// Fills samples that are scalars, or have the shape of an argument or of an input.
class RandomOperator : public BatchOperator {
public:
    std::vector<OutputDescription> setup(const Workspace& workspace) const final {
        if (!workspace.inputs.empty()) return {{type_, workspace.inputs[0].shape()}};
        std::vector<TensorShape> shapes(workspace.batchSize);
        for (std::size_t i = 0; i < shapes.size(); ++i) {
            shapes[i] = blameSample(i, [&] { return shapeOf(shape_.values(workspace, i)); });
        }
        return {{type_, std::move(shapes)}};
    }

    void run(const Workspace& workspace) final {
        kernels::RandomProblem problem{.output = workspace.outputs.data()};
        problem.samples.reserve(workspace.batchSize);
        for (std::size_t i = 0; i < workspace.batchSize; ++i) {
            const Distribution distribution =
                blameSample(i, [&] { return distributionOf(workspace, i, problem.values); });
            problem.samples.push_back({Draws{workspace, i}, distribution});
        }
        launch(workspace.kernel, problem);
    }

protected:
    RandomOperator(const OperatorSetup& setup, DType usualType)
        : type_(setup.type("dtype").value_or(usualType)), shape_(setup.perSample("shape")) {
        if (setup.has("_random_state")) OperatorSetup::refuse("_random_state", "is not supported");
        if (shape_.isGiven() && !setup.spec().inputs.empty()) {
            OperatorSetup::refuse("shape", "cannot be given with an input, which sets the shape");
        }
        if (!shape_.isPerSample()) shapeOf(shape_.values({}, 0));
    }

    DType type() const { return type_; }

private:
    /// Appends whatever it chooses from to `values`.
    virtual Distribution distributionOf(const Workspace& workspace, std::size_t sample,
                                        std::vector<double>& values) const = 0;

    DType type_;
    SampleArgument shape_;
};

class CoinFlip final : public RandomOperator {
public:
    explicit CoinFlip(const OperatorSetup& setup)
        : RandomOperator(setup, DType::I32), probability_(setup.perSample("probability", {0.5})) {
        if (!probability_.isPerSample()) coinOf(probability_.scalar({}, 0));
    }

private:
    Distribution distributionOf(const Workspace& workspace, std::size_t sample, std::vector<double>&) const override {
        return coinOf(probability_.scalar(workspace, sample));
    }

    static Distribution coinOf(double probability) {
        if (std::isnan(probability)) OperatorSetup::refuse("probability", "is not a number");
        return {.kind = Distribution::Coin, .width = probability};
    }

    SampleArgument probability_;
};

class Uniform final : public RandomOperator {
public:
    explicit Uniform(const OperatorSetup& setup)
        : RandomOperator(setup, DType::F32),
          range_(setup.perSample("range", {-1, 1})),
          values_(setup.perSample("values")) {
        if (type() == DType::Bool || type() == DType::F16 || type() == DType::BF16) {
            OperatorSetup::refuse("dtype",
                                  formatted("is {}; expected an integer type, fp32 or fp64", toString(type())));
        }
        if (range_.isGiven() && values_.isGiven()) OperatorSetup::refuse("range", "cannot be given with 'values'");
        if (!range_.isPerSample()) rangeOf(range_.values({}, 0));
        if (values_.isGiven() && !values_.isPerSample()) choiceOf(0, values_.shape({}, 0).elements());
    }

private:
    Distribution distributionOf(const Workspace& workspace, std::size_t sample,
                                std::vector<double>& values) const override {
        if (!values_.isGiven()) return rangeOf(range_.values(workspace, sample));
        if (sample > 0 && !values_.isPerSample()) return choiceOf(0, std::ssize(values));
        const std::vector<double> own = values_.values(workspace, sample);
        values.insert(values.end(), own.begin(), own.end());
        return choiceOf(std::ssize(values) - std::ssize(own), std::ssize(own));
    }

    static Distribution choiceOf(std::int64_t first, std::int64_t count) {
        if (count == 0) OperatorSetup::refuse("values", "needs at least one value");
        return {.kind = Distribution::Choice, .firstChoice = first, .choices = count};
    }

    Distribution rangeOf(const std::vector<double>& bounds) const {
        if (bounds.size() != 2) OperatorSetup::refuse("range", formatted("needs two values, found {}", bounds.size()));
        const double low = static_cast<float>(bounds[0]);
        const double high = static_cast<float>(bounds[1]);
        if (!(low < high) || std::isinf(high - low)) {
            OperatorSetup::refuse("range", formatted("is [{}, {}); expected finite bounds that rise", low, high));
        }
        if (type() == DType::F64) return {Distribution::Range, low, high - low, std::nextafter(high, low)};
        if (type() == DType::F32) {
            return {Distribution::Range, low, high - low,
                    std::nextafter(static_cast<float>(high), static_cast<float>(low))};
        }
        // As in DALI, the bounds are truncated and the draws rounded. Both bounds come up, half as often as the rest.
        return {Distribution::Range, std::trunc(low), std::trunc(high) - std::trunc(low), std::trunc(high)};
    }

    SampleArgument range_;
    SampleArgument values_;
};

class Normal final : public RandomOperator {
public:
    explicit Normal(const OperatorSetup& setup)
        : RandomOperator(setup, DType::F32),
          mean_(setup.perSample("mean", {0})),
          deviation_(setup.perSample("stddev", {1})) {}

private:
    Distribution distributionOf(const Workspace& workspace, std::size_t sample, std::vector<double>&) const override {
        return {Distribution::Normal, mean_.scalar(workspace, sample), deviation_.scalar(workspace, sample)};
    }

    SampleArgument mean_;
    SampleArgument deviation_;
};

/// Draws rows of its input, or numbers below it if it is a scalar, evenly or with the probabilities `p`.
class Choice final : public BatchOperator {
public:
    explicit Choice(const OperatorSetup& setup)
        : probabilities_(setup.perSample("p")), shape_(setup.perSample("shape")) {
        if (setup.has("_random_state")) OperatorSetup::refuse("_random_state", "is not supported");
        if (shape_.isGiven() && setup.spec().inputs.size() > 1) {
            OperatorSetup::refuse("shape", "cannot be given with a second input, which sets the shape");
        }
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const TensorListView& input = workspace.inputs[0];
        std::vector<TensorShape> shapes(workspace.batchSize);
        forEachSample(workspace, [&](std::size_t i, int) {
            const TensorShape drawn = drawnShape(workspace, i);
            const std::span<const std::int64_t> given = input.shape()[i].extents();
            std::vector<std::int64_t> extents(drawn.extents().begin(), drawn.extents().end());
            if (!given.empty()) extents.insert(extents.end(), given.begin() + 1, given.end());
            shapes[i] = TensorShape{extents};
        });
        return {{input.type(), std::move(shapes)}};
    }

    void run(const Workspace& workspace) override {
        forEachSample(workspace, [&](std::size_t i, int) {
            const TensorView input = workspace.inputs[0][i];
            const TensorView output = workspace.outputs[0][i];
            const std::int64_t choices = choicesIn(input);
            const std::vector<double> sums = runningSums(workspace, i, choices);
            const std::size_t rowBytes = input.bytes() / choices;
            const std::int64_t count = output.bytes() == 0 ? 0 : drawnShape(workspace, i).elements();
            Draws draws{workspace, i};
            for (std::int64_t place = 0; place < count; ++place) {
                const std::int64_t chosen =
                    sums.empty() ? static_cast<std::int64_t>(draws.below(choices))
                                 : std::ranges::upper_bound(sums, draws.fraction() * sums.back()) - sums.begin();
                if (input.shape.rank() == 0) {
                    kernels::storeAs(output.type, output.data, place, chosen);
                } else {
                    std::memcpy(output.as<std::byte>() + place * rowBytes, input.as<std::byte>() + chosen * rowBytes,
                                rowBytes);
                }
            }
        });
    }

private:
    TensorShape drawnShape(const Workspace& workspace, std::size_t sample) const {
        return workspace.inputs.size() > 1 ? workspace.inputs[1].shape()[sample]
                                           : shapeOf(shape_.values(workspace, sample));
    }

    static std::int64_t choicesIn(const TensorView& input) {
        if (input.shape.rank() == 0 && (isFloating(input.type) || input.type == DType::F64)) {
            throw std::invalid_argument(formatted("a number of choices is an integer, found {}", toString(input.type)));
        }
        const std::int64_t choices =
            input.shape.rank() > 0 ? input.shape[0] : kernels::loadAs<std::int64_t>(input.type, input.data, 0);
        if (choices < 1)
            throw std::invalid_argument(formatted("it needs something to choose from, found {} choices", choices));
        return choices;
    }

    std::vector<double> runningSums(const Workspace& workspace, std::size_t sample, std::int64_t choices) const {
        if (!probabilities_.isGiven()) return {};
        std::vector<double> sums = probabilities_.values(workspace, sample);
        if (std::ssize(sums) != choices)
            OperatorSetup::refuse("p", formatted("has {} values for {} choices", sums.size(), choices));
        const bool hasNegative = std::ranges::min(sums) < 0;
        std::partial_sum(sums.begin(), sums.end(), sums.begin());
        if (hasNegative || !(std::abs(sums.back() - 1) < 1e-3))
            OperatorSetup::refuse("p", "needs probabilities that add up to 1");
        return sums;
    }

    SampleArgument probabilities_;
    SampleArgument shape_;
};

template <class Operator>
OperatorType randomType(const std::string& name, std::vector<Parameter> parameters) {
    parameters.push_back({"shape", Parameter::Integers, Parameter::PerSample});
    parameters.push_back({"dtype", Parameter::Integer});
    return {.name = name, .make = makeOperator<Operator>, .parameters = std::move(parameters), .inputs = {0, 1}};
}

OperatorType choiceType() {
    return {.name = "random__Choice",
            .make = makeOperator<Choice>,
            .parameters = {{"p", Parameter::Reals, Parameter::PerSample},
                           {"shape", Parameter::Integers, Parameter::PerSample}},
            .inputs = {1, 2},
            .backends = {Backend::Cpu},
            .inputPlaces = {InputPlace::WithOperator, InputPlace::Anywhere}};
}

}  // namespace

std::vector<OperatorType> randomOperators() {
    return {randomType<CoinFlip>("random__CoinFlip", {{"probability", Parameter::Real, Parameter::PerSample}}),
            randomType<Normal>("random__Normal", {{"mean", Parameter::Real, Parameter::PerSample},
                                                  {"stddev", Parameter::Real, Parameter::PerSample}}),
            choiceType(),
            randomType<Uniform>("random__Uniform", {{"range", Parameter::Reals, Parameter::PerSample},
                                                    {"values", Parameter::Reals, Parameter::PerSample}})};
}

}  // namespace keel::pipeline
