/// How a graph's weights are made from a checkpoint, apart from the nodes that use them.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Graph:Parameters;

import Keel.Compute;

export namespace keel {

/// A range along one axis of a stored tensor, as PyTorch's `reshape(shape).narrow(axis, first, count)`. The count is
/// whatever fills the weight. A slice of a matrix's columns is quantized with the scales of its whole rows.
struct Slice {
    TensorShape shape;  ///< The stored tensor's, or one that splits or merges its neighbouring axes.
    int axis = 0;
    std::int64_t first = 0;

    bool operator==(const Slice&) const = default;
};

/// How a tensor is computed from stored ones as it loads: on the host, in fp32, and perhaps on another thread.
struct Derivation {
    struct Source {
        std::string name;
        TensorShape shape;

        bool operator==(const Source&) const = default;
    };

    std::vector<Source> sources;
    /// From the values of each source, the tensor's own.
    std::function<std::vector<float>(std::span<const std::vector<float>> sources)> compute;
    /// Any numbers that `compute` depends on. Functions cannot be compared, so these tell two derivations apart.
    std::vector<double> settings;

    bool operator==(const Derivation& other) const { return sources == other.sources && settings == other.settings; }
};

struct WeightOptions {
    /// A stored tensor that supplies the next `rows` of the weight's first axis. Its neighbouring axes are merged to
    /// fit, so a convolution's [384, 3, 14, 14] will do for [384, 588].
    struct Part {
        std::string name;
        std::int64_t rows = 0;
        std::optional<Slice> slice;
        /// Makes the tensor, if its sources are stored. A network saves the tensor itself in their place.
        std::optional<Derivation> derivation;

        bool operator==(const Part&) const = default;
    };

    std::vector<Part> parts;  ///< None means one tensor, stored under the weight's own name.
    bool transposed = false;  ///< Whether a matrix is stored with its axes swapped.
    float mean = 0;           ///< Of the normal distribution that RandomWeights draws it from.
    float deviation = 0.02F;
    Quantization quantization = Quantization::None;  ///< For a matrix that matmul reads, or in Int8 pickRows.
    /// It has no gradient, like a running mean or an optimizer's moment. Nodes may still update it.
    bool isStatistic = false;

    bool operator==(const WeightOptions&) const = default;
};

/// What a weight stands for. Its value is only bytes if it is quantized.
struct WeightLayout {
    DType type = DType::F32;
    TensorShape shape;
    Quantization quantization = Quantization::None;
};

/// A low-rank adapter beside a linear layer's weight, as PEFT defines it. The layer `name` gains the weights
/// `name`.lora_A.weight and `name`.lora_B.weight, and adds alpha / rank times their product to its own.
struct Lora {
    int rank = 16;
    float alpha = 16;
    float dropout = 0;  ///< Of the adapter's input, in training.

    bool operator==(const Lora&) const = default;
};

/// What is chosen for a weight by whoever runs a network, and not by whoever wrote its layers.
struct ParameterPolicy {
    Quantization quantization = Quantization::None;
    bool frozen = false;  ///< Whether training leaves it alone. It always leaves a quantized weight alone.
    std::optional<Lora> lora;
    float dropout = 0;  ///< In training, of a linear layer's result, if that is added to a residual.
    /// Whether a quantized matrix has its columns in another order than its inputs, as GPTQ's activation order leaves
    /// them. The layer `name` then gains the int32 weight `name`.input_order, which has each column's input.
    bool reordersInputs = false;
    /// Whether a layer that says how it splits keeps only the share of the target's rank. If not, each has it all.
    bool splits = false;

    bool operator==(const ParameterPolicy&) const = default;
};

/// It is asked about weights by stored names such as "layers.0.mlp.up_proj.weight".
using PolicyByName = std::function<ParameterPolicy(std::string_view name)>;

}  // namespace keel
