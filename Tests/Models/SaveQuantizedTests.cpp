#include <algorithm>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <limits>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "Formats/Shards.h"
#include "Formats/Support/PendingFolder.h"
#include "Formats/Support/SharedReads.h"
#include "Support/Faults.h"
#include "Support/FileSizeLimit.h"

#include "Models/QuantizedFolders.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;
using nlohmann::json;
using enum Quantization;
namespace fs = std::filesystem;

namespace {

/// A model that is not quantized, with the values of one that is.
struct ExpandedFolder : TemporaryFolder {
    explicit ExpandedFolder(const std::string& name) : TemporaryFolder(quantizedFolder(name)) {
        const OpenedDecoder opened{DeviceSpec::named("h100"), path()};
        HostWeights weights{*opened.weights};
        for (const std::string& tensor : weights.names()) weights.rename(tensor, opened.weights->storedName(tensor));
        SafeTensors::write(*this / "model.safetensors", weights);
        patchConfig(*this, R"({"quantization_config": null})");
    }
};

std::set<std::string> filesIn(const fs::path& folder) {
    std::set<std::string> names;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator{folder})
        names.insert(entry.path().lexically_relative(folder).string());
    return names;
}

fs::path tinyModel() {
    return sourcePath("Models/keel-tiny");
}

}  // namespace

TEMPLATE_TEST_CASE("A saved model loads to the same bits as its original does", "[models][stored]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const ExpandedFolder narrow{"compressed-fp8"};
    const ExpandedFolder stacked{"fp8-tensor"};
    const TemporaryFolder halves{narrow.path()};
    patchConfig(halves, R"({"dtype": "float16"})");
    editWeights(halves, [](HostWeights& weights) {
        for (const std::string& name : weights.names()) {
            const StoredTensor tensor = weights.describe(name);
            weights.add(name, DType::F16, tensor.shape, decode(tensor.type, bytesOf(weights, name)));
        }
    });
    // Of phi3's, only the matrices of one width can be written in Int4.
    const std::vector<std::pair<fs::path, Quantization>> cases{{tinyModel(), Int4},
                                                               {narrow.path(), Fp8},
                                                               {narrow.path(), Int4},
                                                               {halves.path(), Int4Group64},
                                                               {halves.path(), Fp8},
                                                               {stacked.path(), Int4Group32},
                                                               {sourcePath("Tests/Data/Models/qwen3-moe"), Fp8},
                                                               {sourcePath("Tests/Data/Models/gemma4"), Fp8},
                                                               {sourcePath("Tests/Data/Models/phi3"), Int4}};
    for (const auto& [original, format] : cases) {
        CAPTURE(original, toString(format));
        const TemporaryFolder folder;
        saveQuantized(original, folder / "saved", format);
        CHECK(file_size(folder / "saved/model.safetensors") < file_size(original / "model.safetensors"));
        CHECK(scoresOf(*context, folder / "saved") == scoresOf(*context, original, {.quantization = format}));
        CHECK(Generator::footprint(context->getSpec(), ModelConfig::fromJson(readFile(folder / "saved/config.json")),
                                   {.context = 2}) == Generator::footprint(context->getSpec(),
                                                                           ModelConfig::read(original),
                                                                           {.context = 2, .quantization = format}));
    }
}

TEST_CASE("Folders that version 1 wrote hold what compressed-tensors reads in them", "[models][stored]") {
    CpuExecutionContext context;
    const auto [name, format] = GENERATE(std::pair{"keel-1-int4", Int4}, std::pair{"keel-1-fp8", Fp8});
    const OpenedDecoder opened{context.getSpec(), quantizedFolder(name)};
    CHECK(Generator::resolve(context.getSpec(), opened.model, {}).quantization == format);
    const Network network{context, opened.plan, *opened.weights};
    const json checksums = expectedOf(name)["checksums"];
    REQUIRE(checksums.size() == 7);
    for (const auto& [matrix, checksum] : checksums.items())
        CHECK(checksumOf(floatsOf(*network.storedWeights(), matrix)) == checksum.get<std::uint32_t>());
}

TEST_CASE("Repeated scales that another tool has changed are not taken as one", "[models][stored]") {
    CpuExecutionContext context;
    const TemporaryFolder folder{quantizedFolder("keel-1-int4")};
    overwrite(folder, "model.layers.0.mlp.down_proj.weight_scale", std::uint16_t{0x3c00});
    CHECK_REFUSED(scoresOf(context, folder.path()), std::runtime_error, "remove the key 'keel'");
    patchConfig(folder, R"({"quantization_config": {"keel": null}})");
    CHECK(scoresOf(context, folder.path()).size() == 63);
}

