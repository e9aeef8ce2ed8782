/// What the cases of causal attention share. Include it after every standard header.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "Operations/Reference.h"

import Keel.Test.Trial;

namespace keel::test {

inline constexpr Rotary llama3Rotary{
    .theta = 500000, .scaling = RotaryScaling::Llama3, .factor = 8, .originalContext = 256};

/// Whole sequences, and what attention should make of them.
class Histories {
public:
    using Matrix = reference::Matrix;

    const AttentionOptions options;
    const Quantization quantization;
    std::vector<Matrix> qkv;
    std::vector<Matrix> exact;

    Histories(Trial& trial, AttentionOptions settings, Quantization format)
        : options(std::move(settings)), quantization(format), trial_(trial) {}

    /// Adds a sequence, whose first `shared` rows are those of the first.
    void add(int length, int shared = 0) {
        Matrix all = trial_.random(length, queryWidth_ + 2 * keyWidth_);
        if (isFp8()) avoidTies(all);
        if (shared > 0) std::copy_n(qkv[0].values.begin(), shared * all.width, all.values.begin());
        const auto cached = [&](const Matrix& x) { return isFp8() ? roundedToFp8(x, options.headSize) : x; };
        exact.push_back(attended(prepared(columns(all, 0, queryWidth_), options.queryNorm, queryGain_, 0),
                                 cached(keysOf(all, 0)), cached(columns(all, queryWidth_ + keyWidth_, keyWidth_)),
                                 options.headSize, options.scale.value_or(1 / std::sqrt(options.headSize)),
                                 options.window));
        qkv.push_back(std::move(all));
    }

private:
    using Size = std::int64_t;

    bool isFp8() const { return quantization == Quantization::Fp8; }

    Matrix gainOf(const std::optional<Norm>& norm) const {
        if (!norm) return Matrix{};
        return trial_.vector(norm->name + ".weight", options.headSize, 1 - norm->gainOffset) +
               reference::tabulate(1, options.headSize, [&](Size, Size) { return norm->gainOffset; });
    }

    Matrix prepared(Matrix x, const std::optional<Norm>& norm, const Matrix& gain, int firstPosition) const {
        if (norm) {
            const Matrix heads{x.rows * x.width / options.headSize, options.headSize, x.values};
            x.values = (normalized(heads, norm->kind, norm->epsilon) * gain).values;
        }
        std::vector<std::int32_t> positions(x.rows);
        std::iota(positions.begin(), positions.end(), firstPosition);
        return options.rotary ? rotated(x, positions, options.headSize, *options.rotary) : x;
    }

    Matrix keysOf(const Matrix& rows, int firstPosition) const {
        return prepared(columns(rows, queryWidth_, keyWidth_), options.keyNorm, keyGain_, firstPosition);
    }

    /// Draws again each row with a key so near a tie that fp32 might round it the other way.
    void avoidTies(Matrix& all) const {
        if (!options.rotary && !options.keyNorm) return;
        // The first row is not turned, so without a norm its ties are exact.
        for (int r = options.keyNorm ? 0 : 1; r < all.rows; ++r) {
            Matrix row;
            Matrix keys;
            do {
                row = trial_.random(1, all.width);
                keys = keysOf(row, r);
            } while (roundedToFp8(keys, options.headSize, -1e-6).values !=
                     roundedToFp8(keys, options.headSize, 1e-6).values);
            std::ranges::copy(row.values, &all(r, 0));
        }
    }

    Trial& trial_;
    Size queryWidth_ = Size{options.heads} * options.headSize;
    Size keyWidth_ = Size{options.kvHeads} * options.headSize;
    Matrix queryGain_ = gainOf(options.queryNorm);
    Matrix keyGain_ = gainOf(options.keyNorm);
};

inline std::string nameOf(std::string name, const AttentionOptions& options, int length, Quantization quantization) {
    for (const int size : {options.heads, options.kvHeads, options.headSize, length})
        name += " " + std::to_string(size);
    if (options.window) name += " window " + std::to_string(*options.window);
    if (options.queryNorm) name += " normed";
    return quantization == Quantization::Fp8 ? name + " fp8" : name;
}

inline AttentionOptions normed(AttentionOptions options) {
    options.queryNorm = Norm{.name = "queryNorm", .epsilon = 0.1F};
    options.keyNorm = Norm{.name = "keyNorm", .epsilon = 0.4F, .gainOffset = 1};
    return options;
}

}  // namespace keel::test
