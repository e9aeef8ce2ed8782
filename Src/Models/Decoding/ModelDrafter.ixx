module;

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

module Keel.Models:ModelDrafter;

import Keel.Graph;
import :DecoderPlan;
import :Generator;
import :ModelConfig;
import :Speculator;

namespace keel {

/// A generator's draft model, planned to suit it. It is never split: it is small, so exchanges would only slow it.
struct DraftPlan {
    /// The options are the generator's, resolved, and must have a draft model.
    static DraftPlan make(const DeviceSpec& target, const GeneratorOptions& options);

    /// With the generator's own. The draft model has a block of memory to itself, so its scratch counts as activations.
    Footprint addTo(const Footprint& generator) const noexcept;

    DraftModel model;
    GeneratorOptions options;
    DecoderPlan plan;
};

/// Loads the draft model. If the generator lives in the caller's `memory`, this takes the end of it and leaves the
/// rest.
std::unique_ptr<Drafter> makeModelDrafter(IExecutionContext& context, DraftPlan draft, const ModelConfig& model,
                                          const Footprint& generator, std::span<std::byte>& memory);

}  // namespace keel
