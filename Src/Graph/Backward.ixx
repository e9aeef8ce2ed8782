/// The backward pass is more nodes in the same graph, so the plan finds what must be kept for it.
module;

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

export module Keel.Graph:Backward;

import Keel.Compute;
import :Graph;

export namespace keel {

/// Where a node's rule finds the gradients of its outputs, and puts those of its operands. It must give or skip each
/// operand that is wanted. A weight's gradient is fp32, and any other value's has that value's type.
class Backward {
public:
    /// Zeros, if the loss does not depend on this output.
    Value of(const Value& output);
    bool hasGradient(const Value& output) const;
    /// Whether the gradient is known to be one, so that multiplying by it would be a waste.
    bool isLoss(const Value& output) const;

    bool wants(const Value& operand) const;
    bool wants(const std::optional<Value>& operand) const { return operand && wants(*operand); }
    /// Adds to what other nodes gave the operand. The gradient has the operand's shape, and is cast if need be.
    void add(const Value& operand, const Value& gradient);
    /// Hands over what other nodes gave the operand, for a kernel that adds as it writes. The rule must add it back.
    /// A weight's is fp32.
    std::optional<Value> takeSum(const Value& operand);
    /// Says that the operand's gradient from this node is zero.
    void skip(const Value& operand);

private:
    friend class BackwardPass;
    explicit Backward(BackwardPass& pass) noexcept : pass_(&pass) {}

    BackwardPass* pass_;
};

struct GradientOptions {
    /// Blocks whose inner values are computed again when the backward pass needs them, and hold no memory until then.
    /// A block runs from the first node whose name starts with one of these, such as "layers.3.", to the last.
    std::vector<std::string> recomputed;
    /// The gradient of the loss itself. With it, the loss may have any shape.
    std::optional<Value> upstream;
    /// Is given each gradient, with its place in the list, as soon as it is whole. If it adds a node that uses the
    /// gradient up, then the gradients never hold memory all at once.
    std::function<void(std::size_t index, const Value& gradient)> onGradient;
};

namespace detail {

/// The operations that a backward pass needs between the rules.
struct GradientArithmetic {
    std::function<Value(const Value&, const Value&)> add;
    std::function<Value(const Value&, DType)> cast;
    std::function<Value(Graph, DType, const TensorShape&, float)> filled;
};

std::vector<Value> differentiate(const Value& loss, std::span<const Value> by, const GradientOptions& options,
                                 const GradientArithmetic& arithmetic);

}  // namespace detail
}  // namespace keel
