module;

#include <cstdint>
#include <optional>
#include <string_view>

export module Keel.Operations:Gather;

import Keel.Graph;

export namespace keel {

struct EmbeddingOptions {
    std::int64_t entries = 0;
    std::int64_t width = 0;
    DType type = DType::F32;
    std::optional<Value> addend;  ///< Added to the result.
    float scale = 1;              ///< Of each row. It is first rounded to `type`.
    /// Whether the table takes Int8 if the graph's policy gives that. It never takes another format.
    bool mayQuantize = true;
    /// If the policy splits the table, each rank keeps some of its entries, and all get the whole result. A head that
    /// is tied to it must say the same.
    bool splitsVocabulary = false;
};

/// A row of the layer's table for each int32 id. An id outside the table, as on a padding row, reads as zeros.
Value embedding(const Value& ids, std::string_view name, const EmbeddingOptions& options);

/// The rows of x at these int32 indices, by the same rule.
Value pickRows(const Value& x, const Value& indices, std::string_view name = "pickRows");

/// Cuts images of [count, channels, height, width] into [count * patches, channels * patchHeight * patchWidth], row by
/// row. A linear layer on the result is a convolution whose stride is its size. Leftover edges are dropped.
Value patches(const Value& images, int patchHeight, int patchWidth, std::string_view name = "patches");

}  // namespace keel
