#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

std::filesystem::path builtLibrary(const std::string& name) {
    return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib" / name;
}

}  // namespace

TEMPLATE_TEST_CASE("A plugin's operator runs in a pipeline, also a serialized one", "[pipeline][plugin]", Cpu, Cuda) {
    contextOn(TestType::id);
    PipelineGraph built{.types = loadPlugin(builtLibrary("libhistogram-plugin.so"))};
    const Edge x = built.input("x");
    built.output(built.add("Histogram", {TestType::id.type == DeviceType::Cuda ? x.gpu() : x}, {{"bins", 3}}));

    auto [graph, options] = parsePipeline(serializePipeline(built, {.batchSize = 2}));
    CHECK_REFUSED((Pipeline{graph, options}), std::invalid_argument, "(Histogram): Keel has no operator");
    graph.types = built.types;
    Pipeline pipeline{graph, options};
    pipeline.feed("x", HostBatch::of(DType::F32, {{1}}, {0}).view());
    pipeline.feed("x", HostBatch::of(DType::U8, {{4}, {2}}, {0, 1, 4, 255, 2, 2}).view());
    pipeline.prefetch();
    CHECK_REFUSED(pipeline.next(), BatchError, "a histogram takes one input, of uint8");
    CHECK(fetch(pipeline)[0].values() == std::vector<double>{2, 2, 0, 0, 0, 2});

    graph.operators.back().arguments["bins"] = 0;
    CHECK_REFUSED((Pipeline{graph, options}), std::invalid_argument, "'bins' must be from 1 to 256");
}

TEST_CASE("A library that is no plugin of this version is refused by name", "[pipeline][plugin]") {
    const TemporaryFolder folder;
    writeFile(folder / "text.so", "not a library");
    CHECK_REFUSED(loadPlugin(folder / "text.so"), std::runtime_error, "text.so");
    CHECK_REFUSED(loadPlugin("libm.so.6"), std::runtime_error, "No such file");
    CHECK_REFUSED(loadPlugin(builtLibrary("libkeel_c.so.1")), std::runtime_error, "no keelPlugin entry point");
    CHECK_REFUSED(loadPlugin(builtLibrary("libfuture-plugin.so")), std::runtime_error, "built for version 3");
}
