#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

// The choices that a model's configuration, an operation and its kernels all need to name.
namespace keel {

enum class Activation : std::uint8_t {
    None,
    Relu,
    Gelu,      ///< The exact form, with erf.
    GeluTanh,  ///< The tanh approximation, as in GPT-2.
    Silu,
    Tanh,
};

enum class NormKind : std::uint8_t { Rms, Layer };

/// A smaller form that a weight matrix takes as it is loaded.
enum class Quantization : std::uint8_t {
    None,
    Fp8,          ///< E4M3, with a scale for each output row.
    Int4,         ///< Four bits, with a scale and a zero point for each 128 inputs.
    Int4Group64,  ///< The same, for each 64.
    Int4Group32,  ///< The same, for each 32.
    Int8,         ///< Whole numbers from -127 to 127, with a scale for each output row. Only the CPU has it.
    Fp8Block,     ///< E4M3, with a scale for each 128 inputs.
    Mxfp4,        ///< E2M1, with a power of two for each 32 inputs.
    Nvfp4,        ///< E2M1, with an E4M3 scale for each 16 inputs, and an fp32 one for each output row.
    Stored,       ///< Only in a model's options: each matrix stays as its folder has it.
};

/// "none", "fp8", "int4", "int4-g64", "int4-g32", "int8", "fp8-block", "mxfp4", "nvfp4" or "stored".
constexpr std::string_view toString(Quantization format) {
    constexpr std::array names{"none", "fp8",       "int4",  "int4-g64", "int4-g32",
                               "int8", "fp8-block", "mxfp4", "nvfp4",    "stored"};
    return names[static_cast<std::size_t>(format)];
}

enum class RotaryScaling : std::uint8_t { None, Linear, Llama3, Yarn, LongRope };

/// Rotary position embedding (RoPE). Element i of a head rotates as a pair with element i + width / 2.
struct Rotary {
    double theta = 10000;
    RotaryScaling scaling = RotaryScaling::None;
    double factor = 1;
    /// Llama 3 scales wavelengths above originalContext / lowFrequencyFactor, keeps those below
    /// originalContext / highFrequencyFactor, and blends between.
    double lowFrequencyFactor = 1;
    double highFrequencyFactor = 4;
    std::int64_t originalContext = 8192;
    /// YaRN keeps the pairs that turn more than `fastTurns` times in the original context, scales those that turn fewer
    /// than `slowTurns` times, and blends between.
    double fastTurns = 32;
    double slowTurns = 1;
    bool blendsWholePairs = true;  ///< Whether that range is widened to whole pairs.
    double magnitude = 1;          ///< Multiplies the sines and cosines.
    int width = 0;                 ///< How many of a head's elements rotate, from its first on. Zero means all.
    double turningShare = 1;       ///< Of the pairs, the fastest first. The others stand still.
    /// LongRoPE divides each pair's frequency by a factor: the long one throughout a sequence that has more tokens than
    /// originalContext, and otherwise the short one.
    std::vector<double> shortFactors;
    std::vector<double> longFactors;
    /// Attention multiplies a query by 1 + queryGrowth * ln(1 + floor(position / originalContext)).
    double queryGrowth = 0;

    bool operator==(const Rotary&) const = default;
};

/// How the rows of a sequence become one.
enum class Pooling : std::uint8_t {
    First,
    Last,
    Max,
    Mean,
    RootMean,      ///< The sum over the root of the length.
    WeightedMean,  ///< Each row weighs as much as its number, counted from one.
};

/// How one row of logits becomes a token. The sampling operation reads these bytes from device memory.
struct Sampling {
    float temperature = 0;  ///< Zero is greedy.
    std::int32_t topK = 0;  ///< Keeps the k likeliest tokens, and any tied with the last. Zero keeps all.
    float topP = 1;         ///< Of those, keeps the fewest whose probability reaches p, and any tied with the last.
    std::uint64_t seed = 0;
    /// Ahead of all these, a token that the text already has gets its logit divided by this, or multiplied if negative.
    float repetitionPenalty = 1;
    float minP =
        0;  ///< Last of all, keeps only the tokens whose probability is at least this share of the likeliest's.
};

/// A token, and the natural logarithm of its probability.
struct TokenLogProb {
    std::int32_t id = 0;
    float logProb = 0;
};

}  // namespace keel