TEST_CASE("A saved folder keeps the model's other files and parts", "[models][stored]") {
    const TemporaryFolder folder;
    const TemporaryFolder embedder{sourcePath("Tests/Data/Models/Text/gemma3-embedder")};
    const std::set<std::string> files = filesIn(embedder.path());
    create_directory(embedder / "onnx");
    for (const char* const name : {"onnx/model.onnx", "pytorch_model.bin", "weights.npz", ".gitattributes",
                                   "training.checkpoint", "training.json"})
        writeFile(embedder / name, "");
    std::vector<std::pair<std::size_t, std::size_t>> progress;
    saveQuantized(embedder.path(), folder / "new/embedder/", Fp8,
                  [&](std::size_t done, std::size_t total) { progress.emplace_back(done, total); });
    CHECK(filesIn(folder / "new/embedder") == files);
    CHECK(std::ranges::is_sorted(progress));
    CHECK(progress.back().first == progress.back().second);
    CpuExecutionContext context;
    const std::vector<std::string> texts{"a boat"};
    CHECK(TextEncoder{context, folder / "new/embedder"}.embed(texts) ==
          TextEncoder{context, embedder.path(), {.quantization = Fp8}}.embed(texts));

    const SafeTensors original{sourcePath("Tests/Data/Models/mistral3")};
    saveQuantized(sourcePath("Tests/Data/Models/mistral3"), folder / "vision", Fp8);
    const json ignored = json::parse(readFile(folder / "vision/config.json"))["quantization_config"]["ignore"];
    int matrices = 0;
    for (const std::string& name : original.names()) {
        if (name.find("vision_tower") == std::string::npos || original.describe(name).shape.rank() != 2) continue;
        CHECK(bytesOf(SafeTensors{folder / "vision"}, name) == bytesOf(original, name));
        CHECK(std::ranges::count(ignored, json(R"(re:(.*\.)?)" + name.substr(0, name.rfind('.')) + "$")) == 1);
        ++matrices;
    }
    CHECK(matrices > 0);
}

TEST_CASE("Keys and values that a layer has no use for are saved as its queries are", "[models][stored]") {
    const TemporaryFolder folder;
    saveQuantized(sourcePath("Tests/Data/Models/gemma4"), folder / "saved", Fp8);
    const SafeTensors saved{folder / "saved"};
    const json ignored = json::parse(readFile(folder / "saved/config.json"))["quantization_config"]["ignore"];
    for (const std::string layer : {"layers.3.self_attn.q_proj", "layers.3.self_attn.k_proj"}) {
        CHECK(saved.describe("model.language_model." + layer + ".weight").byteFormat == ByteFormat::E4M3);
        CHECK(std::ranges::count(ignored, json(R"(re:(.*\.)?)" + layer + "$")) == 0);
    }
}

TEST_CASE("A saved folder appears whole or not at all, and replaces nothing", "[models][stored]") {
    const TemporaryFolder folder;
    const fs::path output = folder / "saved";
    const ExpandedFolder original{"compressed-fp8"};
    const auto save = [&](const ModelFiles& files, Quantization format = Int4) {
        saveQuantized(files, output, format);
    };
    const auto model = [](const std::string& name) { return sourcePath("Tests/Data/Models/" + name); };
    CHECK_REFUSED(save(original.path(), Mxfp4), std::invalid_argument, "not in mxfp4");
    CHECK_REFUSED(save(quantizedFolder("awq")), std::invalid_argument, "is already quantized, by awq");
    CHECK_REFUSED(save(model("gpt2")), std::invalid_argument, "stores its matrices transposed");
    CHECK_REFUSED(save(model("vit")), std::invalid_argument, "only a model of text");
    CHECK_REFUSED(save({model("llama"), sourcePath("Tests/Data/Adapters/plain")}), std::invalid_argument, "adapter");
    CHECK_REFUSED(saveQuantized(original.path(), original.path(), Int4), std::runtime_error, "exists already");
    CHECK_REFUSED(
        saveQuantized(original.path(), output, Int4, [](std::size_t, std::size_t) { throw std::range_error{"stop"}; }),
        std::range_error, "stop");
    {
        const FileSizeLimit full{20000};
        CHECK_REFUSED(save(original.path()), std::runtime_error, "cannot be written");
    }
    overwrite(original, "model.layers.0.mlp.up_proj.weight", std::numeric_limits<float>::infinity());
    CHECK_REFUSED(save(original.path()), std::runtime_error, "up_proj.weight' cannot be quantized");
    CHECK(filesIn(folder.path()).empty());
}

