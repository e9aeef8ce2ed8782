#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "Decoding.h"
#include "Photographs.h"
#include "Pipeline/Codecs/Image.h"
#include "Pipeline/Operators/Decoder/JpegScans.h"
#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;
using namespace keel::test::decoding;
using namespace std::string_literals;

namespace {

std::string bigEndian(std::uint32_t value) {
    return {static_cast<char>(value >> 24), static_cast<char>(value >> 16), static_cast<char>(value >> 8),
            static_cast<char>(value)};
}

image::Bytes bytesOf(const std::string& file) {
    return {reinterpret_cast<const std::uint8_t*>(file.data()), file.size()};
}

std::string jpegClaiming(std::uint32_t side) {
    std::string file = fixture("420.jpg");
    return file.replace(file.find("\xFF\xC0") + 5, 4, bigEndian(side << 16 | side));
}

std::string pngClaiming(std::uint32_t width, std::uint32_t height) {
    std::string file = fixture("rgb8.png").replace(16, 8, bigEndian(width) + bigEndian(height));
    return file.replace(29, 4, bigEndian(crc32(0, bytesOf(file).data() + 12, 17)));
}

std::string firstHalf(const std::string& file) {
    return file.substr(0, file.size() / 2);
}

#if KEEL_HAS_CUDA
std::vector<bool> areSound(IExecutionContext& gpu, const std::vector<std::string>& files) {
    const HostBatch batch = HostBatch::ofFiles(files);
    const std::array inputs{batch.view()};
    const auto cpu = contextOn(Cpu::id);
    DynamicScratchpad scratchpad{gpu};
    Workspace workspace{.inputs = inputs, .kernel = gpu.getKernelContext(scratchpad), .batchSize = files.size()};
    workspace.kernel.cpu = cpu->getKernelContext(scratchpad).cpu;
    std::vector<bool> verdicts;
    for (const auto& scan : pipeline::locateJpegScans(workspace)) verdicts.push_back(scan.has_value());
    return verdicts;
}
#endif

}  // namespace

