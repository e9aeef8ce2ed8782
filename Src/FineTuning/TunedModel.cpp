module;

#include <hwy/base.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <ranges>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <type_traits>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Names.h"
#include "Formats/Support/File.h"
#include "Formats/Support/OpenFolder.h"
#include "Formats/Support/Text.h"

module Keel.FineTuning;

import Keel.Compute;
import Keel.Formats;
import Keel.Graph;
import Keel.Models;
import :ModelLoss;
import :TunedModel;

namespace keel {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

/// What a whole model keeps of its base.
constexpr std::array keptFiles{"added_tokens.json",
                               "additional_chat_templates/default.jinja",
                               "additional_chat_templates/tool_use.jinja",
                               "chat_template.jinja",
                               "chat_template.json",
                               "generation_config.json",
                               "merges.txt",
                               "preprocessor_config.json",
                               "processor_config.json",
                               "sentencepiece.bpe.model",
                               "special_tokens_map.json",
                               "spiece.model",
                               "tokenizer.json",
                               "tokenizer.model",
                               "tokenizer_config.json",
                               "vocab.json",
                               "vocab.txt"};
/// These also describe its head.
constexpr std::array sentenceFiles{"config_sentence_transformers.json", "modules.json", "sentence_bert_config.json"};

// Clang 20 fails on a copy of an imported struct unless it has first met that of its member.
static_assert(std::is_copy_constructible_v<TensorShape>);

/// Tensors of several sources under new names. Those that were trained come in fp32, and may be rounded.
class GatheredWeights final : public WeightSource {
public:
    struct Tensor {
        const WeightSource* source;
        std::string name;
        StoredTensor written;
    };

    explicit GatheredWeights(const WeightSource& trained) : trained_(&trained) {}

    std::string origin() const override { return "the trained model"; }
    std::vector<std::string> names() const override {
        const auto keys = std::views::keys(tensors);
        return {keys.begin(), keys.end()};
    }
    bool contains(std::string_view name) const override { return tensors.contains(name); }
    StoredTensor describe(std::string_view name) const override { return tensors.at(std::string{name}).written; }
    bool allowsParallelReads() const noexcept override { return false; }

    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        const auto& [source, from, written] = tensors.at(std::string{name});
        if (source != trained_) return source->read(from, offset, bytes);
        const std::size_t size = sizeOf(written.type);
        std::vector<float> wide(bytes.size() / size);
        source->read(from, offset / size * sizeof(float), std::as_writable_bytes(std::span{wide}));
        // A step's loss is from before its update, so no loss shows what the last one did.
        const float largest = written.type == DType::F16 ? 65504.0F : std::numeric_limits<float>::max();
        if (!std::ranges::all_of(wide, [&](float weight) { return std::abs(weight) <= largest; })) {
            throw std::runtime_error(formatted("training has left '{}' not finite in {}; lower the learning rate", name,
                                               toString(written.type)));
        }
        if (written.type == DType::F32) {
            std::ranges::copy(std::as_bytes(std::span{wide}), bytes.begin());
            return;
        }
        for (std::size_t i = 0; i < wide.size(); ++i) {
            const auto bits = written.type == DType::BF16 ? hwy::BitCastScalar<std::uint16_t>(hwy::BF16FromF32(wide[i]))
                                                          : hwy::BitCastScalar<std::uint16_t>(hwy::F16FromF32(wide[i]));
            std::memcpy(&bytes[2 * i], &bits, sizeof bits);
        }
    }

    std::map<std::string, Tensor, std::less<>> tensors;

private:
    const WeightSource* trained_;
};

/// A model in the Hugging Face cache goes by its name, which holds on other machines too.
std::string nameOfBase(const fs::path& base) {
    const fs::path folder = canonical(base);
    std::string name = folder.parent_path().parent_path().filename().string();
    if (constexpr std::string_view start = "models--"; name.starts_with(start)) {
        name.erase(0, start.size());
        if (const std::size_t dashes = name.find("--"); dashes != std::string::npos) name.replace(dashes, 2, "/");
        try {
            if (equivalent(findModelFolder(name), folder)) return name;
        } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): it is in some other cache.
        }
    }
    return folder.string();
}

