/// From one line of a file to examples. A bad line throws an error that starts with its origin, or that has no place.
module;

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

module Keel.FineTuning:ExampleReaders;

import Keel.Chat;
import Keel.Formats;
import Keel.Models;
import :TrainingData;

namespace keel {

/// Throws std::invalid_argument if the model cannot read these tokens.
void requireReadable(std::span<const std::int32_t> ids, std::int64_t context, std::int64_t vocabulary);

class DecoderReader {
public:
    DecoderReader(const ModelFiles& files, const ModelConfig& model, std::int64_t context,
                  const std::optional<std::string>& chatTemplate);

    /// The line is the JSON that `record` was parsed from.
    std::vector<Example> read(const JsonValue& record, std::string_view line) const;
    /// Pieces that each take this many rows, and that together teach every token once.
    std::vector<Example> cut(std::string_view text, std::int64_t rows) const;

private:
    std::vector<std::int32_t> encode(std::string_view text, bool addSpecialTokens) const;
    void end(std::vector<std::int32_t>& ids) const;
    Example completion(std::string_view prompt, std::string_view answer) const;
    Example answer(const ChatPrompt& before, const ChatPrompt& after) const;
    std::vector<Example> conversation(std::string_view line) const;

    PromptEncoder prompts_;
    std::int64_t context_;
    std::int64_t vocabulary_;
    std::vector<std::int32_t> ends_;  ///< The tokens that end an answer. The first also ends a text.
};

class ClassifierReader {
public:
    ClassifierReader(const ModelFiles& files, const ModelConfig& model, std::int64_t context, ClassLabels labels);

    /// The labels to train, given the `label` of each line.
    static ClassLabels labelsFor(const ModelConfig& model, std::span<const JsonValue> found);

    Example read(const JsonValue& record) const;

private:
    std::int32_t indexOf(const JsonValue& label) const;
    std::vector<float> scoresOf(const JsonValue& label) const;

    Tokenizer tokenizer_;
    std::int64_t context_;
    std::int64_t vocabulary_;
    ClassLabels labels_;
    bool lowercases_ = false;
    bool sendsSegments_ = false;
};

/// Whether the target is one label's index, and not a score for each.
inline bool picksOneLabel(const ClassLabels& labels) {
    return labels.problem == ProblemType::SingleLabel && labels.names.size() > 1;
}

}  // namespace keel
