#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "Training/Regression.h"

using namespace keel;
using namespace keel::test;

namespace {

/// The network of Scripts/Fixtures/make_convolutional.py.
Value logitsOf(Graph& graph, DType type) {
    using enum Activation;
    Value x = cast(graph.input("pixels", DType::F32, {8, 3, 10, 12}), type);
    x = convolution(x, "stem",
                    {.features = 8,
                     .size = 3,
                     .padding = 1,
                     .bias = false,
                     .batchNorm = BatchNorm{"stem_norm"},
                     .activation = Relu,
                     .channelsFirst = true});
    x = maxPool(x, {.size = 3, .stride = 2, .padding = 1});
    x = convolution(
        convolution(x, "depthwise", {.features = 8, .size = 3, .padding = 1, .groups = 8, .activation = Silu}), "mix",
        {.features = 8, .batchNorm = BatchNorm{"mix_norm", 1e-3F, 0.3F}, .residual = x, .activation = Relu});
    x = convolution(x, "down", {.features = 16, .size = 3, .stride = 2, .padding = 1, .activation = Relu});
    x = batchNorm(globalPool(averagePool(x, {.size = 2, .stride = 1})), {"last_norm"});
    const Value logits = linear(x, "head", {.features = 4, .fp32Output = true});
    graph.output("logits", logits);
    return logits;
}

struct Convolutional {
    /// As a LossBuilder.
    Value operator()(Graph& graph) const {
        return crossEntropy(logitsOf(graph, type), graph.input("labels", DType::I32, {8}));
    }

    template <class Runner>
    void write(Runner& runner, const char* name, int batch) const {
        std::vector<std::byte> bytes(runner.view(name).bytes());
        file.read(name, batch * bytes.size(), bytes);
        runner.write(name, bytes);
    }

    /// Returns the losses.
    Numbers train(Trainer& trainer) const {
        Numbers losses;
        for (int step = 0; step < 10; ++step) {
            for (const char* const name : {"pixels", "labels"}) write(trainer, name, step % 2);
            losses.push_back(trainer.result(trainer.step()).loss);
        }
        return losses;
    }

    DType type = DType::F32;
    Optimizer optimizer{.algorithm = Algorithm::Sgd, .learningRate = 0.03, .momentum = 0.9};
    SafeTensors file{sourcePath("Tests/Data/Training/convolutional.safetensors")};
};

}  // namespace

TEMPLATE_TEST_CASE("A CNN with batch norm trains as in PyTorch, and inference loads it", "[training][convolution]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const std::string name = GENERATE("whole", "frozen");
    const bool recomputes = GENERATE(false, true);
    CAPTURE(name, recomputes);
    const Convolutional model;
    TrainerOptions options{.optimizer = model.optimizer, .validates = true, .placement = Placement::Guarded};
    options.policy = [&](std::string_view weight) {
        return ParameterPolicy{.frozen = name == "frozen" && weight.starts_with("stem_norm.")};
    };
    if (recomputes) options.recomputed = {"stem", "mix"};
    Trainer trainer{*context, model, model.file, options};
    CHECK(context->getMemoryUse().deviceBytes == trainer.footprint().whole.total());
    checkClose(model.train(trainer), valuesOf(model.file, name + ".losses"), 2e-5);

    const Numbers logits = valuesOf(model.file, name + ".logits");
    model.write(trainer, "pixels", 0);
    trainer.validate();
    checkClose(download(*context, trainer.view("logits")), logits, 1e-4);

    const HostWeights saved{*trainer.storedWeights()};
    CHECK(saved.names().size() == 21);
    for (const std::string& weight : saved.names()) {
        CAPTURE(weight);
        CHECK(saved.describe(weight).shape == model.file.describe(weight).shape);
        checkClose(valuesOf(saved, weight), valuesOf(model.file, std::string{name}.append(".").append(weight)), 2e-5);
    }

    Graph inference{context->getSpec()};
    logitsOf(inference, DType::F32);
    Network network{*context, Plan{inference}, saved};
    model.write(network, "pixels", 0);
    network.run();
    checkClose(download(*context, network.view("logits")), logits, 1e-4);
}

TEMPLATE_TEST_CASE("A CNN in bf16 stays near PyTorch's fp32, and repeats its bits", "[training][convolution]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const Convolutional model{.type = DType::BF16};
    Trainer first{*context, model, model.file, {.optimizer = model.optimizer}};
    Trainer second{*context, model, model.file, {.optimizer = model.optimizer, .recomputed = {"stem"}}};
    const Numbers losses = model.train(first);
    checkClose(losses, valuesOf(model.file, "whole.losses"), 0.05);
    CHECK(model.train(second) == losses);
    CHECK(valuesOf(*first.storedWeights()) == valuesOf(*second.storedWeights()));
    CHECK(first.view("stem_norm.running_var").type == DType::F32);
}
