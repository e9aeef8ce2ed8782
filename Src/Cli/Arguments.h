#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace keel::cli {

enum class Command : std::uint8_t {
    Chat,
    Classify,
    Devices,
    Embed,
    Footprint,
    Generate,
    Quantize,
    Rerank,
    Score,
    Serve,
    Tokenize,
    Train
};

struct TrainingArguments {
    std::string output;
    std::optional<std::int64_t> steps;
    std::optional<int> epochs;
    std::optional<double> learningRate;
    std::optional<std::string> schedule;
    std::optional<std::int64_t> warmup;
    std::optional<double> weightDecay;
    std::optional<double> clip;
    float dropout = 0;
    int lora = 0;
    std::optional<float> loraAlpha;
    std::vector<std::string> loraLayers;
    std::vector<std::string> labels;
    int accumulate = 0;
    std::optional<int> recompute;
    std::optional<std::string> validate;
    std::optional<std::int64_t> validateEvery;
    std::optional<std::int64_t> saveEvery;
    bool resume = false;
};

struct Arguments {
    Command command = Command::Devices;
    bool json = false;

    std::string model;
    std::optional<std::string> adapter;
    std::string device = "auto";
    int threads = 0;                 ///< Zero is one for each core.
    std::optional<int> rankTimeout;  ///< In seconds.
    std::optional<std::string> weights;
    std::optional<std::int64_t> context;
    std::optional<std::int64_t> chunk;
    std::optional<int> sequences;
    std::optional<std::int64_t> cacheTokens;
    bool noReplay = false;
    std::optional<std::string> cache;
    std::optional<int> snapshots;
    std::optional<int> speculate;
    std::optional<std::string> draft;

    std::optional<std::string> target;
    std::optional<int> ranks;  ///< Zero is the fewest that fit.
    std::optional<std::size_t> budget;
    std::optional<std::size_t> headroom;

    bool noSpecialTokens = false;
    bool raw = false;
    std::optional<std::string> prompt;  ///< Otherwise it is in a file.
    std::optional<std::string> messages;
    std::optional<std::string> system;
    std::optional<std::string> chatTemplate;
    std::optional<bool> think;
    std::optional<std::string> reasoningEffort;

    std::optional<std::int64_t> maxTokens;
    std::optional<std::int64_t> minTokens;
    std::optional<float> temperature;
    std::optional<std::int32_t> topK;
    std::optional<float> topP;
    std::optional<float> minP;
    std::optional<float> repetitionPenalty;
    std::optional<float> presencePenalty;
    std::optional<float> frequencyPenalty;
    std::vector<std::pair<std::int32_t, float>> biases;
    std::vector<std::int32_t> bannedTokens;
    std::vector<std::string> stopStrings;
    std::optional<int> logProbs;
    std::optional<std::string> schema;
    std::optional<std::string> regex;
    std::optional<std::uint64_t> seed;
    bool noGenerationConfig = false;
    bool profile = false;

    std::string file;
    bool keepLineEnds = false;
    std::optional<std::int64_t> stride;
    bool offsets = false;
    std::vector<std::string> images;
    std::optional<std::size_t> imageMemory;
    std::string query;
    std::optional<std::size_t> top;
    bool truncate = false;
    std::optional<std::string> promptName;
    std::optional<std::int64_t> dimensions;
    bool normalize = false;
    bool tokens = false;
    std::optional<std::string> aggregation;

    std::string output;  ///< Of a quantized model.

    bool train = false;  ///< For a footprint.
    TrainingArguments training;

    std::vector<std::string> models;
    std::string host = "127.0.0.1";
    int port = 8000;  ///< Zero is any that is free.
    std::optional<std::string> apiKeyFile;
    std::vector<std::string> allowedOrigins;
    std::vector<std::string> allowedHosts;
    std::optional<std::size_t> queue;
    int clientTimeout = 30;  ///< In seconds.
};

/// Gives an exit status instead once it has printed the help, or what is wrong with the usage.
std::variant<Arguments, int> parseArguments(int argc, char** argv);

}  // namespace keel::cli
