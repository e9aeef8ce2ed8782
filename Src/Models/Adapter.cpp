module;

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"
#include "Formats/Tokenizer/Regex.h"

module Keel.Models;

import :Adapter;

namespace keel {
namespace {

using namespace formats;
using namespace std::string_view_literals;

/// Those that are followed here, and those that matter only in training. Any other that is set is some variant of LoRA.
constexpr std::array knownSettings{"alpha_pattern"sv,
                                   "auto_mapping"sv,
                                   "base_model_name_or_path"sv,
                                   "bias"sv,
                                   "ensure_weight_tying"sv,
                                   "eva_config"sv,
                                   "exclude_modules"sv,
                                   "fan_in_fan_out"sv,
                                   "inference_mode"sv,
                                   "init_lora_weights"sv,
                                   "layers_pattern"sv,
                                   "layers_to_transform"sv,
                                   "lora_alpha"sv,
                                   "lora_dropout"sv,
                                   "megatron_core"sv,
                                   "merge_weights"sv,
                                   "modules_to_save"sv,
                                   "peft_type"sv,
                                   "peft_version"sv,
                                   "qalora_group_size"sv,
                                   "r"sv,
                                   "rank_pattern"sv,
                                   "revision"sv,
                                   "target_modules"sv,
                                   "task_type"sv,
                                   "use_rslora"sv};

JsonValue readPlainLora(const std::filesystem::path& path) {
    const std::string advice = "merge the adapter with PEFT's merge_and_unload, and save the result";
    JsonValue config = readJson(path);
    if (config["peft_type"].text() != "LORA") config["peft_type"].unsupported(advice);
    // The other ways to start, such as PiSSA, also change the weights that the adapter is added to.
    if (const JsonValue start = config["init_lora_weights"]; start.isText()) {
        if (std::ranges::count(std::array{"gaussian"sv, "eva"sv, "orthogonal"sv}, start.text()) == 0)
            start.unsupported(advice);
    }
    for (const auto& [key, value] : config.members()) {
        if (value.isTruthy() && std::ranges::count(knownSettings, key) == 0) value.unsupported(advice);
    }
    return config;
}

SafeTensors openTensors(const std::filesystem::path& folder) {
    const std::filesystem::path path = folder / "adapter_model.safetensors";
    if (!isListed(path) && isListed(folder / "adapter_model.bin"))
        fail(folder, "has adapter_model.bin, but Keel reads only safetensors: save the adapter again with PEFT");
    return SafeTensors{path};
}

void eraseAll(std::string& name, std::initializer_list<std::string_view> parts) {
    for (const std::string_view part : parts) {
        for (std::size_t at = name.find(part); at != std::string::npos; at = name.find(part, at))
            name.erase(at, part.size());
    }
}

/// Which modules adapter_config.json adapts, and how strongly.
class ModuleRules {
public:
    explicit ModuleRules(const JsonValue& config)
        : config_(config),
          ranks_(patternsOf(config.optional("rank_pattern"))),
          alphas_(patternsOf(config.optional("alpha_pattern"))) {}

    bool targets(std::string_view module) const {
        if (selects(config_["exclude_modules"], module)) return false;
        const JsonValue targets = config_["target_modules"];
        // PEFT would choose by the model's type, or take every linear layer, and so the tensors show which it took.
        if (!targets.isTruthy() || (targets.isText() && targets.text() == "all-linear")) return true;
        // The twin of a tied embedding is not listed.
        if (config_["ensure_weight_tying"].isTruthy() && module.find_first_of("0123456789") == std::string_view::npos)
            return true;
        return selects(targets, module) && (targets.isText() || isInChosenLayer(module));
    }

    bool copies(std::string_view module) const {
        return selects(config_["modules_to_save"], module) && !config_["ensure_weight_tying"].isTruthy();
    }

    std::int64_t rankOf(std::string_view module) const {
        return settingOf(module, ranks_, "r").integer(1, maxWidth, 8);
    }

    float scaleOf(std::string_view module) const {
        const auto rank = static_cast<double>(rankOf(module));
        const double alpha = settingOf(module, alphas_, "lora_alpha").number(-1e9, 1e9, 8);
        return static_cast<float>(alpha / (config_.optional("use_rslora").boolean(false) ? std::sqrt(rank) : rank));
    }

private:
    using Patterns = std::vector<std::pair<Regex, JsonValue>>;

    static Regex compile(std::string_view lead, std::string_view pattern, const JsonValue& place) try {
        return Regex{formatted(R"(\A{}(?:{})\z)", lead, pattern)};
    } catch (const std::invalid_argument& error) {
        place.unsupported(error.what());
    }

    static bool matches(const Regex& pattern, std::string_view module) {
        bool found = false;
        pattern.forEachMatch(module, [&](std::size_t, std::size_t) { found = true; });
        return found;
    }

