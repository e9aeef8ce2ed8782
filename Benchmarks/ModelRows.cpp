#include <cmath>
#include <filesystem>
#include <format>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <stdexcept>
#include <vector>

#include "Bench.h"
#include "Ceilings.h"

import Keel;

namespace keel::bench {
namespace {

constexpr std::int64_t decodePromptTokens = 128;

Request randomRequest(const ModelConfig& model, std::int64_t promptTokens, std::int64_t newTokens) {
    std::mt19937 random{1};
    std::vector<std::int32_t> prompt(promptTokens);
    for (std::int32_t& id : prompt) id = static_cast<std::int32_t>(random() % model.vocabulary);
    return {.prompt = prompt, .maxTokens = newTokens, .stopIds = std::vector<std::int32_t>{}};
}

/// Scoring runs other kernels than decoding does, and must find each greedy token far likelier than chance.
void checkGeneration(Generator& generator, const ModelConfig& model, Request request) {
    request.maxTokens = 8;
    std::vector<std::int32_t> ids = request.prompt;
    for (const std::int32_t id : generator.generate(request).ids) ids.push_back(id);
    const std::vector<float> logProbs = generator.score(ids);
    const auto isLikely = [&](float logProb) { return logProb > 2 - std::log(static_cast<double>(model.vocabulary)); };
    if (!std::all_of(logProbs.end() - request.maxTokens, logProbs.end(), isLikely)) {
        throw std::runtime_error("generation and scoring disagree");
    }
}

/// Tokens a second as the host receives them, from the first on.
double decodeRate(Generator& generator, const ModelConfig& model, std::int64_t tokens) {
    const Request request = randomRequest(model, decodePromptTokens, tokens + 1);
    checkGeneration(generator, model, request);
    return median(5, [&] {
        std::optional<Clock::time_point> first;
        const Completion completion = generator.generate(request, [&](std::int32_t) {
            if (!first) first = Clock::now();
            return true;
        });
        return static_cast<double>(completion.ids.size() - 1) / secondsBetween(first.value(), Clock::now());
    });
}

/// Prompt tokens a second, until the first new token has reached the host.
double prefillRate(Generator& generator, const ModelConfig& model, std::int64_t tokens) {
    const Request request = randomRequest(model, tokens, 1);
    checkGeneration(generator, model, request);
    return static_cast<double>(tokens) / medianSeconds(7, [&] { generator.generate(request); });
}

}  // namespace

void measureFolder(Run& run) {
    const std::filesystem::path folder = findModelFolder(run.model);
    const ModelConfig model = ModelConfig::read(folder);
    const auto context = makeContext(DeviceId::parse(run.device));
    GeneratorOptions options;
    for (const DType type : {DType::F32, DType::BF16, DType::F16}) {
        if (run.weights == toString(type)) options.type = type;
    }
    Generator generator{*context, folder, options};
    if (run.wants("decode.model")) {
        run.add({"decode.model", decodeRate(generator, model, run.decodeTokens), "tok/s"});
    }
    if (run.wants("prefill.model")) run.add({"prefill.model", prefillRate(generator, model, 512), "tok/s"});
}

#if KEEL_HAS_CUDA
namespace {

ModelConfig llama3(std::int64_t width, std::int64_t hiddenWidth, int layers, int headSize, bool tied) {
    return {.type = DType::BF16,
            .vocabulary = 128256,
            .width = width,
            .hiddenWidth = hiddenWidth,
            .contextLimit = 131072,
            .layers = layers,
            .heads = 32,
            .kvHeads = 8,
            .headSize = headSize,
            .normEpsilon = 1e-5F,
            .rotary = Rotary{.theta = 500000, .scaling = RotaryScaling::Llama3, .factor = 8},
            .tiedEmbeddings = tied};
}

double blockParameters(const ModelConfig& model) {
    const std::int64_t attention = std::int64_t{2} * (model.heads + model.kvHeads) * model.headSize;
    return static_cast<double>(model.layers * model.width * (attention + 3 * model.hiddenWidth));
}

void addDecode(Run& run, const std::string& name, Generator& generator, const ModelConfig& model) {
    if (!run.wants(name)) return;
    const double rate = decodeRate(generator, model, run.decodeTokens);
    const double bytes = 2 * (blockParameters(model) + static_cast<double>(model.vocabulary * model.width));
    const double ceiling = streamingReadRate(DeviceId::parse(run.device).index);
    run.add({name, rate, "tok/s", shareOfBandwidth(rate * bytes, ceiling)});
}

/// It must come first: the driver's overhead is counted from a bare CUDA context.
void measure8b(Run& run, DeviceId device) {
    if (!run.wants("overhead.8b") && !run.wants("prefill.8b.bf16") && !run.wants("decode.8b.bf16")) return;
    constexpr std::int64_t promptTokens = 2048;
    const ModelConfig model = llama3(4096, 14336, 32, 128, false);
    const std::size_t freeWhenBare = driverFreeBytes(device.index);
    CudaExecutionContext context{device};
    Generator generator{context, model, RandomWeights{}};

    if (run.wants("overhead.8b")) {
        checkGeneration(generator, model, randomRequest(model, promptTokens, 1));
        const std::size_t planned = generator.footprint().total();
        const auto taken = static_cast<double>(freeWhenBare - driverFreeBytes(device.index));
        run.add({"overhead.8b", (taken - static_cast<double>(planned)) / 0x1p20, "MiB",
                 std::format("above a footprint of {}", formatBytes(planned))});
    }
    if (run.wants("prefill.8b.bf16")) {
        const double ceiling = matrixProductRate(device.index);
        const double rate = prefillRate(generator, model, promptTokens);
        const double operations =
            2 * (blockParameters(model) + promptTokens * model.layers * model.heads * model.headSize);
        run.add(
            {"prefill.8b.bf16", rate, "tok/s",
             std::format("{:.0f}% of the card's {:.0f} TFLOP/s", 100 * rate * operations / ceiling, ceiling / 1e12)});
    }
    addDecode(run, "decode.8b.bf16", generator, model);
}

void measure1b(Run& run, DeviceId device) {
    if (!run.wants("decode.1b.bf16") && !run.wants("firstToken.1b.bf16")) return;
    const ModelConfig model = llama3(2048, 8192, 16, 64, true);
    CudaExecutionContext context{device};
    Generator generator{context, model, RandomWeights{}};

    generator.warmUp();
    const Request request = randomRequest(model, decodePromptTokens, 1);
    const Clock::time_point start = Clock::now();
    generator.generate(request);
    const double first = secondsBetween(start, Clock::now());
    run.add({"firstToken.1b.bf16", 1e3 * medianSeconds(9, [&] { generator.generate(request); }), "ms",
             std::format("and {:.2f} ms for the first request after a warm-up", 1e3 * first)});
    addDecode(run, "decode.1b.bf16", generator, model);
}

}  // namespace

void measureShapes(Run& run) {
    measure8b(run, DeviceId::parse(run.device));
    measure1b(run, DeviceId::parse(run.device));
}
#endif

}  // namespace keel::bench
