#include <sys/stat.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <iterator>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Support/Checks.h"
#include "Support/FileSizeLimit.h"
#include "Support/Files.h"

import Keel.Compute;
import Keel.Formats;

namespace keel::test {
namespace {

namespace fs = std::filesystem;

struct Held {
    std::string name;
    StoredTensor stored;
    std::string bytes;
};

struct HeldWeights : WeightSource {
    explicit HeldWeights(std::vector<Held> held) : tensors(std::move(held)) {}

    std::string origin() const override { return "memory"; }
    std::vector<std::string> names() const override {
        std::vector<std::string> names;
        std::ranges::transform(tensors, std::back_inserter(names), &Held::name);
        return names;
    }
    bool contains(std::string_view name) const override { return std::ranges::count(tensors, name, &Held::name) > 0; }
    StoredTensor describe(std::string_view name) const override { return find(name).stored; }
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        onRead(bytes.size());
        std::memcpy(bytes.data(), find(name).bytes.data() + offset, bytes.size());
    }
    const Held& find(std::string_view name) const { return *std::ranges::find(tensors, name, &Held::name); }

    std::vector<Held> tensors;
    std::function<void(std::size_t)> onRead = [](std::size_t) {};
};

Held bytesNamed(std::string name, std::string bytes = "x") {
    const TensorShape shape{std::ssize(bytes)};
    return {std::move(name), {DType::U8, shape}, std::move(bytes)};
}

std::ptrdiff_t countFiles(const TemporaryFolder& folder) {
    return std::distance(fs::directory_iterator{folder.path()}, {});
}

TEST_CASE("Weights are written with wide types first and a padded header", "[formats][safetensors]") {
    const TemporaryFolder folder;
    SafeTensors::write(folder / "w", HeldWeights{{bytesNamed("a\"é", "bbb"),
                                                  {"half", {DType::BF16, {}}, "hh"},
                                                  {"none", {DType::F32, {0, 5}}, ""},
                                                  {"wide", {DType::I64, {1, 1}}, "01234567"}}});
    const std::string header = R"({"__metadata__":{"format":"pt","keel_format":"1"},)"
                               R"("a\"é":{"data_offsets":[10,13],"dtype":"U8","shape":[3]},)"
                               R"("half":{"data_offsets":[8,10],"dtype":"BF16","shape":[]},)"
                               R"("none":{"data_offsets":[8,8],"dtype":"F32","shape":[0,5]},)"
                               R"("wide":{"data_offsets":[0,8],"dtype":"I64","shape":[1,1]}})";
    const std::uint64_t length = 288;
    CHECK(readFile(folder / "w") == std::string{reinterpret_cast<const char*>(&length), sizeof length} + header +
                                        std::string(length - header.size(), ' ') + "01234567hhbbb");
    CHECK(countFiles(folder) == 1);

    writeFile(folder / "ordinary", "");
    CHECK(fs::status(folder / "w").permissions() == fs::status(folder / "ordinary").permissions());
}

TEST_CASE("A large tensor is written in pieces", "[formats][safetensors]") {
    std::string bytes;
    bytes.resize(20'000'003);
    for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i % 251);
    HeldWeights weights{{bytesNamed("large", bytes)}};
    weights.onRead = [&](std::size_t count) { CHECK(count < bytes.size() / 2); };

    const TemporaryFolder folder;
    SafeTensors::write(folder / "w", weights);
    const bool arrived = readFile(folder / "w").ends_with(bytes);
    CHECK(arrived);
    CHECK(SafeTensors{folder / "w"}.describe("large").shape == TensorShape{20'000'003});
}

TEST_CASE("Shards can be joined, and a file written over itself", "[formats][safetensors]") {
    const SafeTensors shards{sourcePath("Tests/Data/Models/llama")};
    const TemporaryFolder folder;
    SafeTensors::write(folder / "w", shards);
    SafeTensors::write(folder / "w", SafeTensors{folder / "w"});

    const SafeTensors joined{folder / "w"};
    REQUIRE(joined.names() == shards.names());
    for (const std::string& name : shards.names()) {
        const auto [type, shape, byteFormat] = shards.describe(name);
        CHECK(joined.describe(name).type == type);
        CHECK(joined.describe(name).shape == shape);
        std::vector<std::byte> expected(TensorView{nullptr, type, shape}.bytes());
        std::vector<std::byte> found(expected.size());
        shards.read(name, 0, expected);
        joined.read(name, 0, found);
        CHECK(found == expected);
    }
}

TEST_CASE("A write that fails leaves the old file and nothing else", "[formats][safetensors]") {
    const TemporaryFolder folder;
    const fs::path path = folder / "w";
    writeFile(path, "old");
    HeldWeights weights{{bytesNamed("a", std::string(2 << 20, 'a'))}};
    const auto refused = [&](const std::string& words) {
        CHECK_REFUSED(SafeTensors::write(path, weights), std::runtime_error, words);
    };

    SECTION("The source fails") {
        weights.onRead = [](std::size_t) { throw std::runtime_error("the device is lost"); };
        refused("the device is lost");
    }
    SECTION("There is no room") {
        const FileSizeLimit limit{1 << 20};
        refused(path.string() + ": cannot be written: File too large");
    }
    SECTION("A name cannot be stored") {
        const auto [name, words] =
            GENERATE(table<std::string, std::string>({{"a", "'a': the name is taken"},
                                                      {"__metadata__", "'__metadata__': the name is taken"},
                                                      {"caf\xE9", "'caf\uFFFD': the name is not UTF-8"}}));
        weights.tensors.push_back(bytesNamed(name));
        refused(path.string() + ": cannot hold tensor " + words);
    }
    CHECK(readFile(path) == "old");
    CHECK(countFiles(folder) == 1);
}

TEST_CASE("Weights are written only where a regular file can be", "[formats][safetensors]") {
    const TemporaryFolder folder;
    const HeldWeights weights{{bytesNamed("a")}};
    REQUIRE(mkfifo((folder / "pipe").c_str(), 0600) == 0);
    CHECK_REFUSED(SafeTensors::write(folder / "pipe", weights), std::runtime_error, "pipe: is not a regular file");
    CHECK_REFUSED(SafeTensors::write(folder.path(), weights), std::runtime_error, "is a folder");
    CHECK_REFUSED(SafeTensors::write(folder / "absent/w", weights), std::runtime_error,
                  "absent/w: cannot be written: No such file");
}

}  // namespace
}  // namespace keel::test
