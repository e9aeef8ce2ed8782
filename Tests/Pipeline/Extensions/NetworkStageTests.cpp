#include <cstdint>
#include <stdexcept>
#include <vector>

#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

/// y = (the sum of x, its first element) + (10, 20), for up to 2 or up to 8 rows.
Network summing(IExecutionContext& context) {
    std::vector<Graph> graphs;
    for (const std::int64_t rows : {8, 2}) {
        Graph& graph = graphs.emplace_back(context.getSpec());
        graph.output("y", linear(graph.input("x", DType::F32, {rows, 4}), "fc", {.features = 2}));
    }
    HostWeights weights;
    weights.add("fc.weight", DType::F32, {2, 4}, std::vector<double>{1, 1, 1, 1, 1, 0, 0, 0});
    weights.add("fc.bias", DType::F32, {2}, std::vector<double>{10, 20});
    return {context, Plan{graphs}, weights};
}

PipelineGraph around(Network& network) {
    PipelineGraph graph{.types = {networkStage("Sum", network, {"x"}, {"y"})}};
    const Edge x = graph.input("x");
    graph.output(graph.add("Sum", {network.context().getDeviceId().type == DeviceType::Cuda ? x.gpu() : x}));
    return graph;
}

}  // namespace

TEMPLATE_TEST_CASE("A network is a stage, for batches of any size", "[pipeline][executor]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Network network = summing(*context);
    const std::size_t allocations = context->getMemoryUse().allocations;
    Pipeline pipeline{around(network), {.batchSize = 8}};

    std::vector<std::vector<double>> expected;
    for (int batch = 0; batch < 50; ++batch) {
        std::vector<double> x;
        expected.emplace_back();
        for (int sample = 0; sample <= batch % 8; ++sample) {
            x.insert(x.end(), {1.0 * batch, 1.0 * sample, 1, 2});
            expected.back().insert(expected.back().end(), {batch + sample + 13.0, batch + 20.0});
        }
        pipeline.feed("x", HostBatch::of(DType::F32, TensorListShape::uniform(x.size() / 4, {2, 2}), x).view());
        pipeline.run();
    }
    for (const std::vector<double>& y : expected) CHECK(fetch(pipeline)[0].values() == y);
    CHECK(context->getMemoryUse().allocations == allocations);
}

TEST_CASE("A network stage refuses what its network cannot take", "[pipeline][executor]") {
    const auto context = contextOn(Cpu::id);
    Network network = summing(*context);
    CHECK_REFUSED((Pipeline{around(network), {.batchSize = 9}}), std::invalid_argument, "takes up to 8 samples");
    PipelineGraph misnamed = around(network);
    misnamed.types = {networkStage("Sum", network, {"x"}, {"z"})};
    CHECK_REFUSED((Pipeline{misnamed, {}}), std::invalid_argument, "no tensor named 'z'");

    Pipeline pipeline{around(network), {.batchSize = 2}};
    pipeline.feed("x", HostBatch::of(DType::F32, {{4}, {1}}, {1, 2, 3, 4, 5}).view());
    pipeline.run();
    CHECK_REFUSED(pipeline.next(), BatchError, "sample 1: the network's 'x' takes fp32 [4], found fp32 [1]");
}
