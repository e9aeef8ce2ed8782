#include <filesystem>
#include <format>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <vector>

#include "Bench.h"
#include "Ceilings.h"

#include "Decoders.h"

namespace keel::bench {

void measureFolder(Run& run) {
    const std::filesystem::path folder = findModelFolder(run.model);
    const ModelConfig model = ModelConfig::read(folder);
    const auto context = makeContext(DeviceId::parse(run.device), run.threads);
    GeneratorOptions options{.sharePrefixes = false};
    if (!run.weights.empty()) options.setWeights(run.weights);
    Generator generator{*context, folder, options};
    if (run.wants("decode.model")) {
        run.add({"decode.model", decodeRate(generator, model, run.decodeTokens), "tok/s"});
    }
    if (run.wants("prefill.model")) run.add({"prefill.model", prefillRate(generator, model, 512), "tok/s"});
}

#if KEEL_HAS_CUDA
namespace {

Quantization quantizationOf(std::string_view weights) {
    GeneratorOptions options;
    options.setWeights(weights);
    return options.quantization;
}

/// One shape in one form of weights, which is loaded only if a row needs it.
class ShapeRows {
public:
    ShapeRows(Run& run, const std::string& name, const Llama3Shape& shape, const std::string& weights)
        : run_(run),
          device_(DeviceId::parse(run.device)),
          shape_(shape),
          suffix_(name + "." + weights),
          quantization_(quantizationOf(weights)) {}

    /// It must come first of all: the driver's overhead is counted from a bare CUDA context.
    void overhead(const std::string& name) {
        if (!run_.wants(name)) return;
        const std::size_t freeWhenBare = driverFreeBytes(device_.index);
        checkGeneration(load(), randomRequest(model_, prefillTokens, 1));
        const std::size_t planned = generator_->footprint().total();
        const auto taken = static_cast<double>(freeWhenBare - driverFreeBytes(device_.index));
        run_.add({name, (taken - static_cast<double>(planned)) / 0x1p20, "MiB",
                  "above a footprint of " + formatBytes(planned)});
    }

    void prefill() {
        if (!run_.wants("prefill." + suffix_)) return;
        const double ceiling = matrixProductRate(device_.index);
        const double rate = prefillRate(load(), model_, prefillTokens);
        const double operations =
            2 * (shape_.blockParameters() + static_cast<double>(prefillTokens * shape_.layers * shape_.width));
        run_.add({"prefill." + suffix_, rate, "tok/s",
                  std::format("{:.0f}% of the card's {:.0f} TFLOP/s in bf16", 100 * rate * operations / ceiling,
                              ceiling / 1e12)});
    }

    void firstToken() {
        if (!run_.wants("firstToken." + suffix_)) return;
        load().warmUp();
        const Request request = randomRequest(model_, decodePromptTokens, 1);
        const Clock::time_point start = Clock::now();
        generator_->generate(request);
        const double first = secondsBetween(start, Clock::now());
        run_.add({"firstToken." + suffix_, 1e3 * medianSeconds(9, [&] { generator_->generate(request); }), "ms",
                  std::format("and {:.2f} ms for the first request after a warm-up", 1e3 * first)});
    }

    void decode(const std::string& variant = "", std::int64_t promptTokens = decodePromptTokens, int sequences = 1) {
        const std::string name = "decode." + suffix_ + variant;
        if (!run_.wants(name)) return;
        Generator& usual = load();
        std::optional<Generator> sized;
        CudaExecutionContext context{device_};
        if (!variant.empty()) {
            const GeneratorOptions options{
                .context = promptTokens + run_.decodeTokens + 8, .sequences = sequences, .quantization = quantization_};
            sized.emplace(context, model_, usual.weights(), options);
        }
        const double rate = decodeRate(sized ? *sized : usual, model_, run_.decodeTokens, promptTokens, sequences);
        sized.reset();

        const std::int64_t unreadEmbedding = shape_.tiedEmbeddings ? 0 : 2 * model_.vocabulary * shape_.width;
        const std::int64_t cache = (promptTokens + run_.decodeTokens / 2) * shape_.layers * shape_.keyWidth() * 4;
        const auto bytes = static_cast<double>(usual.footprint().weights - unreadEmbedding + cache * sequences);
        run_.add({name, rate, "tok/s", shareOfBandwidth(rate / sequences * bytes, streamingReadRate(device_.index))});
    }

    void serving() {
        if (wantsServing(run_, suffix_)) measureServing(run_, suffix_, load(), quantization_);
    }

private:
    Generator& load() {
        if (!generator_) {
            generator_.emplace(context_.emplace(device_), model_, RandomWeights{},
                               GeneratorOptions{.quantization = quantization_, .sharePrefixes = false});
        }
        return *generator_;
    }

    Run& run_;
    DeviceId device_;
    Llama3Shape shape_;
    ModelConfig model_ = shape_.config();
    std::string suffix_;
    Quantization quantization_;
    std::optional<CudaExecutionContext> context_;
    std::optional<Generator> generator_;
};

}  // namespace

void measureShapes(Run& run) {
    for (const std::string weights : {"bf16", "fp8", "int4"}) {
        ShapeRows rows{run, "8b", shape8b, weights};
        if (weights == "bf16") rows.overhead("overhead.8b");
        rows.prefill();
        rows.firstToken();
        rows.decode();
        // Prompts of 384 make the mean context 512.
        for (const int sequences : {4, 16, 64, 256}) rows.decode(std::format(".x{}", sequences), 384, sequences);
        rows.serving();
        if (weights != "bf16") continue;
        rows.decode(".8k", 8192);
        rows.decode(".32k", 32768);
    }
    ShapeRows rows{run, "1b", shape1b, "bf16"};
    rows.firstToken();
    rows.decode();
}
#endif

}  // namespace keel::bench
