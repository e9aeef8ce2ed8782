#pragma once

#include <nvjpeg.h>

namespace keel::pipeline {

/// nvJPEG's functions. The library is loaded on demand, so that only programs that decode on the GPU need it, and stays
/// loaded. Making one throws std::runtime_error if it is absent or too old.
class NvjpegLibrary {
    // Declared first, because the functions are found in it.
    void* library_ = open();

public:
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define KEEL_NVJPEG_FUNCTION(member, name) decltype(&(name)) member = reinterpret_cast<decltype(&(name))>(find(#name))
    KEEL_NVJPEG_FUNCTION(create, nvjpegCreateExV2);
    KEEL_NVJPEG_FUNCTION(destroy, nvjpegDestroy);
    KEEL_NVJPEG_FUNCTION(createState, nvjpegJpegStateCreate);
    KEEL_NVJPEG_FUNCTION(destroyState, nvjpegJpegStateDestroy);
    KEEL_NVJPEG_FUNCTION(createParser, nvjpegJpegStreamCreate);
    KEEL_NVJPEG_FUNCTION(destroyParser, nvjpegJpegStreamDestroy);
    KEEL_NVJPEG_FUNCTION(parseHeader, nvjpegJpegStreamParseHeader);
    KEEL_NVJPEG_FUNCTION(checkSupport, nvjpegDecodeBatchedSupported);
    KEEL_NVJPEG_FUNCTION(prepareBatch, nvjpegDecodeBatchedInitialize);
    KEEL_NVJPEG_FUNCTION(decodeBatch, nvjpegDecodeBatched);
#undef KEEL_NVJPEG_FUNCTION

private:
    static void* open();
    void* find(const char* name) const;
};

}  // namespace keel::pipeline
