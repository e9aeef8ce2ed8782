module;

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Formats/Limits.h"
#include "Formats/Support/File.h"
#include "Formats/TextSettings.h"

module Keel.FineTuning;

import Keel.Formats;
import Keel.Models;
import :ExampleReaders;

namespace keel {
namespace {

constexpr double largestScore = std::numeric_limits<float>::max();
/// Past this, whole numbers are more likely to be ids or amounts than classes.
constexpr std::int64_t mostNumberedLabels = 1 << 16;

std::optional<double> numberIn(const JsonValue& value) try {
    return value.number(-largestScore, largestScore);
} catch (const std::runtime_error&) {
    return std::nullopt;  // The line is named when its example is read.
}

std::string listOf(const std::vector<std::string>& names) {
    constexpr std::size_t shown = 12;
    std::string list;
    for (const std::string& name : std::span{names}.first(std::min(names.size(), shown)))
        list.append(list.empty() ? "" : ", ").append(formats::quote(name));
    return names.size() > shown ? list + " and so on" : list;
}

}  // namespace

void LabelSurvey::add(const JsonValue& label) {
    hasList_ = hasList_ || label.isArray();
    for (const JsonValue& one : label.isArray() ? label.elements() : std::vector{label}) {
        if (one.isText()) {
            if (std::ssize(names_) <= formats::maxLabels) names_.emplace(one.text());
        } else if (const std::optional<double> number = numberIn(one)) {
            hasFraction_ = hasFraction_ || *number != std::trunc(*number);
            if (*number < mostNumberedLabels) largest_ = std::max(largest_, *number);
        }
    }
}

ClassLabels LabelSurvey::labelsFor(const ModelConfig& model) const {
    require(std::ssize(names_) <= formats::maxLabels, "the data has more than the limit of {} labels",
            formats::maxLabels);
    // Where only some names are the model's, the others are likely to be mistakes.
    const auto isInFile = [&](const std::string& name) { return names_.contains(name); };
    const ClassLabels& own = model.spec().textEncoder.value().labels;
    if (!own.names.empty() && !own.areOfTokens && (names_.empty() || std::ranges::any_of(own.names, isInFile)))
        return own;

    if (names_.empty() && hasFraction_) return {{"score"}, ProblemType::Regression};
    ClassLabels labels{{names_.begin(), names_.end()}, hasList_ ? ProblemType::MultiLabel : ProblemType::SingleLabel};
    for (int label = 0; names_.empty() && label <= largest_; ++label)
        labels.names.push_back(formatted("LABEL_{}", label));
    require(hasList_ || labels.names.size() > 1, "every example has the label {}; expected two labels or more",
            listOf(labels.names));
    return labels;
}

ClassifierReader::ClassifierReader(const ModelFiles& files, const ModelConfig& model, std::int64_t context,
                                   ClassLabels labels)
    : tokenizer_(files.tokenizer()), context_(context), vocabulary_(model.vocabulary), labels_(std::move(labels)) {
    for (std::int32_t index = 0; const std::string& name : labels_.names) indices_.emplace(name, index++);
    if (const auto& encoder = model.spec().textEncoder) {
        lowercases_ = encoder->sentence.lowercase;
        sendsSegments_ = encoder->segments && formats::TextSettings::read(files.tokenizer()).sendsSegments;
    }
}

Example ClassifierReader::read(const JsonValue& record) const {
    const EncodeOptions how{.matchSpecialTokens = false, .lowercase = lowercases_};
    const std::string_view text = record["text"].text();
    const JsonValue second = record.optional("text_pair");
    Encoding encoding =
        second.exists() ? tokenizer_.encodePair(text, second.text(), how) : Encoding{tokenizer_.encode(text, how)};
    require(!encoding.ids.empty() && (!text.empty() || second.isTruthy()), "its text is empty");
    requireReadable(encoding.ids, context_, vocabulary_);

    Example example{std::move(encoding.ids)};
    if (sendsSegments_) example.segments = std::move(encoding.segments);
    if (picksOneLabel(labels_)) {
        example.label = indexOf(record["label"]);
    } else {
        example.scores = scoresOf(record["label"]);
    }
    return example;
}

std::int32_t ClassifierReader::indexOf(const JsonValue& label) const {
    const std::vector<std::string>& names = labels_.names;
    if (!label.isText()) return static_cast<std::int32_t>(label.integer(0, std::ssize(names) - 1));
    const auto found = indices_.find(label.text());
    if (found == indices_.end()) label.expected("one of " + listOf(names));
    return found->second;
}

std::vector<float> ClassifierReader::scoresOf(const JsonValue& label) const {
    std::vector<float> scores;
    if (labels_.problem == ProblemType::MultiLabel) {
        scores.resize(labels_.names.size());
        for (const JsonValue& one : label.isArray() ? label.elements() : std::vector{label}) {
            // A list of zeros and ones may be meant as a score for each label, and must not pass for indices.
            if (std::exchange(scores[indexOf(one)], 1.0F) > 0) label.expected("the labels that apply, each once");
        }
        return scores;
    }
    const bool isProbability = labels_.problem == ProblemType::SingleLabel;
    for (const JsonValue& score : label.isArray() ? label.elements() : std::vector{label})
        scores.push_back(static_cast<float>(isProbability ? score.number(0, 1) : score.number(-1e30, 1e30)));
    if (scores.size() != labels_.names.size()) label.expected("a number for each of " + listOf(labels_.names));
    return scores;
}

}  // namespace keel
