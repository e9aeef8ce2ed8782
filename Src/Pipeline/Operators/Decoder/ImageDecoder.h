#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "Pipeline/Codecs/Image.h"
#include "Pipeline/Kernels/Colour/Colour.h"
#include "Pipeline/OperatorType.h"

namespace keel::pipeline {

/// Refuses a first input that is not files.
void checkFiles(const Workspace& workspace);
image::Bytes fileOf(const Workspace& workspace, std::size_t sample);

/// What an argument such as `output_type` asks for. Nothing keeps each file's own channels.
std::optional<kernels::ColourSpace> colourSpaceOf(const OperatorSetup& setup, std::string_view name);
int channelsOf(const image::Header& header, std::optional<kernels::ColourSpace> space);

/// Which part of a sample's image to decode. It is asked more than once, from any thread, and must give the same.
using RegionChooser = std::function<kernels::Region(const Workspace&, std::size_t sample, int height, int width)>;

/// Decodes image files on the host.
class ImageDecoder : public BatchOperator {
public:
    /// Without a chooser, images are whole.
    ImageDecoder(const OperatorSetup& setup, RegionChooser chooser);

    std::vector<OutputDescription> setup(const Workspace& workspace) const override;
    void run(const Workspace& workspace) override;

protected:
    /// RGBA counts as Rgb.
    kernels::ColourSpace spaceOf(const TensorShape& output) const;
    kernels::Region regionOf(const Workspace& workspace, std::size_t sample, int height, int width) const;
    void decodeOnHost(const Workspace& workspace, std::size_t sample, std::uint8_t* pixels) const;

private:
    std::optional<kernels::ColourSpace> space_;
    RegionChooser chooser_;
    bool fastIdct_;
    bool asPillow_;
    image::Reserve reserve_;
};

/// Decodes from the host to the GPU. It exists only in a build with CUDA.
std::unique_ptr<BatchOperator> makeMixedDecoder(const OperatorSetup& setup, RegionChooser chooser);

/// Makes a decoder turn each image upright, as its file's orientation tag says, or give levels of a type other than
/// uint8, or both.
std::unique_ptr<BatchOperator> makeFinished(std::unique_ptr<BatchOperator> decoder, bool turnsUpright, DType type);

/// For the decoder of makeFinished: the stored pixels that a chooser wants of the upright image.
RegionChooser inStoredImage(RegionChooser ofUpright);

OperatorType peekImageShapeType(bool isExperimental);

}  // namespace keel::pipeline
