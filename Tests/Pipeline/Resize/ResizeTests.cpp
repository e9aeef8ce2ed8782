#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <limits>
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

/// The same as in make_resizes.py.
HostBatch noise(DType type, const TensorListShape& shape, const std::string& layout = "HWC") {
    std::vector<double> values(shape.elements());
    for (std::uint32_t index = 1; double& value : values) {
        const double bits = index * index * 2654435761U >> 16;
        value = type == DType::U8    ? std::floor(bits / 256)
                : type == DType::I16 ? bits - 32768
                : type == DType::U16 ? bits
                                     : bits / 256;
        ++index;
    }
    return HostBatch::of(type, shape, values, layout);
}

template <class T>
std::vector<T> numbersIn(const std::string& text) {
    std::vector<T> numbers;
    std::istringstream stream{text};
    for (T number{}; stream >> number; stream.ignore()) numbers.push_back(number);
    return numbers;
}

Argument argumentOf(const std::string& text) {
    if (text == "True" || text == "False") return text == "True";
    const auto numbers = numbersIn<float>(text);
    if (numbers.empty()) return text;
    if (numbers.size() > 1) return numbers;
    return text.find('.') == std::string::npos ? Argument{std::stoi(text)} : Argument{numbers[0]};
}

double largestDifference(const std::vector<double>& a, const std::vector<double>& b) {
    REQUIRE(a.size() == b.size());
    double largest = 0;
    for (std::size_t i = 0; i < a.size() && !std::isnan(largest); ++i)
        largest = std::max(std::abs(a[i] - b[i]), largest);
    return largest;
}

/// Linear resampling with antialiasing in fp64, of the middle axis of [any, from, inner].
std::vector<double> linear(const std::vector<double>& source, std::int64_t from, std::int64_t to, std::int64_t inner) {
    const double step = static_cast<double>(from) / static_cast<double>(to);
    const double radius = std::max(step, 1.);
    std::vector<double> result(source.size() / from * to);
    for (std::int64_t line = 0; line < std::ssize(result) / inner; ++line) {
        const double centre = (static_cast<double>(line % to) + 0.5) * step - 0.5;
        double total = 0;
        for (auto j = std::llround(std::ceil(centre - radius)); static_cast<double>(j) < centre + radius; ++j) {
            const double weight = 1 - std::abs(static_cast<double>(j) - centre) / radius;
            const double* const pixel = &source[(line / to * from + std::clamp<std::int64_t>(j, 0, from - 1)) * inner];
            for (std::int64_t k = 0; k < inner; ++k) result[line * inner + k] += weight * pixel[k];
            total += weight;
        }
        for (std::int64_t k = 0; k < inner; ++k) result[line * inner + k] /= total;
    }
    return result;
}

}  // namespace

TEMPLATE_TEST_CASE("Resize gives what DALI gives", "[pipeline][resize][small]", Cpu, Cuda) {
    const std::map<std::string, DType> types{
        {"uint8", DType::U8}, {"int16", DType::I16}, {"uint16", DType::U16}, {"float32", DType::F32}};
    const std::filesystem::path folder = sourcePath("Tests/Data/Pipeline/Resize");
    std::istringstream listing{readFile(folder / "cases.txt")};
    for (std::string line; std::getline(listing, line);) {
        INFO(line);
        std::istringstream words{line};
        std::string name, type, layout, shape;
        words >> name >> type >> layout >> shape;
        OperatorArguments arguments;
        for (std::string key, value; std::getline(words >> std::ws, key, '=') >> value;) {
            arguments[key] = argumentOf(value);
        }

        const HostBatch input = noise(types.at(type), {TensorShape{numbersIn<std::int64_t>(shape)}}, layout);
        const HostBatch expected = HostBatch::read({folder / (name + ".npy")});
        const char* const resize = name.starts_with("cropped") ? "ResizeCropMirror" : "Resize";
        const HostBatch found = runOperator(TestType::id, resize, {input}, arguments)[0];
        CHECK(found.type == expected.type);
        CHECK(found.layout == layout);
        REQUIRE(toString(found.shape[0]) == toString(expected.shape[0]));
        const double rounding = found.type != DType::F32 ? 1 : sizeOf(input.type) == 2 ? 0.25 : 1e-3;
        CHECK(largestDifference(found.values(), expected.values()) <= (name.starts_with("nearest") ? 0 : rounding));
    }
}

TEMPLATE_TEST_CASE("Resize handles a ragged batch with extreme scales and channels", "[pipeline][resize]", Cpu, Cuda) {
    const TensorListShape sources{{75, 500, 3}, {1, 1, 3},    {3, 4000, 3}, {3000, 2, 1}, {5, 4, 700},
                                  {2, 3, 4},    {40, 300, 1}, {7, 900, 2},  {33, 35, 7}};
    const std::vector<double> sizes{51, 341, 20, 90, 2, 3, 2, 5, 3, 3, 70, 600, 17, 257, 9, 100, 33, 35};
    const HostBatch input = noise(DType::U8, sources);
    const HostBatch sizesBatch = HostBatch::of(DType::I32, TensorListShape::uniform(sources.size(), {2}), sizes);

    for (const DType type : {DType::U8, DType::F32}) {
        const HostBatch found =
            runOperator(TestType::id, "Resize", {input}, {{"dtype", type}}, {{"size", sizesBatch}})[0];
        for (std::size_t i = 0; i < sources.size(); ++i) {
            CAPTURE(i);
            const TensorShape& from = sources[i];
            const TensorShape to{std::llround(sizes[2 * i]), std::llround(sizes[2 * i + 1]), from[2]};
            REQUIRE(found.shape[i] == to);
            const auto expected =
                linear(linear(input.values(i), from[0], to[0], from[1] * from[2]), from[1], to[1], from[2]);
            CHECK(largestDifference(found.values(i), expected) < (type == DType::U8 ? 0.52 : 0.02));
        }
    }
}

