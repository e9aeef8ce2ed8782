#pragma once

#include <vector>

#include "OperatorType.h"

namespace keel {

/// Rises with every change to the layout of the types that a plugin and its host exchange.
inline constexpr int pluginVersion = 2;

/// What a plugin's one exported function, `keelPlugin`, points to. The version stays first in every release.
struct PluginEntry {
    int version = pluginVersion;
    std::vector<OperatorType> (*operatorTypes)() = nullptr;
};

}  // namespace keel

/// Defines the entry point of a shared library, given a function that returns its operator types.
#define KEEL_PLUGIN(function)                                                                 \
    extern "C" __attribute__((visibility("default"))) const keel::PluginEntry* keelPlugin() { \
        static constexpr keel::PluginEntry entry{keel::pluginVersion, function};              \
        return &entry;                                                                        \
    }
