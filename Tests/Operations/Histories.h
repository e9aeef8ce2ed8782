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

#include "Operations/ReferenceAttention.h"

import Keel.Test.Trial;

namespace keel::test {

inline constexpr Rotary llama3Rotary{
    .theta = 500000, .scaling = RotaryScaling::Llama3, .factor = 8, .originalContext = 256};

/// Whole sequences, and what attention should make of them.
class Histories {
public:
    using Matrix = reference::Matrix;

    AttentionOptions options;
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
        exact.push_back(resultOf(all));
        qkv.push_back(std::move(all));
    }

    Matrix resultOf(const Matrix& all) const {
        const auto cached = [&](const Matrix& x) { return isFp8() ? roundedToFp8(x, options.headSize) : x; };
        const Matrix queries = normalizedHeads(columns(all, 0, queryWidth_), options.queryNorm, queryGain_);
        const reference::Scoring scoring{options.scale.value_or(1 / std::sqrt(options.headSize)), options.window,
                                         options.softCap, options.sinks ? sinks_.values : std::vector<double>{}};
        return attended(turned(queries, 0, all.rows, true), cached(keysOf(all, 0, all.rows)), cached(valuesOf(all)),
                        options.headSize, scoring);
    }

    /// Adds a pass through the cache `name`, and expects its results. Row r is that of histories[r] at positions[r],
    /// and those that follow are padding. If the options share a cache, the layer that owns it comes first.
    void expectPass(const std::string& name, const std::vector<std::int32_t>& histories,
                    const std::vector<std::int32_t>& positions, Sequences sequences) const {
        const auto rowsOf = [&](const std::vector<Matrix>& whole, double padding) {
            return reference::tabulate(std::ssize(positions), whole[0].width, [&](Size r, Size c) {
                return r < std::ssize(histories) ? whole[histories[r]](positions[r], c) : padding;
            });
        };
        if (options.rotary && options.rotary->scaling == RotaryScaling::LongRope) {
            std::vector<std::int32_t> areLong(positions.size());
            for (Size r = 0; r < std::ssize(histories); ++r)
                areLong[r] = qkv[histories[r]].rows > options.rotary->originalContext ? 1 : 0;
            sequences.areLong = trial_.indices(areLong);
        }
        const Value rows = trial_.input(rowsOf(qkv, 1), trial_.type());
        AttentionOptions own = options;
        own.cacheOf.reset();
        trial_.expect(attention(rows, name, sequences, own), rowsOf(exact, 0), Rounded::Repeatedly);
        if (!options.cacheOf) return;
        own.cacheOf = name;
        trial_.expect(attention(rows, name + ".later", sequences, own), rowsOf(exact, 0), Rounded::Repeatedly);
    }

private:
    using Size = std::int64_t;

    bool isFp8() const { return quantization == Quantization::Fp8; }

    Matrix gainOf(const std::optional<Norm>& norm) const {
        if (!norm) return Matrix{};
        return trial_.vector(norm->name + ".weight", options.headSize, 1 - norm->gainOffset) +
               reference::tabulate(1, options.headSize, [&](Size, Size) { return norm->gainOffset; });
    }

    Matrix normalizedHeads(Matrix x, const std::optional<Norm>& norm, const Matrix& gain) const {
        if (!norm) return x;
        const Matrix heads{x.rows * x.width / options.headSize, options.headSize, x.values};
        x.values = (normalized(heads, norm->kind, norm->epsilon) * gain).values;
        return x;
    }

    Matrix turned(const Matrix& x, int firstPosition, Size length, bool areQueries) const {
        std::vector<std::int32_t> positions(x.rows);
        std::iota(positions.begin(), positions.end(), firstPosition);
        return options.rotary ? rotatedInSequence(x, positions, options.headSize, *options.rotary, length, areQueries)
                              : x;
    }

    Matrix keysOf(const Matrix& rows, int firstPosition, Size length) const {
        return turned(normalizedHeads(columns(rows, queryWidth_, keyWidth_), options.keyNorm, keyGain_), firstPosition,
                      length, false);
    }

    Matrix valuesOf(const Matrix& rows) const {
        Matrix values = columns(rows, queryWidth_ + keyWidth_, keyWidth_);
        if (!options.valueNormEpsilon) return values;
        return normalizedHeads(values, Norm{.epsilon = *options.valueNormEpsilon},
                               reference::tabulate(1, options.headSize, [](Size, Size) { return 1; }));
    }

    bool isNearTie(const Matrix& x) const {
        return roundedToFp8(x, options.headSize, -1e-6).values != roundedToFp8(x, options.headSize, 1e-6).values;
    }

    /// Draws again each row with a key or a value so near a tie that fp32 might round it the other way.
    void avoidTies(Matrix& all) const {
        if (!options.rotary && !options.keyNorm) return;
        // The first row is not turned, so without a norm its ties are exact.
        for (int r = options.keyNorm ? 0 : 1; r < all.rows; ++r) {
            Matrix row;
            do {
                row = trial_.random(1, all.width);
            } while (isNearTie(keysOf(row, r, all.rows)) || (options.valueNormEpsilon && isNearTie(valuesOf(row))));
            std::ranges::copy(row.values, &all(r, 0));
        }
    }

    Trial& trial_;
    Size queryWidth_ = Size{options.heads} * options.headSize;
    Size keyWidth_ = Size{options.kvHeads} * options.headSize;
    Matrix queryGain_ = gainOf(options.queryNorm);
    Matrix keyGain_ = gainOf(options.keyNorm);
    Matrix sinks_ = options.sinks ? trial_.vector(*options.sinks, options.heads, 3) : Matrix{};
};

inline std::string nameOf(std::string name, const AttentionOptions& options, int length, Quantization quantization) {
    for (const int size : {options.heads, options.kvHeads, options.headSize, length})
        name += " " + std::to_string(size);
    if (options.window) name += " window " + std::to_string(*options.window);
    if (options.queryNorm) name += " normed";
    if (options.rotary && options.rotary->width > 0) name += " partial";
    if (options.softCap) name += " capped";
    if (options.sinks) name += " sinks";
    if (options.cacheOf) name += " shared";
    return quantization == Quantization::Fp8 ? name + " fp8" : name;
}

inline AttentionOptions normed(AttentionOptions options) {
    options.queryNorm = Norm{.name = "queryNorm", .epsilon = 0.1F};
    options.keyNorm = Norm{.name = "keyNorm", .epsilon = 0.4F, .gainOffset = 1};
    return options;
}

/// Sequences of more than 64 tokens are long.
inline Rotary longRope(int width) {
    Rotary rotary{.scaling = RotaryScaling::LongRope, .originalContext = 64, .magnitude = 1.2, .width = width};
    for (int pair = 0; pair < width / 2; ++pair) {
        rotary.shortFactors.push_back(1 + pair / 16.0);
        rotary.longFactors.push_back(3 + pair);
    }
    return rotary;
}

/// All the options at once, with this many elements of a head rotating.
inline AttentionOptions withEverything(AttentionOptions options, int rotaryWidth) {
    options = normed(options);
    options.rotary = longRope(rotaryWidth);
    options.rotary->turningShare = 0.75;
    options.rotary->queryGrowth = 0.2;
    options.valueNormEpsilon = 0.7F;
    options.softCap = 2;
    options.sinks = "sinks";
    return options;
}

inline AttentionOptions sharing(AttentionOptions options) {
    options.cacheOf = "";  // Histories names the layer.
    return options;
}

}  // namespace keel::test
