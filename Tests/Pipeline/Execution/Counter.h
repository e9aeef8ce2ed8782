#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "Pipeline/PipelineGraph.h"

namespace keel::test {

/// A source whose sample n is n, repeated a number of times that varies. It calls `onRun` before each batch.
class Counter final : public BatchOperator {
public:
    using Hook = std::function<void(const Workspace&)>;

    static std::int64_t lengthOf(std::uint64_t sample) { return static_cast<std::int64_t>(sample * 7919 % 1000); }

    /// The values of a batch.
    static std::vector<double> expected(std::uint64_t firstSample, std::size_t samples) {
        std::vector<double> values;
        for (std::uint64_t n = firstSample; n < firstSample + samples; ++n)
            values.insert(values.end(), lengthOf(n), static_cast<double>(n));
        return values;
    }

    static Edge addTo(PipelineGraph& graph, const Hook& onRun = {}) {
        graph.types.push_back({.name = "Counter",
                               .make = [onRun](const OperatorSetup&) { return std::make_unique<Counter>(onRun); },
                               .inputs = {0, 0},
                               .backends = {Backend::Cpu}});
        return graph.add("Counter", {}, {{"name", "counter"}});
    }

    explicit Counter(Hook onRun) : onRun_(std::move(onRun)) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        std::vector<TensorShape> shapes(workspace.batchSize);
        for (std::size_t i = 0; i < shapes.size(); ++i) shapes[i] = {lengthOf(workspace.firstSample + i)};
        return {{DType::I32, shapes}};
    }

    void run(const Workspace& workspace) override {
        if (onRun_) onRun_(workspace);
        workspace.kernel.cpu.threads->forEach(static_cast<std::int64_t>(workspace.batchSize), [&](std::size_t i, int) {
            const TensorView sample = workspace.outputs[0][i];
            std::fill_n(sample.as<std::int32_t>(), sample.shape[0], workspace.firstSample + i);
        });
    }

private:
    Hook onRun_;
};

}  // namespace keel::test
