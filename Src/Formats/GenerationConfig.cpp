module;

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "Formats/Limits.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"

module Keel.Formats;

import Keel.Compute;

namespace keel {
namespace {

constexpr float banned = -std::numeric_limits<float>::infinity();

JsonValue readSettings(const std::filesystem::path& folder) {
    if (!formats::isFolder(folder)) formats::fail(folder, "no such folder");
    const std::filesystem::path path = folder / "generation_config.json";
    // Older folders keep these settings with the model's.
    return formats::isListed(path) ? formats::readJson(path) : formats::readJsonIfListed(folder / "config.json");
}

/// For settings that do nothing when they are missing, null, false, zero or empty.
void requireUnset(const JsonValue& json, std::initializer_list<const char*> keys, const char* advice) {
    for (const char* const key : keys) {
        if (json[key].isTruthy()) json[key].unsupported(advice);
    }
}

/// For settings that do nothing at one.
void requireOne(const JsonValue& json, std::initializer_list<const char*> keys, const char* advice) {
    using Limits = std::numeric_limits<double>;
    for (const char* const key : keys) {
        if (json.optional(key).number(Limits::lowest(), Limits::max(), 1) != 1) json[key].unsupported(advice);
    }
}

/// The setting is not read if the request has chosen.
float chosenOr(std::optional<float> chosen, const JsonValue& setting, double low, double high, double fallback) {
    return chosen ? *chosen : static_cast<float>(setting.number(low, high, fallback));
}

std::int64_t readCount(const JsonValue& json, const char* key) {
    return json.optional(key).integer(0, formats::maxContext, 0);
}

std::vector<JsonValue> elementsOf(const JsonValue& list) {
    return list.exists() ? list.elements() : std::vector<JsonValue>{};
}

std::vector<std::int32_t> readIds(const JsonValue& list) {
    std::vector<std::int32_t> ids;
    for (const JsonValue& id : elementsOf(list)) {
        ids.push_back(static_cast<std::int32_t>(id.integer(-formats::maxVocabulary, formats::maxVocabulary)));
    }
    return ids;
}

std::vector<std::int32_t> readRun(const JsonValue& list) {
    if (list.elements().empty()) list.expected("one token or more");
    return readIds(list);
}

/// A run has one bias: the request's, or else the folder's last.
std::vector<TokenBias> readBiases(const JsonValue& list, std::vector<TokenBias> biases) {
    std::vector<JsonValue> entries = elementsOf(list);
    std::ranges::reverse(entries);
    std::set<std::vector<std::int32_t>> biased;
    for (const TokenBias& chosen : biases) biased.insert(chosen.tokens);
    for (const JsonValue& entry : entries) {
        const std::vector<JsonValue> pair = entry.elements();
        if (pair.size() != 2) entry.expected("a list of tokens, and a bias");
        const auto [run, isNew] = biased.insert(readRun(pair[0]));
        if (isNew) biases.push_back({*run, static_cast<float>(pair[1].number(banned, 1e30))});
    }
    return biases;
}

/// As in transformers, these cannot ban the end of the text.
void addBadWords(const JsonValue& json, std::vector<TokenBias>& biases) {
    for (const JsonValue& entry : elementsOf(json.optional("bad_words_ids"))) {
        const std::vector<std::int32_t> word = readRun(entry);
        const JsonValue end = json.optional("eos_token_id");
        const auto isWord = [&](const JsonValue& id) { return id.integer(-1, formats::maxVocabulary, -1) == word[0]; };
        const bool isEnd =
            word.size() == 1 && (end.isArray() ? std::ranges::any_of(end.elements(), isWord) : isWord(end));
        if (!isEnd) biases.push_back({word, banned});
    }
}

std::vector<std::string> readStopStrings(const JsonValue& setting) {
    std::vector<std::string> strings;
    for (const JsonValue& entry : setting.isText() ? std::vector{setting} : elementsOf(setting)) {
        if (!entry.text().empty()) strings.emplace_back(entry.text());
    }
    return strings;
}

Sampling readSampling(const JsonValue& json, const DecodingOptions& options) {
    // These choose another kind of search, which a request with a temperature has chosen against.
    if (!options.temperature) {
        constexpr const char* advice = "give a temperature, to do without it";
        requireOne(json, {"num_beams", "num_beam_groups"}, advice);
        requireUnset(json, {"penalty_alpha", "dola_layers"}, advice);
    }
    const Sampling greedy{.repetitionPenalty =
                              chosenOr(options.repetitionPenalty, json.optional("repetition_penalty"), 1e-6, 1e6, 1)};
    Sampling sampling = greedy;
    const bool folderDraws = options.temperature != 0 && json.optional("do_sample").boolean(false);
    if (folderDraws) {
        constexpr std::int64_t maxTopK = std::numeric_limits<std::int32_t>::max();
        sampling.temperature = chosenOr(options.temperature, json.optional("temperature"), 0, 1e6, 1);
        if (!options.topK) sampling.topK = static_cast<std::int32_t>(json.optional("top_k").integer(0, maxTopK, 50));
        if (!options.topP) sampling.topP = static_cast<float>(json.optional("top_p").number(0, 1, 1));
        sampling.minP = chosenOr(options.minP, json.optional("min_p"), 0, 1, 0);
        if (sampling.topP == 0) sampling = greedy;  // The likeliest token is always kept.
    }
    const bool filters = options.topK || options.topP || options.minP;
    sampling.temperature =
        options.temperature.value_or(sampling.temperature == 0 && filters ? 1 : sampling.temperature);
    sampling.topK = options.topK.value_or(sampling.topK);
    sampling.topP = options.topP.value_or(sampling.topP);
    sampling.minP = options.minP.value_or(sampling.minP);
    if (folderDraws && sampling.temperature > 0) {
        constexpr const char* advice = "give a temperature of 0, or ignore the folder's settings";
        requireOne(json, {"typical_p"}, advice);
        requireUnset(json, {"top_h", "epsilon_cutoff", "eta_cutoff"}, advice);
    }
    return sampling;
}

Steering readSteering(const JsonValue& json, const DecodingOptions& options, std::int64_t promptTokens) {
    Steering steering{
        .presencePenalty = chosenOr(options.presencePenalty, json.optional("presence_penalty"), -1e6, 1e6, 0),
        .frequencyPenalty = chosenOr(options.frequencyPenalty, json.optional("frequency_penalty"), -1e6, 1e6, 0),
        .biases = readBiases(json.optional("sequence_bias"), options.biases.value_or(std::vector<TokenBias>{})),
        .bannedTokens = readIds(json.optional("suppress_tokens")),
        .bannedFirstTokens = readIds(json.optional("begin_suppress_tokens")),
        .minTokens = options.minTokens.value_or(0),
        .noRepeatNGram = readCount(json, "no_repeat_ngram_size"),
    };
    addBadWords(json, steering.biases);
    steering.bannedTokens.insert(steering.bannedTokens.end(), options.bannedTokens.begin(), options.bannedTokens.end());
    if (!options.minTokens) {
        steering.minTokens = json.optional("min_new_tokens").exists()
                                 ? readCount(json, "min_new_tokens")
                                 : std::max<std::int64_t>(readCount(json, "min_length") - promptTokens, 0);
    }
    return steering;
}

}  // namespace

GenerationConfig::GenerationConfig() : json_(formats::parseJson("{}", {})) {}

/// No request overrides these, so a service refuses them before it loads.
GenerationConfig::GenerationConfig(const std::filesystem::path& folder) : json_(readSettings(folder)) {
    constexpr const char* advice = "remove it, or ignore the folder's settings";
    requireOne(json_, {"encoder_repetition_penalty", "guidance_scale"}, advice);
    requireUnset(json_,
                 {"encoder_no_repeat_ngram_size", "force_words_ids", "constraints", "forced_decoder_ids",
                  "exponential_decay_length_penalty", "token_healing", "watermarking_config"},
                 advice);
    for (const char* const key : {"forced_bos_token_id", "forced_eos_token_id"}) {
        if (json_.optional(key).exists()) json_[key].unsupported(advice);  // Zero is an id like any other.
    }
}

Decoding GenerationConfig::resolve(const DecodingOptions& options, std::int64_t promptTokens) const {
    Decoding decoding{readSampling(json_, options), readSteering(json_, options, promptTokens),
                      options.stopStrings ? *options.stopStrings : readStopStrings(json_.optional("stop_strings"))};
    decoding.sampling.seed = options.seed ? *options.seed : std::random_device{}();
    return decoding;
}

Sampling readSamplingDefaults(const std::filesystem::path& folder) {
    requireUnset(readSettings(folder),
                 {"presence_penalty", "frequency_penalty", "sequence_bias", "bad_words_ids", "suppress_tokens",
                  "begin_suppress_tokens", "min_length", "min_new_tokens", "no_repeat_ngram_size", "stop_strings"},
                 "at least not as a Sampling. GenerationConfig reads it");
    return GenerationConfig{folder}.resolve({.seed = 0}).sampling;
}

}  // namespace keel
