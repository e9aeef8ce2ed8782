// Brightness, contrast, hue and saturation, which are all affine maps of a pixel.

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Kernels/Arithmetic/Chain.h"
#include "Pipeline/Kernels/Augment/Twist.h"
#include "Pipeline/Kernels/Batch/Jobs.h"
#include "Pipeline/Operators/Augment/Augment.h"

namespace keel::pipeline {
namespace {

class ToneOperator : public BatchOperator {
public:
    explicit ToneOperator(const OperatorSetup& setup)
        : brightness_(setup.perSample("brightness", {1})),
          contrast_(setup.perSample("contrast", {1})),
          type_(setup.type("dtype")) {
        if (!type_ && setup.spec().type == "Hsv") type_ = DType::U8;
        if (type_) requireToneType("the argument 'dtype'", *type_);
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const final {
        const TensorListView& input = workspace.inputs[0];
        refuseArgumentsByFrame(workspace);
        requireToneType("the input", input.type());
        return {{type_.value_or(input.type()), input.shape(), layoutAmong(input, {"HWC", "FHWC", "DHWC"})}};
    }

protected:
    SampleArgument brightness_;
    SampleArgument contrast_;

private:
    static void requireToneType(std::string_view what, DType type) {
        requireTypeAmong(what, type, {DType::U8, DType::I16, DType::I32, DType::F32, DType::F16, DType::BF16});
    }

    std::optional<DType> type_;
};

float valueOf(const SampleArgument& argument, const Workspace& workspace, std::size_t sample) {
    return static_cast<float>(argument.scalar(workspace, sample));
}

/// shift * white + brightness * (centre + contrast * (input - centre)).
class BrightnessContrast final : public ToneOperator {
public:
    explicit BrightnessContrast(const OperatorSetup& setup)
        : ToneOperator(setup),
          shift_(setup.perSample("brightness_shift", {0})),
          centre_(setup.perSample("contrast_center")) {}

    void run(const Workspace& workspace) override {
        const TensorListView& input = workspace.inputs[0];
        const std::size_t samples = workspace.batchSize;
        const float grey = isFloating(input.type()) ? 0.5F : std::ceil(whiteOf(input.type()) / 2);
        std::vector<float> terms(2 * samples);
        for (std::size_t i = 0; i < samples; ++i) {
            const float brightness = valueOf(brightness_, workspace, i);
            const float contrast = valueOf(contrast_, workspace, i);
            const float centre = centre_.isGiven() ? valueOf(centre_, workspace, i) : grey;
            terms[i] = brightness * contrast;
            terms[samples + i] = valueOf(shift_, workspace, i) * whiteOf(workspace.outputs[0].type()) +
                                 brightness * (centre - contrast * centre);
        }
        float* const sent = workspace.kernel.onGpu() ? workspace.scratchpad().toGpu(terms) : terms.data();
        const TensorListView gains{sent, DType::F32, TensorListShape::uniform(samples, {})};
        const TensorListView offsets{sent + samples, DType::F32, gains.shape()};
        using kernels::Function;
        launch(
            workspace.kernel,
            kernels::ChainProblem{DType::F32,
                                  {{Function::Take, &input}, {Function::Multiply, &gains}, {Function::Add, &offsets}},
                                  workspace.outputs.data()});
    }

private:
    static float whiteOf(DType type) {
        return type == DType::U8 ? UINT8_MAX : type == DType::I16 ? INT16_MAX : type == DType::I32 ? 0x1p31F : 1;
    }

