module;

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

export module Keel.Operations:Attention;

import Keel.Graph;
import :Norm;
import :Share;

export namespace keel {

/// Tokens in a page of the key and value cache.
inline constexpr int cachePageTokens = 64;

/// Which sequence and position each packed row has, and where the sequences' keys and values are. All are int32.
struct Sequences {
    /// [rows]. A row whose position is negative, or beyond the page table, is padding: it gives zeros and leaves the
    /// cache alone.
    Value positions;
    /// [sequences + 1]: sequence s owns the rows from offsets[s] to offsets[s + 1], at consecutive positions, and rows
    /// past the last are padding. Absent when decoding, where row s is the one row of sequence s.
    ///
    /// With offsets, every row's key and value is stored before any row attends, so a sequence may read pages that
    /// another fills in the same pass. Without, it may not.
    std::optional<Value> offsets;
    /// [sequences, pages of each]. An entry that is negative, or not below `pages`, names no page: keys and values are
    /// not stored there, and read as zeros. Sequences may name the same pages. Decoding is fastest if those
    /// that start with the same pages are neighbours.
    Value pageTable;
    std::int64_t pages = 0;  ///< In the whole cache.
    /// Of the cache: None or Fp8. FP8 rounds each head of a key or value to E4M3 under a scale of its own, which is a
    /// power of two and takes one more byte. It holds magnitudes up to 57,344, and a head with a larger gives NaN.
    Quantization quantization = Quantization::None;
    /// [rows], for LongRoPE: not zero where the row's sequence takes the long factors. If absent, none does.
    std::optional<Value> areLong;
};

struct AttentionOptions {
    int heads = 0;
    int kvHeads = 0;
    int headSize = 0;            ///< Up to 512. The manual lists the sizes that run on tensor cores.
    std::optional<float> scale;  ///< Of the scores. By default one over the root of the head size.
    std::optional<Rotary> rotary;
    /// A row sees only this many keys, its own included. What the pages wholly before them hold has no effect, so the
    /// page table may name those pages again for later positions.
    std::optional<std::int64_t> window;
    /// RMS norms of each query head and each key head, ahead of the rotation. Give both or neither.
    std::optional<Norm> queryNorm;
    std::optional<Norm> keyNorm;
    /// If given, each value head is divided by its root mean square. That norm has no gain, and needs the other two.
    std::optional<float> valueNormEpsilon;
    std::optional<float> softCap;  ///< Each scaled score s becomes softCap * tanh(s / softCap).
    /// Names a weight of [heads], in the type of qkv. Each is one more score in its head's softmax, with no value.
    std::optional<std::string> sinks;
    /// An earlier layer whose cache this one shares. Its keys, its values and what is done to them must be the same.
    /// This layer then stores nothing.
    std::optional<std::string> cacheOf;
    HeadShares shares;  ///< If the layer is split, which of its heads these are.

    /// Those shares in features, for the projections.
    Share queryShare() const noexcept { return shares.heads.times(headSize); }
    Share keyShare() const noexcept { return shares.keyHeads.times(headSize); }
};

/// The options with only this rank's heads, as shareOfHeads gives them for the matrix that reads the result.
AttentionOptions splitHeads(const Graph& graph, std::string_view matrix, AttentionOptions whole);

/// Causal grouped-query attention. Each row of qkv holds its query heads, its key heads and its value heads. The keys
/// and values join the paged cache, which is the state `name.cache`, unless the layer has a `cacheOf`.
Value attention(const Value& qkv, std::string_view name, const Sequences& sequences, const AttentionOptions& options);

/// The same with no cache, which gives it a gradient. Sequence s owns the rows from offsets[s] to offsets[s + 1], and
/// may be empty. The first offset is zero, and rows past the last are padding. Offsets and positions are int32.
Value causalAttention(const Value& qkv, std::string_view name, const Value& positions, const Value& offsets,
                      const AttentionOptions& options);

struct BidirectionalOptions {
    int heads = 0;
    int headSize = 0;            ///< Up to 512. In 16 bits, sizes 32, 64, 80, 96, 128 and 256 run on tensor cores.
    std::optional<float> scale;  ///< Of the scores. By default one over the root of the head size.
    /// A row sees only this many keys ahead of its own, and this many after. With none after, attention is causal.
    std::optional<std::int64_t> keysBefore;
    std::optional<std::int64_t> keysAfter;
    /// [2n + 1, heads] in the type of qkv, with n up to 1,024. Its row n + d is added to the scaled score of the key
    /// that is d rows after the query, and keys that are further away take its first or its last.
    ///
    /// With any of these three, only sizes 64, 128 and 256 run on tensor cores. Size 256 needs Hopper or a B200.
    std::optional<Value> distanceBias;
};

/// Attention with no cache, as an encoder has it. Each row of qkv holds its queries, its keys and its
/// values. Sequence s owns the rows from int32 offsets[s] to offsets[s + 1], and may be empty. The first offset is
/// zero. Rows past the last are padding: they give zeros, and what they hold has no effect.
Value bidirectionalAttention(const Value& qkv, std::string_view name, const Value& offsets,
                             const BidirectionalOptions& options);

/// Turns every head in each row of x by that row's int32 position.
Value rotate(const Value& x, const Value& positions, int headSize, const Rotary& rotary,
             std::string_view name = "rotate");

/// What `attention` does to qkv ahead of its cache: the options' norms and rotation. Each key head and value head is
/// then repeated for each of its query heads, so that bidirectionalAttention can take the result.
Value rotateQkv(const Value& qkv, const Value& positions, const AttentionOptions& options,
                std::string_view name = "rotateQkv");

}  // namespace keel
