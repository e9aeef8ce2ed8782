// Products with weights as a checkpoint may store them, against float64: any codes and scales, in any order of columns,
// and in a format for each projection.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Compute/QuantizedMatrix.h"
#include "Kernels/Linear/Linear.h"
#include "Operations/Arrays.h"
#include "Support/Checks.h"
#include "Support/HiddenTargets.h"

import Keel.Test.GradientTrial;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

namespace {

using Size = std::int64_t;

/// A sign, then an exponent, then a fraction of these many bits.
double smallFloat(int code, int exponentBits, int fractionBits) {
    const int fraction = code % (1 << fractionBits);
    const int exponent = (code >> fractionBits) % (1 << exponentBits);
    const int bias = (1 << (exponentBits - 1)) - 1;
    const double magnitude =
        std::ldexp(fraction + (exponent > 0 ? 1 << fractionBits : 0), std::max(exponent, 1) - bias - fractionBits);
    return code >> (exponentBits + fractionBits) == 0 ? magnitude : -magnitude;
}

/// Random codes and scales, and what they stand for. From row to row the scales sweep all that the type can show.
class RandomCodes {
public:
    RandomCodes(const QuantizedMatrix& layout, DType type)
        : bytes(layout.bytes()), exact{layout.rows, layout.columns}, layout_(layout), isFp16_(type == DType::F16) {
        for (Size row = 0; row < layout.rows; ++row) {
            for (Size first = 0; first < layout.columns; first += layout.groupSize()) fillGroup(row, first);
        }
    }

    std::vector<std::byte> bytes;
    Matrix exact;

private:
    int below(int limit) { return static_cast<int>(bits_() % limit); }
    int sweep(Size row, int first, int last) const {
        return first + static_cast<int>(row * (last - first) / (layout_.rows - 1));
    }

    template <class T>
    void put(Size offset, T value) {
        std::memcpy(&bytes[offset], &value, sizeof value);
    }
    template <class T>
    void putScale(Size row, Size column, T scale) {
        put(layout_.scalesOffset() + row * layout_.scalesPerRow() * 4 + column / layout_.groupSize() * sizeof(T),
            scale);
    }

    /// Stores a scale, and returns what a code then stands for.
    std::function<double(int)> chooseScale(Size row, Size column) {
        const int exponent = isFp16_ ? sweep(row, -7, 0) : sweep(row, -90, 90);
        if (layout_.format == Quantization::Fp8Block) {
            const float steps = column > 0 && below(8) == 0 ? 0 : static_cast<float>(below(8192) - 4096) + 0.5F;
            const float scale = std::ldexp(steps / 1000, exponent - 8);
            putScale(row, column, scale);
            return [=](int code) { return smallFloat(code, 4, 3) * scale; };
        }
        if (layout_.format == Quantization::Mxfp4) {
            const int code = isFp16_ ? 127 + exponent - below(3) : sweep(row, 0, 234) + below(7) * (row > 0 ? 1 : 0);
            putScale(row, column, static_cast<std::uint8_t>(code));
            return [=](int weight) { return std::ldexp(smallFloat(weight, 2, 1), code - 127); };
        }
        if (layout_.format == Quantization::Nvfp4) {
            const int largest = sweep(row, 3, 126);
            const int code = largest - below(4);
            const auto factor = static_cast<float>(std::ldexp(1.37, exponent) / smallFloat(largest, 4, 3));
            putScale(row, column, static_cast<std::uint8_t>(code));
            put(layout_.rowFactorsOffset() + row * 4, factor);
            return [=](int weight) { return smallFloat(weight, 2, 1) * smallFloat(code, 4, 3) * factor; };
        }
        const float scale = std::ldexp(static_cast<float>(below(9) - 4) * 0.3125F, exponent);
        const int zero = below(16);
        putScale(row, column, bitsAs<std::uint32_t>(scale) | zero);
        return [=](int code) { return (code - zero) * double{scale}; };
    }

