module;

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <limits>

#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"

module Keel.Formats;

import Keel.Compute;

namespace keel {
namespace {

constexpr const char* advice = "choose the sampling settings yourself";

/// For settings that do nothing when they are missing, null, false, zero or empty.
void requireUnset(const JsonValue& json, std::initializer_list<const char*> keys) {
    for (const char* const key : keys) {
        if (json[key].isTruthy()) json[key].unsupported(advice);
    }
}

/// For settings that do nothing at one.
void requireOne(const JsonValue& json, std::initializer_list<const char*> keys) {
    using Limits = std::numeric_limits<double>;
    for (const char* const key : keys) {
        if (json.optional(key).number(Limits::lowest(), Limits::max(), 1) != 1) json[key].unsupported(advice);
    }
}

}  // namespace

Sampling readSamplingDefaults(const std::filesystem::path& folder) {
    if (!formats::isFolder(folder)) formats::fail(folder, "no such folder");
    std::filesystem::path path = folder / "generation_config.json";
    if (!formats::isListed(path)) path = folder / "config.json";  // Where older folders keep these settings.
    if (!formats::isListed(path)) return {};
    const JsonValue json = formats::readJson(path);

    requireOne(json, {"encoder_repetition_penalty", "num_beams", "num_beam_groups", "guidance_scale"});
    requireUnset(json, {"no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens",
                        "bad_words_ids", "force_words_ids", "constraints", "sequence_bias", "suppress_tokens",
                        "begin_suppress_tokens", "forced_decoder_ids", "exponential_decay_length_penalty",
                        "penalty_alpha", "dola_layers", "stop_strings", "token_healing", "watermarking_config"});
    for (const char* const key : {"forced_bos_token_id", "forced_eos_token_id"}) {
        if (json.optional(key).exists()) json[key].unsupported(advice);  // Zero is an id like any other.
    }
    const Sampling greedy{.repetitionPenalty =
                              static_cast<float>(json.optional("repetition_penalty").number(1e-6, 1e6, 1))};
    if (!json.optional("do_sample").boolean(false)) return greedy;

    requireOne(json, {"typical_p"});
    requireUnset(json, {"min_p", "top_h", "epsilon_cutoff", "eta_cutoff"});
    constexpr std::int64_t maxTopK = std::numeric_limits<std::int32_t>::max();
    const Sampling sampling{
        .temperature = static_cast<float>(json.optional("temperature").number(0, 1e6, 1)),
        .topK = static_cast<std::int32_t>(json.optional("top_k").integer(0, maxTopK, 50)),
        .topP = static_cast<float>(json.optional("top_p").number(0, 1, 1)),
        .repetitionPenalty = greedy.repetitionPenalty,
    };
    return sampling.topP == 0 ? greedy : sampling;  // The likeliest token is always kept.
}

}  // namespace keel
