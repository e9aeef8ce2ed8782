#include <algorithm>
#include <stdexcept>

#include "Common/Format.h"
#include "Pipeline/Operators/Arithmetic/Promotion.h"
#include "Pipeline/Operators/BuiltIn.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {
namespace {

using kernels::Function;
using Steps = std::vector<kernels::ChainProblem::Step>;

TensorShape broadcast(const TensorShape& a, const TensorShape& b) {
    if (a == b || b.rank() == 0) return a;
    if (a.rank() == 0) return b;
    const int rank = std::max(a.rank(), b.rank());
    std::int64_t extents[TensorShape::maxRank];
    for (int fromEnd = 1; fromEnd <= rank; ++fromEnd) {
        const std::int64_t ofA = fromEnd <= a.rank() ? a[a.rank() - fromEnd] : 1;
        const std::int64_t ofB = fromEnd <= b.rank() ? b[b.rank() - fromEnd] : 1;
        if (ofA != ofB && ofA != 1 && ofB != 1) {
            throw std::invalid_argument(formatted("the shapes {} and {} do not broadcast", toString(a), toString(b)));
        }
        extents[rank - fromEnd] = ofA == 1 ? ofB : ofA;
    }
    return TensorShape{std::span{extents}.first(rank)};
}

std::string commonLayout(const std::string& a, const std::string& b) {
    if (a.ends_with(b)) return a;
    if (b.ends_with(a)) return b;
    throw std::invalid_argument(formatted("the layouts are {} and {}; expected one to end with the other", a, b));
}

/// No working type holds both a signed integer and a uint64, so their order is found first and then compared with zero.
Steps compareAcrossSigns(Steps steps, bool isUnsignedFirst) {
    const Function comparison = steps[1].function;
    if (isUnsignedFirst) std::swap(steps[0], steps[1]);
    steps[0].function = Function::Take;
    steps[1].function = Function::CompareWithUnsigned;
    if (isUnsignedFirst) steps.push_back({Function::Negate});
    steps.push_back({comparison});
    return steps;
}

class Arithmetic final : public BatchOperator {
public:
    explicit Arithmetic(const OperatorSetup& setup) : expression_(parseExpression(setup)) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const DType type = resultTypeOf(expression_.function, operandTypes(workspace));
        std::vector<TensorShape> shapes(workspace.batchSize);
        std::string layout;
        for (const Expression::Operand& operand : expression_.operands) {
            if (!operand.input) continue;
            const TensorListView& input = workspace.inputs[*operand.input];
            layout = commonLayout(layout, input.layout());
            for (std::size_t i = 0; i < shapes.size(); ++i) {
                shapes[i] = blameSample(i, [&] { return broadcast(shapes[i], input.shape()[i]); });
            }
        }
        TensorListShape shape{std::move(shapes)};
        if (std::ssize(layout) != shape.rank()) layout.clear();
        return {{type, std::move(shape), std::move(layout)}};
    }

    void run(const Workspace& workspace) override {
        const std::vector<DType> types = operandTypes(workspace);
        launch(workspace.kernel, kernels::ChainProblem{workingTypeOf(expression_.function, types),
                                                       steps(workspace, types), workspace.outputs.data()});
    }

private:
    std::vector<DType> operandTypes(const Workspace& workspace) const {
        std::vector<DType> types;
        types.reserve(expression_.operands.size());
        for (const Expression::Operand& operand : expression_.operands) {
            types.push_back(operand.input ? workspace.inputs[*operand.input].type() : operand.constantType);
        }
        return types;
    }

    Steps steps(const Workspace& workspace, const std::vector<DType>& types) const {
        const NamedFunction& named = expression_.function;
        const Function functions[] = {Function::Take, named.function, Function::AtMost};  // Only clamp has three.
        Steps steps;
        for (const auto& [input, type, constant] : expression_.operands) {
            steps.push_back({functions[steps.size()], input ? &workspace.inputs[*input] : nullptr, constant});
        }
        if (named.arity == 1 && named.function != Function::Take) steps.push_back({named.function});

        const bool hasBothSigns =
            std::ranges::count(types, DType::U64) > 0 && std::ranges::any_of(types, isSignedInteger);
        if (named.kind != NamedFunction::Comparison || !hasBothSigns) return steps;
        return compareAcrossSigns(std::move(steps), types[0] == DType::U64);
    }

    Expression expression_;
};

}  // namespace

std::vector<OperatorType> arithmeticOperators() {
    return {{.name = "ArithmeticGenericOp",
             .make = makeOperator<Arithmetic>,
             .parameters = {{"expression_desc", Parameter::Text},
                            {"integer_constants", Parameter::Integers},
                            {"real_constants", Parameter::Reals}},
             .inputs = {1, 3}}};
}

}  // namespace keel::pipeline