std::string textOf(const Json& json) {
    return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::map<std::string, std::string> readListed(const fs::path& folder, std::span<const char* const> names) {
    std::map<std::string, std::string> files;
    for (const char* const name : names) {
        if (formats::isListed(folder / name))
            files[name] = formats::File{folder / name}.readToEnd(formats::maxDescriptionBytes);
    }
    return files;
}

}  // namespace

std::map<std::string, std::string> readTokenizerFiles(const fs::path& folder) {
    return readListed(folder, keptFiles);
}

std::string patchConfig(const std::string& config, const std::string& patch) try {
    Json patched = Json::parse(config);
    patched.merge_patch(Json::parse(patch));
    return textOf(patched);
} catch (const Json::exception& error) {
    throw std::runtime_error(formatted("config.json cannot be rewritten: {}", error.what()));
}

TunedModel::TunedModel(const fs::path& base, const SafeTensors& stored, ModelLoss loss, const std::string& config,
                       const std::optional<std::string>& chatTemplate)
    : stored_(stored),
      loss_(std::move(loss)),
      renamed_(detail::openCheckpoint(loss_.model(), loss_.names(), loss_.outline(), stored_)) {
    const ModelTrainerOptions& options = loss_.options();
    if (options.loraRank > 0) {
        files_["adapter_config.json"] = adapterConfig(base);
        if (options.hasNewHead) files_["config.json"] = config;  // PEFT has no place for the labels.
    } else {
        files_ = readTokenizerFiles(base);
        if (!options.hasNewHead) files_.merge(readListed(base, sentenceFiles));
        const bool widens = options.type == DType::F32 && loss_.model().type != DType::F32;
        files_["config.json"] = widens ? patchConfig(config, R"({"dtype":"float32","torch_dtype":"float32"})") : config;
    }
    if (chatTemplate) {
        std::erase_if(files_, [](const auto& file) { return file.first.find("chat_template") != std::string::npos; });
        files_["chat_template.jinja"] = *chatTemplate;
    }
}

bool TunedModel::isOutsidePrefix(const std::string& name) const {
    const auto holdsIt = [&](const std::string& layer) { return name.starts_with(layer + "."); };
    return holdsIt(loss_.names().head) || std::ranges::any_of(loss_.names().headLayers, holdsIt);
}

std::string TunedModel::storedPrefix() const {
    const std::string missing = renamed_->storedName(loss_.names().blocks);
    return missing.substr(0, missing.size() - loss_.names().blocks.size());
}

std::string TunedModel::classNameOf(const std::string& name) const {
    const std::vector<std::string>& prefixes = loss_.names().prefixes;
    if (isOutsidePrefix(name)) return name;
    const std::string layer{layerAdaptedBy(name)};
    std::string stored = renamed_->storedName(name);
    if (!layer.empty()) {
        stored = formatted("{}{}", layerOf(renamed_->storedName(layer + ".weight")), name.substr(layer.size()));
    }
    const std::string prefix = storedPrefix();
    if (prefix.empty()) return prefixes.empty() ? stored : prefixes.back() + stored;
    // Whatever wrapped the model when it was saved comes ahead of the prefix.
    const std::size_t start = stored.find(prefix);
    return start == std::string::npos ? stored : stored.substr(start);
}

