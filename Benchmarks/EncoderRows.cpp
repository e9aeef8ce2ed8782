#include <algorithm>
#include <cmath>
#include <cstdint>
#include <format>
#include <functional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "Bench.h"
#include "Ceilings.h"

import Keel;

namespace keel::bench {
namespace {

constexpr int largeBatch = 256;

// The defaults of both families are their base size.
constexpr std::int64_t width = 768;
constexpr std::int64_t mlpWidth = 3072;
constexpr std::int64_t tokensPerImage = 197;

std::string shareOfArithmetic(const Run& run, const ModelConfig& model, std::int64_t tokens, double seconds) {
    const double ceiling = matrixProductRate(DeviceId::parse(run.device).index);
    const auto operations = static_cast<double>(tokens * 2 * model.layers * width * (4 * width + 2 * mlpWidth));
    return std::format("{} tokens; their products alone take {:.2f} ms, {:.0f}%, at the card's {:.0f} TFLOP/s", tokens,
                       1e3 * operations / ceiling, 100 * operations / ceiling / seconds, ceiling / 1e12);
}

void measureBert(Run& run) {
    const ModelConfig model = ModelConfig::fromJson(R"({"model_type": "bert", "dtype": "bfloat16"})");
    CudaExecutionContext context{DeviceId::parse(run.device)};
    TextEncoder encoder{context, model, RandomWeights{}, {.chunk = largeBatch * 128}};
    std::mt19937 random{run.results.size()};

    const auto measure = [&](const std::string& name, int count, const std::function<int(int)>& lengthOf) {
        if (!run.wants(name)) return;
        std::vector<Encoding> texts(count + 1);
        std::int64_t tokens = 0;
        for (int i = 0; i <= count; ++i) {
            texts[i].ids.resize(lengthOf(i));
            std::ranges::generate(texts[i].ids, [&] { return static_cast<std::int32_t>(random() % model.vocabulary); });
            tokens += i < count ? lengthOf(i) : 0;
        }
        const auto timed = std::span<const Encoding>{texts}.first(count);
        const auto all = encoder.embed(texts);
        checkAlike(encoder.embed(timed.last(1)).front(), all[count - 1], all[count]);
        const double seconds = medianSeconds(count == 1 ? 501 : 21, [&] { encoder.embed(timed); });
        run.add({name, 1e3 * seconds, "ms", shareOfArithmetic(run, model, tokens, seconds)});
    };
    measure("bert.b1", 1, [](int) { return 128; });
    measure("bert.b256", largeBatch, [](int) { return 128; });
    // Each length from 8 to 256 about once, in no order.
    measure("bert.ragged", largeBatch, [](int text) { return 8 + text * 97 % 249; });
}

void measureVit(Run& run) {
    const ModelConfig model = ModelConfig::fromJson(R"({"model_type": "vit", "dtype": "bfloat16",
        "architectures": ["ViTForImageClassification"], "num_labels": 1000})");
    CudaExecutionContext context{DeviceId::parse(run.device)};
    ImageEncoder encoder{context, model, RandomWeights{}, {.batch = largeBatch}};
    Network& network = encoder.network();
    const std::size_t largest = network.plan().graphCount() - 1;
    context.fillNormal(network.view("pixels", largest), 0, 1);

    const auto logitsOf = [&](std::size_t graph) {
        network.run(graph);
        return network.read<float>("logits", graph);
    };
    const std::vector<float> all = logitsOf(largest);
    checkAlike(logitsOf(0), all, std::span{all}.subspan(model.labels.size()));
    for (const int images : {1, largeBatch}) {
        const std::string name = std::format("vit.b{}", images);
        if (!run.wants(name)) continue;
        const double seconds = medianSeconds(images == 1 ? 501 : 21, [&] { logitsOf(images == 1 ? 0 : largest); });
        run.add({name, 1e3 * seconds, "ms", shareOfArithmetic(run, model, images * tokensPerImage, seconds)});
    }
}

}  // namespace

void measureEncoders(Run& run) {
    if (run.wantsAnyOf("bert.")) measureBert(run);
    if (run.wantsAnyOf("vit.")) measureVit(run);
}

}  // namespace keel::bench
