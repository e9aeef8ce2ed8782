// One rank's share of Llama 70B, with random weights. No other rank is there, so no time goes on exchanges.

#include <cstdint>
#include <format>
#include <functional>
#include <string>

#include "Bench.h"

#include "Decoders.h"

namespace keel::bench {
namespace {

constexpr Llama3Shape shape70b{8192, 28672, 80, false, 64};
constexpr int batch = 64;

void measure(Run& run, int ranks) {
    const std::string suffix = std::format("70b.bf16.1of{}", ranks);
    if (!run.wantsAnyOf("decode." + suffix) && !run.wants("prefill." + suffix)) return;
    CudaExecutionContext context{DeviceId::parse(run.device)};
    detail::joinAbsentRanks(context, {0, ranks});
    const ModelConfig model = shape70b.config();
    const GeneratorOptions options{.sequences = batch,
                                   .cacheTokens = batch * (decodePromptTokens + run.decodeTokens + cachePageTokens),
                                   .sharePrefixes = false};
    if (!Generator::footprint(context.getSpec(), model, options).fits(context.getSpec())) return;
    Generator generator{context, model, RandomWeights{}, options};

    const auto add = [&](const std::string& name, std::int64_t rows, const std::function<double()>& rate) {
        if (run.wants(name))
            run.add({name, 1e3 * static_cast<double>(rows) / rate(), "ms", "a pass, without exchanges"});
    };
    add("decode." + suffix, 1, [&] { return decodeRate(generator, model, run.decodeTokens); });
    add(std::format("decode.{}.x{}", suffix, batch), batch,
        [&] { return decodeRate(generator, model, run.decodeTokens, decodePromptTokens, batch); });
    add("prefill." + suffix, prefillTokens, [&] { return prefillRate(generator, model, prefillTokens); });
}

}  // namespace

void measureRanks(Run& run) {
    for (const int ranks : {2, 4, 8}) measure(run, ranks);
}

}  // namespace keel::bench
