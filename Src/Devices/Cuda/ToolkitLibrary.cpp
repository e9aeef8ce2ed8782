#include "Devices/Cuda/ToolkitLibrary.h"

#include <dlfcn.h>

#include <stdexcept>

#include "Common/Format.h"
#include "Devices/Cuda/Runtime.h"

namespace keel {

ToolkitLibrary::ToolkitLibrary(const char* name, const std::string& file, const std::string& folder, const char* origin)
    : name_(name), handle_(dlopen(file.c_str(), RTLD_NOW)) {
    if (handle_ == nullptr) {
        const std::string reason = dlerror();
        handle_ = dlopen((folder + "/" + file).c_str(), RTLD_NOW);
        if (handle_ == nullptr) {
            throw std::runtime_error(formatted("this needs {}, which {}: {}", name, origin, reason));
        }
    }
    watchForExit();
}

void* ToolkitLibrary::find(const char* function) const {
    if (void* const found = dlsym(handle_, function)) return found;
    throw std::runtime_error(formatted("the installed {} is too old: it lacks {}", name_, function));
}

}  // namespace keel
