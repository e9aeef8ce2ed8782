#include <cstddef>
#include <cstdint>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

/// The same as in make_classified.py.
HostBatch pattern(const std::string& name, const TensorListShape& shape) {
    HostBatch batch{DType::U8, shape, "HWC", std::vector<std::byte>(shape.elements())};
    const bool isStriped = name == "stripes";
    std::byte* next = batch.bytes.data();
    for (const TensorShape& sample : shape) {
        const auto channels = static_cast<std::uint32_t>(sample[2]);
        for (std::uint32_t i = 0, count = sample.elements(); i < count; ++i) {
            *next++ = static_cast<std::byte>(isStriped ? i / channels % 3 / 2 * 255 : i * i * 2654435761U >> 24);
        }
    }
    return batch;
}

/// FNV-1a.
std::uint32_t digestOf(const HostBatch& batch) {
    std::uint32_t value = 2166136261;
    for (const std::byte byte : batch.bytes) value = (value ^ static_cast<std::uint32_t>(byte)) * 16777619;
    return value;
}

HostBatch resized(DeviceId device, const HostBatch& images, const OperatorArguments& arguments) {
    return runOperator(device, "PillowResize", {images}, arguments).front();
}

}  // namespace

TEMPLATE_TEST_CASE("PillowResize gives Pillow's bytes", "[pipeline][resize][small]", Cpu, Cuda) {
    std::istringstream lines{readFile(sourcePath("Tests/Data/Vision/resizes.txt"))};
    int cases = 0;
    for (std::string line; std::getline(lines, line); ++cases) {
        INFO(line);
        std::string name;
        std::int64_t filter = 0, height = 0, width = 0, channels = 0, newHeight = 0, newWidth = 0, digest = 0;
        std::istringstream{line} >> filter >> name >> height >> width >> channels >> newHeight >> newWidth >> digest;
        const HostBatch found = resized(TestType::id, pattern(name, {{height, width, channels}}),
                                        {{"size", {newHeight, newWidth}}, {"resample", filter}});
        CHECK(found.shape[0] == TensorShape{newHeight, newWidth, channels});
        CHECK(digestOf(found) == digest);
    }
    CHECK(cases == 97);
}

TEMPLATE_TEST_CASE("PillowResize scales each of a ragged batch by its shorter side", "[pipeline][resize]", Cpu, Cuda) {
    const TensorListShape sources{{37, 53, 3}, {404, 4, 1}, {10, 10, 4}, {29, 10, 3}, {2, 7, 3}};
    const TensorListShape results{{3, 4, 3}, {303, 3, 1}, {3, 3, 4}, {8, 3, 3}, {3, 10, 3}};
    const HostBatch found = resized(TestType::id, pattern("noise", sources), {{"resize_shorter", 3}});
    REQUIRE(found.shape == results);
    for (std::size_t i = 0; i < sources.size(); ++i) {
        const OperatorArguments arguments{{"size", {results[i][0], results[i][1]}}, {"resample", 3}};
        CHECK(found.values(i) == resized(Cpu::id, pattern("noise", {sources[i]}), arguments).values());
    }
}

TEMPLATE_TEST_CASE("PillowResize can make only the middle of its result", "[pipeline][resize]", Cpu, Cuda) {
    const HostBatch images = pattern("noise", {{37, 53, 3}, {404, 4, 3}, {12, 12, 3}, {12, 31, 3}, {9, 5, 3}});
    for (int filter = 0; filter < 6; ++filter) {
        OperatorArguments arguments{{"resize_shorter", 12}, {"resample", filter}};
        const OperatorArguments middle{
            {"crop", {7, 15}}, {"rounding", "floor"}, {"out_of_bounds_policy", "trim_to_shape"}};
        const HostBatch expected = runOperator(Cpu::id, "Crop", {resized(Cpu::id, images, arguments)}, middle).front();
        arguments["crop"] = {7, 15};
        const HostBatch found = resized(TestType::id, images, arguments);
        CHECK((found == expected));
    }
}

TEST_CASE("PillowResize names what it cannot do", "[pipeline][resize]") {
    const auto run = [](const OperatorArguments& arguments, const TensorShape& second = {4, 4, 3}) {
        return resized(Cpu::id, pattern("noise", {{2, 2, 3}, second}), arguments);
    };
    CHECK_REFUSED(run({}), std::invalid_argument, "'size' is missing");
    CHECK_REFUSED(run({{"size", 2}, {"resize_shorter", 2}}), std::invalid_argument, "cannot be given with");
    CHECK_REFUSED(run({{"size", {2, 2, 2}}}), std::invalid_argument, "needs 1 or 2 values, found 3");
    CHECK_REFUSED(run({{"size", {2, 0}}}), std::invalid_argument, "'size' has 0");
    CHECK_REFUSED(run({{"size", 2}, {"resample", 6}}), std::invalid_argument, "'resample' is 6");
    CHECK_REFUSED(run({{"size", 2}}, {0, 4, 3}), BatchError, "sample 1: expected 1 to 268435456 pixels");
    CHECK_REFUSED(run({{"size", 2}}, {4, 4, 5}), BatchError, "1 to 4 channels, found [4, 4, 5]");
    CHECK_REFUSED(run({{"resize_shorter", 224}}, {1, 9000, 1}), BatchError, "would be 2016000 by 224");
    CHECK_REFUSED(resized(Cpu::id, HostBatch::of(DType::F32, {{1, 1, 1}}, {0}), {{"size", 2}}), BatchError,
                  "found fp32");
}
