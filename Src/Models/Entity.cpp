module;

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"

module Keel.Models;

import :PlacedText;

namespace keel {
namespace {

/// One token, or a word's, under one label.
struct Piece {
    std::size_t first;
    std::size_t count = 1;
    std::string_view label;
    float score = 0;
};

bool continuesWord(const EntityFinder& finder, const PlacedText& text, std::size_t index) {
    const PlacedToken& token = text.tokens()[index];
    if (finder.marksWords) return token.word == text.tokens()[index - 1].word;
    // The space may be in the token's range, or just before it.
    return !finder.tokenizer.isSpecial(token.id) && token.range.begin > 0 &&
           text.text().substr(token.range.begin - 1, 2).find(' ') == std::string_view::npos;
}

std::vector<float> probabilitiesOf(std::span<const Classification> word, Aggregation aggregation) {
    if (aggregation == Aggregation::Max) {
        const auto surety = [](const Classification& token) { return std::ranges::max(token.probabilities); };
        return std::ranges::max_element(word, {}, surety)->probabilities;
    }
    if (aggregation != Aggregation::Average) return word.front().probabilities;
    std::vector<float> mean(word.front().probabilities.size());
    for (const Classification& token : word) {
        for (std::size_t i = 0; i < mean.size(); ++i)
            mean[i] += token.probabilities[i] / static_cast<float>(word.size());
    }
    return mean;
}

std::vector<Piece> piecesOf(const EntityFinder& finder, const PlacedText& text,
                            std::span<const Classification> tokens) {
    const bool areWords = finder.aggregation != Aggregation::Simple && finder.aggregation != Aggregation::None;
    std::vector<Piece> pieces;
    for (std::size_t index = 0; index < tokens.size(); ++index) {
        if (!text.tokens()[index].word) continue;
        if (areWords && !pieces.empty() && continuesWord(finder, text, index)) {
            ++pieces.back().count;
        } else {
            pieces.push_back({index});
        }
    }
    for (Piece& piece : pieces) {
        const std::vector<float> probabilities =
            probabilitiesOf(tokens.subspan(piece.first, piece.count), finder.aggregation);
        const auto best = std::ranges::max_element(probabilities);
        piece.label = finder.labels.names[best - probabilities.begin()];
        piece.score = *best;
    }
    return pieces;
}

bool continuesEntity(std::string_view before, std::string_view label) {
    const auto typeOf = [](std::string_view name) {
        return name.starts_with("B-") || name.starts_with("I-") ? name.substr(2) : name;
    };
    return !label.starts_with("B-") && typeOf(label) == typeOf(before);
}

}  // namespace

Aggregation aggregationNamed(std::string_view name) {
    constexpr std::array<std::string_view, 5> names{"simple", "first", "average", "max", "none"};
    const auto* const found = std::ranges::find(names, name);
    require(found != names.end(), "unknown aggregation '{}': expected simple, first, average, max or none", name);
    return static_cast<Aggregation>(found - names.begin());
}

std::vector<Entity> EntityFinder::operator()(const PlacedText& text, std::span<const Classification> tokens) const {
    const bool joins = aggregation != Aggregation::None;
    const std::vector<Piece> pieces = piecesOf(*this, text, tokens);
    std::vector<Entity> entities;
    for (std::size_t begin = 0, end = 0; begin < pieces.size(); begin = end) {
        double scores = pieces[end++].score;
        while (joins && end < pieces.size() && continuesEntity(pieces[end - 1].label, pieces[end].label))
            scores += pieces[end++].score;

        std::string_view label = pieces[begin].label;
        if (joins) label.remove_prefix(label.find('-') + 1);
        if (label == "O") continue;
        const TextPlace first = text.placeOf(pieces[begin].first);
        const TextPlace last = text.placeOf(pieces[end - 1].first + pieces[end - 1].count - 1);
        entities.push_back({std::string{label},
                            static_cast<float>(scores / static_cast<double>(end - begin)),
                            {{first.bytes.begin, last.bytes.end}, {first.characters.begin, last.characters.end}}});
    }
    return entities;
}

}  // namespace keel
