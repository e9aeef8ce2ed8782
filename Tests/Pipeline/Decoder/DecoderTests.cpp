#include <algorithm>
#include <cstdint>
#include <map>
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

HostBatch decodeOn(DeviceId device, const std::vector<std::string>& files, OperatorArguments arguments = {}) {
    if (device.type == DeviceType::Cuda) arguments["device"] = "mixed";
    return runOperator(device, "decoders__Image", {HostBatch::ofFiles(files)}, std::move(arguments)).front();
}

Pipeline mixedPipeline(const PipelineOptions& options) {
    contextOn(Cuda::id);
    PipelineGraph graph;
    graph.output(graph.add("decoders__Image", {graph.input("files")}, {{"device", "mixed"}}));
    return {graph, options};
}

std::vector<std::string> raggedPhotographs(int count) {
    const std::vector<std::pair<int, int>> samplings{{2, 2}, {1, 1}, {2, 1}, {1, 2}, {4, 1}};
    std::mt19937 random{3};
    std::uniform_int_distribution side{1, 200};
    std::vector<std::string> files;
    for (int i = 0; i < count; ++i) {
        const auto [across, down] = samplings[i % samplings.size()];
        files.push_back(bench::makePhotograph(i, {side(random), side(random), across, down}));
    }
    return files;
}

}  // namespace

TEMPLATE_TEST_CASE("Images of every kind decode as DALI's do", "[pipeline][decoder][small]", Cpu, Cuda) {
    const std::map<std::string, OperatorArguments> variants{
        {"rgb", {{"affine", false}, {"jpeg_fancy_upsampling", true}, {"host_memory_padding", 0}}},
        {"bgr", {{"output_type", int{Bgr}}}},
        {"gray", {{"output_type", int{Gray}}}},
        {"ycbcr", {{"output_type", int{YCbCr}}, {"use_fast_idct", true}}},
        {"any", {{"output_type", int{AnyData}}}},
        {"fast", {{"use_fast_idct", true}}}};
    const std::vector<std::string> names = imageNames();
    std::vector<std::string> files(names.size());
    std::ranges::transform(names, files.begin(), fixture);
    const bool onGpu = TestType::id.type == DeviceType::Cuda;

    for (const auto& [variant, arguments] : variants) {
        if (onGpu && variant == "fast") continue;  // The GPU has one transform.
        const HostBatch decoded = decodeOn(TestType::id, files, arguments);
        CHECK(decoded.layout == "HWC");
        const TensorListView images = decoded.view();
        const std::string stored = fixture(variant + ".bin");
        const char* expected = stored.data();
        for (std::size_t i = 0; i < names.size(); ++i) {
            CAPTURE(variant, names[i]);
            REQUIRE(images[i].shape == TensorShape{expected[0], expected[1], expected[2]});
            CHECK(largestDifference(images[i].data, expected + 3, images[i].bytes()) == 0);
            expected += 3 + images[i].bytes();
        }
    }
}

TEST_CASE("The decoder refuses what is not a file or a colour space", "[pipeline][decoder]") {
    CHECK_REFUSED(decodeOn(Cpu::id, {fixture("420.jpg")}, {{"output_type", 5}}), std::invalid_argument, "output_type");
    CHECK_REFUSED(runOperator(Cpu::id, "decoders__Image", {HostBatch::of(DType::F32, {{1}}, {0})}), BatchError,
                  "uint8 samples of rank 1");
}

TEST_CASE("The GPU gives libjpeg's pixels", "[pipeline][decoder]") {
    contextOn(Cuda::id);
    std::vector<std::string> files = raggedPhotographs(100);
    files.push_back(bench::makePhotograph(0));
    files.push_back(bench::makePhotograph(1, {20'000, 9}));
    files.push_back(bench::makePhotograph(2, {1500, 1001}));
    for (const std::string& file : recodedJpegs()) files.push_back(file);
    for (const char* const name : {"grey.jpg", "restarts.jpg", "rgba8.png"}) files.push_back(fixture(name));

    const OperatorArguments arguments{{"output_type", int{GENERATE(Rgb, Bgr, Gray)}}};
    const HostBatch expected = decodeOn(Cpu::id, files, arguments);
    const HostBatch found = decodeOn(Cuda::id, files, arguments);
    REQUIRE(found.shape == expected.shape);
    CHECK(largestDifference(found.bytes.data(), expected.bytes.data(), found.bytes.size()) == 0);
}

TEST_CASE("The mixed decoder's memory settles, and its results repeat", "[pipeline][decoder]") {
    constexpr int batchSize = 70;
    Pipeline pipeline = mixedPipeline({.batchSize = batchSize, .threads = 4});
    std::vector<std::string> files = raggedPhotographs(batchSize);
    const auto decodeFirst = [&](const std::vector<std::string>& from, int count) {
        pipeline.feed("files", HostBatch::ofFiles({from.begin(), from.begin() + count}).view());
        pipeline.run();
        return fetch(pipeline).front();
    };
    auto bytesAfterBatches = [&, shuffled = files, random = std::mt19937{4}](int batches) mutable {
        for (; batches > 0; --batches) {
            std::ranges::shuffle(shuffled, random);
            decodeFirst(shuffled, std::uniform_int_distribution{1, batchSize}(random));
        }
        const PipelineMemory memory = pipeline.memory();
        return memory.deviceBytes + memory.hostBytes;
    };

    const HostBatch first = decodeFirst(files, batchSize);
    const std::size_t settled = bytesAfterBatches(100);
    CHECK(bytesAfterBatches(200) <= settled + settled / 10);
    CHECK((decodeFirst(files, batchSize) == first));
}

TEST_CASE("The mixed decoder's memory counts against the cap", "[pipeline][decoder]") {
    const HostBatch files = HostBatch::ofFiles(std::vector(8, bench::makePhotograph(0)));
    const auto decodeUnder = [&](std::size_t cap) {
        Pipeline pipeline = mixedPipeline({.batchSize = 8, .threads = 1, .deviceBytesCap = cap});
        pipeline.feed("files", files.view());
        pipeline.run();
        pipeline.next();
        return pipeline.memory();
    };
    const PipelineMemory memory = decodeUnder(SIZE_MAX);
    for (const std::size_t tenths : {3, 7}) {
        CHECK_REFUSED(decodeUnder(memory.deviceBytes * tenths / 10), OutOfMemory, "needs to be at least");
    }
}

TEST_CASE("A mixed decoder can go with work in flight", "[pipeline][decoder]") {
    const HostBatch files = HostBatch::ofFiles(std::vector(64, bench::makePhotograph(0)));
    for (int round = 0; round < 2; ++round) {
        Pipeline pipeline = mixedPipeline({.batchSize = 64, .async = false});
        pipeline.feed("files", files.view());
        CHECK_NOTHROW(pipeline.run());
    }
    CHECK(decodeOn(Cuda::id, {fixture("420.jpg")}).shape[0] == TensorShape{19, 21, 3});
}
