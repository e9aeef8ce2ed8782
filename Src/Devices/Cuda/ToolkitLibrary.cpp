#include "Devices/Cuda/ToolkitLibrary.h"

#include <dlfcn.h>

#include <stdexcept>
#include <utility>

namespace keel {

ToolkitLibrary::ToolkitLibrary(std::string name, const std::string& file, const std::string& folder)
    : name_(std::move(name)), handle_(dlopen(file.c_str(), RTLD_NOW)) {
    if (handle_ != nullptr) return;
    const std::string reason = dlerror();
    handle_ = dlopen((folder + "/" + file).c_str(), RTLD_NOW);
    if (handle_ != nullptr) return;
    throw std::runtime_error("this needs " + name_ + ", which is part of the CUDA toolkit: " + reason);
}

void* ToolkitLibrary::find(const char* function) const {
    if (void* const found = dlsym(handle_, function)) return found;
    throw std::runtime_error("the installed " + name_ + " is too old: it lacks " + function);
}

}  // namespace keel
