#include <cstddef>
#include <memory>
#include <span>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Operators/Rearrange/WindowOperator.h"

namespace keel::pipeline {
namespace {

class Constant final : public BatchOperator {
public:
    explicit Constant(const OperatorSetup& setup) : layout_(setup.text("layout")) {
        const bool isReal = setup.has("fdata");
        if (isReal == setup.has("idata")) OperatorSetup::refuse("fdata", "or 'idata' is required, and not both");
        type_ = setup.type("dtype").value_or(isReal ? DType::F32 : DType::I32);
        isReal ? store(setup.reals("fdata")) : store(setup.integers("idata"));

        shape_ = setup.has("shape") ? TensorShape{setup.integers("shape")} : TensorShape{count_};
        if (count_ != 1 && count_ != shape_.elements()) {
            OperatorSetup::refuse(isReal ? "fdata" : "idata",
                                  formatted("needs one value or {} for the shape {}, found {}", shape_.elements(),
                                            toString(shape_), count_));
        }
        if (!layout_.empty() && std::ssize(layout_) != shape_.rank()) {
            OperatorSetup::refuse("layout",
                                  formatted("is '{}', which does not suit the shape {}", layout_, toString(shape_)));
        }
        if (setup.backend() == Backend::Gpu && count_ > 0)
            onGpu_ = setup.allocator()(MemoryKind::Device, bytes_.size());
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        return {{type_, TensorListShape::uniform(workspace.batchSize, shape_), layout_}};
    }

    void run(const Workspace& workspace) override {
        if (onGpu_ && !isSent_) {
            rearrange(workspace.kernel,
                      {{type_, type_}, {copyOf(workspace.scratchpad().toGpu(bytes_), count_, onGpu_.get())}});
            isSent_ = true;
        }
        kernels::RearrangeProblem problem{{type_, type_}};
        for (std::size_t i = 0; i < workspace.batchSize; ++i) {
            problem.windows.push_back(
                copyOf(onGpu_ ? onGpu_.get() : bytes_.data(), shape_.elements(), workspace.outputs[0][i].data));
        }
        rearrange(workspace.kernel, problem);
    }

private:
    template <class T>
    void store(const std::vector<T>& values) {
        count_ = std::ssize(values);
        bytes_.resize(count_ * sizeOf(type_));
        for (std::int64_t i = 0; i < count_; ++i) kernels::storeAs(type_, bytes_.data(), i, values[i]);
    }

    /// A single value is repeated.
    kernels::Window copyOf(const void* values, std::int64_t elements, void* to) const {
        return {.axes = {{{.extent = elements, .count = elements, .stride = count_ == 1 ? 0 : 1}}},
                .rank = 1,
                .from = values,
                .to = to};
    }

    DType type_;
    TensorShape shape_;
    std::string layout_;
    std::int64_t count_ = 0;
    std::vector<std::byte> bytes_;
    std::shared_ptr<void> onGpu_;
    bool isSent_ = false;
};

}  // namespace

OperatorType constantType() {
    return {.name = "Constant",
            .make = makeOperator<Constant>,
            .parameters = {{"fdata", Parameter::Reals},
                           {"idata", Parameter::Integers},
                           {"shape", Parameter::Integers},
                           {"dtype", Parameter::Integer},
                           {"layout", Parameter::Text}},
            .inputs = {0, 0}};
}

}  // namespace keel::pipeline