    SampleArgument shift_;
    SampleArgument centre_;
};

using Matrix = std::array<std::array<double, 3>, 3>;

constexpr Matrix operator*(const Matrix& a, const Matrix& b) {
    Matrix product{};
    for (int row = 0; row < 3; ++row) {
        for (int column = 0; column < 3; ++column) {
            for (int i = 0; i < 3; ++i) product[row][column] += a[row][i] * b[i][column];
        }
    }
    return product;
}

constexpr Matrix inverseOf(const Matrix& m) {
    const auto cofactor = [&](int row, int column) {
        return m[(row + 1) % 3][(column + 1) % 3] * m[(row + 2) % 3][(column + 2) % 3] -
               m[(row + 1) % 3][(column + 2) % 3] * m[(row + 2) % 3][(column + 1) % 3];
    };
    const double determinant = m[0][0] * cofactor(0, 0) + m[0][1] * cofactor(0, 1) + m[0][2] * cofactor(0, 2);
    Matrix inverse{};
    for (int row = 0; row < 3; ++row) {
        for (int column = 0; column < 3; ++column) inverse[row][column] = cofactor(column, row) / determinant;
    }
    return inverse;
}

/// Hue turns, and saturation scales, the two chroma axes of YIQ.
class ColourTwist final : public ToneOperator {
public:
    explicit ColourTwist(const OperatorSetup& setup)
        : ToneOperator(setup),
          hue_(setup.perSample("hue", {0})),
          saturation_(setup.perSample("saturation", {1})),
          value_(setup.perSample("value", {1})) {}

    void run(const Workspace& workspace) override {
        std::vector<kernels::Twist> twists;
        twists.reserve(workspace.batchSize);
        for (std::size_t i = 0; i < workspace.batchSize; ++i) twists.push_back(twistOf(workspace, i));
        launchJobs(workspace.kernel, twists);
    }

private:
    kernels::Twist twistOf(const Workspace& workspace, std::size_t sample) const {
        static constexpr Matrix toYiq{{{.299, .587, .114}, {.596, -.274, -.321}, {.211, -.523, .311}}};
        const TensorView input = workspace.inputs[0][sample];
        const TensorView output = workspace.outputs[0][sample];
        if (input.shape.width() != kernels::Twist::colours) {
            throw SampleError(sample, formatted("it needs three channels, found {}", input.shape.width()));
        }
        const float brightness = valueOf(brightness_, workspace, sample);
        const float contrast = valueOf(contrast_, workspace, sample);
        const float grey = isFloating(input.type) ? 0.5F : 128;
        kernels::Twist twist{input.data, output.data, input.type, output.type, input.shape.rows()};
        twist.offset = (grey - grey * contrast) * brightness;

        const double angle = hue_.scalar(workspace, sample) * std::numbers::pi / 180;
        const double saturation = saturation_.scalar(workspace, sample);
        const double cosine = saturation * std::cos(angle);
        const double sine = saturation * std::sin(angle);
        const Matrix matrix = inverseOf(toYiq) * Matrix{{{1, 0, 0}, {0, cosine, sine}, {0, -sine, cosine}}} * toYiq;
        const double gain = value_.scalar(workspace, sample) * brightness * contrast;
        for (int row = 0; row < 3; ++row) {
            for (int i = 0; i < 3; ++i) twist.matrix[row][i] = static_cast<float>(gain * matrix[row][i]);
        }
        return twist;
    }

    SampleArgument hue_;
    SampleArgument saturation_;
    SampleArgument value_;
};

template <class Operator>
OperatorType toneType(const char* name, std::initializer_list<const char*> factors,
                      std::vector<Parameter> parameters = {}) {
    parameters.push_back({"dtype", Parameter::Integer});
    for (const char* const factor : factors) parameters.push_back({factor, Parameter::Real, Parameter::PerSample});
    return {name, makeOperator<Operator>, std::move(parameters)};
}

}  // namespace

std::vector<OperatorType> toneTypes() {
    const Parameter imageType{"image_type", Parameter::Integer};  // DALI takes it, and treats every image as RGB.
    return {toneType<BrightnessContrast>("Brightness", {"brightness", "brightness_shift"}),
            toneType<BrightnessContrast>("Contrast", {"contrast", "contrast_center"}),
            toneType<BrightnessContrast>("BrightnessContrast",
                                         {"brightness", "brightness_shift", "contrast", "contrast_center"}),
            toneType<ColourTwist>("Hue", {"hue"}, {imageType}),
            toneType<ColourTwist>("Saturation", {"saturation"}, {imageType}),
            toneType<ColourTwist>("Hsv", {"hue", "saturation", "value"}),
            toneType<ColourTwist>("ColorTwist", {"hue", "saturation", "brightness", "contrast"}, {imageType})};
}

}  // namespace keel::pipeline
