module;

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Compute/Tensor.h"
#include "Formats/Support/Choices.h"
#include "Formats/Support/JsonFile.h"

module Keel.ByName;

import Keel.Operations;

namespace keel {
namespace {

using formats::Choices;

constexpr Choices<Unary, 18> unaries{{{"negate", Unary::Negate},
                                      {"abs", Unary::Abs},
                                      {"sign", Unary::Sign},
                                      {"floor", Unary::Floor},
                                      {"round", Unary::Round},
                                      {"sqrt", Unary::Sqrt},
                                      {"rsqrt", Unary::Rsqrt},
                                      {"exp", Unary::Exp},
                                      {"log", Unary::Log},
                                      {"sin", Unary::Sin},
                                      {"cos", Unary::Cos},
                                      {"erf", Unary::Erf},
                                      {"sigmoid", Unary::Sigmoid},
                                      {"tanh", Unary::Tanh},
                                      {"relu", Unary::Relu},
                                      {"gelu", Unary::Gelu},
                                      {"gelu_tanh", Unary::GeluTanh},
                                      {"silu", Unary::Silu}}};
constexpr Choices<Binary, 13> binaries{{{"add", Binary::Add},
                                        {"subtract", Binary::Subtract},
                                        {"multiply", Binary::Multiply},
                                        {"divide", Binary::Divide},
                                        {"power", Binary::Power},
                                        {"min", Binary::Min},
                                        {"max", Binary::Max},
                                        {"equal", Binary::Equal},
                                        {"not_equal", Binary::NotEqual},
                                        {"less", Binary::Less},
                                        {"less_or_equal", Binary::LessOrEqual},
                                        {"greater", Binary::Greater},
                                        {"greater_or_equal", Binary::GreaterOrEqual}}};
constexpr Choices<Reduction, 4> reductions{{{"reduce_sum", Reduction::Sum},
                                            {"reduce_mean", Reduction::Mean},
                                            {"reduce_min", Reduction::Min},
                                            {"reduce_max", Reduction::Max}}};
constexpr Choices<Activation, 6> activations{{{"none", Activation::None},
                                              {"relu", Activation::Relu},
                                              {"gelu", Activation::Gelu},
                                              {"gelu_tanh", Activation::GeluTanh},
                                              {"silu", Activation::Silu},
                                              {"tanh", Activation::Tanh}}};
constexpr Choices<Pooling, 2> poolings{{{"mean", Pooling::Mean}, {"max", Pooling::Max}}};

/// The arguments of one operation. It notes which are read, so that the others can be refused.
class Call {
public:
    Call(std::string_view operation, std::string_view name, std::span<const ValueOrNumber> inputs,
         std::string_view options)
        : operation_(operation),
          name_(name),
          inputs_(inputs),
          options_(formats::parseJson(options, formatted("the options of '{}'", operation))) {}

    std::string_view name() const { return name_.empty() ? operation_ : name_; }
    /// For an operation that loads parameters, which two layers must not share by accident.
    std::string layer() const { return ownName("under which its parameters are stored"); }
    std::string ownName(std::string_view why) const {
        require(!name_.empty(), "'{}' needs a name, {}", operation_, why);
        return std::string{name_};
    }

    const ValueOrNumber& operand(std::size_t index) {
        require(index < inputs_.size(), "'{}' needs more inputs than {}", operation_, inputs_.size());
        inputsRead_ = std::max(inputsRead_, index + 1);
        return inputs_[index];
    }
    Value value(std::size_t index = 0) {
        const std::optional<Value>& found = operand(index).value;
        if (!found) refuse("input {} of '{}' cannot be a number", index, operation_);
        return *found;
    }
    std::optional<Value> valueIfGiven(std::size_t index) {
        return index < inputs_.size() ? std::optional{value(index)} : std::nullopt;
    }
    std::optional<Value> residual() { return valueIfGiven(1); }
    LossOptions loss() { return {.divisor = valueIfGiven(2)}; }
    std::vector<Value> values() {
        std::vector<Value> all;
        while (all.size() < inputs_.size()) all.push_back(value(all.size()));
        return all;
    }

