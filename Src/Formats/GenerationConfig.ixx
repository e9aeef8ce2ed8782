module;

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "Formats/JsonValue.h"

export module Keel.Formats:GenerationConfig;

import Keel.Compute;

export namespace keel {

/// Added to the logit of the last of these tokens, whenever the text ends with the others. Minus infinity bans it.
struct TokenBias {
    std::vector<std::int32_t> tokens;
    float bias = 0;

    bool operator==(const TokenBias&) const = default;
};

/// Changes to the logits that depend on the text so far. Biases come before the repetition penalty, and the other two
/// penalties after it.
struct Steering {
    float presencePenalty = 0;      ///< Taken from the logit of each token that has been generated.
    float frequencyPenalty = 0;     ///< The same, for each time that it has.
    std::vector<TokenBias> biases;  ///< Up to 1,024 of them may be finite.
    std::vector<std::int32_t> bannedTokens;
    std::vector<std::int32_t> bannedFirstTokens;  ///< Only as the first new token.
    std::int64_t minTokens = 0;                   ///< Stop tokens are banned until there are this many new ones.
    std::int64_t noRepeatNGram = 0;               ///< No run of this many tokens comes twice, counting the prompt's.

    bool operator==(const Steering&) const = default;
};

/// What a request chooses about decoding. The folder has the say on the rest.
struct DecodingOptions {
    /// By default the folder's. If that is zero, choosing one of the next three makes it one.
    std::optional<float> temperature;
    std::optional<std::int32_t> topK;
    std::optional<float> topP;
    std::optional<float> minP;
    std::optional<std::uint64_t> seed;  ///< By default, a new one each time.
    std::optional<float> repetitionPenalty;
    std::optional<float> presencePenalty;
    std::optional<float> frequencyPenalty;
    std::optional<std::vector<TokenBias>> biases;
    std::vector<std::int32_t> bannedTokens;  ///< Besides those that the folder bans.
    std::optional<std::int64_t> minTokens;
    std::optional<std::vector<std::string>> stopStrings;
};

struct Decoding {
    Sampling sampling;
    Steering steering;
    std::vector<std::string> stopStrings;
};

/// How generation_config.json, or without one config.json, says to pick tokens: greedily unless it asks for sampling.
class GenerationConfig {
public:
    /// With no settings.
    GenerationConfig();
    explicit GenerationConfig(const std::filesystem::path& folder);

    /// The options, with the folder's settings for what they leave open. Only those settings are read, so one that is
    /// damaged, or that Keel cannot honour, throws std::runtime_error only if it would change the result.
    Decoding resolve(const DecodingOptions& options = {}, std::int64_t promptTokens = 0) const;

private:
    JsonValue json_;
};

/// The same, for a caller that passes on only the sampling. A folder that asks for more is an error, which says what.
Sampling readSamplingDefaults(const std::filesystem::path& folder);

}  // namespace keel
