// What DALI's recorded cases cannot show: edges, refusals, and results that are only close to DALI's.

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

HostBatch counting(DType type, const TensorListShape& shape, const std::string& layout = "HWC") {
    std::vector<double> values(shape.elements());
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i % 251);
    return HostBatch::of(type, shape, values, layout);
}

const std::vector<float> identity{1, 0, 0, 0, 1, 0};

}  // namespace

TEMPLATE_TEST_CASE("A quarter turn moves every pixel of a large image", "[pipeline][geometry]", Cpu, Cuda) {
    contextOn(TestType::id);
    const HostBatch images = counting(DType::U8, {{700, 531, 3}, {0, 0, 3}, {1, 1, 3}, {3, 1030, 3}});
    const HostBatch mirrored = runOperator(Cpu::id, "Flip", {images})[0];
    const HostBatch expected =
        runOperator(Cpu::id, "Transpose", {mirrored}, {{"perm", {1, 0, 2}}, {"transpose_layout", false}})[0];
    for (const int filter : {0, 1}) {
        CHECK((runOperator(TestType::id, "Rotate", {images}, {{"angle", 90}, {"interp_type", filter}})[0] == expected));
    }
}

TEMPLATE_TEST_CASE("A volume's matrix is inverted", "[pipeline][geometry][small]", Cpu, Cuda) {
    contextOn(TestType::id);
    const HostBatch volume = counting(DType::F32, {{5, 6, 7, 2}}, "DHWC");
    const std::vector<float> forward{0, 2, 0, 1, 1, 0, 1, -2, 0, 0, 4, 3};
    const std::vector<float> backward{0, 1, -0.25, 2.75, 0.5, 0, 0, -0.5, 0, 0, 0.25, -0.75};
    CHECK((runOperator(TestType::id, "WarpAffine", {volume}, {{"matrix", forward}, {"inverse_map", false}}) ==
           runOperator(TestType::id, "WarpAffine", {volume}, {{"matrix", backward}})));
}

TEMPLATE_TEST_CASE("A warp whose sources overflow gives the fill", "[pipeline][geometry][small]", Cpu, Cuda) {
    constexpr float huge = std::numeric_limits<float>::max();
    const HostBatch image = counting(DType::U8, {{9, 300, 3}});
    for (const int filter : {0, 1}) {
        const OperatorArguments arguments{
            {"matrix", {huge, -huge, huge, -huge, huge, -huge}}, {"fill_value", 7}, {"interp_type", filter}};
        const std::vector<double> values = runOperator(TestType::id, "WarpAffine", {image}, arguments)[0].values();
        CHECK(std::ranges::count(values, 7) == image.shape.elements());
    }
}

TEMPLATE_TEST_CASE("ResizeCropMirror mirrors the same axes in any layout", "[pipeline][geometry]", Cpu, Cuda) {
    contextOn(TestType::id);
    const HostBatch frames = counting(DType::U8, {{2, 3, 4, 5}}, GENERATE("FHWC", "FCHW"));
    const OperatorArguments keeping{{"resize_x", 0}, {"mirror", 1}};
    CHECK((runOperator(TestType::id, "ResizeCropMirror", {frames}, keeping) == runOperator(Cpu::id, "Flip", {frames})));
}

TEST_CASE("Colours convert in samples that lie apart", "[pipeline][geometry]") {
    HostBatch pixels = HostBatch::of(DType::U8, {{1, 3, 3}}, {1, 2, 3, 4, 5, 6, 7, 8, 9});
    PipelineGraph graph;
    graph.output(graph.add("ColorSpaceConversion", {graph.input("images")}, {{"image_type", 0}, {"output_type", 1}}));
    Pipeline pipeline{graph, {.batchSize = 2}};
    const std::vector<void*> places{&pixels.bytes[6], pixels.bytes.data()};
    pipeline.feed("images", {places, DType::U8, TensorListShape::uniform(2, {1, 1, 3})}, {.borrow = true});
    pipeline.run();
    CHECK(fetch(pipeline)[0].values() == std::vector<double>{9, 8, 7, 3, 2, 1});
}