TEMPLATE_TEST_CASE("A bad image is named, and the next batch runs", "[pipeline][decoder]", Cpu, Cuda) {
    contextOn(TestType::id);
    PipelineGraph graph;
    const char* const backend = TestType::id.type == DeviceType::Cuda ? "mixed" : "cpu";
    graph.output(graph.add("decoders__Image", {graph.input("files")}, {{"device", backend}}));
    Pipeline pipeline{graph, {.batchSize = 3, .threads = 2, .deviceBytesCap = 1 << 30, .hostBytesCap = 1 << 28}};
    const std::string good = bench::makePhotograph(1, {160, 120});
    const auto decodeBetweenGood = [&](const std::string& file) {
        pipeline.feed("files", HostBatch::ofFiles({good, file, good}).view(), {.origin = "the source"});
        pipeline.run();
        return fetch(pipeline).front();
    };
    const HostBatch expected = decodeBetweenGood(good);

    const std::string png = fixture("rgb8.png");
    std::string restarts = fixture("restarts.jpg");
    const std::vector<std::pair<std::string, std::string>> cases{
        {"", "an empty file"},
        {"GIF89a", "the GIF: the file ends early"},
        {"\0\5\x16\7\0\2\0\0Mac OS X"s, "the attributes that macOS saves beside a file"},
        {"RIFF\0\0\0\0WEBPVP8 "s, "cannot decode the WebP"},
        {"\0\0\0\30ftypheic"s, "a HEIF image"},
        {"II*\0"s, "cannot decode the TIFF"},
        {"\n<!DOCTYPE html>", "HTML"},
        {"\1\2", "01 02"},
        {good.substr(0, 100), "Premature end"},
        {firstHalf(good), "Premature end"},
        {good.substr(0, good.size() - 2), "Premature end"},
        {firstHalf(good) + "\xFF\xD9", "premature end of data"},
        {std::string{good}.erase(2000, 1000), "Corrupt JPEG data"},
        {std::string{good}.replace(2000, 1000, 1000, '\0'), "Corrupt JPEG data"},
        {restarts.replace(restarts.find("\xFF\xD1"), 2, "\xFF\xD5"), "instead of RST1"},
        {firstHalf(fixture("progressive.jpg")), "Premature end"},
        {firstHalf(fixture("arithmetic.jpg")), "Premature end"},
        {fixture("12bit.jpeg"), "8 bits a sample, and found 12"},
        {jpegClaiming(65'000), "the limit is 268435456 pixels"},
        {jpegClaiming(16'000), "cannot hold"},
        {jpegClaiming(0), "Empty JPEG image"},
        {firstHalf(png), "ends early"},
        {png.substr(0, png.size() - 20), "ends early"},
        {std::string{png}.replace(100, 4, "spot"), "cannot decode the PNG"},
        {pngClaiming(11, 20), "Not enough image data"},
        {pngClaiming(100'000, 100'000), "the limit is 268435456 pixels"},
        {pngClaiming(16'000, 16'000), "cannot hold"}};
    for (const auto& [file, words] : cases) {
        CAPTURE(words, file.size());
        CHECK_REFUSED(decodeBetweenGood(file), BatchError, "sample 1 from 'the source'");
        CHECK_REFUSED(decodeBetweenGood(file), BatchError, words);
        CHECK((decodeBetweenGood(good) == expected));
    }
}

TEMPLATE_TEST_CASE("Spare bytes before a JPEG's marker lose no pixel", "[pipeline][decoder]", Cpu, Cuda) {
    contextOn(TestType::id);
    std::vector<std::string> files;
    std::vector<std::string> padded;
    for (const char* const name : {"420.jpg", "optimized.jpg", "restarts.jpg", "progressive.jpg", "cmyk.jpg"}) {
        const std::string file = fixture(name);
        for (const std::string marker : {"\xFF\xDB", "\xFF\xDA", "\xFF\xD1", "\xFF\xD9"}) {
            if (file.rfind(marker) == std::string::npos) continue;
            for (const std::string& spare : {"\0"s, "abc"s, std::string(16, '\0'), std::string(5000, '\0'),
                                             std::string(100, '\xFF'), "What a camera's buffer held before"s}) {
                files.push_back(file);
                padded.push_back(std::string{file}.insert(file.rfind(marker), spare));
            }
        }
    }
    const bool onGpu = TestType::id.type == DeviceType::Cuda;
    const HostBatch found = runOperator(TestType::id, "decoders__Image", {HostBatch::ofFiles(padded)},
                                        {{"device", onGpu ? "mixed" : "cpu"}})
                                .front();
    const HostBatch expected = runOperator(Cpu::id, "decoders__Image", {HostBatch::ofFiles(files)}).front();
    REQUIRE(found.shape == expected.shape);
    CHECK(largestDifference(found.bytes.data(), expected.bytes.data(), found.bytes.size()) == 0);
}

TEST_CASE("A JPEG's own codes are not taken for spare bytes", "[pipeline][decoder]") {
    // A header that claims too few rows leaves codes over, as damage does.
    for (const char* const name : {"420.jpg", "grey.jpg", "cmyk.jpg"}) {
        std::string file = fixture(name);
        file[file.find("\xFF\xC0") + 6] = 8;
        CHECK_REFUSED(runOperator(Cpu::id, "decoders__Image", {HostBatch::ofFiles({file})}), BatchError, "more blocks");
    }
    std::string file = fixture("progressive.jpg");
    file[file.find("\xFF\xC2") + 6] = 8;
    CHECK_REFUSED(runOperator(Cpu::id, "decoders__Image", {HostBatch::ofFiles({file})}), BatchError, "more blocks");
}

TEST_CASE("A progressive JPEG's coefficients count against the cap", "[pipeline][decoder]") {
    PipelineGraph graph;
    graph.output(graph.add("decoders__Image", {graph.input("files")}));
    Pipeline pipeline{graph, {.threads = 1, .hostBytesCap = 1'300'000}};
    const std::string small = fixture("progressive.jpg");
    // Its pixels fit beside the thread's 1 MiB, and its coefficients do not.
    const std::string large = std::string{small}.replace(small.find("\xFF\xC2") + 5, 4, bigEndian(256 << 16 | 256));
    for (const std::string& file : {large, small}) pipeline.feed("files", HostBatch::ofFiles({file}).view());
    pipeline.prefetch();
    CHECK_REFUSED(pipeline.next(), OutOfMemory, "(decoders__Image): out of host memory");
    CHECK(fetch(pipeline) == runOperator(Cpu::id, "decoders__Image", {HostBatch::ofFiles({small})}));
}

#if KEEL_HAS_CUDA
TEST_CASE("Only sound baseline JPEGs are decoded on the GPU", "[pipeline][decoder][small]") {
    const auto gpu = contextOn(Cuda::id);
    for (const char* const name : {"444", "422", "420", "440", "411", "grey", "optimized", "restarts", "trailing"}) {
        CHECK(areSound(*gpu, {fixture(name + ".jpg"s)}).front());
    }
    CHECK(std::ranges::count(areSound(*gpu, recodedJpegs()), false) == 0);
    for (const char* const name : {"rgb.jpg", "progressive.jpg", "arithmetic.jpg", "cmyk.jpg", "rgb8.png"}) {
        CHECK_FALSE(areSound(*gpu, {fixture(name)}).front());
    }

    std::mt19937 random{1};
    for (const std::string& sound : {bench::makePhotograph(2, {160, 120}), fixture("restarts.jpg")}) {
        REQUIRE(areSound(*gpu, {sound}).front());
        std::vector files(1000, sound);
        const std::size_t codes = sound.find("\xFF\xDA") + 14;
        for (std::string& file : files) {
            file[codes + random() % (file.size() - codes)] ^= static_cast<char>(1 << random() % 8);
        }
        const std::vector<bool> verdicts = areSound(*gpu, files);
        // A changed value, as opposed to a changed code, leaves a sound file.
        CHECK(std::ranges::count(verdicts, true) > 100);
        CHECK(std::ranges::count(verdicts, false) > 10);
        std::vector<std::uint8_t> pixels(160 * 120 * 3);
        for (std::size_t i = 0; i < files.size(); ++i) {
            if (verdicts[i]) REQUIRE_NOTHROW(image::decode(bytesOf(files[i]), {}, pixels.data()));
        }
    }
}
#endif
