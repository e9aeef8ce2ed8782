#include <array>
#include <cmath>
#include <cstdint>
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

/// Images whose two channels are the row and the column.
HostBatch coordinates(std::size_t samples, int height, int width) {
    HostBatch batch{DType::U8, TensorListShape::uniform(samples, {height, width, 2}), "HWC"};
    batch.bytes.reserve(batch.shape.elements());
    for (std::int64_t pixel = 0; pixel < batch.shape.elements() / 2; ++pixel) {
        batch.bytes.push_back(static_cast<std::byte>(pixel / width % height));
        batch.bytes.push_back(static_cast<std::byte>(pixel % width));
    }
    return batch;
}

/// The top, left, height and width of each window, from coordinates that were enlarged with the nearest filter.
std::vector<std::array<float, 4>> windowsIn(const HostBatch& crops) {
    const TensorListView view = crops.view();
    std::vector<std::array<float, 4>> windows;
    for (std::size_t i = 0; i < view.size(); ++i) {
        const auto* const first = view[i].as<std::uint8_t>();
        const auto* const last = first + view[i].bytes() - 2;
        const float top = first[0];
        const float left = first[1];
        windows.push_back({top, left, last[0] - top + 1, last[1] - left + 1});
    }
    return windows;
}

HostBatch crop(DeviceId device, const HostBatch& images, const OperatorArguments& arguments) {
    return runOperator(device, "RandomResizedCrop", {images}, arguments)[0];
}

}  // namespace

TEST_CASE("RandomResizedCrop draws windows as DALI does", "[pipeline][resize]") {
    constexpr int samples = 3000;
    std::istringstream listing{readFile(sourcePath("Tests/Data/Pipeline/Resize/crops.txt"))};
    for (std::string line; std::getline(listing, line);) {
        INFO(line);
        std::istringstream numbers{line};
        int height = 0, width = 0, attempts = 0;
        std::vector<float> area(2), aspect(2);
        numbers >> height >> width >> area[0] >> area[1] >> aspect[0] >> aspect[1] >> attempts;
        const auto windows = windowsIn(crop(Cpu::id, coordinates(samples, height, width),
                                            {{"size", {height, width}},
                                             {"interp_type", 0},
                                             {"random_area", area},
                                             {"random_aspect_ratio", aspect},
                                             {"num_attempts", attempts}}));
        for (int part = 0; part < 4; ++part) {
            double mean = 0, deviation = 0, sum = 0, squares = 0;
            REQUIRE(numbers >> mean >> deviation);
            for (const auto& window : windows) {
                sum += window[part] - mean;
                squares += std::pow(window[part] - mean, 2);
            }
            const double standardError = deviation / std::sqrt(samples);
            CHECK(std::abs(sum / samples) <= 4 * standardError);
            CHECK(std::abs(std::sqrt(squares / samples) - deviation) <= 6 * standardError);
        }
    }
}

TEMPLATE_TEST_CASE("RandomResizedCrop is a Resize of windows that the seed decides", "[pipeline][resize]", Cpu, Cuda) {
    const HostBatch images = coordinates(20, 30, 40);
    const auto windowsOf = [&](int seed) {
        return windowsIn(crop(Cpu::id, images, {{"size", 40}, {"interp_type", 0}, {"seed", seed}}));
    };
    std::vector<double> starts, ends;
    for (const auto& [top, left, height, width] : windowsOf(5)) {
        starts.insert(starts.end(), {top, left});
        ends.insert(ends.end(), {top + height, left + width});
    }
    const auto pairs = TensorListShape::uniform(20, {2});
    const OperatorArguments arguments{{"size", {9, 33}}, {"min_filter", 2}, {"dtype", DType::F32}, {"seed", 5}};
    const HostBatch expected = runOperator(TestType::id, "Resize", {images}, arguments,
                                           {{"roi_start", HostBatch::of(DType::F32, pairs, starts)},
                                            {"roi_end", HostBatch::of(DType::F32, pairs, ends)}})[0];
    CHECK((crop(TestType::id, images, arguments) == expected));
    CHECK(windowsOf(5) != windowsOf(6));
}

TEST_CASE("RandomResizedCrop names what it refuses", "[pipeline][resize]") {
    const HostBatch image = coordinates(1, 4, 6);
    const auto refused = [&](const OperatorArguments& arguments, const std::string& words) {
        CHECK_REFUSED(crop(Cpu::id, image, arguments), std::invalid_argument, words);
    };
    refused({}, "'size' needs one or two values, found 0");
    refused({{"size", {3, 0}}}, "'size' has 0");
    refused({{"size", 3}, {"random_area", {0.5, 0.25}}}, "'random_area' is [0.5, 0.25]");
    refused({{"size", 3}, {"random_aspect_ratio", {0, 2}}}, "'random_aspect_ratio' starts at 0");
    refused({{"size", 3}, {"num_attempts", -1}}, "'num_attempts' is -1");
    CHECK_REFUSED(crop(Cpu::id, coordinates(1, 0, 6), {{"size", 3}}), BatchError, "found [0, 6, 2]");
}
