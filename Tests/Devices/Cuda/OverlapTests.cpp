// Keel's kernels read some of their operands before their predecessor has ended, but never after an application's.

#include <cuda_runtime_api.h>

#include <catch2/generators/catch_generators_range.hpp>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "Devices/Cuda/Probes.h"
#include "Support/Checks.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;

/// Each is one node, with an operand that its first kernel would like to read early.
struct EarlyRead {
    std::string operand;
    std::function<Value(Graph&)> build;
};

Value decode(Graph& graph) {
    const Sequences sequences{
        graph.input("positions", DType::I32, {2}), {}, graph.input("table", DType::I32, {2, 1}), 2};
    return attention(graph.input("x", DType::BF16, {2, 192}), "self", sequences, {1, 1, 64});
}

auto bothWays(DType type, int headSize) {
    return [=](Graph& graph) {
        return bidirectionalAttention(graph.input("x", type, {40, std::int64_t{3} * headSize}), "self",
                                      graph.input("offsets", DType::I32, {3}), {1, headSize});
    };
}

auto multiply(std::int64_t rows) {
    return [=](Graph& graph) { return linear(graph.input("x", DType::BF16, {rows, 64}), "fc", {.features = 32}); };
}

std::vector<EarlyRead> earlyReads() {
    return {{"positions", decode},
            {"table", decode},
            {"self.cache", decode},
            {"offsets", bothWays(DType::F32, 64)},
            {"offsets", bothWays(DType::BF16, 64)},
            {"offsets", bothWays(DType::BF16, 32)},
            {"fc.weight", multiply(1)},
            {"fc.weight", multiply(40)},
            {"norm.weight", [](Graph& graph) { return normalize(graph.input("x", DType::BF16, {2, 64}), {"norm"}); }}};
}

enum class Writer : std::uint8_t { BeforeRun, InCallersGraph, InNode };

}  // namespace

TEST_CASE("A kernel sees all that an application's kernel wrote just before it", "[cuda][overlap]") {
    contextOn(Cuda::id);
    CudaExecutionContext context{Cuda::id};
    cudaStream_t stream = context.getStream();
    const EarlyRead early = GENERATE(from_range(earlyReads()));
    const Writer writer = GENERATE(Writer::BeforeRun, Writer::InCallersGraph, Writer::InNode);
    CAPTURE(early.operand, writer);

    std::function<void(cudaStream_t)> write;
    Graph graph{context.getSpec()};
    if (writer == Writer::InNode) {
        softmax(graph.input("before", DType::F32, {1, 8}));
        graph.add("writer", [&](NodeSetup& node) -> Launch {
            node.output(DType::U8, {1});
            return [&](const LaunchContext&) {
                if (write) write(context.getStream());
            };
        });
    }
    graph.output("y", early.build(graph));
    Network network{context, Plan{graph}, RandomWeights{}, {.replay = false}};
    context.fillNormal(network.view("x"), 0, 1);
    if (early.operand == "offsets") network.write("offsets", Ids{0, 9, 40});
    if (early.operand == "positions" || early.operand == "table" || early.operand == "self.cache") {
        network.write("positions", Ids{20, 33});
        network.write("table", Ids{1, 0});
        context.fillNormal(network.view("self.cache"), 0, 1);
    }
    network.run();
    const std::vector<double> expected = download(context, network.view("y"));

    const TensorView operand = network.view(early.operand);
    const Buffer saved = context.allocate(operand.bytes());
    context.copy(saved.data(), operand.data, operand.bytes());
    write = [&](cudaStream_t on) { copyLate(on, operand.data, saved.data(), operand.bytes()); };
    // A first launch loads its kernel, which may take longer than the copy waits.
    for (int round = 0; round < 2; ++round) {
        if (writer == Writer::InCallersGraph) {
            REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
        }
        for (const TensorView& stale : {operand, network.view("y")}) context.fillBytes(stale.data, 0, stale.bytes());
        if (writer != Writer::InNode) write(stream);
        network.run();
        if (writer == Writer::InCallersGraph) {
            cudaGraph_t captured = nullptr;
            cudaGraphExec_t executable = nullptr;
            REQUIRE(cudaStreamEndCapture(stream, &captured) == cudaSuccess);
            REQUIRE(cudaGraphInstantiate(&executable, captured) == cudaSuccess);
            REQUIRE(cudaGraphLaunch(executable, stream) == cudaSuccess);
            cudaGraphExecDestroy(executable);
            cudaGraphDestroy(captured);
        }
        CHECK((download(context, network.view("y")) == expected));
    }
}

// Attention's early reads hold up the product's loads from its ring, which TMA must not refill meanwhile.
TEST_CASE("A product gives the same bits while attention starts beside it", "[cuda][overlap]") {
    const auto context = contextOn(Cuda::id);
    Graph graph{context->getSpec()};
    const Quantization format = GENERATE(Quantization::None, Quantization::Fp8, Quantization::Int4);
    const Value qkv =
        linear(graph.input("x", DType::BF16, {1, 4096}), "qkv", {.features = 6144, .quantization = format});
    const Sequences sequences{graph.input("positions", DType::I32, {1}), graph.input("offsets", DType::I32, {2}),
                              graph.input("table", DType::I32, {1, 8}), 8};
    graph.output("qkv", qkv);
    graph.output("y", attention(qkv, "self", sequences, {32, 8, 128}));
    Network network{*context, Plan{graph}, RandomWeights{}};
    context->fillNormal(network.view("x"), 0, 1);
    network.write("positions", Ids{300});
    network.write("offsets", Ids{0, 1});
    network.write("table", Ids{0, 1, 2, 3, 4, 5, 6, 7});

    std::set<std::vector<std::uint16_t>> results;
    for (int run = 0; run < 200; ++run) {
        network.run();
        std::vector<std::uint16_t> bits(6144);
        context->download(std::as_writable_bytes(std::span{bits}), network.view("qkv").data);
        results.insert(bits);
    }
    CHECK(results.size() == 1);
}
