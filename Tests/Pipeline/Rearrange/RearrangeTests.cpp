#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "Compute/Tensor.h"
#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

/// Whole numbers that every type holds, bool aside.
HostBatch smallNumbers(DType type, const TensorListShape& shape, const std::string& layout = {}, int below = 128) {
    std::minstd_rand random{7};
    std::vector<double> values(shape.elements());
    for (double& value : values) value = static_cast<double>(random() % below);
    return HostBatch::of(type, shape, values, layout);
}

HostBatch scalars(const std::vector<double>& values) {
    return HostBatch::of(DType::F32, TensorListShape::uniform(values.size(), {}), values);
}

template <class Device>
HostBatch outputOf(const std::string& type, const HostBatch& input, const OperatorArguments& arguments = {},
                   const std::map<std::string, HostBatch>& perSample = {}) {
    return runOperator(Device::id, type, {input}, arguments, perSample).front();
}

/// Comparing out of Catch's sight keeps it from printing whole batches.
bool isSame(const HostBatch& found, const HostBatch& expected) {
    return found == expected;
}

}  // namespace

TEMPLATE_TEST_CASE("Images are cropped, mirrored and normalized in every output form", "[pipeline][rearrange][small]",
                   Cpu, Cuda) {
    contextOn(TestType::id);
    constexpr int height = 43;
    constexpr int width = 37;
    const HostBatch images = smallNumbers(DType::U8, {{50, 41, 3}, {43, 37, 3}, {61, 70, 3}}, "HWC", 256);
    // A quarter of the second channel's results are ties in fp16, and some of the third's in bf16.
    const std::vector<float> means{123.675F, -4096, -512};
    const std::vector<float> deviations{58.395F, 1, -2};
    const DType type = GENERATE(DType::F32, DType::F16, DType::BF16, DType::I16);
    const bool isPlanar = GENERATE(true, false);
    const int depth = GENERATE(3, 4);
    CAPTURE(toString(type), isPlanar, depth);

    std::vector<double> values(3 * depth * height * width);
    for (int sample = 0; sample < 3; ++sample) {
        const std::vector<double> image = images.values(sample);
        const std::int64_t whole = images.shape[sample][1];
        for (int i = 0; i < height * width * depth; ++i) {
            const int colour = isPlanar ? i / (height * width) : i % depth;
            const int pixel = isPlanar ? i % (height * width) : i / depth;
            const std::int64_t column = sample == 1 ? whole - width + pixel % width : whole - 1 - pixel % width;
            values[sample * height * width * depth + i] =
                colour == 3
                    ? 9
                    : (static_cast<float>(image[(pixel / width * whole + column) * 3 + colour]) - means[colour]) *
                          (1 / deviations[colour]);
        }
    }
    const TensorShape shape = isPlanar ? TensorShape{depth, height, width} : TensorShape{height, width, depth};
    const HostBatch expected =
        HostBatch::of(type, TensorListShape::uniform(3, shape), values, isPlanar ? "CHW" : "HWC");

    const OperatorArguments arguments{{"crop", {height, width}},
                                      {"crop_pos_x", 1},
                                      {"crop_pos_y", 0},
                                      {"mean", means},
                                      {"std", deviations},
                                      {"dtype", type},
                                      {"output_layout", expected.layout},
                                      {"pad_output", depth == 4},
                                      {"out_of_bounds_policy", "pad"},
                                      {"fill_values", 9}};
    // Hiding the better instruction sets lets the code for older processors run too.
    for (const std::int64_t hidden :
         {std::int64_t{HWY_AVX2 * 2 - 1}, std::int64_t{HWY_AVX3 * 2 - 1}, std::int64_t{0}}) {
        CAPTURE(hidden);
        hwy::DisableTargets(hidden);
        CHECK(isSame(outputOf<TestType>("CropMirrorNormalize", images, arguments, {{"mirror", scalars({1, 0, 1})}}),
                     expected));
    }
}

