module;

#include <optional>

module Keel.Models:GeneratorPlan;

import Keel.Graph;
import :DecoderPlan;
import :Generator;
import :ModelConfig;
import :ModelDrafter;

namespace keel {

/// A model's plan, and on the first rank that of any draft model.
struct GeneratorPlan {
    GeneratorPlan(const DeviceSpec& target, const ModelConfig& model, const GeneratorOptions& given);

    Footprint footprint() const noexcept { return draft ? draft->addTo(own.footprint) : own.footprint; }

    GeneratorOptions options;  ///< Resolved.
    DecoderPlan own;
    std::optional<DraftPlan> draft;
};

}  // namespace keel
