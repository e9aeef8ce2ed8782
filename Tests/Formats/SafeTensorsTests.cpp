#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "Formats/Editing.h"
#include "Support/Files.h"

import Keel.Compute;
import Keel.Formats;

namespace keel::test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

std::string fileOf(std::string_view header, std::string_view data) {
    const std::uint64_t length = header.size();
    return std::string{reinterpret_cast<const char*>(&length), sizeof length}.append(header).append(data);
}

std::string readBytes(const SafeTensors& weights, std::string_view name, std::size_t offset, std::size_t count) {
    std::string bytes(count, '\0');
    weights.read(name, offset, std::as_writable_bytes(std::span{bytes}));
    return bytes;
}

/// The open file outlives its folder.
SafeTensors open(std::string_view bytes) {
    const TemporaryFolder folder;
    writeFile(folder / "model.safetensors", bytes);
    return SafeTensors{folder.path()};
}

// The order of the keys is not that of the data, and three bytes leave the floats unaligned.
constexpr std::string_view header = R"({"__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [3, 11]},
    "b": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
    "empty": {"dtype": "F16", "shape": [0, 5], "data_offsets": [3, 3]},
    "scalar": {"dtype": "BF16", "shape": [], "data_offsets": [11, 13]}})";
constexpr std::string_view data = "bbb01234567ss";

TEST_CASE("Tensors read the same at any alignment", "[formats][safetensors]") {
    const std::string padding(GENERATE(range(0, 8)), ' ');
    const SafeTensors weights = open(fileOf("\n" + std::string{header} + padding, data));

    CHECK(weights.names() == Names{"a", "b", "empty", "scalar"});
    CHECK(weights.contains("a"));
    CHECK_FALSE(weights.contains("__metadata__"));
    CHECK(weights.describe("a").type == DType::F32);
    CHECK(weights.describe("a").shape == TensorShape{2, 1});
    CHECK(weights.describe("empty").shape == TensorShape{0, 5});
    CHECK(weights.describe("scalar").type == DType::BF16);
    CHECK(weights.describe("scalar").shape.rank() == 0);
    CHECK(readBytes(weights, "a", 0, 8) == "01234567");
    CHECK(readBytes(weights, "a", 5, 2) == "56");
    CHECK(readBytes(weights, "b", 0, 3) == "bbb");
    CHECK(readBytes(weights, "empty", 0, 0).empty());
}

TEST_CASE("A safetensors file may be empty or have null metadata", "[formats][safetensors]") {
    CHECK(open(fileOf("{}", "")).names().empty());
    CHECK(open(fileOf(R"({"__metadata__": null})", "")).names().empty());
}

TEST_CASE("Asking for what a file lacks names the tensor", "[formats][safetensors]") {
    const SafeTensors weights = open(fileOf(header, data));
    CHECK_THROWS_WITH(weights.describe("norm.weight"), says("model.safetensors: has no tensor 'norm.weight'"));
    CHECK_THROWS_AS(readBytes(weights, "a", 5, 4), std::out_of_range);
    CHECK_THROWS_AS(readBytes(weights, "a", SIZE_MAX, 2), std::out_of_range);
}

TEST_CASE("A tensor that Keel cannot hold matters only when it is used", "[formats][safetensors]") {
    const auto [patch, message] = GENERATE(table<std::string, std::string>({
        {R"({"b": {"dtype": "F8_E5M2"}})", "tensor 'b' is of type F8_E5M2"},
        {R"({"b": {"dtype": "F8_E4M3FNUZ"}})", "F8_E4M3FNUZ"},
        {R"({"b": {"dtype": "F6_E2M3", "shape": [4]}})", "F6_E2M3"},
        {R"({"b": {"shape": [1, 1, 1, 1, 1, 1, 1, 1, 3]}})", "tensor 'b' has 9 axes"},
    }));
    const SafeTensors weights = open(fileOf(patchJson(header, patch), data));
    CHECK(readBytes(weights, "a", 0, 8) == "01234567");
    CHECK_THROWS_WITH(weights.describe("b"), says(message));
}

