module;

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Models:ModelConfig;

import Keel.Compute;
import Keel.Formats;
import :ModelFamily;

namespace keel {
struct LoadRules;
}

export namespace keel {

/// A model as its family read it. It cannot be changed: to change a setting, change the JSON.
class ModelConfig {
public:
    /// Reads config.json as transformers 4 or 5 writes it, with the stop ids of generation_config.json and the files of
    /// sentence-transformers. The first of the families that has its model_type reads it. Any setting that would change
    /// the result and is not followed is a std::runtime_error that names it.
    ///
    /// An adapter among the files is part of the result: a model merges it into the stored weights that it is given.
    static ModelConfig read(const ModelFiles& files, const std::vector<ModelFamily>& families = builtInFamilies());
    /// The same from the text of a config.json.
    static ModelConfig fromJson(std::string_view text, const std::vector<ModelFamily>& families = builtInFamilies());

    const ModelSpec& spec() const noexcept { return *spec_; }
    /// Whether it generates text.
    bool isDecoder() const noexcept { return spec_->decoder.has_value(); }
    /// Whether it embeds or classifies text. A decoder does if its folder is meant for that, and is then loaded for
    /// that wherever the caller does not choose.
    bool isTextEncoder() const noexcept { return spec_->textEncoder.has_value(); }
    /// Whether it is loaded to generate, wherever the caller does not choose.
    bool generatesByDefault() const noexcept { return isDecoder() && !isTextEncoder(); }

    /// How its folder is quantized, such as "gptq". It is empty for one that is not.
    std::string storedQuantization() const;

    const std::string modelType;
    const DType type;  ///< What the folder says its weights are. Each tensor's own type is the truth.
    const int layers;
    const std::int64_t vocabulary;    ///< Zero if it takes no text.
    const std::int64_t contextLimit;  ///< The most tokens in a sequence, or else those of an image.
    const std::vector<std::int32_t> stopIds;
    const std::vector<std::string> labels;

private:
    friend struct LoadRules;

    ModelConfig(std::string_view ofType, DType weightType, ModelSpec spec, std::shared_ptr<const LoadRules> rules);

    std::shared_ptr<const ModelSpec> spec_;
    std::shared_ptr<const LoadRules> rules_;
};

}  // namespace keel