TEST_CASE("The geometric operators name what they refuse", "[pipeline][geometry]") {
    const HostBatch image = counting(DType::U8, {{4, 6, 3}});
    const auto refused = [&](const std::string& type, const OperatorArguments& arguments, const std::string& words) {
        CHECK_REFUSED(runOperator(Cpu::id, type, {image}, arguments), std::invalid_argument, words);
    };
    const auto fails = [&](const std::string& type, const OperatorArguments& arguments, const std::string& words) {
        CHECK_REFUSED(runOperator(Cpu::id, type, {image}, arguments), BatchError, words);
    };
    refused("Slice", {}, "expected bounds");
    refused("Slice", {{"end", 1}, {"rel_shape", 1}}, "'rel_shape' cannot be given with 'end'");
    refused("Slice", {{"end", 1}, {"axes", 0}, {"axis_names", "H"}}, "'axis_names' cannot be given with 'axes'");
    fails("Slice", {{"start", {1, 2, 3}}}, "'start' needs a value for each of 2 axes, found 3");
    fails("Slice", {{"start", 3}, {"end", 2}}, "found 3 to 2 on axis 1");
    fails("Slice", {{"rel_end", NAN}}, "starts before it ends");
    fails("Slice", {{"shape", 5}}, "from 0 to 5 on axis 0 does not fit the shape [4, 6, 3]");
    fails("Slice", {{"shape", 5}, {"out_of_bounds_policy", "pad"}, {"fill_values", {1, 2}}}, "each of 3 channels");

    refused("WarpAffine", {}, "'matrix' is missing");
    refused("WarpAffine", {{"matrix", identity}, {"interp_type", 2}}, "'interp_type' is 2");
    refused("WarpAffine", {{"matrix", identity}, {"dtype", DType::F16}}, "'dtype' is fp16");
    fails("WarpAffine", {{"matrix", identity}, {"dtype", DType::I16}}, "expected fp32 or the input's type");
    fails("WarpAffine", {{"matrix", {1, 0, 0, 1}}}, "'matrix' needs 6 values");
    fails("WarpAffine", {{"matrix", {1.F, 0.F, 0.F, 0.F, 1.F, INFINITY}}}, "'matrix' has inf");
    fails("WarpAffine", {{"matrix", {1, 1, 0, 1, 1, 0}}, {"inverse_map", false}}, "has no inverse");
    fails("WarpAffine", {{"matrix", identity}, {"size", {1, 2'000'000}}}, "'size' has 2e+06");
    fails("WarpAffine", {{"matrix", identity}, {"size", {50'000, 50'000}}}, "frames of at most 2147483647 elements");
    refused("Rotate", {}, "'angle' is missing");
    fails("Rotate", {{"angle", NAN}}, "'angle' is nan");

    refused("Paste", {{"ratio", 2}}, "'fill_value' is missing");
    refused("Paste", {{"ratio", 0.5}, {"fill_value", 0}}, "'ratio' is 0.5");
    refused("Paste", {{"ratio", 2}, {"fill_value", 0}, {"paste_x", -1}}, "'paste_x' is -1");
    fails("Paste", {{"ratio", 1e9}, {"fill_value", 0}}, "expected a side of at most");
    refused("ColorSpaceConversion", {{"image_type", 0}, {"output_type", 4}}, "'output_type' must be");
    fails("ColorSpaceConversion", {{"image_type", 2}, {"output_type", 0}}, "needs a last extent of 1");
    fails("ResizeCropMirror", {{"size", 4}, {"crop", {1e12, 1.}}}, "too large to resample");

    const auto rotate = [](const HostBatch& input) { runOperator(Cpu::id, "Rotate", {input}, {{"angle", 1}}); };
    CHECK_REFUSED(rotate(counting(DType::U8, {{3, 4, 6}}, "CHW")), BatchError, "found 'CHW'");
    CHECK_REFUSED(rotate(counting(DType::U16, {{4, 6, 3}})), BatchError, "found uint16");
    CHECK_REFUSED(rotate(counting(DType::U8, {{2, 4, 6, 3}}, "DHWC")), BatchError, "'axis' needs 3 values");
}
