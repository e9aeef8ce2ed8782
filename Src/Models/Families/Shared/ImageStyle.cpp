module;

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"

module Keel.Models;

import :ImageStyle;

namespace keel {

Sides readSides(const JsonValue& sides, Sides fallback) {
    const std::vector<JsonValue> both = sides.isArray() ? sides.elements() : std::vector{sides, sides};
    if (both.size() != 2) sides.expected("one number or two");
    return {static_cast<int>(both[0].integer(1, formats::maxImageSide, fallback.height)),
            static_cast<int>(both[1].integer(1, formats::maxImageSide, fallback.width))};
}

ImageShape readInputShape(const JsonValue& config, Sides usual) {
    const Sides size = readSides(config["input_size"], usual);
    return {readCount(config["num_channels"], 3), size.height, size.width};
}

Value imageStarts(Graph graph, std::int64_t count, std::int64_t rows) {
    std::vector<std::int32_t> starts(count);
    for (std::int64_t image = 0; image < count; ++image) starts[image] = static_cast<std::int32_t>(image * rows);
    return graph.constant(formatted("starts({})", count), DType::I32, {count}, std::as_bytes(std::span{starts}));
}

}  // namespace keel
