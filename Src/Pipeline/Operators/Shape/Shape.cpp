#include "Pipeline/Operators/Shape/Shape.h"

#include <cstddef>
#include <cstdint>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Operators/BuiltIn.h"
#include "Pipeline/Operators/ViewOperator.h"

namespace keel::pipeline {
namespace {

/// The host knows the shapes of a GPU's batch as soon as its work is enqueued, so this waits for nothing.
class Shapes final : public BatchOperator {
public:
    explicit Shapes(const OperatorSetup& setup) : type_(setup.type("dtype").value_or(DType::I64)) {
        if (sizeOf(type_) >= 4) return;
        OperatorSetup::refuse("dtype", formatted("is {}; expected a type of 32 or 64 bits", toString(type_)));
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        return {{type_, TensorListShape::uniform(workspace.batchSize, {workspace.inputs[0].shape().rank()})}};
    }

    void run(const Workspace& workspace) override {
        const TensorListView& output = workspace.outputs[0];
        std::vector<std::byte> extents(output.bytes());
        std::int64_t stored = 0;
        for (const TensorShape& shape : workspace.inputs[0].shape()) {
            for (const std::int64_t extent : shape.extents()) kernels::storeAs(type_, extents.data(), stored++, extent);
        }
        void* const sent = workspace.kernel.onGpu() ? workspace.scratchpad().toGpu(extents) : extents.data();
        gather(workspace.kernel, output, {sent, type_, output.shape()});
    }

private:
    DType type_;
};

OperatorType shapesType(const char* name) {
    return {.name = name,
            .make = makeOperator<Shapes>,
            .parameters = {{"dtype", Parameter::Integer}},
            .inputPlaces = {InputPlace::Anywhere}};
}

}  // namespace

std::vector<OperatorType> shapeOperators() {
    return {subscriptType(),  subscriptCheckType(), reshapeType(),       reinterpretType(),
            expandDimsType(), squeezeType(),        perFrameType(),      stackType(),
            catType(),        shapesType("Shapes"), shapesType("_Shape")};
}

}  // namespace keel::pipeline