TEST_CASE("A header that does not describe its data is refused", "[formats][safetensors]") {
    const auto [patch, message] = GENERATE(table<std::string, std::string>({
        {R"({"a": {"dtype": "F33"}})", R"(a.dtype is "F33")"},
        {R"({"a": {"dtype": null}})", "a.dtype is missing"},
        {R"({"a": {"shape": [3]}})", "a.data_offsets is [3,11]; expected the 12 bytes"},
        {R"({"a": {"shape": [-2, -1]}})", "a.shape[0] is -2"},
        {R"({"a": {"shape": [4294967296, 4294967296]}})", "at most 2^56 elements"},
        {R"({"a": {"data_offsets": [11, 3]}})", "a.data_offsets is [11,3]"},
        {R"({"a": {"data_offsets": [3]}})", "a start and an end"},
        {R"({"a": {"data_offsets": [3, 18446744073709551615]}})", "a.data_offsets[1]"},
        {R"({"a": {"data_offsets": [2, 10]}})", "tensor 'a' overlaps"},
        {R"({"a": 7})", "a is 7; expected an object"},
        {R"({"b": {"dtype": "F4"}})", "whole bytes of F4"},
        {R"({"b": null})", "gap before tensor 'empty'"},
        {R"({"scalar": null})", "2 bytes after its last tensor"},
    }));
    CHECK_THROWS_WITH(open(fileOf(patchJson(header, patch), data)), says("model.safetensors: ") && says(message));
}

TEST_CASE("A header is strict JSON", "[formats][safetensors]") {
    CHECK_THROWS_WITH(open(fileOf(R"({"a": {}, "a": {}})", "")), says("the key 'a' twice"));
    CHECK_THROWS_WITH(open(fileOf(R"({"__metadata__": NaN})", "")), says("not valid JSON"));
    CHECK_THROWS_WITH(open(fileOf("{\"\xFF\": 1}", "")), says("not valid JSON"));
    CHECK_THROWS_WITH(open(fileOf("[]", "")), says("expected an object"));
}

TEST_CASE("A download cut off anywhere is called that", "[formats][safetensors]") {
    const std::string whole = fileOf(header, data);
    for (std::size_t size = 1; size < whole.size(); ++size) {
        CHECK_THROWS_WITH(open(whole.substr(0, size)), says("download it again"));
    }
}

TEST_CASE("Another kind of file in place of the weights is named", "[formats][safetensors]") {
    const auto [bytes, message] = GENERATE(table<std::string, std::string>({
        {"", "is empty"},
        {std::string(100, '\0'), "starts with zeros"},
        {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "git lfs pull"},
        {"\n<!DOCTYPE html><html></html>", "web page"},
        {"GGUF\x03 and so on", "GGUF file"},
        {"PK\x03\x04 and so on", "PyTorch"},
        {"Entry not found", "not a safetensors file"},
    }));
    CHECK_THROWS_WITH(open(bytes), says(message));
}

TEST_CASE("A folder without safetensors weights says what it has", "[formats][safetensors]") {
    const auto [name, message] = GENERATE(table<std::string, std::string>({
        {"config.json", "download the weights"},
        {"pytorch_model.bin", "it has pytorch_model.bin"},
        {"model-Q4_K_M.gguf", "it has model-Q4_K_M.gguf"},
        {"consolidated.safetensors", "if consolidated.safetensors holds the weights"},
        {"model-00001-of-00002.safetensors", "download the index"},
    }));
    const TemporaryFolder folder;
    writeFile(folder / name, fileOf(header, data));
    CHECK_THROWS_WITH(SafeTensors{folder.path()}, says(message));
}

TEST_CASE("Links are followed, and a broken one is named", "[formats][safetensors]") {
    const TemporaryFolder blobs;
    const TemporaryFolder folder;
    writeFile(blobs / "5af571", fileOf(header, data));
    fs::create_symlink(blobs / "5af571", folder / "model.safetensors");
    CHECK(SafeTensors{folder.path()}.contains("a"));

    fs::remove(blobs / "5af571");
    CHECK_THROWS_WITH(SafeTensors{folder.path()}, says("is a link to a file that is missing"));
}