    JsonValue option(std::string_view key) { return options_.optional(*keysRead_.insert(key).first); }
    bool flag(std::string_view key, bool fallback = false) { return option(key).boolean(fallback); }
    int integer(std::string_view key, std::optional<int> fallback = {}) { return intOf(option(key), fallback); }
    std::int64_t count(std::string_view key) { return option(key).integer(0, TensorShape::maxElements); }
    float epsilon() { return static_cast<float>(option("epsilon").number(0, 1, 1e-5)); }
    std::optional<float> softCap() {
        if (!option("soft_cap").exists()) return std::nullopt;
        return static_cast<float>(option("soft_cap").number(0, std::numeric_limits<float>::max()));
    }
    Activation activation() { return formats::choose(option("activation"), "none", activations); }

    /// One number is a list of one.
    std::vector<int> integers(std::string_view key) {
        const JsonValue list = option(key);
        if (!list.exists()) return {};
        if (!list.isArray()) return {intOf(list)};
        std::vector<int> all;
        for (const JsonValue& element : list.elements()) all.push_back(intOf(element));
        return all;
    }
    std::optional<Sides> sides(std::string_view key) {
        if (!option(key).exists()) return std::nullopt;
        const std::vector<int> given = integers(key);
        if (given.empty() || given.size() > 2) option(key).expected("one number or two");
        return Sides{given.front(), given.back()};
    }
    TensorShape shape() {
        std::vector<std::int64_t> extents;
        for (const JsonValue& extent : option("shape").elements()) {
            extents.push_back(extent.integer(0, TensorShape::maxElements));
        }
        return TensorShape{extents};
    }
    DType type(std::optional<std::string_view> fallback = {}) {
        const JsonValue given = option("dtype");
        for (const DType type : everyDType) {
            if (toString(type) == given.text(fallback)) return type;
        }
        given.expected("a type, such as fp32, bf16, fp16 or int32");
    }

    void requireAllRead() const {
        require(inputsRead_ == inputs_.size(), "'{}' cannot take {} inputs", operation_, inputs_.size());
        for (const auto& [key, value] : options_.members()) {
            require(keysRead_.contains(key), "'{}' has no option '{}'", operation_, key);
        }
    }

private:
    static int intOf(const JsonValue& number, std::optional<int> fallback = {}) {
        return static_cast<int>(number.integer(INT32_MIN, INT32_MAX, fallback));
    }

