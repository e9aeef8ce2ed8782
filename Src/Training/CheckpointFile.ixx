/// A checkpoint is one safetensors file. Beside the tensors that training changes, it has a manifest in JSON, the
/// caller's notes and a checksum, each as a tensor of bytes.
module;

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

module Keel.Training:CheckpointFile;

import Keel.Compute;
import Keel.Formats;

namespace keel {

/// What a run and its checkpoint must agree on, apart from their tensors' names and shapes.
struct RunIdentity {
    std::string optimizer;  ///< Such as "SGD with momentum".
    std::uint64_t seed = 0;
    std::uint64_t frozenWeights = 0;  ///< Their checksum.
    bool sumsStoredForm = false;      ///< Whether that is of the quantized file that they come from.
};

struct CheckpointContents {
    /// Throws std::runtime_error, naming the difference, unless the checkpoint has these tensors and no others.
    void requireTensorsOf(const std::vector<std::string>& wanted) const;
    void requireShape(const std::string& name, const TensorShape& shape) const;
    void requireOptimizerAndSeedOf(const RunIdentity& other) const;
    [[noreturn]] void fail(const std::string& problem) const;

    SafeTensors file;
    std::int64_t version = 0;
    RunIdentity run;
    std::int64_t steps = 0;
    std::string notes;
};

void writeCheckpoint(const std::filesystem::path& path, const WeightSource& tensors, const RunIdentity& run,
                     std::int64_t steps, std::string_view notes);

}  // namespace keel
