module;

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

export module Keel.Operations:Experts;

import Keel.Graph;
import :Norm;
import :Share;

export namespace keel {

/// gpt-oss's gate: g * sigmoid(slope * g) * (u + 1), where g is at most the limit, and u is within it on both sides.
struct ClampedGate {
    float limit = 7;
    float slope = 1.702F;
};

struct ExpertsOptions {
    int chosen = 0;          ///< The experts that each row goes to: those with its highest scores, the first on a tie.
    std::int64_t width = 0;  ///< Of each expert's hidden layer.
    Activation activation = Activation::Silu;  ///< Of the gate.
    std::optional<ClampedGate> clampedGate;    ///< In place of that.
    bool bias = false;
    /// An expert's share is a softmax: over the scores of the chosen, or else over all.
    bool normalizesChosen = true;
    std::optional<std::string> shareScales;  ///< Names a weight of [experts], which multiplies those shares.
    std::optional<Norm> norm;                ///< Applied to the input first.
    std::optional<Value> residual;           ///< Added last.
    /// Of the width, from shareOfFeatures for `name`.down_proj. Each rank has that much of every expert, so its work
    /// does not depend on the routing. The ranks' results are summed.
    Share widthShare;
    bool leavesSum = false;  ///< As a linear layer's.
};

/// A mixture of gated MLPs. Each row of x has a row of fp32 scores, one for each expert, and becomes the sum of its
/// chosen experts' results by their shares. Its memory does not depend on the scores.
///
/// The graph's policy gives the formats of `name`.gate_up_proj, which is [experts, 2 * width, inputs] with each gate
/// first, and of `name`.down_proj, which is [experts, inputs, width]. Their biases' names end in _bias. Gradients reach
/// x and the scores, so training must freeze these weights.
Value mixtureOfExperts(const Value& x, const Value& scores, std::string_view name, const ExpertsOptions& options);

}  // namespace keel
