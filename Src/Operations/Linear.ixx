module;

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Operations:Linear;

import Keel.Graph;
import :Norm;
import :Share;

export namespace keel {

struct LinearOptions {
    std::int64_t features = 0;
    bool bias = true;
    Activation activation = Activation::None;
    std::optional<Norm> norm;       ///< Applied to the input first.
    std::optional<Value> residual;  ///< Added last.
    bool fp32Output = false;        ///< Keeps the sums unrounded, as logits want.
    bool transposed = false;        ///< Whether the weight is stored as [inputs, features], as GPT-2's are.
    /// Of the weight, whatever the graph's policy says. It needs an input of bf16 or fp16.
    std::optional<Quantization> quantization;
    std::optional<float> softCap;  ///< Last of all, each result y becomes softCap * tanh(y / softCap).

    // A layer splits across ranks in at most one of three ways. Its `features` are always those of the whole.

    std::vector<Share> outputShares;  ///< The outputs that this rank computes, as a Projection's shares.
    /// Which inputs x has. The ranks' results are summed, with the bias and the residual added once. Such a layer takes
    /// no norm and no activation.
    Share inputShare;
    /// With a split `inputShare`, the result is only this rank's term of that sum, and the residual is a term too. So
    /// several layers can share one allReduce.
    bool leavesSum = false;
    /// If the policy splits the layer, each rank computes some of its outputs, and all get the whole result. It is for
    /// the head of a vocabulary, and takes no residual.
    bool splitsVocabulary = false;
};

/// Declares the layer's weight, as the graph's policy says, and its bias. The rest is matmul.
Value linear(const Value& x, std::string_view name, const LinearOptions& options);

struct Projection {
    std::string name;
    std::int64_t features = 0;
    std::optional<Slice> slice;  ///< Of the stored layer's outputs, if only some are wanted.
    /// If they are split, this rank has only these of the features. Their wholes lie end to end, and repeat as often as
    /// it takes to cover them all.
    std::vector<Share> shares;
};

/// Several stored layers joined at load, with their outputs side by side. They give the features, not the options.
Value joinedLinear(const Value& x, std::string_view name, const std::vector<Projection>& projections,
                   const LinearOptions& options = {});

/// Two stored layers, each with the options' features. The activated gate multiplies the other.
Value gatedLinear(const Value& x, std::string_view gateName, std::string_view upName, const LinearOptions& options);
/// The same from one stored layer, which has the gate's features and then the other's.
Value gatedLinear(const Value& x, std::string_view name, const LinearOptions& options);

}  // namespace keel
