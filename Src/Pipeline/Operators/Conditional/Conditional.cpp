#include "Pipeline/Operators/Conditional/Conditional.h"

#include <stdexcept>
#include <string>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Operators/BuiltIn.h"
#include "Pipeline/Operators/ViewOperator.h"

namespace keel::pipeline {
namespace {

void requireScalars(const TensorListView& batch, std::string_view what) {
    if (batch.shape().rank() == 0) return;
    throw std::invalid_argument(formatted("{} must be a scalar, found the shape {}", what, toString(batch.shape()[0])));
}

bool isTrue(const TensorView& scalar) {
    return kernels::loadAs<double>(scalar.type, scalar.data, 0) != 0;
}

/// A split or a merge.
class Junction : public ViewOperator {
public:
    explicit Junction(const OperatorSetup& setup) {
        if (!setup.perSample("predicate").isPerSample()) OperatorSetup::refuse("predicate", "must be an edge");
    }

protected:
    static auto sidesIn(const Workspace& workspace) { return sidesOf(workspace.argumentInputs.front()); }
};

class Split final : public Junction {
public:
    using Junction::Junction;

    std::vector<TensorListView> views(const Workspace& workspace) const override {
        const TensorListView& whole = workspace.inputs[0];
        std::vector<TensorListView> parts;
        for (const std::vector<std::size_t>& side : sidesIn(workspace)) {
            std::vector<void*> addresses(side.size());
            std::vector<TensorShape> shapes(side.size());
            for (std::size_t i = 0; i < side.size(); ++i) {
                addresses[i] = whole[side[i]].data;
                shapes[i] = whole.shape()[side[i]];
            }
            parts.emplace_back(std::move(addresses), whole.type(), std::move(shapes), whole.layout());
        }
        return parts;
    }
};

class Merge final : public Junction {
public:
    using Junction::Junction;

    std::vector<TensorListView> views(const Workspace& workspace) const override {
        const std::span<const TensorListView> parts = workspace.inputs;
        // A branch with no samples has not run, so it has no type.
        if (parts[0].size() == 0 || parts[1].size() == 0) return {parts[parts[0].size() == 0 ? 1 : 0]};
        requireAlike(parts[0], parts[1]);

        const auto sides = sidesIn(workspace);
        std::vector<void*> addresses(workspace.batchSize);
        std::vector<TensorShape> shapes(workspace.batchSize);
        for (std::size_t side = 0; side < sides.size(); ++side) {
            for (std::size_t i = 0; i < sides[side].size(); ++i) {
                addresses[sides[side][i]] = parts[side][i].data;
                shapes[sides[side][i]] = parts[side].shape()[i];
            }
        }
        return {{std::move(addresses), parts[0].type(), std::move(shapes), parts[0].layout()}};
    }

private:
    static void requireAlike(const TensorListView& a, const TensorListView& b) {
        if (a.type() == b.type() && a.shape().rank() == b.shape().rank() && a.layout() == b.layout()) return;
        const auto form = [](const TensorListView& batch) {
            return formatted("{} of rank {} with the layout '{}'", toString(batch.type()), batch.shape().rank(),
                             batch.layout());
        };
        throw std::invalid_argument(formatted("one branch gives {}, and the other {}", form(a), form(b)));
    }
};

class Not final : public BatchOperator {
public:
    explicit Not(const OperatorSetup& /*setup*/) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        requireScalars(workspace.inputs[0], "the operand of 'not'");
        return {{DType::Bool, workspace.inputs[0].shape()}};
    }

    void run(const Workspace& workspace) override {
        for (std::size_t i = 0; i < workspace.batchSize; ++i) {
            *workspace.outputs[0][i].as<bool>() = !isTrue(workspace.inputs[0][i]);
        }
    }
};

/// Checks an operand of `and` or `or`, which are themselves a split and a merge.
class ValidateLogical final : public ViewOperator {
public:
    explicit ValidateLogical(const OperatorSetup& setup)
        : what_(formatted("the {} operand of '{}'", setup.text("expression_side"), setup.text("expression_name"))) {}

    std::vector<TensorListView> views(const Workspace& workspace) const override {
        const TensorListView& operand = workspace.inputs[0];
        requireScalars(operand, what_);
        if (operand.type() == DType::Bool) return {operand};
        throw std::invalid_argument(formatted("{} must be bool, found {}", what_, toString(operand.type())));
    }

private:
    std::string what_;
};

}  // namespace

std::array<std::vector<std::size_t>, 2> sidesOf(const TensorListView& condition) {
    requireScalars(condition, "a condition");
    std::array<std::vector<std::size_t>, 2> sides;
    for (std::size_t i = 0; i < condition.size(); ++i) sides[isTrue(condition[i]) ? 0 : 1].push_back(i);
    return sides;
}

std::vector<OperatorType> conditionalOperators() {
    const Parameter predicate{"predicate", Parameter::Flag, Parameter::PerSample};
    return {{.name = std::string{splitType}, .make = makeOperator<Split>, .parameters = {predicate}, .outputs = {2, 2}},
            {.name = std::string{mergeType}, .make = makeOperator<Merge>, .parameters = {predicate}, .inputs = {2, 2}},
            {.name = "_conditional__Not_", .make = makeOperator<Not>, .backends = {Backend::Cpu}},
            {.name = "_conditional__ValidateLogical",
             .make = makeOperator<ValidateLogical>,
             .parameters = {{"expression_name", Parameter::Text}, {"expression_side", Parameter::Text}},
             .backends = {Backend::Cpu}}};
}

}  // namespace keel::pipeline
