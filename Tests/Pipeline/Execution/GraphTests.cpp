// What a pipeline refuses at creation, and how arguments reach an operator.

#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

/// Gives each sample the values of its arguments.
class Echo final : public BatchOperator {
public:
    explicit Echo(const OperatorSetup& setup)
        : first_(setup.perSample("a", {-1})),
          second_(setup.perSample("b", {-2})),
          mode_(setup.choice("mode", {"x", "y"})) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        return {{DType::F64, TensorListShape::uniform(workspace.batchSize, {3})}};
    }
    void run(const Workspace& workspace) override {
        for (std::size_t i = 0; i < workspace.batchSize; ++i) {
            auto* const values = workspace.outputs[0][i].as<double>();
            values[0] = first_.scalar(workspace, i);
            values[1] = second_.values(workspace, i).back();
            values[2] = static_cast<double>(mode_);
        }
    }

private:
    SampleArgument first_;
    SampleArgument second_;
    std::size_t mode_;
};

PipelineGraph withEcho() {
    return {.types = {{.name = "Echo",
                       .make = makeOperator<Echo>,
                       .parameters = {{"a", Parameter::Integer, Parameter::PerSample},
                                      {"b", Parameter::Reals, Parameter::PerSample},
                                      {"mode", Parameter::Text}},
                       .inputs = {0, 0},
                       .backends = {Backend::Cpu}}}};
}

void checkRefused(const std::string& words, const std::function<Edge(PipelineGraph&)>& build,
                  const PipelineOptions& options = {}) {
    const auto make = [&] {
        PipelineGraph graph = withEcho();
        graph.output(build(graph));
        return Pipeline{graph, options};
    };
    CHECK_REFUSED(make(), std::invalid_argument, words);
}

}  // namespace

TEST_CASE("Arguments reach an operator as constants, defaults or per sample", "[pipeline][executor]") {
    PipelineGraph graph = withEcho();
    graph.output(graph.add("Echo"));
    graph.output(graph.add("Echo", {}, {{"a", true}, {"b", {1, 2}}, {"mode", "y"}, {"_module", "any"}}));
    graph.output(graph.add("Echo", {}, {{"b", graph.input("p")}, {"a", graph.input("q")}}));
    Pipeline pipeline{graph, {.batchSize = 2}};
    pipeline.feed("p", HostBatch::of(DType::F16, {{1}, {2}}, {0.5, 0, 1.5}).view());
    pipeline.feed("q", HostBatch::of(DType::I64, {TensorShape{}, TensorShape{}}, {7, 8}).view());
    pipeline.run();
    const std::vector<HostBatch> outputs = fetch(pipeline);
    CHECK(outputs[0].values(1) == std::vector<double>{-1, -2, 0});
    CHECK(outputs[1].values(1) == std::vector<double>{1, 2, 1});
    CHECK(outputs[2].values() == std::vector<double>{7, 0.5, 0, 8, 1.5, 0});

    const HostBatch ragged = HostBatch::of(DType::I32, {{1}, {2}}, {1, 2, 3});
    for (const char* const name : {"p", "q"}) pipeline.feed(name, ragged.view());
    pipeline.run();
    CHECK_REFUSED(pipeline.next(), BatchError, "sample 1: the argument 'a' needs one value, found 2");
}

TEST_CASE("What a pipeline cannot run is refused at creation, by name", "[pipeline][executor]") {
    const auto echo = [](const OperatorArguments& arguments) {
        return [arguments](PipelineGraph& graph) { return graph.add("Echo", {}, arguments); };
    };
    checkRefused("operator '__Warp_0' (Warp): Keel has no operator", [](PipelineGraph& g) { return g.add("Warp"); });
    checkRefused("(Echo): the argument 'colour' is not supported", echo({{"colour", 1}}));
    checkRefused("'a' needs whole numbers", echo({{"a", 0.5}}));
    checkRefused("'a' needs one value, found 2", echo({{"a", {1, 2}}}));
    checkRefused("'b' needs numbers", echo({{"b", "1"}}));
    checkRefused("(Echo): the argument 'mode' is 'z'; expected one of x, y", echo({{"mode", "z"}}));
    checkRefused("'mode' cannot differ from sample to sample", echo({{"mode", Edge{"x"}}}));
    checkRefused("no earlier operator writes 'x'", echo({{"a", Edge{"x"}}}));
    checkRefused("cannot run as 'mixed'", echo({{"device", "mixed"}}));
    checkRefused("'device' is 'tpu'", echo({{"device", "tpu"}}));
    checkRefused("number of inputs is 1; expected 0", [](PipelineGraph& g) { return g.add("Echo", {g.input("x")}); });
    checkRefused("number of outputs is 2; expected 1", [](PipelineGraph& g) { return g.add<2>("Echo")[0]; });
    checkRefused("its name is taken", [](PipelineGraph& g) { return g.input(g.input("x").name); });
    checkRefused("output 0: no earlier operator writes 'y'", [](PipelineGraph&) { return Edge{"y"}; });
    checkRefused("'layout' needs a letter",
                 [](PipelineGraph& g) { return g.input("x", {.rank = 2, .layout = "HWC"}); });
    checkRefused("'dtype' is 12", [](PipelineGraph& g) { return g.input("x", {}, {{"dtype", 12}}); });
    checkRefused("needs a GPU", [](PipelineGraph& g) { return g.input("x").gpu(); }, {.device = DeviceId::cpu()});
    checkRefused("batch size must be from 1", echo({}), {.batchSize = 0});
    checkRefused("queue depth must be from 1", echo({}), {.depth = 0});
    CHECK_REFUSED((Pipeline{PipelineGraph{}, {}}), std::invalid_argument, "needs an output");
}