    void fillGroup(Size row, Size first) {
        const std::function<double(int)> valueOf = chooseScale(row, first);
        for (Size column = first; column < std::min(first + layout_.groupSize(), layout_.columns); ++column) {
            const Size start = row * layout_.rowBytes();
            int code = 0;
            if (layout_.hasFourBits()) {
                code = below(16);
                const auto element = static_cast<int>(column % Int4Group::size);
                const int bit = Int4Group::wordOf(element) * 32 + Int4Group::shiftOf(element);
                bytes[start + (column - element) / 2 + bit / 8] |= static_cast<std::byte>(code << bit % 8);
            } else {
                const bool isSubnormal = !isFp16_ && row % 4 == 1;
                code = below(isSubnormal ? 8 : 127) + 128 * below(2);
                bytes[start + column] = static_cast<std::byte>(code);
            }
            exact(row, column) = valueOf(code);
        }
    }

    QuantizedMatrix layout_;
    bool isFp16_;
    std::mt19937 bits_{7};
};

struct Sizes {
    Size rows;
    Size inputs;
    Size outputs;
    bool fp32Output = false;
};

/// The error in each term of a sum, as a share of its size.
double errorOfTerms(const kernels::LinearProblem& problem, DeviceType device) {
    using kernels::LinearPath;
    if (device == DeviceType::Cpu) return problem.quantized().isFp4() ? 0x1p-15 : 0x1p-18;
    const LinearPath path = kernels::cudaPathFor(problem);
    if (kernels::roundsInputToFp8(problem)) return 0x1p-5;
    if (path == LinearPath::FewRows || path == LinearPath::Tiled) return 0x1p-18;
    return problem.type == DType::F16 ? 0x1p-11 : 0x1p-8;
}

void checkCodes(IExecutionContext& context, Quantization format, DType type, const Sizes& sizes) {
    const auto [rows, inputs, outputs, fp32Output] = sizes;
    CAPTURE(toString(format), toString(type), rows, inputs, outputs);
    const kernels::LinearProblem problem{.type = type,
                                         .outputType = fp32Output ? DType::F32 : type,
                                         .rows = rows,
                                         .inputs = inputs,
                                         .outputs = outputs,
                                         .quantization = format,
                                         .architecture = context.getSpec().architecture};
    const RandomCodes weight{problem.quantized(), type};
    // Whole steps, which the CPU's rounding of x for Int4 keeps.
    std::mt19937 bits{1};
    const Matrix x = tabulate(rows, inputs, [&](Size, Size column) {
        return (column % 32 == 0 ? 127 : static_cast<double>(bits() % 255) - 127) / 64;
    });

    Graph graph{context.getSpec()};
    graph.output("y", linear(graph.input("x", type, {rows, inputs}), "fc",
                             {.features = outputs, .bias = false, .fp32Output = fp32Output, .quantization = format}));
    Network network{context, Plan{graph, Placement::Guarded}, RandomWeights{}};
    context.upload(network.view("fc.weight").data, weight.bytes);
    network.write("x", encode(type, x.values));
    network.run();

    const Matrix found{rows, outputs, download(context, network.view("y"))};
    const Matrix exact = product(x, weight.exact);
    const double ofTerms = errorOfTerms(problem, context.getDeviceId().type);
    const double ofResult = fp32Output ? 0x1p-18 : type == DType::F16 ? 0x1p-11 : 0x1p-8;
    const double subnormalStep = fp32Output ? 0 : 0x1p-133;  // Of bf16.
    for (Size output = 0; output < outputs; ++output) {
        const auto own = std::span{weight.exact.values}.subspan(output * inputs, inputs);
        const double size = std::sqrt(std::inner_product(own.begin(), own.end(), own.begin(), 0.0));
        const auto isNear = [&](Size row) {
            const double wanted = exact(row, output);
            const double allowed = ofResult * std::abs(wanted) + subnormalStep / 2 + 6 * ofTerms * size;
            return std::abs(found(row, output) - wanted) <= allowed;
        };
        Size row = 0;
        while (row + 1 < rows && isNear(row)) ++row;
        CAPTURE(row, output, found(row, output), exact(row, output));
        REQUIRE(isNear(row));
    }
}

Quantization anyFormatWithGroups() {
    return GENERATE(Quantization::Fp8Block, Quantization::Mxfp4, Quantization::Nvfp4, Quantization::Int4,
                    Quantization::Int4Group32);
}

/// Layers whose names say how they are kept. Only adapters learn.
ParameterPolicy policyOf(std::string_view name) {
    const auto says = [&](std::string_view word) { return name.find(word) != std::string_view::npos; };
    ParameterPolicy policy{.quantization = says("plain") ? Quantization::None
                                           : says("fp4") ? Quantization::Nvfp4
                                                         : Quantization::Fp8Block,
                           .frozen = !says(".lora_"),
                           .reordersInputs = says("reordered")};
    if (says("adapted")) policy.lora = Lora{4, 4};
    return policy;
}

class StoredLayers : public GradientTrial {
public:
    static constexpr Size inputs = 136;
    static constexpr Size features = 24;

