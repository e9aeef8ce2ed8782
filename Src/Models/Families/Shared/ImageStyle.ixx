/// What the families that take images have in common.
module;

#include <cstdint>

module Keel.Models:ImageStyle;

import Keel.Formats;
import Keel.Operations;
import :ModelFamily;

namespace keel {

/// A height and a width, or one number for both.
Sides readSides(const JsonValue& sides, Sides fallback);

/// For a model that takesAnySize. It is `usual` unless the configuration has an input_size.
ImageShape readInputShape(const JsonValue& config, Sides usual);

/// An int32 constant: the first row of each of `count` images that have this many rows.
Value imageStarts(Graph graph, std::int64_t count, std::int64_t rows);

}  // namespace keel
