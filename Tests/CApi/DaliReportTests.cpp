// DALI's functions for memory, checkpoints and plugins.

#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

#include "CApi/Dali.h"

using namespace keel;
using namespace keel::test;

namespace {

std::string shuffledReader() {
    PipelineGraph graph;
    const std::string root = sourcePath("Tests/Data/Dali/file_reader/data");
    graph.output(
        graph.add<2>("readers__File", {}, {{"name", "files"}, {"file_root", root}, {"random_shuffle", true}})[0]);
    return serializePipeline(graph, {.batchSize = 2});
}

std::string checkpointOf(DaliPipeline& pipeline, const daliExternalContextCheckpoint* context) {
    char* bytes = nullptr;
    std::size_t size = 0;
    daliGetSerializedCheckpoint(pipeline, context, &bytes, &size);
    std::string checkpoint{bytes, size};
    daliFree(bytes);
    return checkpoint;
}

}  // namespace

TEST_CASE("DALI's executor metadata gives each operator's memory, if it was asked for", "[capi][dali]") {
    const bool asked = GENERATE(true, false);
    DaliPipeline pipeline{castPipeline(), {.memoryStats = asked}};
    pipeline.feed("x", HostBatch::of(DType::I32, {{1}, {2}}, {1, 2, 3}));
    pipeline.runAndRead();

    daliExecutorMetadata* entries = nullptr;
    std::size_t count = 9;
    daliGetExecutorMetadata(pipeline, &entries, &count);
    REQUIRE(count == (asked ? 2 : 0));
    for (std::size_t i = 0; i < count; ++i) {
        CHECK(entries[i].operator_name == std::string{i == 0 ? "CPU_x" : "CPU_cast"});
        REQUIRE(entries[i].out_num == 1);
        CHECK(entries[i].real_size[0] == 12);
        CHECK(entries[i].max_real_size[0] == 8);
        CHECK(entries[i].reserved[0] == 12);
        CHECK(entries[i].max_reserved[0] == 8);
    }
    daliFreeExecutorMetadata(entries, count);
}

TEST_CASE("A checkpoint through DALI's API goes on with the same batches, and carries both fields", "[capi][dali]") {
    std::string first = GENERATE(std::string{}, std::string{"12:\0x", 5});
    std::string second = GENERATE("", "3:iterator");
    const daliExternalContextCheckpoint saved{{first.empty() ? nullptr : first.data(), first.size()},
                                              {second.data(), second.size()}};
    DaliPipeline original{shuffledReader()};
    daliPrefetch(original);
    original.runAndRead();
    const std::string checkpoint = checkpointOf(original, &saved);

    DaliPipeline restored{shuffledReader()};
    daliExternalContextCheckpoint found{};
    daliRestoreFromSerializedCheckpoint(restored, checkpoint.data(), checkpoint.size(), &found);
    CHECK(std::string(found.pipeline_data.data, found.pipeline_data.size) == first);
    CHECK(std::string(found.iterator_data.data, found.iterator_data.size) == second);
    CHECK((found.iterator_data.data == nullptr) == second.empty());
    daliDestroyExternalContextCheckpoint(&found);
    for (int i = 0; i < 8; ++i) CHECK(restored.runAndRead() == original.runAndRead());
}

TEST_CASE("DALI's checkpoint functions refuse misuse", "[capi][dali]") {
    const daliExternalContextCheckpoint empty{};
    DaliPipeline without{castPipeline()};
    CHECK_REFUSED(checkpointOf(without, &empty), std::runtime_error, "checkpointing off");

    DaliPipeline pipeline{shuffledReader()};
    CHECK_REFUSED(checkpointOf(pipeline, nullptr), std::runtime_error, "'context' is null");
    CHECK_REFUSED(daliGetReaderMetadata(pipeline, "files", nullptr), std::runtime_error, "'metadata' is null");
    const std::string checkpoint = checkpointOf(pipeline, &empty);
    const auto restore = [&](std::size_t size) {
        daliRestoreFromSerializedCheckpoint(pipeline, checkpoint.data(), size, nullptr);
    };
    CHECK_REFUSED(restore(checkpoint.size() - 1), std::runtime_error, "checkpoint");
    restore(checkpoint.size());
    daliRun(pipeline);
    CHECK_REFUSED(restore(checkpoint.size()), std::runtime_error, "before the first run");
}

TEST_CASE("DALI's preallocation says whether the memory is there", "[capi][dali]") {
    daliReleaseUnusedMemory();
    if (!listDevices().whyNoGpu.empty()) {
        CHECK_THROWS_AS(daliPreallocateDeviceMemory(1, -1), std::runtime_error);
        CHECK_THROWS_AS(daliPreallocatePinnedMemory(1), std::runtime_error);
        return;
    }
    CHECK(daliPreallocateDeviceMemory(std::size_t{1} << 50, 0) == -1);
    CHECK(daliPreallocateDeviceMemory(1 << 20, -1) == 0);
    CHECK(daliPreallocatePinnedMemory(1 << 20) == 0);
}

TEST_CASE("DALI's plugins are found in folders and through the environment", "[capi][dali][plugin]") {
    const TemporaryFolder folder;
    for (const char* const name : {"good/below", "bad/below"}) std::filesystem::create_directories(folder / name);
    const std::filesystem::path plugin = folder / "good/below/libdali_histogram.so";
    std::filesystem::create_symlink(
        std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../lib/libhistogram-plugin.so", plugin);
    writeFile(folder / "good/libother.so", "not a library");
    writeFile(folder / "bad/below/libdali_text.so", "not a library");

    daliLoadPluginDirectory((folder / "absent").c_str());
    daliLoadPluginDirectory((folder / "good").c_str());
    CHECK_REFUSED(daliLoadPluginDirectory((folder / "bad").c_str()), std::runtime_error, "libdali_text.so");
    CHECK_REFUSED(daliLoadLibrary((folder / "good/libother.so").c_str()), std::runtime_error, "libother.so");
    daliLoadLibrary(plugin.c_str());

    PipelineGraph graph;
    graph.output(graph.add("Histogram", {graph.input("x")}, {{"bins", 3}}));
    DaliPipeline pipeline{serializePipeline(graph, {})};
    pipeline.feed("x", rowOf({0, 1, 4, 255}, DType::U8));
    CHECK(pipeline.runAndRead().values() == std::vector<double>{2, 2, 0});

    std::string paths = plugin.string() + "::" + (folder / "good").string();
    setenv("DALI_PRELOAD_PLUGINS", paths.c_str(), 1);
    CHECK_NOTHROW(daliLoadDefaultPlugins());
    setenv("DALI_PRELOAD_PLUGINS", paths.append(":").append(folder / "bad").c_str(), 1);
    CHECK_REFUSED(daliLoadDefaultPlugins(), std::runtime_error, "libdali_text.so");
    unsetenv("DALI_PRELOAD_PLUGINS");
    CHECK_NOTHROW(daliLoadDefaultPlugins());
}