    StoredLayers(IExecutionContext& context, DType type) : GradientTrial(context, type, policyOf) {}

    /// Stores a layer, and returns its reference.
    std::function<Matrix(const Point&, const Matrix&)> store(const std::string& name) {
        const ParameterPolicy policy = policyOf(name);
        const Matrix stored = policy.quantization == Quantization::None
                                  ? matrix(name + ".weight", features, inputs, 0.1)
                                  : quantized(name + ".weight", features, inputs, policy.quantization);
        Matrix inOrder = stored;
        if (policy.reordersInputs) {
            const Matrix order = tabulate(1, inputs, [](Size, Size column) { return (column * 37 + 5) % inputs; });
            weights().add(name + ".input_order", DType::I32, {inputs}, order.values);
            for (Size i = 0; i < features * inputs; ++i)
                inOrder(i / inputs, static_cast<Size>(order.values[i % inputs])) = stored.values[i];
        }
        if (policy.lora) {
            weight(name + ".lora_A.weight", {policy.lora->rank, inputs}, 0.1);
            weight(name + ".lora_B.weight", {features, policy.lora->rank});
        }
        return [=, bias = vector(name + ".bias", features)](const Point& at, const Matrix& x) {
            const Matrix y = product(x, inOrder) + bias;
            return policy.lora ? y + product(product(x, at[name + ".lora_A.weight"]), at[name + ".lora_B.weight"]) : y;
        };
    }
};

}  // namespace

TEMPLATE_TEST_CASE("Any codes and scales agree with float64 on every path", "[operations][quantization][formats]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const Quantization format = anyFormatWithGroups();
    const DType type = GENERATE(DType::BF16, DType::F16);
    // One row and few rows, each copied in bulk and not; tiles; expanded.
    std::vector<Sizes> all{{1, 4608, 35, true},  {1, 264, 35, true},  {3, 1160, 35, true}, {8, 2048, 35, true},
                           {19, 1160, 35, true}, {64, 131, 35, true}, {260, 300, 35}};
    // Hopper's swapped kernel, and its FP8 products.
    if (TestType::id.type == DeviceType::Cuda)
        all.insert(all.end(), {{13, 1160, 72}, {93, 776, 72}, {253, 776, 40}, {70, 2056, 40}, {260, 2176, 40}});
    for (const Sizes& sizes : all) checkCodes(*context, format, type, sizes);
}

TEST_CASE("Any codes and scales agree with float64 on older processors", "[operations][quantization][formats]") {
    const HiddenTargets hidden{GENERATE(fromAvx512, fromAvx2)};
    CpuExecutionContext context;
    const Quantization format = anyFormatWithGroups();
    for (const Size rows : {1, 19}) checkCodes(context, format, DType::BF16, {rows, 300, 35, true});
}

