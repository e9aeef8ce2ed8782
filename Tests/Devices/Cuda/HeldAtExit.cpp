// A program that returns from main with a model still alive and a pipeline still at work, which must end quietly.

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

import Keel;

namespace {

std::unique_ptr<keel::IExecutionContext> context;
std::optional<keel::Generator> generator;
std::optional<keel::Pipeline> pipeline;

}  // namespace

int main(int /*argc*/, char** argv) try {
    context = keel::makeContext(keel::DeviceId::cuda(0));
    // This one is destroyed after the libraries that are loaded below have run their own exit handlers.
    static const auto drawing = keel::makeContext(keel::DeviceId::cuda(0));
    drawing->seed(1);
    dynamic_cast<keel::CudaExecutionContext&>(*drawing).getCublasLtHandle();

    generator.emplace(*context, argv[1]);
    generator->generate({.prompt = {1, 2, 3}}, [](int) { return false; });

    keel::PipelineGraph graph;
    graph.output(graph.add("random__Uniform", {}, {{"shape", {64, 64}}, {"device", "gpu"}}));
    pipeline.emplace(graph, keel::PipelineOptions{.batchSize = 4, .device = context->getDeviceId()});
    pipeline->prefetch();
    return 0;
} catch (...) {
    return 1;
}