std::string TunedModel::adapterConfig(const fs::path& base) const {
    const ModelTrainerOptions& options = loss_.options();
    const std::vector<std::string> transposed = loss_.outline().transposedNames();
    std::set<std::string> targets;
    bool isTransposed = false;
    for (const std::string& name : loss_.outline().storedNames()) {
        const std::string layer{layerAdaptedBy(name)};
        if (layer.empty()) continue;
        isTransposed = isTransposed || std::ranges::count(transposed, layer + ".weight") > 0;
        // One ending serves every block, unless it would also take in layers that were left out.
        const auto block =
            std::ranges::find_if(loss_.blocks(), [&](const auto& one) { return layer.starts_with(one); });
        const bool isGeneral = options.loraLayers.empty() && block != loss_.blocks().end();
        targets.insert(isGeneral ? layer.substr(block->size()) : layer);
    }
    // PEFT copies a module whole, so none may lie within another.
    std::set<std::string> saved;
    for (const std::string& name : loss_.head())
        saved.emplace(isOutsidePrefix(name) ? name.substr(0, name.find('.')) : layerOf(name));
    // The layers of a vision or audio tower have the same endings as the decoder's.
    const bool hasTower = std::ranges::any_of(
        stored_.names(), [](const std::string& name) { return name.find("_tower.") != std::string::npos; });
    return textOf({{"peft_type", "LORA"},
                   {"task_type", loss_.model().generatesByDefault() ? "CAUSAL_LM" : "SEQ_CLS"},
                   {"base_model_name_or_path", nameOfBase(base)},
                   {"r", options.loraRank},
                   {"lora_alpha", Json::parse(formatted("{}", options.loraAlpha.value()))},
                   {"lora_dropout", Json::parse(formatted("{}", options.dropout))},
                   {"target_modules", targets},
                   {"exclude_modules", hasTower ? Json(".*_tower\\..*") : Json{}},
                   {"modules_to_save", saved.empty() ? Json{} : Json(saved)},
                   {"fan_in_fan_out", isTransposed},
                   {"bias", "none"},
                   {"inference_mode", true}});
}

void TunedModel::write(const fs::path& folder, const WeightSource& trained) const {
    const ModelTrainerOptions& options = loss_.options();
    GatheredWeights weights{trained};
    if (options.loraRank > 0) {
        for (const std::string& name : trained.names()) {
            StoredTensor written = trained.describe(name);
            // The B of a layer that is read in slices comes with its outputs split as they were.
            if (!layerAdaptedBy(name).empty()) written.shape = {written.shape.rows(), written.shape.width()};
            weights.tensors["base_model.model." + classNameOf(name)] = {&trained, name, written};
        }
    } else {
        // A head is loaded only beside weights that have the prefix.
        const auto writtenName = [&](const std::string& name) {
            return options.hasNewHead ? classNameOf(name) : renamed_->storedName(name);
        };
        const auto replace = [&](const std::string& name, const std::string& from) {
            StoredTensor written = trained.describe(from);
            const bool isKept = renamed_->contains(name) && !loss_.isRedrawn(name);
            const StoredTensor old =
                isKept ? renamed_->describe(name) : StoredTensor{loss_.model().type, written.shape};
            if (options.type != DType::F32 && isFloating(old.type)) written.type = old.type;
            weights.tensors[writtenName(name)] = {&trained, from, {written.type, old.shape}};
        };
        const std::string head = loss_.names().head + ".weight";
        for (const std::string& name : renamed_->names()) {
            // A tied head that is not stored goes by the embedding's name.
            if (name == head && !renamed_->storedName(head).ends_with(head)) continue;
            weights.tensors[writtenName(name)] = {renamed_.get(), name, renamed_->describe(name)};
        }
        for (const std::string& name : trained.names()) replace(name, name);
        if (const auto& tiedTo = loss_.names().tiedTo) replace(head, *tiedTo + ".weight");
    }

    std::vector<fs::path> added;
    try {
        for (const auto& [name, bytes] : files_) {
            const fs::path path = folder / name;
            if (!formats::isListed(path)) added.push_back(path);
            formats::makeFolders(path.parent_path());
            formats::writeText(path, bytes);
        }
        SafeTensors::write(folder / (options.loraRank > 0 ? "adapter_model.safetensors" : "model.safetensors"),
                           weights);
    } catch (...) {
        for (std::error_code ignored; const fs::path& path : added) remove(path, ignored);
        throw;
    }
}

}  // namespace keel
