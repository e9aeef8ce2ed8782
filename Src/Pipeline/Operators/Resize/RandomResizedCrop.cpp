#include <array>
#include <stdexcept>

#include "Common/Format.h"
#include "Pipeline/Kernels/Resize/Resample.h"
#include "Pipeline/Operators/RandomCrop.h"
#include "Pipeline/Operators/Resize/Resampler.h"

namespace keel::pipeline {
namespace {

class RandomResizedCrop final : public Resampler {
public:
    explicit RandomResizedCrop(const OperatorSetup& setup)
        : Resampler(setup), size_(pairOf("size", setup.integers("size"))), crop_(setup) {
        constexpr int largest = kernels::largestResampledExtent;
        for (const std::int64_t extent : size_) {
            if (extent < 1 || extent > largest) {
                OperatorSetup::refuse("size", formatted("has {}; expected 1 to {}", extent, largest));
            }
        }
    }

private:
    PerAxis<AxisMapping> mappingsOf(const Workspace& workspace, std::size_t sample, Extents source) const override {
        const TensorShape& shape = workspace.inputs[0].shape()[sample];
        if (source.size() != 2) throw std::invalid_argument("expected an image, found the volume " + toString(shape));
        if (shape.elements() == 0) {
            throw std::invalid_argument("expected an image with pixels, found " + toString(shape));
        }

        const kernels::Region region =
            crop_.draw({workspace, sample}, static_cast<int>(source[0]), static_cast<int>(source[1]));
        const auto mapping = [](int start, int end, std::int64_t extent) {
            return AxisMapping{static_cast<float>(start), static_cast<float>(end), static_cast<int>(extent)};
        };
        return {mapping(region.top, region.bottom(), size_[0]), mapping(region.left, region.right(), size_[1])};
    }

    std::array<std::int64_t, 2> size_;
    RandomCrop crop_;
};

}  // namespace

OperatorType randomResizedCropType() {
    OperatorType type{"RandomResizedCrop", makeOperator<RandomResizedCrop>,
                      Resampler::parametersWith(RandomCrop::parameters())};
    type.parameters.push_back({"size", Parameter::Integers});
    return type;
}

}  // namespace keel::pipeline