    std::string_view operation_;
    std::string_view name_;
    std::span<const ValueOrNumber> inputs_;
    JsonValue options_;
    std::size_t inputsRead_ = 0;
    std::set<std::string_view> keysRead_;
};

Value addConvolution(Call& call) {
    ConvolutionOptions options{.features = call.count("features"),
                               .size = call.sides("size").value_or(1),
                               .stride = call.sides("stride").value_or(1),
                               .padding = call.sides("padding").value_or(0),
                               .dilation = call.sides("dilation").value_or(1),
                               .groups = call.integer("groups", 1),
                               .bias = call.flag("bias", true),
                               .residual = call.residual(),
                               .activation = call.activation(),
                               .channelsFirst = call.flag("channels_first")};
    if (const JsonValue norm = call.option("batch_norm"); norm.exists()) {
        options.batchNorm = BatchNorm{std::string{norm.text()}, call.epsilon()};
    }
    return convolution(call.value(), call.layer(), options);
}

Value addLinear(Call& call) {
    LinearOptions options{.features = call.count("features"),
                          .bias = call.flag("bias", true),
                          .activation = call.activation(),
                          .residual = call.residual(),
                          .fp32Output = call.flag("fp32_output")};
    options.softCap = call.softCap();
    return linear(call.value(), call.layer(), options);
}

Value addLinearCrossEntropy(Call& call) {
    const LinearOptions layer{.features = call.count("features"),
                              .bias = call.flag("bias", true),
                              .fp32Output = call.flag("fp32_output"),
                              .softCap = call.softCap()};
    return linearCrossEntropy(call.value(), call.layer(), layer, call.value(1), call.loss());
}

Value addCausalAttention(Call& call) {
    constexpr double largest = std::numeric_limits<float>::max();
    AttentionOptions options{.heads = call.integer("heads")};
    options.kvHeads = call.integer("kv_heads", options.heads);
    options.headSize = call.integer("head_size");
    if (call.option("scale").exists()) options.scale = static_cast<float>(call.option("scale").number(0, largest));
    if (call.option("rotary_theta").exists() || call.option("rotary_width").exists() ||
        call.option("rotary_share").exists()) {
        options.rotary = Rotary{.theta = call.option("rotary_theta").number(0, largest),
                                .width = call.integer("rotary_width", 0),
                                .turningShare = call.option("rotary_share").number(0, 1, 1)};
    }
    options.softCap = call.softCap();
    if (call.option("sinks").exists()) options.sinks = call.option("sinks").text();
    if (call.option("window").exists()) options.window = call.count("window");
    return causalAttention(call.value(), call.name(), call.value(1), call.value(2), options);
}

Value addGatedDeltaNet(Call& call) {
    DeltaNetOptions options{call.integer("key_heads"), call.integer("value_heads"), call.integer("key_size"),
                            call.integer("value_size")};
    options.taps = call.integer("taps", options.taps);
    if (call.option("epsilon").exists()) options.normEpsilon = call.epsilon();
    return gatedDeltaNet(call.value(), call.value(1), call.layer(), call.value(2), options);
}

Value addMixtureOfExperts(Call& call) {
    constexpr double largest = std::numeric_limits<float>::max();
    ExpertsOptions options{.chosen = call.integer("chosen"),
                           .width = call.count("width"),
                           .bias = call.flag("bias"),
                           .normalizesChosen = call.flag("normalizes_chosen", true),
                           .residual = call.valueIfGiven(2)};
    if (const JsonValue limit = call.option("limit"); limit.exists()) {
        const double slope = call.option("slope").number(0, largest, ClampedGate{}.slope);
        options.clampedGate = ClampedGate{static_cast<float>(limit.number(0, largest)), static_cast<float>(slope)};
    } else {
        options.activation = formats::choose(call.option("activation"), "silu", activations);
    }
    if (const JsonValue scales = call.option("share_scales"); scales.exists()) options.shareScales = scales.text();
    return mixtureOfExperts(call.value(), call.value(1), call.layer(), options);
}

Value addDropout(Call& call) {
    const auto rate = static_cast<float>(call.option("rate").number(0, 1));
    return dropout(call.value(), rate, call.ownName("from which its mask is drawn"));
}

WindowOptions windowOf(Call& call) {
    return {call.sides("size").value_or(2), call.sides("stride"), call.sides("padding").value_or(0)};
}

/// Those that have one result, and no list above.
const std::map<std::string_view, Value (*)(Call&)>& operations() {
    static const std::map<std::string_view, Value (*)(Call&)> all{
        {"where", [](Call& c) { return where(c.value(), c.operand(1), c.operand(2), c.name()); }},
        {"cast", [](Call& c) { return cast(c.value(), c.type(), c.name()); }},
        {"reshape", [](Call& c) { return reshape(c.value(), c.shape(), c.name()); }},
        {"transpose", [](Call& c) { return transpose(c.value(), c.integers("order"), c.name()); }},
        {"slice",
         [](Call& c) { return slice(c.value(), c.integer("axis"), c.count("first"), c.count("count"), c.name()); }},
        {"concatenate", [](Call& c) { return concatenate(c.values(), c.integer("axis"), c.name()); }},
        {"broadcast", [](Call& c) { return broadcast(c.value(), c.shape(), c.name()); }},
        {"arg_max", [](Call& c) { return argMax(c.value(), c.integer("axis", -1), c.name()); }},
        {"batched_matmul",
         [](Call& c) {
             return batchedMatmul(c.value(), c.value(1),
                                  {c.flag("transpose_a"), c.flag("transpose_b"), c.flag("fp32_output")}, c.name());
         }},
        {"softmax", [](Call& c) { return softmax(c.value(), c.name()); }},
        {"pick_rows", [](Call& c) { return pickRows(c.value(), c.value(1), c.name()); }},
        {"embedding",
         [](Call& c) {
             return embedding(c.value(), c.layer(), {c.count("entries"), c.count("width"), c.type("fp32")});
         }},
        {"linear", addLinear},
        {"causal_attention", addCausalAttention},
        {"gated_delta_net", addGatedDeltaNet},
        {"mixture_of_experts", addMixtureOfExperts},
        {"stop_gradient", [](Call& c) { return stopGradient(c.value(), c.name()); }},
        {"dropout", addDropout},
        {"cross_entropy", [](Call& c) { return crossEntropy(c.value(), c.value(1), c.loss(), c.name()); }},
        {"linear_cross_entropy", addLinearCrossEntropy},
        {"squared_error", [](Call& c) { return squaredError(c.value(), c.value(1), c.loss(), c.name()); }},
        {"binary_cross_entropy", [](Call& c) { return binaryCrossEntropy(c.value(), c.value(1), c.loss(), c.name()); }},
        {"layer_norm", [](Call& c) { return normalize(c.value(), {c.layer(), NormKind::Layer, c.epsilon()}); }},
        {"rms_norm", [](Call& c) { return normalize(c.value(), {c.layer(), NormKind::Rms, c.epsilon()}); }},
        {"convolution", addConvolution},
        {"batch_norm", [](Call& c) { return batchNorm(c.value(), {c.layer(), c.epsilon()}, c.activation()); }},
        {"max_pool", [](Call& c) { return maxPool(c.value(), windowOf(c), c.name()); }},
        {"average_pool", [](Call& c) { return averagePool(c.value(), windowOf(c), c.name()); }},
        {"global_pool", [](Call& c) {
             return globalPool(c.value(), formats::choose(c.option("pooling"), "mean", poolings), c.name());
         }}};
    return all;
}

std::vector<Value> dispatch(std::string_view operation, Call& call) {
    for (const auto& [name, function] : unaries) {
        if (name == operation) return {unary(call.value(), function, call.name())};
    }
    for (const auto& [name, function] : binaries) {
        if (name == operation) return {binary(call.operand(0), function, call.operand(1), call.name())};
    }
    for (const auto& [name, reduction] : reductions) {
        if (name != operation) continue;
        const ReduceOptions options{call.integers("axes"), call.flag("keep_axes"), call.flag("fp32_output")};
        return {reduce(call.value(), reduction, options, call.name())};
    }
    if (operation == "top_k") {
        const auto [values, indices] = topK(call.value(), call.count("k"), call.name());
        return {values, indices};
    }
    const auto found = operations().find(operation);
    require(found != operations().end(), "there is no operation '{}'", operation);
    return {found->second(call)};
}

}  // namespace

std::vector<Value> addByName(std::string_view operation, std::string_view name, std::span<const ValueOrNumber> inputs,
                             std::string_view options) try {
    const auto first = std::ranges::find_if(inputs, [](const ValueOrNumber& input) { return input.value.has_value(); });
    require(first != inputs.end(), "'{}' needs an input that is a value", operation);
    const detail::GraphRollback rollback{first->value->graph()};
    Call call{operation, name, inputs, options};
    std::vector<Value> results = dispatch(operation, call);
    call.requireAllRead();
    return results;
} catch (const std::runtime_error& error) {
    throw std::invalid_argument(error.what());
}

}  // namespace keel