    static Patterns patternsOf(const JsonValue& settings) {
        Patterns patterns;
        if (!settings.isTruthy()) return patterns;
        for (const auto& [key, value] : settings.members())
            patterns.emplace_back(compile(R"((?:.*\.)?)", key, value), value);
        return patterns;
    }

    /// By a pattern for the whole name, or by a list of its endings.
    static bool selects(const JsonValue& modules, std::string_view module) {
        if (!modules.isTruthy()) return false;
        if (modules.isText()) return matches(compile("", modules.text(), modules), module);
        return std::ranges::any_of(modules.elements(), [&](const JsonValue& ending) {
            return module == ending.text() || module.ends_with(formatted(".{}", ending.text()));
        });
    }

    bool isInChosenLayer(std::string_view module) const {
        const JsonValue layers = config_.optional("layers_to_transform");
        if (!layers.exists() || (layers.isArray() && !layers.isTruthy())) return true;
        const auto isWholeName = [&](const JsonValue& target) { return target.text() == module; };
        const auto holdsModule = [&](const JsonValue& layer) {
            return module.find(formatted(".{}.", layer.integer(0, maxCount))) != std::string_view::npos;
        };
        return std::ranges::any_of(config_["target_modules"].elements(), isWholeName) ||
               std::ranges::any_of(layers.isArray() ? layers.elements() : std::vector{layers}, holdsModule);
    }

    JsonValue settingOf(std::string_view module, const Patterns& patterns, std::string_view usual) const {
        const auto first = std::ranges::find_if(patterns, [&](const auto& one) { return matches(one.first, module); });
        return first != patterns.end() ? first->second : config_[usual];
    }

    JsonValue config_;
    Patterns ranks_;
    Patterns alphas_;
};

/// Adds a tensor to the updates, by module, if it is a factor of one.
bool addFactor(std::map<std::string, LowRankUpdate>& updates, std::string_view name, const std::string& stored) {
    const std::size_t dot = name.find(".lora_");
    const std::string_view factor = dot != std::string_view::npos ? name.substr(dot + 1) : "";
    const bool isOfEmbedding = factor == "lora_embedding_A" || factor == "lora_embedding_B";
    if (!isOfEmbedding && factor != "lora_A.weight" && factor != "lora_B.weight") return false;
    LowRankUpdate& update = updates[std::string{name.substr(0, dot)}];
    (factor.find('A') != std::string_view::npos ? update.a : update.b) = stored;
    update.isOfEmbedding = isOfEmbedding;
    return true;
}

void checkFactors(const SafeTensors& tensors, const LowRankUpdate& update, std::int64_t rank) {
    if (update.a.empty() || update.b.empty())
        fail(tensors.origin(), "has " + quote(update.a + update.b) + " without its other factor");
    for (const auto& [name, axis] : {std::pair{update.a, 0}, std::pair{update.b, 1}}) {
        const auto [type, shape, byteFormat] = tensors.describe(name);
        if (isFloating(type) && shape.rank() >= 2 && shape[axis] == rank) continue;
        fail(tensors.origin(), formatted("expected tensor '{}' to be floating-point and of rank {}, as "
                                         "adapter_config.json says; found {} {}",
                                         name, rank, toString(type), toString(shape)));
    }
}

}  // namespace

Adapter::Adapter(const std::filesystem::path& folder)
    : config(readPlainLora(folder / "adapter_config.json")), tensors(openTensors(folder)) {
    const ModuleRules rules{config};
    std::map<std::string, LowRankUpdate> byModule;
    for (const std::string& stored : tensors.names()) {
        std::string name = withoutWrappers(stored);
        if (constexpr std::string_view wrapper = "base_model.model."; name.starts_with(wrapper))
            name.erase(0, wrapper.size());
        eraseAll(name, {".default", ".base_layer", ".modules_to_save"});
        if (addFactor(byModule, name, stored) || name.find(".original_module.") != std::string::npos) continue;
        if (name.find("lora_") != std::string::npos)
            fail(tensors.origin(), "tensor " + quote(stored) + " is no part of plain LoRA");
        replacements[name] = {stored, rules.copies(std::string_view{name}.substr(0, name.rfind('.')))};
    }

    for (auto& [module, update] : byModule) {
        if (!rules.targets(module)) continue;  // As in PEFT, the configuration has the last word.
        checkFactors(tensors, update, rules.rankOf(module));
        update.scale = rules.scaleOf(module);
        updates[module + ".weight"] = update;
    }
    if (updates.empty() && replacements.empty())
        fail(tensors.origin(), "has no weights for the modules that adapter_config.json targets");
}

std::string withoutWrappers(std::string name) {
    eraseAll(name, {"_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."});
    return name;
}

}  // namespace keel
