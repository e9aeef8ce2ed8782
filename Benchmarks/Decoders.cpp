#include <algorithm>
#include <cmath>
#include <format>
#include <functional>
#include <random>
#include <stdexcept>
#include <vector>

#include "Decoders.h"

namespace keel::bench {

ModelConfig Llama3Shape::config() const {
    return ModelConfig::fromJson(std::format(
        R"({{"model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256, "max_position_embeddings": 131072,
            "hidden_size": {}, "intermediate_size": {}, "num_hidden_layers": {}, "num_attention_heads": {},
            "num_key_value_heads": {}, "tie_word_embeddings": {}, "rms_norm_eps": 1e-5, "eos_token_id": null,
            "rope_parameters": {{"rope_type": "llama3", "rope_theta": 500000, "factor": 8, "low_freq_factor": 1,
                                "high_freq_factor": 4, "original_max_position_embeddings": 8192}}}})",
        width, mlpWidth, layers, heads, kvHeads, tiedEmbeddings));
}

Request randomRequest(const ModelConfig& model, std::int64_t promptTokens, std::int64_t newTokens, std::size_t seed) {
    std::mt19937 random{seed};
    std::vector<std::int32_t> prompt(promptTokens);
    for (std::int32_t& id : prompt) id = static_cast<std::int32_t>(random() % model.vocabulary);
    return {.prompt = prompt, .maxTokens = newTokens, .stopIds = std::vector<std::int32_t>{}};
}

void checkTokens(Generator& generator, std::span<const std::int32_t> prompt, std::span<const std::int32_t> tokens,
                 double lead) {
    std::vector ids(prompt.begin(), prompt.end());
    ids.insert(ids.end(), tokens.begin(), tokens.end());
    const std::vector<float> logProbs = generator.score(ids);
    const double byChance = -std::log(static_cast<double>(generator.config().vocabulary));
    for (const float logProb : std::span{logProbs}.last(tokens.size())) {
        if (logProb > lead + byChance) continue;
        throw std::runtime_error(
            std::format("generation and scoring disagree: a token leads chance by only {:.2f}", logProb - byChance));
    }
}

void checkGeneration(Generator& generator, Request request) {
    request.maxTokens = 8;
    checkTokens(generator, request.prompt, generator.generate(request).ids);
}

double decodeRate(Generator& generator, const ModelConfig& model, std::int64_t tokens, std::int64_t promptTokens,
                  std::size_t sequences) {
    std::vector<Request> requests;
    while (requests.size() < sequences)
        requests.push_back(randomRequest(model, promptTokens, tokens + 1, requests.size()));
    checkGeneration(generator, randomRequest(model, std::min<std::int64_t>(promptTokens, 2048), 1));
    return median(sequences * promptTokens > 4096 ? 1 : 3, [&] {
        std::vector<bool> started(sequences);
        Clock::time_point start;
        std::size_t delivered = 0;
        generator.generateAll(requests, [&](std::size_t request, std::int32_t) {
            ++delivered;
            if (!started[request]) {
                started[request] = true;
                delivered = 0;
                start = Clock::now();
            }
            return true;
        });
        return static_cast<double>(delivered) / secondsBetween(start, Clock::now());
    });
}

double prefillRate(Generator& generator, const ModelConfig& model, std::int64_t tokens) {
    const Request request = randomRequest(model, tokens, 1);
    checkGeneration(generator, request);
    return static_cast<double>(tokens) / medianSeconds(7, [&] { generator.generate(request); });
}

}  // namespace keel::bench
