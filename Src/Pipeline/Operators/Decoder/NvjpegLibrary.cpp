#include "Pipeline/Operators/Decoder/NvjpegLibrary.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace keel::pipeline {

void* NvjpegLibrary::open() {
    const std::string name = "libnvjpeg.so." + std::to_string(NVJPEG_VER_MAJOR);
    if (void* const library = dlopen(name.c_str(), RTLD_NOW)) return library;
    const std::string reason = dlerror();
    // The loader may not know the folder that the build found it in.
    if (void* const library = dlopen((KEEL_NVJPEG_FOLDER "/" + name).c_str(), RTLD_NOW)) return library;
    throw std::runtime_error("decoding on the GPU needs nvJPEG, which is part of the CUDA toolkit: " + reason);
}

void* NvjpegLibrary::find(const char* name) const {
    if (void* const function = dlsym(library_, name)) return function;
    throw std::runtime_error(std::string{"the installed nvJPEG is too old: it lacks "} + name);
}

}  // namespace keel::pipeline