TEST_CASE("A new folder's path may end in slashes and dots", "[formats][stored]") {
    const TemporaryFolder folder;
    const auto make = [&](const std::string& path) { formats::PendingFolder{folder / path}.commit(); };
    for (const char* const path : {"new/a/.", "new/b//", "./new/c/././"}) make(path);
    const std::set<std::string> made{"new", "new/a", "new/b", "new/c"};
    CHECK(filesIn(folder.path()) == made);
    for (const char* const path : {".", "new/a/.", "new/a/.."})
        CHECK_REFUSED(make(path), std::runtime_error, "exists already");
    CHECK_REFUSED(make("other/d/.."), std::invalid_argument, "must end with a new name");
    CHECK_REFUSED(formats::PendingFolder{""}, std::invalid_argument, "has no name");
    CHECK(filesIn(folder.path()) == made);
    CHECK_REFUSED(formats::PendingFolder{folder / "other/../new"}, std::runtime_error, "exists already");
}

TEST_CASE("Shards keep each group whole and each tensor aligned", "[formats][stored]") {
    const TemporaryFolder folder;
    std::vector<formats::TensorGroup> groups;
    const auto fillOf = [](const std::string& name) { return static_cast<std::byte>(name[0] + name[1]); };
    for (const std::string name : {"a", "b", "c"}) {
        const std::vector<formats::TensorEntry> entries{
            {.name = name + "1", .type = DType::U8, .extents = {3}, .bytes = 3},
            {.name = name + "4", .type = DType::F32, .extents = {3}, .bytes = 12},
            {.name = name + "8", .type = DType::I64, .extents = {2}, .bytes = 16}};
        groups.push_back({entries, [=](const formats::TensorGroup::Append& append) {
                              for (std::size_t i = entries.size(); i-- > 0;)
                                  append(i, std::vector(entries[i].bytes, fillOf(entries[i].name)));
                          }});
    }
    formats::writeShards(folder.path(), groups, 70);
    CHECK(filesIn(folder.path()) == std::set<std::string>{"model-00001-of-00002.safetensors",
                                                          "model-00002-of-00002.safetensors",
                                                          "model.safetensors.index.json"});
    const SafeTensors saved{folder.path()};
    REQUIRE(saved.names().size() == 9);
    for (const std::string& name : saved.names())
        CHECK(std::ranges::all_of(bytesOf(saved, name), [&](std::byte byte) { return byte == fillOf(name); }));
    for (const auto& entry : formats::readSafeTensorsHeader(formats::File{folder / "model-00001-of-00002.safetensors"}))
        CHECK(entry.offset % sizeOf(entry.type.value()) == 0);
}

TEST_CASE("Threads share the reading of a matrix, and read each byte once", "[formats][loading][stored]") {
    constexpr std::size_t size = (std::size_t{5} << 20) + 3;
    formats::SharedReads reads;
    std::atomic<std::size_t> bytesRead = 0;
    std::atomic<int> right = 0;
    const auto read = [&](std::size_t offset, std::span<std::byte> bytes) {
        std::ranges::fill(bytes, static_cast<std::byte>(offset >> 20));
        bytesRead += bytes.size();
    };
    std::vector<std::jthread> threads;
    while (threads.size() < 4) {
        threads.emplace_back([&] {
            const auto bytes = reads.get("matrix", size, read);
            for (std::size_t at = 0; at < size; at += 1 << 20)
                right += bytes.get()[at] == static_cast<std::byte>(at >> 20) ? 1 : 0;
        });
    }
    threads.clear();
    CHECK(right == 4 * 6);
    CHECK(bytesRead == size);
}

TEST_CASE("Any failure in saving a quantized model is survived, and leaves nothing", "[sweep][stored]") {
    const ExpandedFolder original{"compressed-fp8"};
    const TemporaryFolder folder;
    saveQuantized(original.path(), folder / "whole", Int4);
    const std::string whole = readFile(folder / "whole/model.safetensors");
    remove_all(folder / "whole");
    const std::int64_t resources = liveResources();
    // Most of the large allocations are in planning, which other sweeps go through one by one.
    const auto [kind, stride] =
        GENERATE(std::pair{std::optional<Fault>{}, 1}, std::pair{std::optional{Fault::LargeNew}, 17});
    bool struck = true;
    for (std::int64_t call = 0; struck; call += stride) {
        CAPTURE(call);
        bool saved = false;
        {
            const FaultAt fault{call, false, kind};
            try {
                saveQuantized(original.path(), folder / "saved", Int4);
                saved = true;
            } catch (const std::exception&) {
                REQUIRE(fault.hasStruck());
            }
            struck = fault.hasStruck();
        }
        if (saved) CHECK(readFile(folder / "saved/model.safetensors") == whole);
        if (saved) remove_all(folder / "saved");
        REQUIRE(fs::is_empty(folder.path()));
        REQUIRE(liveResources() == resources);
    }
}
