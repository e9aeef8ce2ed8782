#include "Pipeline/Operators/Decoder/NvjpegLibrary.h"

#include <string>

namespace keel::pipeline {

ToolkitLibrary NvjpegLibrary::open() {
    return {"nvJPEG", "libnvjpeg.so." + std::to_string(NVJPEG_VER_MAJOR), KEEL_NVJPEG_FOLDER};
}

}  // namespace keel::pipeline
