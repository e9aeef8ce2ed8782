module;

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/Config/Settings.h"

module Keel.Formats;

import Keel.Compute;
import :Families;

namespace keel::formats {
namespace {

/// A file that names no class has a head if it names labels. Old releases wrote the default names for any model.
bool hasHead(const Json& json, std::string_view head) {
    if (!json["architectures"].isTruthy()) return json.optional("id2label")["0"].text("LABEL_0") != "LABEL_0";
    return std::ranges::any_of(json["architectures"].elements(),
                               [&](const Json& name) { return name.text().ends_with(head); });
}

std::vector<std::string> readLabels(const Json& json) {
    const Json names = json.optional("id2label");
    const auto named = names.exists() ? names.members() : decltype(names.members()){};
    std::vector<std::string> labels(named.empty() ? json.optional("num_labels").integer(1, maxLabels, 2)
                                                  : named.size());
    for (std::size_t label = 0; label < labels.size(); ++label) {
        const std::string number = std::to_string(label);
        labels[label] = named.empty() ? "LABEL_" + number : std::string{names[number].text()};
    }
    return labels;
}

ModelConfig readEncoder(const Json& json, ModelFamily family, std::string_view head) {
    ModelConfig config{.family = family,
                       .width = json["hidden_size"].integer(1, maxWidth, 768),
                       .hiddenWidth = json["intermediate_size"].integer(1, maxWidth, 3072),
                       .layers = readCount(json["num_hidden_layers"], 12),
                       .heads = readCount(json["num_attention_heads"], 12),
                       .normEpsilon = readEpsilon(json["layer_norm_eps"], 1e-12),
                       .activation = readActivation(json["hidden_act"], "gelu")};
    config.kvHeads = config.heads;
    config.headSize = evenHeadSize(config.width, config.heads, json["num_attention_heads"]);
    if (hasHead(json, head)) config.labels = readLabels(json);
    config.independentLabels = json.optional("problem_type").text("") == "multi_label_classification";
    return config;
}

/// A height and a width, or one number for both.
std::array<int, 2> readSides(const Json& sides, std::int64_t fallback) {
    const std::vector<Json> both = sides.isArray() ? sides.elements() : std::vector{sides, sides};
    if (both.size() != 2) sides.expected("one number or two");
    const auto side = [&](const Json& size) { return static_cast<int>(size.integer(1, maxImageSide, fallback)); };
    return {side(both[0]), side(both[1])};
}

}  // namespace

ModelConfig readBert(const Json& json) {
    if (json["is_decoder"].isTruthy()) json["is_decoder"].refuse();
    if (const Json kind = json.optional("position_embedding_type"); kind.text("absolute") != "absolute") kind.refuse();

    ModelConfig config = readEncoder(json, ModelFamily::Bert, "ForSequenceClassification");
    config.vocabulary = json["vocab_size"].integer(1, maxVocabulary, 30522);
    config.contextLimit = json["max_position_embeddings"].integer(1, maxContext, 512);
    config.segments = readCount(json["type_vocab_size"], 2);
    config.qkvBias = true;
    return config;
}

ModelConfig readVit(const Json& json) {
    const auto [height, width] = readSides(json["image_size"], 224);
    const auto [patchHeight, patchWidth] = readSides(json["patch_size"], 16);
    if (patchHeight > height || patchWidth > width) json["patch_size"].expected("no more than image_size");

    ModelConfig config = readEncoder(json, ModelFamily::Vit, "ForImageClassification");
    config.image = {readCount(json["num_channels"], 3), height, width, patchHeight, patchWidth};
    config.contextLimit = 1 + std::int64_t{height / patchHeight} * (width / patchWidth);
    config.qkvBias = json["qkv_bias"].boolean(true);
    return config;
}

}  // namespace keel::formats
