#pragma once

#include <string>

namespace keel {

/// One of the CUDA toolkit's libraries. They take hundreds of megabytes, so each is loaded only when it is first
/// needed, and then stays loaded. Failures are std::runtime_error.
class ToolkitLibrary {
public:
    /// `folder` is where the build found it, which the loader may not know. `origin` tells a user where to get it.
    ToolkitLibrary(const char* name, const std::string& file, const std::string& folder,
                   const char* origin = "is part of the CUDA toolkit");

    void* find(const char* function) const;

private:
    const char* name_;
    void* handle_;
};

}  // namespace keel

/// A function of the library that `library()` returns.
#define KEEL_FROM(library, function)                           \
    [] {                                                       \
        static void* const found = library().find(#function);  \
        return reinterpret_cast<decltype(&(function))>(found); \
    }()
