#pragma once

#include <string_view>

namespace keel {

/// The name of a weight's layer: all before its last dot.
inline std::string_view layerOf(std::string_view name) {
    return name.substr(0, name.rfind('.'));
}

}  // namespace keel
