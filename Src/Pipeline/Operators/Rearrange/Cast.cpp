#include <optional>

#include "Pipeline/Operators/Rearrange/WindowOperator.h"

namespace keel::pipeline {
namespace {

/// Without a type it takes that of its last input, which makes it CastLike with two inputs and Copy with one.
class Cast final : public WindowOperator {
public:
    explicit Cast(const OperatorSetup& setup) : type_(setup.type("dtype")) {}

private:
    void adjust(Plan& plan, const Workspace& workspace) const override {
        plan.rule.to = type_.value_or(workspace.inputs.back().type());
    }

    std::optional<DType> type_;
};

}  // namespace

OperatorType castType() {
    const auto make = [](const OperatorSetup& setup) {
        if (!setup.type("dtype")) OperatorSetup::refuse("dtype", "is required");
        return makeOperator<Cast>(setup);
    };
    return {"Cast", make, {{"dtype", Parameter::Integer}}};
}

OperatorType castLikeType() {
    return {.name = "CastLike", .make = makeOperator<Cast>, .inputs = {2, 2}};
}

OperatorType copyType() {
    return {"Copy", makeOperator<Cast>};
}

}  // namespace keel::pipeline
