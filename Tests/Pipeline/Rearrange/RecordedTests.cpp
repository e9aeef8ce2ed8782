// Replays the batches that Scripts/Fixtures/make_rearrange.py and make_geometry.py recorded from DALI.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iomanip>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "Compute/Tensor.h"
#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

std::uint32_t crcOf(const std::vector<std::byte>& bytes) {
    std::uint32_t crc = ~0U;
    for (const std::byte byte : bytes) {
        crc ^= static_cast<std::uint32_t>(byte);
        for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0xedb88320;
    }
    return ~crc;
}

/// Reads "[1,2] [] [3]".
std::vector<std::vector<double>> readLists(std::istream& line) {
    std::vector<std::vector<double>> lists;
    while ((line >> std::ws).peek() == '[') {
        lists.emplace_back();
        while (line.get() != ']') {
            if (line.peek() != ']') line >> lists.back().emplace_back();
        }
    }
    return lists;
}

Argument readNumbers(std::istream& line) {
    const std::vector<double> reals = readLists(line).front();
    const std::vector<std::int64_t> wholes(reals.begin(), reals.end());
    return std::ranges::equal(reals, wholes) ? Argument{wholes} : Argument{reals};
}

DType readType(std::istream& line) {
    std::string name;
    line >> name;
    return *std::ranges::find(everyDType, name, [](DType each) { return toString(each); });
}

HostBatch readForm(std::istream& line) {
    HostBatch batch{readType(line)};
    line >> std::quoted(batch.layout);
    std::vector<TensorShape> shapes;
    for (const auto& list : readLists(line)) shapes.emplace_back(std::vector<std::int64_t>(list.begin(), list.end()));
    batch.shape = shapes;
    return batch;
}

HostBatch readInput(std::istream& line, const std::string& poolName) {
    HostBatch batch = readForm(line);
    const std::string name = (poolName.empty() ? std::string{toString(batch.type)} : poolName) + ".npy";
    const std::vector<std::byte> pool = HostBatch::read({sourcePath("Tests/Data/Pipeline/Rearrange") / name}).bytes;
    for (const TensorShape& shape : batch.shape) {
        for (std::size_t i = 0; i < shape.elements() * sizeOf(batch.type); ++i)
            batch.bytes.push_back(pool[i % pool.size()]);
    }
    return batch;
}

HostBatch readFiles(std::istream& line) {
    std::vector<std::string> files(3);
    for (std::string& file : files) {
        line >> file;
        file = readFile(sourcePath("Tests/Data") / file);
    }
    return HostBatch::ofFiles(files);
}

HostBatch readPerSample(std::istream& line, DType type = DType::F32) {
    std::vector<TensorShape> shapes;
    std::vector<double> values;
    for (const auto& list : readLists(line)) {
        shapes.push_back({std::ssize(list)});
        values.insert(values.end(), list.begin(), list.end());
    }
    return HostBatch::of(type, shapes, values);
}

struct Recorded {
    std::string type;
    std::vector<HostBatch> inputs;
    OperatorArguments arguments;
    std::map<std::string, HostBatch> perSample;
    HostBatch output;
    std::uint32_t crc = 0;

    explicit Recorded(const std::string& text) {
        std::istringstream line{text};
        line >> type;
        for (std::string field, name, word, pool; line >> field;) {
            if (field == "pool") line >> pool;
            if (field == "input") inputs.push_back(readInput(line, pool));
            if (field == "files") inputs.push_back(readFiles(line));
            if (field == "values") inputs.push_back(readPerSample(line, readType(line)));
            if (field == "all" && line >> name) arguments[name] = readNumbers(line);
            if (field == "each" && line >> name) perSample[name] = readPerSample(line);
            if (field == "text" && line >> name >> std::quoted(word)) arguments[name] = word;
            if (field == "output") output = readForm(line);
            if (field == "crc") line >> crc;
        }
    }
};

/// Returns how many cases there were.
int replay(DeviceId device, const std::string& listing) {
    std::istringstream lines{readFile(sourcePath("Tests/Data/Pipeline/Rearrange") / listing)};
    int cases = 0;
    for (std::string line; std::getline(lines, line); ++cases) {
        INFO(line);
        Recorded recorded{line};
        if (device.type == DeviceType::Cuda && recorded.type.find("decoders") != std::string::npos) {
            recorded.arguments["device"] = "mixed";
        }
        if (recorded.type.ends_with("PeekImageShape")) recorded.arguments["device"] = "cpu";
        const HostBatch output =
            runOperator(device, recorded.type, recorded.inputs, recorded.arguments, recorded.perSample).front();
        CHECK(output.type == recorded.output.type);
        CHECK(output.layout == recorded.output.layout);
        CHECK(output.shape == recorded.output.shape);
        CHECK(crcOf(output.bytes) == recorded.crc);
    }
    return cases;
}

}  // namespace

TEMPLATE_TEST_CASE("Rearranging operators give DALI's bits", "[pipeline][rearrange][small]", Cpu, Cuda) {
    contextOn(TestType::id);
    CHECK(replay(TestType::id, "cases.txt") > 400);
}

TEMPLATE_TEST_CASE("Slices, warps, colour spaces and cropping decoders give DALI's bits", "[pipeline][geometry][small]",
                   Cpu, Cuda) {
    contextOn(TestType::id);
    CHECK(replay(TestType::id, "geometry.txt") > 200);
}
