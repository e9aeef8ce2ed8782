module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "Common/Require.h"
#include "Compute/Arithmetic.h"
#include "Kernels/Steering/Steering.h"

module Keel.Models;

import :Steerer;

namespace keel {
namespace {

using kernels::LogitEdit;
using kernels::RowSteering;
using kernels::tokensPerMaskWord;

// Far past any use, and small enough that no sum of them overflows.
constexpr float largestChange = 1e30F;
constexpr std::int64_t mostBiasedTokens = 1 << 20;

bool endsWith(std::span<const std::int32_t> text, std::span<const std::int32_t> end) {
    return text.size() >= end.size() && std::ranges::equal(text.last(end.size()), end);
}

/// The tokens that would complete a run of this length for the second time.
std::vector<std::int32_t> repeatingTokens(std::span<const std::int32_t> text, std::int64_t length) {
    std::vector<std::int32_t> tokens;
    for (std::int64_t at = length - 1; length > 0 && at < std::ssize(text); ++at) {
        if (endsWith(text.first(at), text.last(length - 1))) tokens.push_back(text[at]);
    }
    return tokens;
}

}  // namespace

void checkSteering(const Request& request, std::int64_t vocabulary) {
    const Steering& steering = request.steering;
    require(std::abs(steering.presencePenalty) <= largestChange, "expected a finite presence penalty, found {}",
            steering.presencePenalty);
    require(std::abs(steering.frequencyPenalty) <= largestChange / 1e9F,
            "expected a finite frequency penalty, found {}", steering.frequencyPenalty);
    require(steering.minTokens >= 0, "expected a minimum of zero or more tokens, found {}", steering.minTokens);
    require(steering.noRepeatNGram >= 0, "expected n-grams of zero or more tokens, found {}", steering.noRepeatNGram);
    const int alternatives = request.logProbs.value_or(0);
    require(alternatives >= 0 && alternatives <= mostAlternatives,
            "expected the log-probabilities of 0 to {} alternatives, found {}", mostAlternatives, alternatives);

    std::int64_t finite = 0;
    std::int64_t named = std::ssize(steering.bannedTokens) + std::ssize(steering.bannedFirstTokens);
    for (const auto& [tokens, bias] : steering.biases) {
        require(!tokens.empty(), "a bias names no token");
        require(std::abs(bias) <= largestChange || bias == -std::numeric_limits<float>::infinity(),
                "expected a bias that is finite or minus infinity, found {}", bias);
        for (const std::int32_t id : tokens) {
            require(id >= 0 && id < vocabulary, "a bias has the id {}, outside the vocabulary of {}", id, vocabulary);
        }
        finite += std::isfinite(bias) ? 1 : 0;
        named += std::ssize(tokens);
    }
    require(finite <= mostFiniteBiases, "expected up to {} finite biases, found {}", mostFiniteBiases, finite);
    require(named <= mostBiasedTokens, "expected up to {} tokens in biases and bans, found {}", mostBiasedTokens,
            named);
}

bool isSteered(const Request& request, std::int64_t generated) noexcept {
    const Steering& steering = request.steering;
    return request.mask || request.logProbs || steering.presencePenalty != 0 || steering.frequencyPenalty != 0 ||
           !steering.biases.empty() || !steering.bannedTokens.empty() || steering.noRepeatNGram > 0 ||
           generated < steering.minTokens || (generated == 0 && !steering.bannedFirstTokens.empty());
}

Steerer::Steerer(std::int64_t vocabulary)
    : vocabulary_(vocabulary), maskWords_(ceilDiv(vocabulary, tokensPerMaskWord)), placeOfEdit_(vocabulary) {}

Steerer::~Steerer() = default;

void Steerer::reset(std::int64_t draws) {
    rows_.assign(draws, {});
    masks_.clear();
    edits_.clear();
    wantsLogProbs_ = false;
}

bool Steerer::steer(std::int64_t draw, const Request& request, std::span<const std::int32_t> stopIds,
                    std::span<const std::int32_t> text, std::int64_t generated) {
    const Steering& steering = request.steering;
    RowSteering& row = rows_[draw];
    row.logProbs = request.logProbs ? 1 + *request.logProbs : 0;
    row.firstEdit = std::ssize(edits_);
    wantsLogProbs_ |= row.logProbs > 0;

    if (request.mask) request.mask(text.last(generated), maskOf(row));
    ban(row, steering.bannedTokens);
    ban(row, repeatingTokens(text, steering.noRepeatNGram));
    if (generated == 0) ban(row, steering.bannedFirstTokens);
    if (steering.presencePenalty != 0 || steering.frequencyPenalty != 0) {
        for (const std::int32_t token : text.last(generated)) editOf(row, token).penalty += steering.frequencyPenalty;
        for (LogitEdit& edit : std::span{edits_}.last(row.edits)) edit.penalty += steering.presencePenalty;
    }
    for (const auto& [tokens, bias] : steering.biases) {
        if (!endsWith(text, std::span{tokens}.first(tokens.size() - 1))) continue;
        if (std::isfinite(bias)) {
            editOf(row, tokens.back()).bias += bias;
        } else {
            ban(row, std::span{tokens}.last(1));
        }
    }
    if (generated < steering.minTokens) {
        // An answer whose format is complete may end all the same.
        const std::span<std::uint32_t> mask = maskOf(row);
        const std::vector<std::uint32_t> withStops(mask.begin(), mask.end());
        ban(row, stopIds);
        if (!allowsAny(row)) std::ranges::copy(withStops, mask.begin());
    }
    return allowsAny(row);
}

void Steerer::write(Network& network, std::size_t graph, std::int64_t rows) {
    rows_.resize(rows);
    network.write("steer.rows", rows_);
    network.context().upload(network.view("steer.masks", graph).data, std::as_bytes(std::span{masks_}));
    network.context().upload(network.view("steer.edits", graph).data, std::as_bytes(std::span{edits_}));
}

/// The row must be the latest to have been steered.
std::span<std::uint32_t> Steerer::maskOf(RowSteering& row) {
    if (row.mask == 0) {
        masks_.resize(masks_.size() + maskWords_, ~0U);
        row.mask = static_cast<std::int32_t>(std::ssize(masks_) / maskWords_);
    }
    return std::span{masks_}.last(maskWords_);
}

/// A token that the model lacks is as good as banned.
void Steerer::ban(RowSteering& row, std::span<const std::int32_t> tokens) {
    for (const std::int32_t token : tokens) {
        if (token < 0 || token >= vocabulary_) continue;
        maskOf(row)[token / tokensPerMaskWord] &= ~(1U << token % tokensPerMaskWord);
    }
}

LogitEdit& Steerer::editOf(RowSteering& row, std::int32_t token) {
    std::int32_t& place = placeOfEdit_[token];
    if (place >= row.edits || edits_[row.firstEdit + place].token != token) {
        place = static_cast<std::int32_t>(row.edits++);
        edits_.push_back({token});
    }
    return edits_[row.firstEdit + place];
}

bool Steerer::allowsAny(RowSteering& row) {
    if (row.mask == 0) return true;
    const std::span<std::uint32_t> mask = maskOf(row);
    mask.back() &= ~0U >> (maskWords_ * tokensPerMaskWord - vocabulary_);
    return std::ranges::any_of(mask, [](std::uint32_t word) { return word != 0; });
}

}  // namespace keel
