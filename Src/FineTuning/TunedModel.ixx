module;

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

module Keel.FineTuning:TunedModel;

import Keel.Compute;
import Keel.Formats;
import Keel.Models;
import :ModelLoss;

namespace keel {

/// The result of a run as files: a LoRA adapter as PEFT saves one, or a whole model as transformers does. All but the
/// weights is made at the start, so that nothing about it can fail at the end.
class TunedModel {
public:
    /// `config` is the text of the trained model's config.json.
    TunedModel(const std::filesystem::path& base, const SafeTensors& stored, ModelLoss loss, const std::string& config,
               const std::optional<std::string>& chatTemplate);

    /// `trained` has the graph's names. A failure leaves any earlier result as it was.
    void write(const std::filesystem::path& folder, const WeightSource& trained) const;

private:
    /// As the model's class in transformers has it, even if the base was saved with no prefix.
    std::string classNameOf(const std::string& name) const;
    std::string storedPrefix() const;
    bool isOutsidePrefix(const std::string& name) const;
    std::string adapterConfig(const std::filesystem::path& base) const;

    SafeTensors stored_;
    ModelLoss loss_;
    std::unique_ptr<const detail::RenamedWeights> renamed_;
    std::map<std::string, std::string> files_;  ///< The bytes of each, by its name.
};

/// The bytes of each file that says how a folder's model reads and ends text, by its name.
std::map<std::string, std::string> readTokenizerFiles(const std::filesystem::path& folder);

/// The text of config.json with a JSON merge patch applied, and its keys in their order.
std::string patchConfig(const std::string& config, const std::string& patch);

}  // namespace keel
