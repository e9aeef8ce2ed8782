module;

#include <cstdint>
#include <optional>
#include <string_view>

module Keel.Models:RotarySettings;

import Keel.Compute;
import Keel.Formats;

namespace keel {

/// How a family reads its rotary settings.
struct RotaryReader {
    /// From one object of those settings, which may be missing.
    Rotary read(const JsonValue& config, const JsonValue& rope) const;

    double theta = 10000;  ///< Unless that object has its own.
    std::int64_t contextLimit = 0;
    int headSize = 0;  ///< Without it, LongRoPE is refused.
    /// The default of partial_rotary_factor, in a family that can rotate only the start of each head.
    std::optional<double> share;
    /// Phi-3's files have also called LongRoPE "su" and "yarn", and keep its original context at the top level.
    bool isPhi3 = false;
};

/// Version 4 has rope_scaling beside rope_theta. Version 5 has both in rope_parameters, perhaps by type of layer.
JsonValue findRope(const JsonValue& config, std::string_view layerType = "full_attention");

}  // namespace keel
