module;

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Formats/Limits.h"
#include "Formats/Support/Choices.h"

module Keel.Models;

namespace keel {
namespace {

using namespace formats;

constexpr Choices<ProblemType, 3> problemTypes{{{"single_label_classification", ProblemType::SingleLabel},
                                                {"multi_label_classification", ProblemType::MultiLabel},
                                                {"regression", ProblemType::Regression}}};

/// A file that names no class has a head if it names labels. Old releases wrote the default names for any model.
bool hasHead(const JsonValue& config, std::string_view head) {
    if (!config["architectures"].isTruthy()) return config.optional("id2label")["0"].text("LABEL_0") != "LABEL_0";
    return std::ranges::any_of(config["architectures"].elements(),
                               [&](const JsonValue& name) { return name.text().ends_with(head); });
}

std::vector<std::string> readLabelNames(const JsonValue& config) {
    const JsonValue names = config.optional("id2label");
    const auto named = names.exists() ? names.members() : decltype(names.members()){};
    std::vector<std::string> labels(named.empty() ? config.optional("num_labels").integer(1, maxLabels, 2)
                                                  : named.size());
    for (std::size_t label = 0; label < labels.size(); ++label) {
        const std::string number = std::to_string(label);
        labels[label] = named.empty() ? "LABEL_" + number : std::string{names[number].text()};
    }
    return labels;
}

}  // namespace

int readCount(const JsonValue& count, std::int64_t fallback) {
    return static_cast<int>(count.integer(1, maxCount, fallback));
}

float readEpsilon(const JsonValue& epsilon, double fallback) {
    return static_cast<float>(epsilon.number(0, 1, fallback));
}

Activation readActivation(const JsonValue& name, std::string_view fallback) {
    constexpr auto activations = std::to_array<std::pair<std::string_view, Activation>>({
        {"silu", Activation::Silu},
        {"swish", Activation::Silu},
        {"relu", Activation::Relu},
        {"gelu", Activation::Gelu},
        {"gelu_python", Activation::Gelu},
        {"gelu_new", Activation::GeluTanh},
        {"gelu_fast", Activation::GeluTanh},
        {"gelu_accurate", Activation::GeluTanh},
        {"gelu_pytorch_tanh", Activation::GeluTanh},
        {"gelu_python_tanh", Activation::GeluTanh},
    });
    return choose(name, fallback, activations);
}

int evenHeadSize(std::int64_t width, int heads, const JsonValue& key) {
    if (width % heads != 0 || width / heads > maxCount) {
        key.expected("a count that divides the width, " + std::to_string(width) + ", into heads of at most " +
                     std::to_string(maxCount));
    }
    return static_cast<int>(width / heads);
}

ClassLabels readLabels(const JsonValue& config, std::string_view head) {
    if (!hasHead(config, head)) return {};
    return {readLabelNames(config), choose(config.optional("problem_type"), problemTypes[0].first, problemTypes)};
}

ClassLabels readTextLabels(const JsonValue& config) {
    if (config["architectures"].isTruthy() && hasHead(config, "ForTokenClassification"))
        return {.names = readLabelNames(config), .areOfTokens = true};
    return readLabels(config, "ForSequenceClassification");
}

std::string_view toString(ProblemType problem) noexcept {
    return problemTypes[static_cast<std::size_t>(problem)].first;
}

void requireFullAttention(const JsonValue& config, std::int64_t contextLimit) {
    if (const JsonValue types = config.optional("layer_types"); types.exists()) {
        for (const JsonValue& type : types.elements()) {
            if (type.text() != "full_attention") type.unsupported();
        }
    } else if (const JsonValue window = config["sliding_window"];
               window.isTruthy() && config.optional("use_sliding_window").boolean(true)) {
        if (window.integer(1, maxContext) < contextLimit) window.unsupported();
    }
}

}  // namespace keel
