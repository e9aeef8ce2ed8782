// The operators that look each element up in a table, which is given or comes from the image's histogram.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Kernels/Augment/Equalize.h"
#include "Pipeline/Kernels/Augment/Lookup.h"
#include "Pipeline/Kernels/Batch/Jobs.h"
#include "Pipeline/Operators/Augment/Augment.h"
#include "Pipeline/Operators/Axes.h"

namespace keel::pipeline {
namespace {

class Equalize final : public BatchOperator {
public:
    explicit Equalize(const OperatorSetup& /*setup*/) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const TensorListView& input = workspace.inputs[0];
        requireTypeAmong("the input", input.type(), {DType::U8});
        return {{DType::U8, input.shape(), layoutAmong(input, {"HW", "HWC", "CHW", "FHW", "FHWC", "FCHW"})}};
    }

    void run(const Workspace& workspace) override {
        const std::string& layout = workspace.outputs[0].layout();
        const int rows = axisOf(layout, 'H');
        std::vector<kernels::EqualizedImage> images;
        for (std::size_t i = 0; i < workspace.batchSize; ++i) {
            const TensorView input = workspace.inputs[0][i];
            const std::int64_t pixels = input.shape[rows] * input.shape[rows + 1];
            const std::int64_t channels = layout.ends_with('C') ? input.shape.width() : 1;
            for (std::int64_t first = 0; first < input.shape.elements(); first += pixels * channels) {
                images.push_back({input.as<std::uint8_t>() + first, workspace.outputs[0][i].as<std::uint8_t>() + first,
                                  pixels, channels});
            }
        }
        equalize(workspace.kernel, std::move(images));
    }
};

class LookupTable final : public BatchOperator {
public:
    explicit LookupTable(const OperatorSetup& setup)
        : type_(setup.type("dtype").value_or(DType::F32)), fallback_(setup.real("default_value", 0)) {
        const std::vector<std::int64_t> keys = setup.integers("keys");
        const std::vector<float> values = setup.reals("values");
        if (keys.size() != values.size()) {
            OperatorSetup::refuse("values", formatted("has {} for {} keys", values.size(), keys.size()));
        }
        for (std::size_t i = 0; i < keys.size(); ++i) {
            if (keys[i] < 0 || keys[i] > UINT16_MAX) {
                OperatorSetup::refuse("keys", formatted("has {}; expected 0 to {}", keys[i], UINT16_MAX));
            }
            table_.resize(std::max(std::ssize(table_), keys[i] + 1), fallback_);
            table_[keys[i]] = values[i];
        }
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const TensorListView& input = workspace.inputs[0];
        using enum DType;
        requireTypeAmong("the input", input.type(), {U8, U16, U32, U64, I8, I16, I32, I64});
        return {{type_, input.shape(), input.layout()}};
    }

    void run(const Workspace& workspace) override {
        const float* const table = workspace.kernel.onGpu() ? workspace.scratchpad().toGpu(table_) : table_.data();
        std::vector<kernels::Lookup> lookups;
        lookups.reserve(workspace.batchSize);
        for (std::size_t i = 0; i < workspace.batchSize; ++i) {
            const TensorView input = workspace.inputs[0][i];
            lookups.push_back({input.data, workspace.outputs[0][i].data, input.type, type_, input.shape.elements(),
                               table, std::ssize(table_), fallback_});
        }
        launchJobs(workspace.kernel, lookups);
    }

private:
    DType type_;
    float fallback_;
    std::vector<float> table_;
};

}  // namespace

OperatorType equalizeType() {
    return {"experimental__Equalize", makeOperator<Equalize>};
}

OperatorType lookupTableType() {
    return {"LookupTable",
            makeOperator<LookupTable>,
            {{"keys", Parameter::Integers},
             {"values", Parameter::Reals},
             {"default_value", Parameter::Real},
             {"dtype", Parameter::Integer}}};
}

}  // namespace keel::pipeline
