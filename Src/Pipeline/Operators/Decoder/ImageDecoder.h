#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "Pipeline/Codecs/Image.h"
#include "Pipeline/Kernels/Colour/Colour.h"
#include "Pipeline/OperatorType.h"

namespace keel::pipeline {

image::Bytes fileOf(const Workspace& workspace, std::size_t sample);

/// Decodes image files on the host.
class ImageDecoder : public BatchOperator {
public:
    explicit ImageDecoder(const OperatorSetup& setup);

    std::vector<OutputDescription> setup(const Workspace& workspace) const override;
    void run(const Workspace& workspace) override;

protected:
    /// RGBA counts as Rgb.
    kernels::ColourSpace spaceOf(const TensorShape& output) const;
    void decodeOnHost(const Workspace& workspace, std::size_t sample, std::uint8_t* pixels) const;

private:
    std::optional<kernels::ColourSpace> space_;  ///< Nothing keeps each file's own channels.
    bool fastIdct_;
    bool asPillow_;
    image::Reserve reserve_;
};

/// Decodes from the host to the GPU. It exists only in a build with CUDA.
std::unique_ptr<BatchOperator> makeMixedDecoder(const OperatorSetup& setup);

/// Makes a decoder rotate or flip each image as its file's EXIF or XMP orientation tag says.
std::unique_ptr<BatchOperator> makeUpright(std::unique_ptr<BatchOperator> decoder);

}  // namespace keel::pipeline
