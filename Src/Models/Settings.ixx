/// Settings that many families spell alike in config.json.
module;

#include <cstdint>
#include <string_view>

export module Keel.Models:Settings;

import Keel.Compute;
import Keel.Formats;
import :ModelFamily;

export namespace keel {

/// From a name such as "gelu_new".
Activation readActivation(const JsonValue& name, std::string_view fallback);

/// From rope_theta, rope_scaling and rope_parameters, which may differ by the type of layer.
Rotary readRotary(const JsonValue& config, std::int64_t contextLimit, std::string_view layerType = "full_attention");

/// The labels, if the folder's class has a head such as "ForSequenceClassification".
ClassLabels readLabels(const JsonValue& config, std::string_view head);
/// Those of a class that ends in ForSequenceClassification or in ForTokenClassification.
ClassLabels readTextLabels(const JsonValue& config);

}  // namespace keel

namespace keel {

int readCount(const JsonValue& count, std::int64_t fallback);
float readEpsilon(const JsonValue& epsilon, double fallback);
double readTheta(const JsonValue& theta, double fallback);

/// The head size of a model that shares its width out among its heads, whose count was read from `key`.
int evenHeadSize(std::int64_t width, int heads, const JsonValue& key);

/// From one object of rotary settings, which may be missing. `theta` stands in if it has none.
Rotary readRotary(const JsonValue& config, const JsonValue& rope, double theta, std::int64_t contextLimit);

/// For families without sliding windows, whose caches in transformers would honour one all the same.
void requireFullAttention(const JsonValue& config, std::int64_t contextLimit);

}  // namespace keel
