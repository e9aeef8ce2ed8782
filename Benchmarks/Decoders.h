#pragma once

// It imports Keel, so it comes after every other header.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "Bench.h"

import Keel;

namespace keel::bench {

struct Llama3Shape {
    static constexpr int kvHeads = 8;

    ModelConfig config() const;
    std::int64_t keyWidth() const { return width / heads * kvHeads; }
    double blockParameters() const {
        return static_cast<double>(layers * width * (2 * (width + keyWidth()) + 3 * mlpWidth));
    }

    std::int64_t width;
    std::int64_t mlpWidth;
    int layers;
    bool tiedEmbeddings;
    int heads = 32;
};

inline constexpr Llama3Shape shape1b{2048, 8192, 16, true};
inline constexpr Llama3Shape shape8b{4096, 14336, 32, false};

/// Greedy, and with no stop token.
Request randomRequest(const ModelConfig& model, std::int64_t promptTokens, std::int64_t newTokens,
                      std::size_t seed = 0);

/// Scoring runs other kernels than decoding does, and must find each greedy token likelier than chance, by `lead` nats.
/// With random weights a greedy token leads by about 4.8, and any other trails by about 0.8.
void checkTokens(Generator& generator, std::span<const std::int32_t> prompt, std::span<const std::int32_t> tokens,
                 double lead = 2);
/// The same for the first few tokens of a request.
void checkGeneration(Generator& generator, Request request);

inline constexpr std::int64_t decodePromptTokens = 128;
inline constexpr std::int64_t prefillTokens = 2048;

/// Tokens a second as the host receives them, from when every sequence has its first.
double decodeRate(Generator& generator, const ModelConfig& model, std::int64_t tokens,
                  std::int64_t promptTokens = decodePromptTokens, std::size_t sequences = 1);
/// Prompt tokens a second, until the first new token has reached the host. The generator must share no prefixes.
double prefillRate(Generator& generator, const ModelConfig& model, std::int64_t tokens);

/// The rows for many requests at once, for speculation and for masks, on this generator's weights. `shape` is as
/// "8b.bf16".
bool wantsServing(const Run& run, const std::string& shape);
void measureServing(Run& run, const std::string& shape, const Generator& loaded, Quantization quantization);

}  // namespace keel::bench