TEST_CASE("Small products in the stored formats", "[.small][formats]") {
    const auto context = contextForSmallCases();
    const Quantization format = GENERATE(Quantization::Fp8Block, Quantization::Mxfp4, Quantization::Nvfp4);
    for (const Sizes& sizes : {Sizes{1, 1024, 35}, {3, 264, 35}, {19, 264, 35}, {13, 264, 40}})
        checkCodes(*context, format, DType::BF16, sizes);
    if (format == Quantization::Fp8Block) checkCodes(*context, format, DType::BF16, {70, 2048, 40});
}

TEST_CASE("Small prompts in the stored formats", "[.small][cublaslt][formats]") {
    checkCodes(*contextOn(Cuda::id), Quantization::Nvfp4, DType::BF16, {260, 300, 35});
}

TEMPLATE_TEST_CASE("Joined projections may differ in format and in the order of their inputs",
                   "[operations][quantization][formats]", Cpu, Cuda) {
    using Names = std::vector<std::string>;
    const Names names = GENERATE(Names{"reordered.gate", "reordered.up"}, Names{"reordered.adapted", "reordered.up"},
                                 Names{"plain", "fp4.adapted"}, Names{"reordered.gate", "up"});
    // One row is reordered through views. It would give an adapter's gradient too few terms for a mean error.
    const bool isAdapted = policyOf(names[0]).lora || policyOf(names[1]).lora;
    const Size rows = GENERATE_COPY(isAdapted ? 9 : 1, 5);
    CAPTURE(names, rows);
    const auto context = contextOn(TestType::id);
    StoredLayers trial{*context, DType::F16};
    const auto gate = trial.store(names[0]);
    const auto up = trial.store(names[1]);
    const Matrix gain = trial.vector("norm.weight", StoredLayers::inputs, 1);
    const Value x = trial.variable("x", {rows, StoredLayers::inputs});
    const auto normed = [=](const Point& at) { return normalized(at["x"], NormKind::Rms, 1e-5) * gain; };
    LinearOptions options{.features = StoredLayers::features, .norm = Norm{"norm"}};

    SECTION("gated") {
        options.activation = Activation::Silu;
        const auto forward = [=](const Point& at) {
            return activated(gate(at, normed(at)), Activation::Silu) * up(at, normed(at));
        };
        trial.differentiate(gatedLinear(x, names[0], names[1], options), forward, Rounded::Repeatedly);
        trial.loosen(2);  // A gate multiplies two rounded sums, so its gradients have the errors of both.
    }
    SECTION("side by side") {
        constexpr Size width = StoredLayers::features;
        options.residual = trial.variable("residual", {rows, 2 * width});
        const auto forward = [=](const Point& at) {
            const Matrix left = gate(at, normed(at));
            const Matrix right = up(at, normed(at));
            const auto joined = [&](Size r, Size c) { return c < width ? left(r, c) : right(r, c - width); };
            return tabulate(rows, 2 * width, joined) + at["residual"];
        };
        trial.differentiate(joinedLinear(x, "joined", {{names[0], width}, {names[1], width}}, options), forward,
                            Rounded::Repeatedly);
    }
    trial.run();
}

TEST_CASE("What a layer cannot honour is refused by name", "[operations][quantization][formats]") {
    Graph graph{DeviceSpec::named("h100"), policyOf};
    const Value x = graph.input("x", DType::BF16, {2, 128});
    CHECK_REFUSED(linear(x, "fc", {.features = 8, .quantization = Quantization::Stored}), std::invalid_argument,
                  "'fc.weight': \"stored\"");
    CHECK_REFUSED(linear(x, "fc", {.features = 8, .softCap = 0.0F}), std::invalid_argument, "a soft cap above zero");
    CHECK_REFUSED(linearCrossEntropy(x, "reordered", {.features = 8}, graph.input("targets", DType::I32, {2})),
                  std::invalid_argument, "cannot have its inputs reordered");
}
