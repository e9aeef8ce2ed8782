#include <algorithm>
#include <numeric>

#include "Common/Format.h"
#include "Pipeline/Limits.h"
#include "Pipeline/Operators/Rearrange/WindowOperator.h"

namespace keel::pipeline {
namespace {

class Transpose final : public WindowOperator {
public:
    explicit Transpose(const OperatorSetup& setup)
        : movesLetters_(setup.flag("transpose_layout", true)), layout_(setup.text("output_layout")) {
        const std::vector<std::int64_t> order = setup.integers("perm");
        limits::rank.check(order.size());
        for (std::int64_t axis = 0; axis < std::ssize(order); ++axis) {
            if (std::ranges::find(order, axis) != order.end()) continue;
            OperatorSetup::refuse("perm",
                                  formatted("needs each axis from 0 to {}, and lacks {}", order.size() - 1, axis));
        }
        order_.assign(order.begin(), order.end());
    }

private:
    void adjust(Plan& plan, const Workspace& workspace) const override {
        const int rank = workspace.inputs[0].shape().rank();
        std::vector<int> order = order_;
        if (order.empty()) {
            order.resize(rank);
            std::iota(order.rbegin(), order.rend(), 0);
        }
        const auto checkLength = [rank](std::string_view name, std::int64_t length) {
            if (length != rank)
                OperatorSetup::refuse(name, formatted("has {} axes, and the samples have {}", length, rank));
        };
        checkLength("perm", std::ssize(order));
        for (kernels::Window& window : plan.windows) window.permute(order);

        if (!layout_.empty()) {
            checkLength("output_layout", std::ssize(layout_));
            plan.layout = layout_;
        } else if (movesLetters_ && !plan.layout.empty()) {
            for (int axis = 0; axis < rank; ++axis) plan.layout[axis] = workspace.inputs[0].layout()[order[axis]];
        }
    }

    std::vector<int> order_;  ///< Empty to reverse the axes.
    bool movesLetters_;
    std::string layout_;
};

}  // namespace

OperatorType transposeType() {
    return {"Transpose",
            makeOperator<Transpose>,
            {{"perm", Parameter::Integers}, {"transpose_layout", Parameter::Flag}, {"output_layout", Parameter::Text}}};
}

}  // namespace keel::pipeline
