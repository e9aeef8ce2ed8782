module;

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/ImageProcessor.h"
#include "Formats/Quantized/Scheme.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"

module Keel.Models;

import :Amendments;
import :StoredFormats;

namespace keel {
namespace {

using Patch = nlohmann::json;

std::optional<SafeTensors> tryToOpen(const std::filesystem::path& folder) try {
    return SafeTensors{folder};
} catch (const std::runtime_error&) {
    return std::nullopt;
}

/// An adapter for another task has a head that the model would leave out, or take for another.
void requireSameTask(const JsonValue& adapter, const ModelSpec& spec) {
    const JsonValue task = adapter.optional("task_type");
    const std::string_view usual = spec.decoder ? "CAUSAL_LM" : "SEQ_CLS";
    if (task.text(usual) != usual && task.text() != "FEATURE_EXTRACTION")
        task.unsupported("for this model it has " + std::string{usual} + " and FEATURE_EXTRACTION");
    const JsonValue wrapped = adapter.optional("auto_mapping").optional("base_model_class");
    if (wrapped.text("").ends_with("ForTokenClassification") || wrapped.text("").ends_with("ForMultipleChoice"))
        wrapped.unsupported();
}

/// A fine-tune that adds tokens saves the embeddings whole.
std::int64_t vocabularyOf(const Checkpoint& adapted, const Checkpoint& base, std::int64_t stated) {
    for (const std::string& name : adapted.names()) {
        if (!adapted.isReplaced(name) || !base.contains(name)) continue;
        const TensorShape before = base.describe(name).shape;
        const TensorShape after = adapted.describe(name).shape;
        if (before.rank() == 2 && after.rank() == 2 && before[0] == stated && after[0] != stated) return after[0];
    }
    return stated;
}

/// PEFT saves a new classifier's weights and not its labels, though some trainers add a config.json that has them.
Patch labelsOf(const std::filesystem::path& adapter, const JsonValue& config, const ModelFamily& family,
               const ModelSpec& spec, std::int64_t count) {
    const std::string head = spec.textEncoder ? "ForSequenceClassification" : "ForImageClassification";
    const std::vector architectures{(family.classPrefixes.empty() ? "" : family.classPrefixes.front()) + head};
    ClassLabels labels;
    if (const std::filesystem::path saved = adapter / "config.json"; formats::isListed(saved)) {
        // It still names the base model's class, which may have no head.
        labels = readLabels(formats::readPatchedJson(saved, Patch{{"architectures", architectures}}.dump()), head);
    }
    if (std::ssize(labels.names) != count) {
        if (std::ssize((spec.textEncoder ? spec.textEncoder->labels : spec.imageEncoder.value().labels).names) == count)
            return Patch::object();
        labels = {};
    }
    Patch patch{{"architectures", architectures},
                {"num_labels", count},
                {"id2label", nullptr},
                {"problem_type", toString(labels.problem)}};
    if (labels.names.empty()) return patch;
    // Objects are patched key by key, so the base model's spare labels must be removed.
    if (config["id2label"].isObject()) {
        for (const auto& [number, name] : config["id2label"].members())
            patch["id2label"][std::string{number}] = nullptr;
    }
    for (std::size_t i = 0; i < labels.names.size(); ++i) patch["id2label"][std::to_string(i)] = labels.names[i];
    return patch;
}

/// A model that takes images of any size is planned for those that its preprocessor makes.
Patch inputSizeOf(const std::filesystem::path& folder, const JsonValue& config, const ModelSpec& spec) {
    const std::optional<ImageEncoderSpec>& encoder = spec.imageEncoder;
    if (!encoder || !encoder->takesAnySize || config["input_size"].exists() || !formats::ImageProcessor::isIn(folder))
        return Patch::object();
    const std::optional<formats::ImageSize> size = formats::ImageProcessor{folder, encoder->processor}.resultSize();
    return size ? Patch{{"input_size", *size}} : Patch::object();
}

std::optional<std::string> textOf(const Patch& patch) {
    return patch.empty() ? std::nullopt : std::optional{patch.dump()};
}

}  // namespace

const CheckpointNames& namesOf(const ModelSpec& spec) {
    if (spec.decoder) return spec.decoder->names;
    return spec.textEncoder ? spec.textEncoder->names : spec.imageEncoder.value().names;
}

std::optional<std::string> findAmendments(const ModelFiles& files, const JsonValue& config, const ModelFamily& family,
                                          const ModelSpec& spec, LoadRules& rules) {
    if (rules.adapter) requireSameTask(rules.adapter->config, spec);
    const bool asksWeights = rules.adapter || rules.tiedTo || rules.quantization;
    const std::optional<SafeTensors> stored = asksWeights ? tryToOpen(files.base()) : std::nullopt;
    Patch patch = inputSizeOf(files.preprocessor(), config, spec);
    if (!stored) return textOf(patch);

    const CheckpointNames& names = namesOf(spec);
    const Checkpoint checkpoint{*stored, names, rules};
    if (rules.quantization) rules.storedFormats = formatsIn(checkpoint);
    const std::string head = names.head + ".weight";
    if (rules.tiedTo && checkpoint.contains(head)) {
        if (checkpoint.areEqual(head, *rules.tiedTo + ".weight")) {
            rules.tieHoldsIn = checkpoint.version();
        } else {
            patch["tie_word_embeddings"] = false;
        }
    }
    if (rules.adapter && (spec.decoder || spec.textEncoder)) {
        const std::int64_t stated = spec.decoder ? spec.decoder->vocabulary : spec.textEncoder->vocabulary;
        const std::int64_t found = vocabularyOf(
            checkpoint, {*stored, names, {.tiedTo = rules.tiedTo, .quantization = rules.quantization}}, stated);
        if (found != stated) (config["text_config"].isObject() ? patch["text_config"] : patch)["vocab_size"] = found;
    }
    if (!spec.decoder && checkpoint.isReplaced(head))
        patch.update(labelsOf(files.adapter().value(), config, family, spec, checkpoint.describe(head).shape.rows()));
    return textOf(patch);
}

}  // namespace keel