TEMPLATE_TEST_CASE("Resize takes a filter and a region for each sample", "[pipeline][resize]", Cpu, Cuda) {
    const auto rows = HostBatch::of(DType::U8, TensorListShape::uniform(2, {1, 3}), {0, 40, 80, 0, 40, 80});
    const auto pairs = TensorListShape::uniform(2, {2});
    const HostBatch found =
        runOperator(TestType::id, "Resize", {rows}, {{"size", {1, 4}}},
                    {{"interp_type", HostBatch::of(DType::I32, TensorListShape::uniform(2, {}), {0, 1})},
                     {"roi_start", HostBatch::of(DType::F32, pairs, {0, 3, 0, 0})},
                     {"roi_end", HostBatch::of(DType::F32, pairs, {1, 1, 1, 2})}})[0];
    CHECK(found.layout == "HW");
    CHECK(found.values() == std::vector<double>{80, 80, 40, 40, 0, 10, 30, 50});
}

TEMPLATE_TEST_CASE("Resize keeps empty samples empty, and saves the input's extents", "[pipeline][resize]", Cpu, Cuda) {
    const HostBatch input = noise(DType::U8, {{0, 6, 3}, {4, 6, 3}, {8, 2, 0}});
    const auto found = runOperator(TestType::id, "Resize", {input}, {{"size", {2, 3}}, {"save_attrs", true}}, {}, 2);
    CHECK(found[0].shape == TensorListShape{{0, 3, 3}, {2, 3, 3}, {2, 3, 0}});
    CHECK(found[1] == HostBatch::of(DType::I32, TensorListShape::uniform(3, {2}), {0, 6, 4, 6, 8, 2}));
    CHECK(runOperator(TestType::id, "Resize", {noise(DType::U8, {TensorShape{0, 0, 3}})}, {{"size", 2}})[0]
              .bytes.empty());
}

TEMPLATE_TEST_CASE("Resize takes more than 65,536 samples", "[pipeline][resize]", Cpu, Cuda) {
    const HostBatch input = noise(DType::U8, TensorListShape::uniform(66'000, {1, 1, 1}));
    const HostBatch found = runOperator(TestType::id, "Resize", {input}, {{"resize_shorter", 1}})[0];
    CHECK((found == input));
}

TEST_CASE("Resize names what it refuses", "[pipeline][resize]") {
    const HostBatch image = noise(DType::U8, {{4, 6, 3}});
    const auto resize = [](const HostBatch& input, const OperatorArguments& arguments) {
        return runOperator(Cpu::id, "Resize", {input}, arguments);
    };
    const auto refusedAtCreation = [&](const OperatorArguments& arguments, const std::string& words) {
        CHECK_REFUSED(resize(image, arguments), std::invalid_argument, words);
    };
    refusedAtCreation({}, "'size' is missing");
    refusedAtCreation({{"size", 2}, {"resize_x", 2}}, "'size' cannot be given with 'resize_x'");
    refusedAtCreation({{"resize_longer", 2}, {"mode", "stretch"}}, "'mode' cannot be given with 'resize_longer'");
    refusedAtCreation({{"size", 2}, {"mode", "fit"}}, "'mode' is 'fit'");
    refusedAtCreation({{"size", 2}, {"roi_start", {0, 0}}}, "'roi_end' is missing");
    refusedAtCreation({{"size", 2}, {"mag_filter", 6}}, "'mag_filter' is 6");
    refusedAtCreation({{"size", 2}, {"dtype", DType::F16}}, "'dtype' is fp16");
    refusedAtCreation({{"size", 2}, {"save_attrs", true}}, "expected two outputs");

    CHECK_REFUSED(resize(image, {{"size", {1, 2, 3}}}), BatchError, "'size' needs 1 or 2 values, found 3");
    CHECK_REFUSED(resize(image, {{"resize_x", std::numeric_limits<float>::quiet_NaN()}}), BatchError,
                  "'resize_x' has nan");
    CHECK_REFUSED(resize(image, {{"resize_y", 9e8}}), BatchError, "an output extent of at most");
    CHECK_REFUSED(resize(image, {{"size", {1., 9e8}}}), BatchError, "found [1, 900000000, 3]");
    CHECK_REFUSED(resize(image, {{"size", 2}, {"dtype", DType::I16}}), BatchError, "'dtype' is int16");
    CHECK_REFUSED(resize(noise(DType::I32, {{4, 6, 3}}), {{"size", 2}}), BatchError, "found int32");
    CHECK_REFUSED(resize(noise(DType::U8, {{4, 6, 3}}, "HCW"), {{"size", 2}}), BatchError, "found 'HCW'");
}
