#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace keel::cli {

enum class Command : std::uint8_t { Classify, Devices, Embed, Footprint, Generate, Rerank, Score, Tokenize };

struct Arguments {
    Command command = Command::Devices;
    bool json = false;

    std::string model;
    std::optional<std::string> adapter;
    std::string device = "auto";
    int threads = 0;  ///< Zero is one for each core.
    std::optional<std::string> weights;
    std::optional<std::int64_t> context;
    std::optional<std::int64_t> chunk;
    std::optional<int> sequences;
    bool noReplay = false;
    std::optional<std::string> cache;
    std::optional<int> speculate;
    std::optional<std::string> draft;

    std::optional<std::string> target;
    std::optional<std::size_t> budget;
    std::optional<std::size_t> headroom;

    bool noSpecialTokens = false;
    std::optional<std::string> prompt;  ///< Otherwise it is in the file.
    std::int64_t maxTokens = 128;
    std::optional<float> temperature;
    std::optional<std::int32_t> topK;
    std::optional<float> topP;
    std::optional<float> repetitionPenalty;
    std::optional<std::uint64_t> seed;
    bool noGenerationConfig = false;
    bool profile = false;

    std::string file;
    bool keepLineEnds = false;
    std::vector<std::string> images;
    std::optional<std::size_t> imageMemory;
    std::string query;
    std::optional<std::size_t> top;
    bool truncate = false;
};

/// Gives an exit status instead once it has printed the help, or what is wrong with the usage.
std::variant<Arguments, int> parseArguments(int argc, char** argv);

}  // namespace keel::cli
