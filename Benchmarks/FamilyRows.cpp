// Mixtures of experts and recurrent layers, at the sizes of published models and with random weights.

#include <array>
#include <format>
#include <functional>
#include <string>
#include <string_view>

#include "Bench.h"
#include "Ceilings.h"
#include "Shapes.h"

#include "Decoders.h"

namespace keel::bench {
namespace {

struct Shape {
    std::string_view row;
    std::string_view config;
    std::int64_t width;
    double unchosenBytes;  ///< Of the experts that a token does not go to.
};

constexpr std::array shapes{
    Shape{"qwen3-30b-a3b.bf16", shape_qwen3_30b_a3b, 2048, 48.0 * (128 - 8) * 3 * 768 * 2048 * 2},
    Shape{"gpt-oss-20b", shape_gpt_oss_20b, 2880, 24.0 * (32 - 4) * 3 * 2880 * 2944 * 17 / 32},
    Shape{"qwen3.5-9b.bf16", shape_qwen3_5_9b, 4096, 0}};

/// Random layers soon make all rows alike, which sends them to the same few experts, and that is too easy. So this
/// draws embeddings that outweigh the layers. Each token then has experts of its own, at random.
void routeEvenly(IExecutionContext& context, const Generator& generator, std::int64_t width) {
    constexpr float deviation = 32;
    Graph graph{context.getSpec()};
    const EmbeddingOptions table{generator.config().vocabulary, width, DType::BF16};
    graph.output("row", embedding(graph.input("id", DType::I32, {1}), "embed_tokens", table));
    Network sharing{context, Plan{graph}, generator.weights()};
    context.fillNormal(sharing.view("embed_tokens.weight"), 0, deviation);
    context.synchronize();
}

void measure(Run& run, const Shape& shape) {
    const std::string decode = std::format("decode.{}", shape.row);
    const std::string prefill = std::format("prefill.{}", shape.row);
    if (!run.wantsAnyOf(decode) && !run.wants(prefill)) return;
    const DeviceId device = DeviceId::parse(run.device);
    const ModelConfig model = ModelConfig::fromJson(shape.config);
    CudaExecutionContext context{device};
    Generator generator{context, model, RandomWeights{}, {.sharePrefixes = false}};
    checkGeneration(generator, randomRequest(model, prefillTokens, 1));

    if (run.wants(decode)) {
        const double rate = decodeRate(generator, model, run.decodeTokens);
        const auto weights = static_cast<double>(generator.footprint().weights - 2 * model.vocabulary * shape.width);
        run.add({decode, rate, "tok/s",
                 shareOfBandwidth(rate * (weights - shape.unchosenBytes), streamingReadRate(device.index))});
    }
    if (shape.unchosenBytes > 0) routeEvenly(context, generator, shape.width);
    if (run.wants(prefill)) run.add({prefill, prefillRate(generator, model, prefillTokens), "tok/s"});
    for (const int sequences : {16, 64}) {
        const std::string name = std::format("{}.x{}", decode, sequences);
        if (!run.wants(name)) continue;
        constexpr std::int64_t promptTokens = 384;
        CudaExecutionContext own{device};
        const GeneratorOptions options{.context = promptTokens + run.decodeTokens + 8, .sequences = sequences};
        Generator batched{own, model, generator.weights(), options};
        run.add({name, decodeRate(batched, model, run.decodeTokens, promptTokens, sequences), "tok/s"});
    }
}

}  // namespace

void measureFamilies(Run& run) {
    for (const Shape& shape : shapes) measure(run, shape);
}

}  // namespace keel::bench
