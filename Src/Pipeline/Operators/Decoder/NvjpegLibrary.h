#pragma once

#include <nvjpeg.h>

#include "Devices/Cuda/ToolkitLibrary.h"

namespace keel::pipeline {

/// nvJPEG's functions. Making one throws std::runtime_error if the library is absent or too old.
class NvjpegLibrary {
    // Declared first, because the functions are found in it.
    ToolkitLibrary library_ = open();

public:
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a member.
#define KEEL_NVJPEG_FUNCTION(member, name) \
    decltype(&(name)) member = reinterpret_cast<decltype(&(name))>(library_.find(#name))
    // NOLINTEND(bugprone-macro-parentheses)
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
    static ToolkitLibrary open();
};

}  // namespace keel::pipeline