TEST_CASE("Shards are found through their index alone", "[formats][safetensors]") {
    const TemporaryFolder folder;
    const fs::path index = folder / "model.safetensors.index.json";
    const auto writeIndex = [&](std::string_view patch) {
        writeFile(index, patchJson(R"({"weight_map": {"a": "1.safetensors", "c": "2.safetensors"}})", patch));
    };
    const auto shardOf = [](const std::string& name) {
        return fileOf("{\"" + name + R"(": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}})", "22");
    };
    writeIndex("{}");
    writeFile(folder / "1.safetensors", fileOf(header, data));
    writeFile(folder / "2.safetensors", shardOf("c"));
    writeFile(folder / "consolidated.safetensors", "never opened");

    SECTION("from the folder or the index") {
        SafeTensors opened{GENERATE(true, false) ? folder.path() : index};
        const SafeTensors weights = std::move(opened);
        CHECK(weights.origin() == index);
        CHECK(weights.names() == Names{"a", "b", "c", "empty", "scalar"});
        CHECK(readBytes(weights, "c", 0, 2) == "22");
    }
    SECTION("a single file wins over a stale index") {
        writeFile(folder / "model.safetensors", shardOf("single"));
        CHECK(SafeTensors{folder.path()}.names() == Names{"single"});
    }
    SECTION("a missing shard") {
        fs::remove(folder / "2.safetensors");
        CHECK_THROWS_WITH(SafeTensors{folder.path()}, says("the shard '2.safetensors', which is missing"));
    }
    SECTION("a missing tensor") {
        writeIndex(R"({"weight_map": {"norm": "2.safetensors"}})");
        CHECK_THROWS_WITH(SafeTensors{folder.path()}, says("tensor 'norm' in '2.safetensors'"));
    }
    SECTION("a shard outside the folder") {
        writeIndex(R"({"weight_map": {"c": "../2.safetensors"}})");
        CHECK_THROWS_WITH(SafeTensors{folder.path()}, says("expected a file beside the index"));
    }
    SECTION("a tensor in two shards") {
        writeFile(folder / "2.safetensors", shardOf("b"));
        writeIndex(R"({"weight_map": {"b": "2.safetensors", "c": null}})");
        CHECK(readBytes(SafeTensors{index}, "b", 0, 2) == "22");
        writeIndex(R"({"weight_map": {"a": "2.safetensors", "b": "1.safetensors", "c": null}})");
        CHECK(readBytes(SafeTensors{index}, "b", 0, 2) == "bb");
        writeIndex(R"({"weight_map": {"scalar": "2.safetensors", "c": null}})");
        CHECK_THROWS_WITH(SafeTensors{index}, says("which shard's copy of tensor 'b'"));
    }
}

TEST_CASE("Offsets past 4 GiB are exact, and a file that shrinks is an error", "[formats][safetensors]") {
    constexpr std::size_t size = 5'000'000'001;
    const TemporaryFolder folder;
    const fs::path path = folder / "sparse.safetensors";
    writeFile(path, fileOf(R"({"t": {"dtype": "U8", "shape": [5000000001], "data_offsets": [0, 5000000001]}})", ""));
    fs::resize_file(path, fs::file_size(path) + size - 3);
    std::ofstream{path, std::ios::app} << "end";

    const SafeTensors weights{path};
    CHECK(readBytes(weights, "t", size - 3, 3) == "end");
    fs::resize_file(path, 1000);
    CHECK_THROWS_WITH(readBytes(weights, "t", size - 3, 3), says("has shrunk"));
}

TEST_CASE("Threads can read one safetensors file at once", "[formats][safetensors]") {
    const SafeTensors weights = open(fileOf(header, data));
    std::atomic<int> wrong = 0;
    std::vector<std::jthread> threads(4);
    for (std::size_t i = 0; i < threads.size(); ++i) {
        threads[i] = std::jthread{[&, i] {
            for (int round = 0; round < 2000; ++round) wrong += readBytes(weights, "a", i, 1) != std::to_string(i);
        }};
    }
    threads.clear();
    CHECK(wrong == 0);
}

}  // namespace
}  // namespace keel::test
