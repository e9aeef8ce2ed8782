#include "Pipeline/Plugin.h"

extern "C" const keel::PluginEntry* keelPlugin() {
    static constexpr keel::PluginEntry entry{.version = keel::pluginVersion + 1};
    return &entry;
}
