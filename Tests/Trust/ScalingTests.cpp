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
#include "Support/Faults.h"
#include "Support/Files.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

/// The work returns the bytes that it held in Keel's blocks. A quadratic cost would be a hundredfold; the rest allows
/// for caches, a coarse clock, and lists that grow by doubling.
void checkProportion(int usual, const std::function<std::size_t(int)>& work) {
    struct Cost {
        std::clock_t ticks = std::numeric_limits<std::clock_t>::max();
        std::size_t bytes = 0;
        std::size_t heapBytes = 0;
    };
    const auto costOf = [&](int size) {
        Cost cost;
        for (int attempt = 0; attempt < 3; ++attempt) {
            const std::clock_t start = std::clock();
            const std::size_t heapBefore = heapBytesRequested();
            cost.bytes = work(size);
            cost.heapBytes = heapBytesRequested() - heapBefore;
            cost.ticks = std::min(cost.ticks, std::clock() - start);
        }
        return cost;
    };
    const Cost small = costOf(usual);
    const Cost large = costOf(10 * usual);
    CHECK(large.ticks < 30 * small.ticks + CLOCKS_PER_SEC / 50);
    CHECK(large.bytes <= 11 * small.bytes);
    CHECK(large.heapBytes < 20 * small.heapBytes);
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

TEST_CASE("Costs are in proportion to the tensors that are live together", "[scaling]") {
    checkProportion(1000, [](int count) {
        Graph graph{DeviceSpec::named("h100")};
        const Value x = graph.input("x", DType::F32, {1, 4});
        std::vector<Value> branches(count, x);
        for (Value& branch : branches) branch = activate(x, Activation::Relu);
        Value sum = x;
        for (const Value& branch : branches) sum = add(sum, branch);
        graph.output("sum", sum);
        return Plan{graph}.footprint().activations;
    });
}

TEST_CASE("Costs are in proportion to the length of a text", "[scaling]") {
    const Tokenizer tokenizer{sourcePath("Tests/Data/Tokenizers") / GENERATE("smollm2", "mistral", "bert")};
    const std::string unit = GENERATE("The keel's laid first: 船, Việt, 1914.\n", "a");
    checkProportion(30'000, [&](int bytes) {
        std::string text;
        while (std::ssize(text) < bytes) text += unit;
        return tokenizer.decode(tokenizer.encode(text)).size();
    });
}

TEST_CASE("Costs are in proportion to a generator's batch", "[scaling]") {
    CpuExecutionContext context{Cpu::id, 1};
    checkProportion(16, [&](int sequences) {
        Generator generator{context, sourcePath("Tests/Data/Models/llama"), {.context = 64, .sequences = sequences}};
        generator.generateAll(std::vector(sequences, Request{{1, 2, 3}, 4}));
        return context.getMemoryUse().deviceBytes;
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
