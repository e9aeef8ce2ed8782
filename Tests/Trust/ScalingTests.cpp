// Ten times the usual size takes about ten times the time and the memory.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

/// The work returns the bytes that it held. A quadratic cost would be a hundredfold; the rest allows for caches and
/// for a coarse clock.
void checkProportion(int usual, const std::function<std::size_t(int)>& work) {
    struct Cost {
        std::clock_t ticks = std::numeric_limits<std::clock_t>::max();
        std::size_t bytes = 0;
    };
    const auto costOf = [&](int size) {
        Cost cost;
        for (int attempt = 0; attempt < 3; ++attempt) {
            const std::clock_t start = std::clock();
            cost.bytes = work(size);
            cost.ticks = std::min(cost.ticks, std::clock() - start);
        }
        return cost;
    };
    const Cost small = costOf(usual);
    const Cost large = costOf(10 * usual);
    CHECK(large.ticks < 30 * small.ticks + CLOCKS_PER_SEC / 50);
    CHECK(large.bytes <= 11 * small.bytes);
}

}  // namespace

TEST_CASE("Costs are in proportion to a graph's nodes and a file's tensors", "[scaling]") {
    checkProportion(1000, [](int layers) {
        CpuExecutionContext context{Cpu::id, 1};
        Graph graph{context.getSpec()};
        const Value first = activate(graph.input("x", DType::F32, {1, 4}), Activation::Relu);
        Value x = first;
        for (int layer = 0; layer < layers; ++layer)
            x = linear(x, std::to_string(layer), {.features = 4, .residual = first});
        graph.output("y", x);
        const Plan plan{graph};

        const TemporaryFolder folder;
        SafeTensors::write(folder / "model.safetensors", *Network{context, plan, RandomWeights{}}.storedWeights());
        Network{context, plan, SafeTensors{folder.path()}}.run();
        return plan.footprint().networkBytes();
    });
}

TEST_CASE("Costs are in proportion to the texts that an encoder is given", "[scaling]") {
    CpuExecutionContext context{Cpu::id, 1};
    TextEncoder encoder{context, sourcePath("Tests/Data/Models/bert-classifier")};
    checkProportion(256, [&](int texts) {
        encoder.embed(std::vector<std::string>(texts, "the keel"));
        return context.getMemoryUse().deviceBytes;
    });
}

TEST_CASE("Costs are in proportion to a pipeline's batch size, and to its operators", "[scaling]") {
    const auto run = [](int samples, int operators) {
        PipelineGraph graph;
        Edge values = graph.add("random__Uniform", {}, {{"shape", {2, 2, 3}}});
        for (int added = 0; added < operators; ++added) values = graph.add("Flip", {values});
        graph.output(values);
        Pipeline pipeline{graph, {.batchSize = samples, .threads = 1, .async = false}};
        pipeline.run();
        pipeline.next();
        return pipeline.memory().hostBytes;
    };
    checkProportion(4096, [&](int samples) { return run(samples, 2); });
    checkProportion(200, [&](int operators) { return run(1, operators); });
}
