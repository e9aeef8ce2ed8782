/// What the layers that split across ranks have in common.
module;

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module Keel.Operations:Splitting;

import Keel.Graph;
import :Linear;
import :Share;

namespace keel {

/// What shareOfFeatures gives a rank, for a matrix in this format.
Share divideFeatures(std::int64_t features, Rank rank, Quantization format);
/// The columns that a matrix must keep for these inputs: whole blocks, if it is quantized.
Share columnsFor(const Share& inputs, Quantization format);

/// Of a table's or a head's rows. All ranks but the last have as many, as an all-gather needs.
Share shareOfVocabulary(const Graph& graph, std::string_view matrix, std::int64_t entries);
std::int64_t entriesOfEachRank(std::int64_t entries, int ranks);

/// Refuses a share that is another rank's or lies outside its whole, and a matrix that has a LoRA.
void requireSplittable(const Graph& graph, const std::string& matrix, const Share& share);

/// The stretches of outputs that a projection's shares keep, each as a projection with a slice.
std::vector<Projection> keptOutputs(const Graph& graph, const Projection& projection);
/// A weight of the rows that these shares keep of a stored tensor, in which their wholes lie end to end.
Value declareShares(Graph graph, const std::string& name, DType type, const TensorShape& kept,
                    const std::vector<Share>& shares, WeightOptions options = {});

/// Rows of this width, which are zero but for those of x from column `first` on.
Value padColumns(const Value& x, std::int64_t first, std::int64_t width, const std::string& name);
/// What a spare rank adds to a sum in place of a layer's result.
Value spareTerm(Graph graph, const std::optional<Value>& residual, DType type, const TensorShape& shape,
                const std::string& layer);

/// Only the first rank adds it, so that the sum has it once.
std::optional<Value> addedOnce(const std::optional<Value>& addend, const Share& share);
/// The sum of every rank's term, if the layer is split.
Value sumOverRanks(const Value& term, const Share& share, const std::string& layer);
/// Every rank's share of a vocabulary, side by side.
Value gatherVocabulary(const Value& own, const Share& share, const std::string& layer);

}  // namespace keel
