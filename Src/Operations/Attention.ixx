module;

#include <cstdint>
#include <optional>
#include <string_view>

export module Keel.Operations:Attention;

import Keel.Graph;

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
    std::optional<Value> offsets;
    /// [sequences, pages of each]. The entries that live positions reach must be below `pages`; nothing checks them.
    Value pageTable;
    std::int64_t pages = 0;  ///< In the whole cache.
};

struct AttentionOptions {
    int heads = 0;
    int kvHeads = 0;
    int headSize = 0;            ///< Up to 512. In 16 bits, sizes 32, 64, 96 and 128 run on tensor cores.
    std::optional<float> scale;  ///< Of the scores. By default one over the root of the head size.
    std::optional<Rotary> rotary;
};

/// Causal grouped-query attention. Each row of qkv holds its query heads, its key heads and its value heads. The keys
/// and values join the paged cache, which is the state `name.cache`.
Value attention(const Value& qkv, std::string_view name, const Sequences& sequences, const AttentionOptions& options);

/// Turns every head in each row of x by that row's int32 position.
Value rotate(const Value& x, const Value& positions, int headSize, const Rotary& rotary,
             std::string_view name = "rotate");

}  // namespace keel
