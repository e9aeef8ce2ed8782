#include <zlib.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "Pipeline/Serialization/Checkpoint.h"
#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test.Batches;

namespace keel::test {
namespace {

using namespace std::string_literals;
using pipeline::decodeCheckpoint;
using pipeline::fingerprintOf;

const std::filesystem::path classFolders = "Tests/Data/Dali/file_reader/data";

/// Five files, their labels, and eight coins for each.
PipelineGraph trainingGraph(OperatorArguments reader, const std::filesystem::path& root = sourcePath(classFolders)) {
    PipelineGraph graph;
    reader["file_root"] = root.string();
    for (const Edge& edge : graph.add<2>("readers__File", {}, std::move(reader))) graph.output(edge);
    graph.output(graph.add("random__CoinFlip", {}, {{"shape", 8}}));
    return graph;
}

/// Keeps the queue full, so that the pipeline is always ahead of what it has given.
std::vector<HostBatch> take(Pipeline& pipeline) {
    std::vector<HostBatch> batch = fetch(pipeline);
    pipeline.run();
    return batch;
}

TEST_CASE("A restored pipeline goes on as an uninterrupted one does", "[pipeline][checkpoint]") {
    const PipelineGraph graph = trainingGraph(
        GENERATE(OperatorArguments{}, OperatorArguments{{"random_shuffle", true}},
                 OperatorArguments{{"random_shuffle", true}, {"seed", 3}, {"num_shards", 2}, {"pad_last_batch", true}},
                 OperatorArguments{{"shuffle_after_epoch", true}, {"num_shards", 2}, {"shard_id", 1}}));
    const PipelineOptions options{.batchSize = 2,
                                  .threads = 2,
                                  .seed = GENERATE(std::optional<std::uint64_t>{}, std::optional<std::uint64_t>{4}),
                                  .depth = 3};
    Pipeline original{graph, options};
    std::vector<std::string> checkpoints;
    std::vector<std::vector<HostBatch>> batches;
    original.prefetch();
    for (int i = 0; i < 12; ++i) {
        checkpoints.push_back(original.checkpoint(std::to_string(i)));
        batches.push_back(take(original));
    }

    const SerializedPipeline stored = parsePipeline(serializePipeline(graph, options));
    for (std::size_t first = 0; first < 7; ++first) {
        Pipeline restored{stored.graph, {.batchSize = 2, .threads = 1, .async = first % 2 == 0}};
        CHECK(restored.restore(checkpoints[first]) == std::to_string(first));
        restored.prefetch();
        for (std::size_t i = first; i < batches.size(); ++i) {
            CAPTURE(first, i);
            CHECK(restored.checkpoint(std::to_string(i)) == checkpoints[i]);
            CHECK((take(restored) == batches[i]));
        }
    }
}

TEST_CASE("A checkpoint follows a data set that moves, but not one that changes", "[pipeline][checkpoint]") {
    const PipelineOptions options{.threads = 1};
    const std::string checkpoint = Pipeline{trainingGraph({}), options}.checkpoint();
    const TemporaryFolder moved{sourcePath(classFolders)};
    const auto restore = [&] { Pipeline{trainingGraph({}, moved.path()), options}.restore(checkpoint); };
    CHECK_NOTHROW(restore());

    SECTION("a file is renamed") {
        rename(moved / "cat/a.jpg", moved / "cat/b.jpg");
    }
    SECTION("a file is added") {
        writeFile(moved / "cat/b.jpg", "x");
    }
    SECTION("the labels shift") {
        create_directory(moved / "bat");
    }
    CHECK_REFUSED(restore(), std::invalid_argument, "names or labels have changed: it had '5 files");
}

TEST_CASE("A checkpoint of version 1 still opens, and gives the batches that it gave then", "[pipeline][checkpoint]") {
    Pipeline pipeline{trainingGraph({{"random_shuffle", true}}), {.batchSize = 8, .threads = 1}};
    CHECK(pipeline.restore(readFile(sourcePath("Tests/Data/Pipeline/Serialization/version1.checkpoint"))) == "step 3");
    pipeline.run();
    const std::vector<HostBatch> batch = fetch(pipeline);
    CHECK(batch[1].values() == std::vector<double>{0, 0, 1, 2, 0, 1, 0, 1});
    CHECK(batch[2].values(0) == std::vector<double>{0, 1, 1, 1, 1, 1, 1, 0});
}

TEST_CASE("Damaged, foreign and later checkpoints are told apart", "[pipeline][checkpoint]") {
    const pipeline::Checkpoint checkpoint{1, UINT64_MAX, 1ULL << 40, {{"a", "\0\1"s}, {"b\0"s, "c"}}, "\0mine"s};
    const std::string bytes = pipeline::encodeCheckpoint(checkpoint);
    CHECK(decodeCheckpoint(bytes) == checkpoint);

    for (std::size_t i = 0; i < bytes.size(); ++i) {
        CAPTURE(i);
        CHECK_REFUSED(decodeCheckpoint(bytes.substr(0, i)), std::invalid_argument, "damaged or cut off");
        for (int bit = 0; bit < 8; ++bit) {
            std::string flipped = bytes;
            flipped[i] = static_cast<char>(flipped[i] ^ 1 << bit);
            CHECK_REFUSED(decodeCheckpoint(flipped), std::invalid_argument, "damaged or cut off");
        }
    }
    CHECK_REFUSED(decodeCheckpoint(bytes + "\n"), std::invalid_argument, "damaged or cut off");

    for (const std::string& foreign : {"{}"s, std::string(20, '\0') + "x", serializePipeline(trainingGraph({}), {}),
                                       readFile(sourcePath("Tests/Data/Pipeline/Serialization/dali.checkpoint"))}) {
        CHECK_REFUSED(decodeCheckpoint(foreign), std::invalid_argument, "not a checkpoint that Keel wrote");
    }

    std::string later = "\2\0\0\0\3\0\0\0new"s;
    const uLong checksum = crc32_z(0, reinterpret_cast<const Bytef*>(later.data()), later.size());
    for (int shift = 0; shift < 32; shift += 8) later += static_cast<char>(checksum >> shift);
    CHECK_REFUSED(decodeCheckpoint("KEELCKPT" + later), std::invalid_argument, "version 2, and this Keel reads 1");
}

TEST_CASE("A pipeline and its GPU twin have one fingerprint", "[pipeline][checkpoint]") {
    std::set<std::uint64_t> fingerprints;
    for (const auto& folder : std::filesystem::directory_iterator{sourcePath("Tests/Data/Dali")}) {
        if (!folder.is_directory()) continue;
        const auto of = [&](const char* name) {
            return fingerprintOf(parsePipeline(readFile(folder.path() / name)).graph, 3);
        };
        CHECK(of("pipeline.pb") == of("pipeline_gpu.pb"));
        fingerprints.insert(of("pipeline.pb"));
    }
    CHECK(fingerprints.size() == 17);
}

TEST_CASE("A fingerprint changes with all that changes the batches, and nothing else", "[pipeline][checkpoint]") {
    PipelineGraph base;
    const Edge a = base.input("a");
    const Edge b = base.input("b");
    base.output(base.add("Own", {a, b}, {{"size", {1, 2}}, {"scale", 0.5}, {"mode", "x"}, {"each", a}}));
    const auto with = [&](const std::function<void(PipelineGraph&, OperatorSpec&)>& change) {
        PipelineGraph graph = base;
        change(graph, graph.operators.back());
        return fingerprintOf(graph, 4);
    };
    const auto withArgument = [&](const std::string& name, const Argument& value) {
        return with([&](PipelineGraph&, OperatorSpec& spec) { spec.arguments[name] = value; });
    };

    CHECK(withArgument("size", {1.0, 2.0}) == fingerprintOf(base, 4));
    CHECK(withArgument("_origin_stack_lineno", {7}) == fingerprintOf(base, 4));
    CHECK(withArgument("bytes_per_sample_hint", 100) == fingerprintOf(base, 4));

    const std::vector<std::uint64_t> all{fingerprintOf(base, 4),
                                         fingerprintOf(base, 5),
                                         withArgument("size", {2, 1}),
                                         withArgument("size", {1, 2, 0}),
                                         withArgument("scale", 0.25),
                                         withArgument("mode", "y"),
                                         withArgument("each", b),
                                         withArgument("each", "a"),
                                         withArgument("seed", 1),
                                         withArgument("file_root", "only the reader's is checked otherwise"),
                                         with([](PipelineGraph&, OperatorSpec& spec) { spec.type = "Other"; }),
                                         with([&](PipelineGraph&, OperatorSpec& spec) { spec.inputs = {b, a}; }),
                                         with([&](PipelineGraph& graph, OperatorSpec&) { graph.output(a); }),
                                         with([](PipelineGraph& graph, OperatorSpec&) { graph.input("c"); })};
    CHECK(std::set(all.begin(), all.end()).size() == all.size());
}

}  // namespace
}  // namespace keel::test
