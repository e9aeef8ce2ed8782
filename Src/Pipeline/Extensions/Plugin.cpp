module;

#include "Pipeline/Plugin.h"

#include <dlfcn.h>

#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "Common/Format.h"

module Keel.Pipeline;

namespace keel {

std::vector<OperatorType> loadPlugin(const std::filesystem::path& library) {
    const auto errorOf = [&](std::string_view problem) {
        return std::runtime_error(formatted("the plugin {}: {}", library.string(), problem));
    };
    // Without a folder in the path, the loader would search the system's.
    std::unique_ptr<void, int (*)(void*)> handle{
        dlopen(std::filesystem::absolute("." / library).c_str(), RTLD_NOW | RTLD_LOCAL), dlclose};
    if (!handle) throw errorOf(dlerror());  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread.

    const auto keelPlugin = reinterpret_cast<const PluginEntry* (*)()>(dlsym(handle.get(), "keelPlugin"));
    const PluginEntry* const entry = keelPlugin != nullptr ? keelPlugin() : nullptr;
    if (entry == nullptr) throw errorOf("it has no keelPlugin entry point; a plugin for DALI must be ported");
    if (entry->version != pluginVersion) {
        throw errorOf(
            formatted("it was built for version {} of plugins, and this is {}", entry->version, pluginVersion));
    }
    // Its operators, and even its exceptions, may be used for as long as the process lasts.
    static_cast<void>(handle.release());
    return entry->operatorTypes();
}

}  // namespace keel
