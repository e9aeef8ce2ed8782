/// From one line of a file to examples. A bad line throws an error that starts with its origin, or that has no place.
module;

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "FineTuning/DataFile.h"

module Keel.FineTuning:ExampleReaders;

import Keel.Chat;
import Keel.Formats;
import Keel.Models;
import :ExampleStore;
import :TrainingData;

namespace keel {

/// Throws std::invalid_argument if the model cannot read these tokens.
void requireReadable(std::span<const std::int32_t> ids, std::int64_t context, std::int64_t vocabulary);

class DecoderReader {
public:
    DecoderReader(const ModelFiles& files, const ModelConfig& model, std::int64_t context, const DataOptions& options);

    /// The line is the JSON that `record` was parsed from.
    std::vector<Example> read(const JsonValue& record, std::string_view line) const;
    /// Adds pieces that each take this many rows, and that together teach every token of the file once.
    void cut(tuning::DataFile& file, std::int64_t rows, ExampleStore& pieces) const;

private:
    std::vector<std::int32_t> encode(std::string_view text, bool addSpecialTokens) const;
    void end(std::vector<std::int32_t>& ids) const;
    Example completion(std::string_view prompt, std::string_view answer) const;
    Example answer(const ChatPrompt& before, const ChatPrompt& after, std::string_view source) const;
    std::vector<Example> conversation(std::string_view line) const;

    PromptEncoder prompts_;
    std::optional<std::chrono::local_seconds> now_;
    std::int64_t context_;
    std::int64_t vocabulary_;
    std::vector<std::int32_t> ends_;  ///< The tokens that end an answer. The first also ends a text.
};

/// What a file's labels are like.
class LabelSurvey {
public:
    /// Takes the `label` of a line.
    void add(const JsonValue& label);
    /// Those to train.
    ClassLabels labelsFor(const ModelConfig& model) const;

private:
    std::set<std::string> names_;
    double largest_ = 1;
    bool hasFraction_ = false;
    bool hasList_ = false;
};

class ClassifierReader {
public:
    ClassifierReader(const ModelFiles& files, const ModelConfig& model, std::int64_t context, ClassLabels labels);

    Example read(const JsonValue& record) const;

private:
    std::int32_t indexOf(const JsonValue& label) const;
    std::vector<float> scoresOf(const JsonValue& label) const;

    Tokenizer tokenizer_;
    std::int64_t context_;
    std::int64_t vocabulary_;
    ClassLabels labels_;
    std::map<std::string, std::int32_t, std::less<>> indices_;  ///< Of their names.
    bool lowercases_ = false;
    bool sendsSegments_ = false;
};

/// Whether the target is one label's index, and not a score for each.
inline bool picksOneLabel(const ClassLabels& labels) {
    return labels.problem == ProblemType::SingleLabel && labels.names.size() > 1;
}

}  // namespace keel
