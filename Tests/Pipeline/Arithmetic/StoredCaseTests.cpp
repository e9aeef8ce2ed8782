#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

using nlohmann::json;

HostBatch batchOf(const json& stored) {
    std::vector<TensorShape> shapes;
    for (const json& extents : stored["shapes"]) shapes.emplace_back(extents.get<std::vector<std::int64_t>>());
    HostBatch batch{*detail::typeOfCode(stored["type"]), shapes, stored["layout"]};
    const std::string digits = stored["bytes"];
    for (std::size_t i = 0; i < digits.size(); i += 2) {
        batch.bytes.push_back(static_cast<std::byte>(std::stoi(digits.substr(i, 2), nullptr, 16)));
    }
    return batch;
}

Argument argumentOf(const json& stored) {
    if (stored.is_string()) return stored.get<std::string>();
    if (stored.is_boolean()) return stored.get<bool>();
    return stored.is_array() ? Argument{stored.get<std::vector<float>>()} : Argument{stored.get<float>()};
}

bool areClose(const HostBatch& found, const HostBatch& wanted, double tolerance) {
    if (found.type != DType::F32 && found.type != DType::F64) return found.bytes == wanted.bytes;
    return std::ranges::equal(found.values(), wanted.values(), [&](double a, double b) {
        if (!std::isfinite(b)) return a == b || (std::isnan(a) && std::isnan(b));
        return std::abs(a - b) <= tolerance * std::max(std::abs(b), 1.0);
    });
}

}  // namespace

TEMPLATE_TEST_CASE("Arithmetic and Normalize give what DALI gave", "[pipeline][arithmetic][small]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const json cases = json::parse(readFile(sourcePath("Tests/Data/Pipeline/Arithmetic/cases.json")));
    REQUIRE(cases.size() > 300);
    for (const json& stored : cases) {
        INFO(stored.dump());
        std::vector<HostBatch> inputs;
        for (const json& input : stored["inputs"]) inputs.push_back(batchOf(input));
        OperatorArguments arguments;
        for (const auto& [name, value] : stored["arguments"].items()) arguments[name] = argumentOf(value);
        std::map<std::string, HostBatch> perSample;
        for (const auto& [name, batch] : stored["perSample"].items()) perSample[name] = batchOf(batch);

        const HostBatch found = runOperator(TestType::id, stored["operator"], inputs, arguments, perSample).front();
        const HostBatch wanted = batchOf(stored["output"]);
        CAPTURE(found.values(), wanted.values());
        CHECK(found.type == wanted.type);
        CHECK(found.shape == wanted.shape);
        CHECK(found.layout == wanted.layout);
        CHECK(areClose(found, wanted, stored["tolerance"]));
    }
}

TEMPLATE_TEST_CASE("Normalizing DALI's images to uint8 is exact", "[pipeline][arithmetic]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const auto read = [](const std::string& prefix, int samples) {
        std::vector<std::filesystem::path> files(samples, sourcePath("Tests/Data/Dali/normalize_arithmetic"));
        for (int i = 0; i < samples; ++i) files[i] /= prefix + "_s" + std::to_string(i) + ".npy";
        return HostBatch::read(files, "HWC");
    };
    const OperatorArguments arguments{{"axis_names", "HW"}, {"scale", 64}, {"shift", 128}, {"dtype", DType::U8}};
    CHECK(runOperator(TestType::id, "Normalize", {read("it0_in_images", 3)}, arguments)[0] == read("it0_out1", 3));
    CHECK(runOperator(TestType::id, "Normalize", {read("it1_in_images", 2)}, arguments)[0] == read("it1_out1", 2));
}
