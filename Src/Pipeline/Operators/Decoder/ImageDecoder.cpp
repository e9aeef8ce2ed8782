#include "Pipeline/Operators/Decoder/ImageDecoder.h"

#include <sys/mman.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <stdexcept>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {
namespace {

using image::PixelFormat;
using kernels::ColourSpace;

/// Takes memory that is never used, so that the cap counts what a library allocates for itself. The pages go back to
/// the system meanwhile, or the process would hold both.
std::shared_ptr<void> reserveFrom(const LastingAllocator& allocator, std::size_t bytes) {
    std::shared_ptr<void> memory = allocator(MemoryKind::Host, bytes);
    const std::size_t pageBytes = ::sysconf(_SC_PAGESIZE);
    if (void* start = memory.get(); std::align(pageBytes, pageBytes, start, bytes) != nullptr) {
        ::madvise(start, bytes - bytes % pageBytes, MADV_DONTNEED);
    }
    return memory;
}

}  // namespace

void checkFiles(const Workspace& workspace) {
    const TensorListView& files = workspace.inputs[0];
    if (files.type() != DType::U8 || files.shape().rank() != 1) {
        throw std::invalid_argument(formatted("expected files as uint8 samples of rank 1, and found {} of rank {}",
                                              toString(files.type()), files.shape().rank()));
    }
}

image::Bytes fileOf(const Workspace& workspace, std::size_t sample) {
    const TensorView file = workspace.inputs[0][sample];
    return {static_cast<const std::uint8_t*>(file.data), static_cast<std::size_t>(file.shape[0])};
}

std::optional<ColourSpace> colourSpaceOf(const OperatorSetup& setup, std::string_view name) {
    constexpr std::int64_t anyData = 4;
    const std::int64_t code = setup.integer(name, 0);
    if (code < 0 || code > anyData) {
        OperatorSetup::refuse(name,
                              formatted("must be 0 (RGB), 1 (BGR), 2 (GRAY), 3 (YCbCr) or 4 (ANY_DATA), not {}", code));
    }
    return code == anyData ? std::nullopt : std::optional{static_cast<ColourSpace>(code)};
}

int channelsOf(const image::Header& header, std::optional<ColourSpace> space) {
    return space ? channelsOf(*space) : channelsOf(header.format);
}

ImageDecoder::ImageDecoder(const OperatorSetup& setup, RegionChooser chooser)
    : space_(colourSpaceOf(setup, "output_type")),
      chooser_(std::move(chooser)),
      // The GPU, and DALI's route to YCbCr, have only the accurate inverse DCT.
      fastIdct_(setup.flag("use_fast_idct", false) && space_ != ColourSpace::YCbCr && setup.backend() == Backend::Cpu),
      asPillow_(setup.flag("as_pillow", false)),
      reserve_(std::bind_front(reserveFrom, setup.allocator())) {}

std::vector<OutputDescription> ImageDecoder::setup(const Workspace& workspace) const {
    checkFiles(workspace);
    std::vector<TensorShape> shapes(workspace.batchSize);
    forEachSample(workspace, [&](std::size_t sample, int) {
        const image::Header header = image::readHeader(fileOf(workspace, sample));
        const kernels::Region region =
            regionOf(workspace, sample, static_cast<int>(header.height), static_cast<int>(header.width));
        shapes[sample] = {region.height, region.width, channelsOf(header, space_)};
    });
    return {{DType::U8, std::move(shapes), "HWC"}};
}

void ImageDecoder::run(const Workspace& workspace) {
    forEachSample(workspace, [&](std::size_t sample, int) {
        decodeOnHost(workspace, sample, static_cast<std::uint8_t*>(workspace.outputs[0][sample].data));
    });
}

ColourSpace ImageDecoder::spaceOf(const TensorShape& output) const {
    if (asPillow_ && space_ == ColourSpace::Grey) return ColourSpace::GreyOfRgb;
    return space_.value_or(output[2] == 1 ? ColourSpace::Grey : ColourSpace::Rgb);
}

kernels::Region ImageDecoder::regionOf(const Workspace& workspace, std::size_t sample, int height, int width) const {
    return chooser_ ? chooser_(workspace, sample, height, width) : kernels::Region{0, 0, height, width};
}

void ImageDecoder::decodeOnHost(const Workspace& workspace, std::size_t sample, std::uint8_t* pixels) const {
    const TensorShape& shape = workspace.outputs[0].shape()[sample];
    const PixelFormat format = shape[2] == 1                ? PixelFormat::Grey
                               : shape[2] == 4              ? PixelFormat::Rgba
                               : space_ == ColourSpace::Bgr ? PixelFormat::Bgr
                                                            : PixelFormat::Rgb;
    const image::Bytes file = fileOf(workspace, sample);
    image::DecodeOptions options{format, fastIdct_, reserve_, asPillow_};
    if (chooser_) {
        const image::Header header = image::readHeader(file);
        options.region = chooser_(workspace, sample, static_cast<int>(header.height), static_cast<int>(header.width));
    }
    image::decode(file, options, pixels);
    if (space_ != ColourSpace::YCbCr) return;
    for (const std::uint8_t* const end = pixels + shape.elements(); pixels < end; pixels += 3) {
        kernels::rgbToYCbCr(pixels);
    }
}

}  // namespace keel::pipeline