TEMPLATE_TEST_CASE("Large samples are transposed", "[pipeline][rearrange]", Cpu, Cuda) {
    contextOn(TestType::id);
    const DType type = GENERATE(DType::U8, DType::BF16, DType::F32, DType::I64);
    const HostBatch input =
        smallNumbers(type, {{2, 67, 3, 130}, {1, 5, 1, 3}, {1, type == DType::U8 ? 900 : 17, 1, 300}, {0, 20, 2, 20}});
    std::vector<TensorShape> shapes;
    std::vector<double> values;
    for (std::size_t sample = 0; sample < input.shape.size(); ++sample) {
        const TensorShape& shape = input.shape[sample];
        const std::vector<double> given = input.values(sample);
        shapes.push_back({shape[0], shape[3], shape[2], shape[1]});
        for (std::int64_t i = 0; i < shape.elements(); ++i) {
            const std::int64_t line = i / shape[1] / shape[2];
            const std::int64_t row = line / shape[3] * shape[1] + i % shape[1];
            values.push_back(given[(row * shape[2] + i / shape[1] % shape[2]) * shape[3] + line % shape[3]]);
        }
    }
    CHECK(
        isSame(outputOf<TestType>("Transpose", input, {{"perm", {0, 3, 2, 1}}}), HostBatch::of(type, shapes, values)));
}

