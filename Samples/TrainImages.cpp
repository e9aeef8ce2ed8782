// Trains a small residual network on image files, which lie in a folder for each class, and then runs what it saved.
// Usage: sample-train-images TRAINING_FOLDER VALIDATION_FOLDER WEIGHTS.safetensors [DEVICES]

#include <algorithm>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

import Keel;

using namespace keel;

constexpr int batchSize = 32;
constexpr int side = 32;
constexpr int epochs = 10;
constexpr Activation relu = Activation::Relu;

bool isGpu(const DeviceSpec& target) {
    return target.type == DeviceType::Cuda;
}

DType typeOn(const DeviceSpec& target) {
    return isGpu(target) ? DType::BF16 : DType::F32;
}

Value layer(const Value& x, const std::string& name, ConvolutionOptions options) {
    options.size = 3;
    options.padding = 1;
    options.bias = false;
    options.batchNorm = BatchNorm{name + ".norm"};
    return convolution(x, name + ".conv", options);
}

/// The same code serves training, validation and inference. The graph's purpose gives each layer its form.
Value logitsOf(Graph& graph, std::int64_t classes) {
    Value x = graph.input("pixels", typeOn(graph.target()), {batchSize, 3, side, side});
    x = maxPool(layer(x, "stem", {.features = 16, .activation = relu, .channelsFirst = true}));
    const Value inner = layer(x, "first", {.features = 16, .activation = relu});
    x = layer(inner, "second", {.features = 16, .residual = x, .activation = relu});
    x = layer(x, "down", {.features = 32, .stride = 2, .activation = relu});
    const Value logits = linear(globalPool(x), "head", {.features = classes});
    graph.output("guesses", argMax(logits));
    return logits;
}

/// Batches of pixels and labels. For training, each rank has its own files, which are shuffled, cropped and mirrored.
Pipeline imagesIn(const std::string& folder, const IExecutionContext& context, bool augments) {
    const DeviceSpec& target = context.getSpec();
    const Rank rank = augments ? target.rank : Rank{};
    PipelineGraph graph;
    const auto [files, labels] = graph.add<2>("readers__File", {},
                                              {{"name", "reader"},
                                               {"file_root", folder},
                                               {"random_shuffle", augments},
                                               {"shard_id", rank.index},
                                               {"num_shards", rank.count}});
    Edge images = graph.add("decoders__Image", {files}, {{"device", isGpu(target) ? "mixed" : "cpu"}});
    images = augments ? graph.add("RandomResizedCrop", {images}, {{"size", {side, side}}, {"random_area", {0.5, 1.0}}})
                      : graph.add("Resize", {images}, {{"resize_shorter", side}});
    const Edge mirror = graph.add("random__CoinFlip", {}, {{"probability", augments ? 0.5 : 0.0}});
    graph.output(
        graph.add("CropMirrorNormalize", {images},
                  {{"crop", {side, side}}, {"mean", 128}, {"std", 64}, {"mirror", mirror}, {"dtype", typeOn(target)}}));
    graph.output(labels);

    Pipeline pipeline{graph, {.batchSize = batchSize, .device = context.getDeviceId(), .seed = 1 + rank.index}};
    pipeline.prefetch();
    return pipeline;
}

/// The percentage of a folder's images whose labels `guess` gets right.
double accuracyOn(const std::string& folder, const IExecutionContext& context,
                  const std::function<std::vector<std::int32_t>(const PipelineOutputs&)>& guess) {
    Pipeline pipeline = imagesIn(folder, context, false);
    const std::int64_t images = pipeline.readerInfo("reader").samples;
    int right = 0;
    for (std::int64_t left = images; left > 0; left -= batchSize) {
        const PipelineOutputs batch = pipeline.next();
        pipeline.run();
        const std::vector<std::int32_t> guesses = guess(batch);
        for (int i = 0; i < batchSize && i < left; ++i) right += guesses[i] == *batch[1][i].as<std::int32_t>() ? 1 : 0;
    }
    return 100.0 * right / static_cast<double>(images);
}

void train(IExecutionContext& context, const std::string& folder, const std::string& validation, std::int64_t classes,
           const std::string& file) {
    const DeviceSpec& target = context.getSpec();
    Pipeline pipeline = imagesIn(folder, context, true);
    const std::int64_t steps =
        std::max<std::int64_t>(pipeline.readerInfo("reader").samples / batchSize / target.rank.count, 1);

    const auto loss = [classes](Graph& graph) {
        return crossEntropy(logitsOf(graph, classes), graph.input("labels", DType::I32, {batchSize}));
    };
    const Optimizer optimizer{.learningRate = 0.01, .schedule = Schedule::Cosine, .totalSteps = epochs * steps};
    Trainer trainer{context, loss, RandomWeights{}, {.optimizer = optimizer, .validates = true}};
    // The trainer is idle whenever this is called, so a batch can go straight into its inputs.
    const auto feed = [&](const PipelineOutputs& batch) {
        batch.copy(0, trainer.view("pixels").data, {.onGpu = isGpu(target)});
        batch.copy(1, trainer.view("labels").data, {.onGpu = isGpu(target)});
    };
    const auto guess = [&](const PipelineOutputs& batch) {
        feed(batch);
        trainer.validate();
        return trainer.read<std::int32_t>("guesses");
    };

    std::ostream out{target.rank.isFirst() ? std::cout.rdbuf() : nullptr};
    out << "before training: " << accuracyOn(validation, context, guess) << "% right\n";
    for (int epoch = 1; epoch <= epochs; ++epoch) {
        double sum = 0;
        for (std::int64_t step = 0; step < steps; ++step) {
            feed(pipeline.next());
            pipeline.run();  // Later batches are decoded while this step runs.
            sum += trainer.result(trainer.step()).loss;
        }
        out << "epoch " << epoch << ", loss " << sum / static_cast<double>(steps) << ": "
            << accuracyOn(validation, context, guess) << "% right\n";
    }
    trainer.saveWeights(file);
}

int main(int argc, char** argv) try {
    if (argc < 4) throw std::invalid_argument("name a folder to train on, one to validate on, and a file to write");
    const std::int64_t classes = std::ranges::count_if(std::filesystem::directory_iterator{argv[1]},
                                                       [](const auto& entry) { return entry.is_directory(); });
    const auto context = joinRanks(argc > 4 ? argv[4] : "");  // Such as "cuda:0,cuda:1".
    forEachRank(*context, [&](IExecutionContext& rank) { train(rank, argv[1], argv[2], classes, argv[3]); });
    const DeviceSpec& target = context->getSpec();
    if (!target.rank.isFirst()) return 0;

    Graph graph{target};
    logitsOf(graph, classes);
    Network network{*context, Plan{graph}, SafeTensors{argv[3]}};
    const auto guess = [&](const PipelineOutputs& batch) {
        batch.copy(0, network.view("pixels").data, {.onGpu = isGpu(target)});
        network.run();
        return network.read<std::int32_t>("guesses");
    };
    std::cout << "from the saved weights: " << accuracyOn(argv[2], *context, guess) << "% right\n";
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
