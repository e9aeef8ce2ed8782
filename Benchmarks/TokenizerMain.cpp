// Keel's side of peer_tokenizers.py: what a tokenizer makes of a file, and the least processor time that takes.

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <exception>
#include <filesystem>
#include <iostream>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

import Keel.Formats;

namespace {

template <class Work>
double leastSeconds(int repeats, Work work) {
    std::clock_t least = std::numeric_limits<std::clock_t>::max();
    for (int i = 0; i < repeats; ++i) {
        const std::clock_t start = std::clock();
        work();
        least = std::min(least, std::clock() - start);
    }
    return static_cast<double>(least) / CLOCKS_PER_SEC;
}

}  // namespace

int main(int argc, char** argv) try {
    if (argc != 4) {
        std::cerr << "usage: keel-bench-tokenizer FOLDER FILE REPEATS\n";
        return 2;
    }
    const int repeats = std::max(1, std::stoi(argv[3]));
    const std::string text = keel::readTextFile(argv[2]);
    std::vector<std::string> lines;
    std::istringstream stream{text};
    for (std::string line; std::getline(stream, line);) lines.push_back(line);

    std::optional<keel::Tokenizer> tokenizer;
    std::vector<std::int32_t> ids;
    std::vector<std::vector<std::int32_t>> lineIds(lines.size());
    std::vector<keel::PlacedToken> placed;
    std::string decoded;
    const auto encodeLines = [&] {
        for (std::size_t i = 0; i < lines.size(); ++i) lineIds[i] = tokenizer->encode(lines[i]);
    };

    nlohmann::json report;
    report["seconds"]["load"] = leastSeconds(repeats, [&] { tokenizer.emplace(argv[1]); });
    report["seconds"]["whole"] = leastSeconds(repeats, [&] { ids = tokenizer->encode(text); });
    report["seconds"]["lines"] = leastSeconds(repeats, encodeLines);
    report["seconds"]["offsets"] = leastSeconds(repeats, [&] { placed = tokenizer->encodeWithOffsets(text); });
    report["seconds"]["decode"] = leastSeconds(repeats, [&] { decoded = tokenizer->decode(ids); });
    report["lines"] = lineIds;
    for (const auto& [id, range, word] : placed) {
        report["offsets"].push_back({id, range.begin, range.end, word ? nlohmann::json(*word) : nullptr});
    }
    report["decoded"] = decoded;
    std::cout << report << '\n';
} catch (const std::exception& error) {
    std::cerr << "keel-bench-tokenizer: " << error.what() << '\n';
    return 1;
}
