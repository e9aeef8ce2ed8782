#include <algorithm>
#include <cstdint>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Decoding.h"
#include "Photographs.h"
#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;
using namespace keel::test::decoding;

namespace {

HostBatch decodeOn(DeviceId device, const std::string& type, const std::vector<HostBatch>& inputs,
                   OperatorArguments arguments = {}) {
    if (device.type == DeviceType::Cuda) arguments["device"] = "mixed";
    return runOperator(device, type, inputs, std::move(arguments)).front();
}

/// An anchor and a shape for each image. Many touch an edge, or are a few pixels wide.
std::pair<HostBatch, HostBatch> drawRegions(const TensorListShape& images, std::mt19937& random) {
    std::vector<double> anchors;
    std::vector<double> shapes;
    for (const TensorShape& image : images) {
        for (const std::int64_t whole : {image[1], image[0]}) {
            const std::int64_t extent = 1 + random() % (random() % 3 == 0 ? std::min<std::int64_t>(whole, 5) : whole);
            const std::int64_t slack = whole - extent;
            anchors.push_back(static_cast<double>(random() % 3 == 0 ? random() % 2 * slack : random() % (slack + 1)));
            shapes.push_back(static_cast<double>(extent));
        }
    }
    const auto pairs = TensorListShape::uniform(images.size(), {2});
    return {HostBatch::of(DType::I32, pairs, anchors), HostBatch::of(DType::I32, pairs, shapes)};
}

void checkRegions(DeviceId device, const std::vector<std::string>& contents, const OperatorArguments& arguments,
                  int rounds) {
    const HostBatch files = HostBatch::ofFiles(contents);
    const HostBatch whole = decodeOn(Cpu::id, "decoders__Image", {files}, arguments);
    std::mt19937 random{7};
    for (int round = 0; round < rounds; ++round) {
        const auto [anchors, shapes] = drawRegions(whole.shape, random);
        const HostBatch expected = runOperator(Cpu::id, "Slice", {whole, anchors, shapes}).front();
        const HostBatch found = decodeOn(device, "decoders__ImageSlice", {files, anchors, shapes}, arguments);
        REQUIRE(found.shape == expected.shape);
        const TensorListView left = found.view();
        const TensorListView right = expected.view();
        for (std::size_t i = 0; i < left.size(); ++i) {
            if (largestDifference(left[i].data, right[i].data, left[i].bytes()) == 0) continue;
            FAIL_CHECK("round " << round << ", file " << i << ": " << toString(left[i].shape) << " from column "
                                << anchors.values(i)[0] << " and row " << anchors.values(i)[1]);
        }
    }
}

}  // namespace

TEMPLATE_TEST_CASE("A decoded region has the pixels of the whole image", "[pipeline][decoder][small]", Cpu, Cuda) {
    std::vector<std::string> files;
    for (const std::string& name : imageNames()) files.push_back(fixture(name));
    for (const auto& [across, down] : {std::pair{2, 2}, {1, 1}, {2, 1}, {1, 2}, {4, 1}}) {
        for (const auto& [width, height] : {std::pair{3, 40}, {5, 3}, {64, 48}, {601, 35}}) {
            files.push_back(bench::makePhotograph(width, {width, height, across, down}));
        }
    }
    for (int code = 1; code <= 8; ++code) {
        files.push_back(readFile(sourcePath("Tests/Data/Vision/exif" + std::to_string(code) + ".jpg")));
    }
    files.push_back(readFile(sourcePath("Tests/Data/Vision/Formats/exif6.webp")));

    checkRegions(TestType::id, files, {}, 20);
    checkRegions(TestType::id, files, {{"adjust_orientation", true}}, 4);
    for (const int space : {Bgr, Gray, YCbCr, AnyData}) checkRegions(TestType::id, files, {{"output_type", space}}, 2);
    checkRegions(TestType::id, files, {{"output_type", int{Gray}}, {"as_pillow", true}}, 2);
}

TEMPLATE_TEST_CASE("Regions are found among any codes and restarts", "[pipeline][decoder]", Cpu, Cuda) {
    checkRegions(TestType::id, recodedJpegs(), {}, 4);
}

TEMPLATE_TEST_CASE("Damage outside a region fails the sample too", "[pipeline][decoder]", Cpu, Cuda) {
    contextOn(TestType::id);
    const std::string file = bench::makePhotograph(0);
    const auto topOf = [](const std::string& contents) {
        return decodeOn(TestType::id, "decoders__ImageCrop", {HostBatch::ofFiles({contents})},
                        {{"crop", {8, 8}}, {"crop_pos_y", 0}});
    };
    CHECK(topOf(file).shape[0] == TensorShape{8, 8, 3});
    CHECK_REFUSED(topOf(file.substr(0, file.size() - 1000)), BatchError, "cannot decode the JPEG");
}

TEMPLATE_TEST_CASE("The random crop's decoder draws what RandomResizedCrop does", "[pipeline][decoder]", Cpu, Cuda) {
    const HostBatch files = HostBatch::ofFiles(std::vector(30, bench::makePhotograph(0, {70, 50})));
    const OperatorArguments drawing{{"seed", 3}, {"random_area", {0.2, 0.7}}, {"num_attempts", 2}};
    const OperatorArguments resizing{{"size", {128, 128}}, {"interp_type", 0}};
    OperatorArguments both = drawing;
    both.insert(resizing.begin(), resizing.end());

    const HostBatch crops = decodeOn(TestType::id, "decoders__ImageRandomCrop", {files}, drawing);
    const HostBatch whole = decodeOn(Cpu::id, "decoders__Image", {files});
    CHECK_FALSE(crops.shape.isUniform());
    CHECK((runOperator(Cpu::id, "Resize", {crops}, resizing) ==
           runOperator(Cpu::id, "RandomResizedCrop", {whole}, both)));
}

TEST_CASE("The cropping decoders and PeekImageShape name what they refuse", "[pipeline][decoder]") {
    const auto run = [](const std::string& type, const OperatorArguments& arguments, const char* name = "420.jpg") {
        return decodeOn(Cpu::id, type, {HostBatch::ofFiles({fixture(name)})}, arguments);
    };
    CHECK_REFUSED(run("decoders__ImageCrop", {{"crop", {20, 4}}}), BatchError, "19 rows and 21 columns, found rows -1");
    CHECK_REFUSED(run("decoders__ImageSlice", {{"shape", {0, 4}}}), BatchError, "columns 0 to 0");
    CHECK_REFUSED(run("decoders__ImageCrop", {{"out_of_bounds_policy", "pad"}}), std::invalid_argument,
                  "'out_of_bounds_policy' is not supported");
    CHECK_REFUSED(run("experimental__decoders__Image", {{"dtype", DType::F64}}), std::invalid_argument,
                  "'dtype' is fp64");
    CHECK_REFUSED(run("experimental__decoders__Image", {{"dtype", DType::U16}}, "rgb16.png"), BatchError,
                  "only 8 bits");
    CHECK_REFUSED(run("PeekImageShape", {{"dtype", DType::U8}}), std::invalid_argument, "'dtype' is uint8");
    CHECK_REFUSED(run("PeekImageShape", {}, "rgb.bin"), BatchError, "expected a JPEG");
}
