// The pipelines that DALI serialized, against the outputs that it gave.

#include <dali/operators.h>

#include <algorithm>
#include <array>
#include <catch2/generators/catch_generators_range.hpp>
#include <cmath>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

#include "CApi/Dali.h"

using namespace keel;
using namespace keel::test;

namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// The largest difference from DALI's CPU that each output may have.
std::map<std::string, std::vector<double>> boundsOfCases() {
    constexpr double normalizedLevel = 0.018;  // One grey level, over ImageNet's smallest deviation.
    constexpr double unitLevel = 0.0045;       // One, over 255, and the rounding of fp16.
    return {{"cmn_mirror", {0, 0}},
            {"coin_flip", {0, 0}},
            {"crop_flip_transpose_pad", {0, 0, 0, 0, 0}},
            {"decode_rgb", {0}},
            {"file_reader", {0, 0}},
            {"imagenet_eval", {normalizedLevel}},
            {"normalize_arithmetic", {1e-6, 0, 0, 0, 0, 0}},
            {"paste_letterbox", {unitLevel, 0}},
            {"peek_shape", {1, 0}},
            {"resize_filters", {1, 1, 1, 1, 0, 1e-4}},
            {"rotate_tall", {0, unitLevel, 0}},
            {"shapes_ratio", {1, 0, 0}},
            {"slice_window", {0, normalizedLevel}},
            {"source_cast", {0, 0, 0, 0, 0}},
            {"stack_region", {0, 0, unitLevel}},
            {"subscript_mask", {0, 0}},
            {"warp_letterbox", {0, 1}}};
}

/// A reader's paths start at the working directory.
class WorkingDirectory {
public:
    explicit WorkingDirectory(const fs::path& folder) { fs::current_path(folder); }
    ~WorkingDirectory() {
        std::error_code ignored;
        fs::current_path(before_, ignored);
    }

private:
    fs::path before_ = fs::current_path();
};

HostBatch stored(const json& batch, const std::string& layout = {}) {
    const auto files = batch["files"].get<std::vector<std::string>>();
    return HostBatch::read({files.begin(), files.end()}, layout);
}

double largestDifference(const HostBatch& found, const HostBatch& wanted) {
    REQUIRE(found.type == wanted.type);
    REQUIRE(found.shape == wanted.shape);
    if (found.bytes == wanted.bytes) return 0;
    const std::vector<double> left = found.values();
    const std::vector<double> right = wanted.values();
    double largest = 0;
    for (std::size_t i = 0; i < left.size(); ++i) {
        const double difference = left[i] == right[i] ? 0 : std::abs(left[i] - right[i]);
        largest = std::max(largest, std::isnan(difference) ? INFINITY : difference);
    }
    return largest;
}

/// Keel's coins are its own, so DALI's images are mirrored wherever the two coins differ.
std::vector<HostBatch> withCoins(std::vector<HostBatch> dali, const HostBatch& coins) {
    const TensorListView images = dali[0].view();
    REQUIRE(coins.shape == dali[1].shape);
    REQUIRE(coins.type == dali[1].type);
    for (std::size_t i = 0; i < images.size(); ++i) {
        const double coin = coins.values(i)[0];
        REQUIRE((coin == 0 || coin == 1));
        if (coin == dali[1].values(i)[0]) continue;
        const TensorShape shape = images[i].shape;
        for (std::int64_t y = 0; y < shape[0]; ++y) {
            auto* const row = images[i].as<std::array<std::uint8_t, 3>>() + y * shape[1];
            std::reverse(row, row + shape[1]);
        }
    }
    return {dali[0], coins};
}

void checkDeclarations(DaliPipeline& pipeline, const json& description) {
    CHECK(daliGetMaxBatchSize(pipeline) == description["max_batch_size"]);
    CHECK(daliGetNumOutput(pipeline) == description["outputs"].size());
    REQUIRE(daliGetNumExternalInput(pipeline) == std::ssize(description["inputs"]));
    for (const json& input : description["inputs"]) {
        const std::string name = input["name"];
        CHECK(daliGetExternalInputNdim(pipeline, name.c_str()) == input["ndim"]);
        CHECK(daliGetExternalInputLayout(pipeline, name.c_str()) == input["layout"].get<std::string>());
    }
    const json readers = description.value("reader_meta", json::object());
    for (const auto& [name, wanted] : readers.items()) {
        daliReaderMetadata found{};
        daliGetReaderMetadata(pipeline, name.c_str(), &found);
        CHECK(wanted == json{{"epoch_size", found.epoch_size},
                             {"epoch_size_padded", found.epoch_size_padded},
                             {"number_of_shards", found.number_of_shards},
                             {"shard_id", found.shard_id},
                             {"pad_last_batch", found.pad_last_batch},
                             {"stick_to_shard", found.stick_to_shard}});
    }
}

void checkCase(const std::string& name, const std::vector<double>& bounds, const DaliSettings& settings) {
    const WorkingDirectory folder{sourcePath("Tests/Data/Dali/" + name)};
    const json description = json::parse(readFile("case.json"));
    const std::string file = description[settings.device == cpuOnly ? "pipeline" : "pipeline_gpu"];
    DaliPipeline pipeline{readFile(file), settings};
    checkDeclarations(pipeline, description);
    REQUIRE(bounds.size() == description["outputs"].size());

    // A mode that overlaps batches has them all in flight before the first is fetched.
    const bool runsAhead = settings.flags != DALI_EXEC_SIMPLE;
    for (const json& iteration : description["iterations"]) {
        for (const json& input : description["inputs"]) {
            const std::string inputName = input["name"];
            pipeline.feed(inputName.c_str(), stored(iteration["inputs"][inputName], input["layout"]));
        }
        if (runsAhead) daliRun(pipeline);
    }

    std::vector<double> largest(bounds.size());
    for (const json& iteration : description["iterations"]) {
        if (!runsAhead) daliRun(pipeline);
        daliOutput(pipeline);
        std::vector<HostBatch> wanted;
        for (const json& output : iteration["outputs"]) wanted.push_back(stored(output));
        if (description["outputs"][0]["depends_on_rng"]) wanted = withCoins(wanted, pipeline.read(1));
        for (int output = 0; output < std::ssize(wanted); ++output) {
            CAPTURE(output);
            largest[output] = std::max(largest[output], largestDifference(pipeline.read(output), wanted[output]));
        }
    }
    for (std::size_t output = 0; output < bounds.size(); ++output) {
        CAPTURE(output);
        CHECK(largest[output] <= bounds[output]);
    }
}

}  // namespace

TEMPLATE_TEST_CASE("DALI's cases give DALI's outputs through its API", "[capi][dali][cases]", Cpu, Cuda) {
    contextOn(TestType::id);
    daliInitialize();
    daliInitOperators();
    const auto bounds = boundsOfCases();
    const fs::directory_iterator cases{sourcePath("Tests/Data/Dali")};
    const std::string name = GENERATE_COPY(from_range(std::vector<fs::path>(begin(cases), end(cases)))).filename();
    const dali_exec_flags_t flags =
        GENERATE(DALI_EXEC_SIMPLE, DALI_EXEC_IS_PIPELINED, DALI_EXEC_ASYNC_PIPELINED, DALI_EXEC_DYNAMIC,
                 DALI_EXEC_IS_PIPELINED | DALI_EXEC_IS_SEPARATED, DALI_EXEC_ASYNC_PIPELINED | DALI_EXEC_IS_SEPARATED);
    CAPTURE(name, flags);
    checkCase(name, bounds.at(name), {.device = TestType::id.type == DeviceType::Cuda ? 0 : cpuOnly, .flags = flags});
}