TEMPLATE_TEST_CASE("A large sample is padded across the pieces that it is cut into", "[pipeline][rearrange]", Cpu,
                   Cuda) {
    contextOn(TestType::id);
    constexpr int length = 300'001;
    const HostBatch input = smallNumbers(DType::U8, {{1, length - 50'000}});
    std::vector<double> values = input.values();
    values.resize(2 * length, 5);
    const HostBatch padded = outputOf<TestType>("Pad", input, {{"shape", {2, length}}, {"fill_value", 5}});
    CHECK(isSame(padded, HostBatch::of(DType::U8, {{2, length}}, values)));
}

TEMPLATE_TEST_CASE("A batch may have very many samples, or only empty ones", "[pipeline][rearrange]", Cpu, Cuda) {
    contextOn(TestType::id);
    const TensorListShape many = TensorListShape::uniform(66'000, {});
    CHECK(isSame(outputOf<TestType>("Cast", smallNumbers(DType::U8, many), {{"dtype", DType::F32}}),
                 smallNumbers(DType::F32, many)));

    const HostBatch empty = smallNumbers(DType::U8, {{0, 4, 3}, {2, 0, 3}}, "HWC");
    CHECK(outputOf<TestType>("Flip", empty) == empty);
    CHECK(outputOf<TestType>("Pad", empty, {{"fill_value", 2}}).values() == std::vector<double>(48, 2));
}

TEMPLATE_TEST_CASE("CastLike takes another batch's type, and Copy changes nothing", "[pipeline][rearrange]", Cpu,
                   Cuda) {
    contextOn(TestType::id);
    const TensorListShape shape{{3, 7}, {40, 9}};
    const HostBatch input = smallNumbers(DType::BF16, shape, "HW");
    CHECK(outputOf<TestType>("Copy", input) == input);
    for (const DType type : everyDType) {
        if (type == DType::Bool) continue;
        const HostBatch other = smallNumbers(type, shape, "HW");
        CHECK(runOperator(TestType::id, "CastLike", {input, other}).front() == other);
        CHECK(runOperator(TestType::id, "CastLike", {other, input}).front() == input);
    }
}

TEMPLATE_TEST_CASE("A single mean serves all channels beside fill values that differ", "[pipeline][rearrange]", Cpu,
                   Cuda) {
    contextOn(TestType::id);
    const HostBatch pixel = HostBatch::of(DType::U8, {{1, 1, 3}}, {4, 6, 8}, "HWC");
    const OperatorArguments arguments{
        {"crop", {1, 2}}, {"mean", 2}, {"out_of_bounds_policy", "pad"}, {"fill_values", {7, 8, 9}}};
    CHECK(outputOf<TestType>("CropMirrorNormalize", pixel, arguments).values() ==
          std::vector<double>{7, 2, 8, 4, 9, 6});
}

TEMPLATE_TEST_CASE("A constant is the same in every batch, with 64-bit integers exact", "[pipeline][rearrange]", Cpu,
                   Cuda) {
    contextOn(TestType::id);
    const std::vector<std::int64_t> numbers{(std::int64_t{1} << 62) + 1, -3};
    PipelineGraph graph;
    graph.output(
        graph.add("Constant", {},
                  {{"idata", numbers}, {"dtype", DType::I64}, {"device", TestType::id == Cpu::id ? "cpu" : "gpu"}}));
    Pipeline pipeline{graph, {.batchSize = 2, .threads = 1, .device = TestType::id}};
    for (int batch = 0; batch < 3; ++batch) {
        pipeline.run();
        std::vector<std::int64_t> found(4);
        pipeline.next().copy(0, found.data());
        CHECK(found == std::vector{numbers[0], numbers[1], numbers[0], numbers[1]});
    }
}

TEST_CASE("Arguments that can suit no batch are refused at creation", "[pipeline][rearrange]") {
    const HostBatch image = smallNumbers(DType::U8, {{4, 5, 3}}, "HWC");
    const auto refuses = [&](const std::string& type, const OperatorArguments& arguments, const std::string& words) {
        const auto inputs = type == "Constant" ? std::vector<HostBatch>{} : std::vector{image};
        CHECK_REFUSED(runOperator(Cpu::id, type, inputs, arguments), std::invalid_argument, words);
    };
    refuses("Crop", {{"crop", 2}}, "'crop' needs 2 or 3 values, found 1");
    refuses("Crop", {{"crop_h", 2}}, "'crop_h' needs 'crop_w' too");
    refuses("Crop", {{"crop", {2, 2}}, {"crop_h", 2}, {"crop_w", 2}}, "cannot be given with 'crop'");
    refuses("Crop", {{"out_of_bounds_policy", "wrap"}}, "expected one of error, pad, trim_to_shape");
    refuses("Crop", {{"mirror", 1}}, "'mirror' is not supported");
    refuses("CropMirrorNormalize", {{"scale", 0}}, "'scale' cannot be zero");
    refuses("Transpose", {{"perm", {0, 2, 2}}}, "lacks 1");
    refuses("Pad", {{"axes", 0}, {"axis_names", "H"}}, "cannot be given with 'axes'");
    refuses("Pad", {{"align", 0}}, "'align' needs positive values");
    refuses("Cast", {}, "'dtype' is required");
    refuses("Constant", {}, "'fdata' or 'idata' is required");
    refuses("Constant", {{"idata", {1, 2}}, {"shape", {2, 2}}}, "needs one value or 4");
    refuses("Constant", {{"idata", 1}, {"layout", "HW"}}, "does not suit the shape [1]");
}

TEST_CASE("Arguments that do not suit a batch fail it, and say why", "[pipeline][rearrange]") {
    const HostBatch images = smallNumbers(DType::U8, {{9, 9, 3}, {4, 5, 3}}, "HWC");
    const auto fails = [&](const std::string& type, const OperatorArguments& arguments, const std::string& words,
                           const std::map<std::string, HostBatch>& perSample = {}) {
        CHECK_REFUSED(outputOf<Cpu>(type, images, arguments, perSample), BatchError, words);
    };
    fails("Crop", {{"crop", {5, 5}}}, "sample 1: a crop of 5 along H does not fit the shape [4, 5, 3]");
    fails("Crop", {{"crop", {2, 2}}}, "sample 1: the argument 'crop_pos_x' needs a value from 0 to 1",
          {{"crop_pos_x", scalars({0, NAN})}});
    fails("Crop", {{"crop", {NAN, 2.F}}}, "'crop' needs extents up to 2^56");
    fails("Crop", {{"crop", {1e12, 1e12}}, {"out_of_bounds_policy", "pad"}}, "more than 2^56 elements");
    fails("CropMirrorNormalize", {{"mean", {1, 2}}}, "one for each of 3 channels, found 2");
    fails("CropMirrorNormalize", {{"std", std::vector<float>{}}}, "one for each of 3 channels, found 0");
    fails("CropMirrorNormalize", {{"output_layout", "FCHW"}}, "no reordering of 'HWC'");
    fails("Transpose", {{"perm", {1, 0}}}, "has 2 axes, and the samples have 3");
    fails("Pad", {{"axes", 3}}, "sample 0: the argument 'axes' has 3, and the input's rank is 3");
    fails("Pad", {{"axes", {2, -1}}}, "has axis 2 twice");
    fails("Pad", {{"axis_names", "D"}}, "has D, and the input's layout is 'HWC'");
    fails("Pad", {{"shape", {1, 2}}}, "one for each of 3 axes, found 2");
    fails("Pad", {}, "sample 1: the argument 'align' needs positive values", {{"align", scalars({2, -2})}});
    CHECK_REFUSED(outputOf<Cpu>("Flip", smallNumbers(DType::U8, {{2, 2}}, "TC")), BatchError, "needs the axes H and W");
    CHECK_REFUSED(outputOf<Cpu>("Flip", smallNumbers(DType::U8, {{2}})), BatchError, "need 2 to 5 axes, found 1");
}
