module;

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

export module Keel.FineTuning:TrainingData;

import Keel.Formats;
import Keel.Models;

export namespace keel {

/// One text to learn from, as tokens.
struct Example {
    std::vector<std::int32_t> ids;

    /// For a decoder: whether each token is learnt from those before it. None means all. The first never is.
    std::vector<bool> learnt;

    // For a classifier.
    std::vector<std::int32_t> segments;  ///< As in an Encoding.
    std::int32_t label = 0;              ///< If just one of several is right.
    std::vector<float> scores;           ///< Otherwise, the target for each label.

    bool operator==(const Example&) const = default;
};

struct DataOptions {
    /// The most tokens in an example. By default, the model's limit.
    std::optional<std::int64_t> context;
    /// The length of the pieces that plain text is cut into, if that is less than the context.
    std::optional<std::int64_t> piece;
    std::optional<std::string> chatTemplate;  ///< Jinja, in place of the folder's.
    /// A classifier's. By default the model's own, or the file's if the model has none of those.
    ClassLabels labels;
    std::optional<std::chrono::local_seconds> now;  ///< For a chat template that writes the date.
};

/// Some lines of a file cannot be learnt from. The message has the first few.
class DataError : public std::runtime_error {
public:
    explicit DataError(std::vector<std::string> problems);

    /// One for each bad line, which it names.
    const std::vector<std::string>& problems() const noexcept { return *problems_; }

private:
    std::shared_ptr<const std::vector<std::string>> problems_;  // So that a copy cannot throw.
};

/// A file's examples, in its order. Their text never becomes a special token.
struct TrainingData {
    /// For a decoder, the file is plain text, or JSON Lines of `text`, of `prompt` and `completion`, or of `messages`.
    /// For an encoder, or given labels, it is JSON Lines of `text`, `label` and perhaps `text_pair`.
    static TrainingData read(const std::filesystem::path& path, const ModelFiles& files, const ModelConfig& model,
                             const DataOptions& options = {});

    std::vector<Example> examples;
    ClassLabels labels;
    std::uint64_t fingerprint = 0;  ///< Of the file's lines, whatever ends them.
};

}  // namespace keel
