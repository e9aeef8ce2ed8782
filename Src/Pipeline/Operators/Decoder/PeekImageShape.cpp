#include <array>
#include <memory>
#include <optional>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Operators/Decoder/ImageDecoder.h"
#include "Pipeline/Operators/Decoder/Orientation.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {
namespace {

/// The experimental one gives the shape of the experimental decoder's output, and the other that of the stored image.
class PeekImageShape final : public BatchOperator {
public:
    PeekImageShape(const OperatorSetup& setup, bool isExperimental)
        : type_(setup.type("dtype").value_or(DType::I64)),
          space_(isExperimental ? colourSpaceOf(setup, "image_type") : std::nullopt),
          turnsUpright_(setup.flag("adjust_orientation", isExperimental)) {
        if (sizeOf(type_) < sizeof(std::int32_t)) {
            OperatorSetup::refuse("dtype", formatted("is {}; expected a type of 32 or 64 bits", toString(type_)));
        }
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        checkFiles(workspace);
        return {{type_, TensorListShape::uniform(workspace.batchSize, {3})}};
    }

    void run(const Workspace& workspace) override {
        forEachSample(workspace, [&](std::size_t sample, int) {
            const image::Bytes file = fileOf(workspace, sample);
            const image::Header header = image::readHeader(file);
            std::array<std::int64_t, 3> shape{header.height, header.width, channelsOf(header, space_)};
            if (turnsUpright_ && orientationOf(file).swapsAxes) std::swap(shape[0], shape[1]);
            for (int i = 0; i < 3; ++i) kernels::storeAs(type_, workspace.outputs[0][sample].data, i, shape[i]);
        });
    }

private:
    DType type_;
    std::optional<kernels::ColourSpace> space_;
    bool turnsUpright_;
};

}  // namespace

OperatorType peekImageShapeType(bool isExperimental) {
    const auto make = [isExperimental](const OperatorSetup& setup) {
        return std::make_unique<PeekImageShape>(setup, isExperimental);
    };
    OperatorType type{.name = isExperimental ? "experimental__PeekImageShape" : "PeekImageShape",
                      .make = make,
                      .parameters = {{"dtype", Parameter::Integer}, {"adjust_orientation", Parameter::Flag}},
                      .backends = {Backend::Cpu}};
    if (isExperimental) type.parameters.push_back({"image_type", Parameter::Integer});
    return type;
}

}  // namespace keel::pipeline
