#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <filesystem>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "Support/Files.h"
#include "Support/Programs.h"

using namespace keel::test;

namespace {

/// Noisy stripes of random colours, widths and offsets, as a BMP file. Its class says which way they run.
std::string stripes(int kind, std::mt19937& random) {
    constexpr unsigned side = 40;
    std::string file = "BM";
    for (const unsigned word :
         {54 + 3 * side * side, 0U, 54U, 40U, side, side, 24U << 16 | 1, 0U, 0U, 0U, 0U, 0U, 0U}) {
        for (int shift = 0; shift < 32; shift += 8) file += static_cast<char>(word >> shift);
    }
    const auto width = 3 + random() % 3;
    const auto offset = random() % 10;
    const auto colour = random();
    for (unsigned i = 0; i < 3 * side * side; ++i) {
        const auto row = kind == 0 ? 0 : (i / 3 / side + offset) / width;
        const auto column = kind == 1 ? 0 : (i / 3 % side + offset) / width;
        file += static_cast<char>((colour >> i % 3 * 8) % 100 + (row + column) % 2 * 80 + random() % 70);
    }
    return file;
}

}  // namespace

TEST_CASE("The sample learns from a folder of image files, alone and on two ranks", "[training][convolution]") {
    const char* const devices = GENERATE("", "cpu,cpu");
    const TemporaryFolder folder;
    std::mt19937 random{1};
    for (const auto& [part, count] : std::map<std::string, int>{{"training", 64}, {"validation", 20}}) {
        for (int kind = 0; kind < 3; ++kind) {
            const std::filesystem::path path = folder / part / std::to_string(kind);
            std::filesystem::create_directories(path);
            for (int i = 0; i < count; ++i) writeFile(path / (std::to_string(i) + ".bmp"), stripes(kind, random));
        }
    }
    const Outcome outcome = runProgram(
        "sample-train-images", {folder / "training", folder / "validation", folder / "cnn.safetensors", devices});
    INFO(outcome.output << outcome.messages);
    REQUIRE(outcome.status == 0);

    // Before training, after each of ten epochs, and from the saved weights.
    std::vector<double> percentages;
    std::istringstream lines{outcome.output};
    for (std::string line; std::getline(lines, line);)
        percentages.push_back(std::stod(line.substr(line.find(':') + 1)));
    REQUIRE(percentages.size() == 12);
    CHECK(percentages.front() < 60);
    CHECK(percentages[10] >= 95);
    CHECK(percentages.back() >= 95);
}
