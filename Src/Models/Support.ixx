/// What the kinds of model share.
module;

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

module Keel.Models:Support;

import Keel.Formats;
import Keel.Graph;

namespace keel {

/// Holds a configuration that was filled in by hand to the limits of one that is read. Throws std::invalid_argument.
void checkCounts(const ModelConfig& model);

/// Sets one of the two from "fp32", "bf16", "fp16", "fp8" or "int4". Any other name throws std::invalid_argument.
void readWeightsName(std::string_view format, std::optional<DType>& type, Quantization& quantization);
/// The type that the model computes in. Throws std::invalid_argument if the one asked for will not do.
DType resolveType(const ModelConfig& model, std::optional<DType> type, Quantization quantization);

/// Throws std::runtime_error about the model's results, which `what` names.
[[noreturn]] void refuseNotFinite(std::string_view what);
void requireFinite(std::string_view what, std::span<const float> results);

/// A graph of a plan, and the rows that it takes.
struct Rung {
    std::size_t graph = 0;
    std::int64_t rows = 0;
};

/// One graph at several sizes, each twice the last.
class Ladder {
public:
    /// Appends `build(rows)` to the graphs for each size. The largest need not be a double.
    template <class Build>
    Ladder(std::vector<Graph>& graphs, std::int64_t smallest, std::int64_t largest, const Build& build) {
        for (std::int64_t rows = smallest; rungs_.empty() || rungs_.back().rows < largest; rows *= 2) {
            rungs_.push_back({graphs.size(), rows < largest ? rows : largest});
            graphs.push_back(build(rungs_.back().rows));
        }
    }

    /// The smallest rung that holds these rows, or else the largest.
    Rung holding(std::int64_t rows) const;
    /// The same for rows that may take several passes. Once a pass is limited by arithmetic, padding costs more than a
    /// further pass does, and this gives the rung below.
    Rung nextPass(std::int64_t rows, const DeviceSpec& target) const;

private:
    std::vector<Rung> rungs_;
};

/// Binds a model's plan to a checkpoint, under any of the names that transformers has saved its tensors by. Throws
/// std::runtime_error if a block holds a tensor that the plan would leave unused, or if tied embeddings differ.
Network bindCheckpoint(IExecutionContext& context, const ModelConfig& model, const Plan& plan, const Weights& weights,
                       const NetworkOptions& options);

}  // namespace keel
