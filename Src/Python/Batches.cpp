#include <dlpack/dlpack.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "Python/Batches.h"

namespace keel::python {
namespace {

/// One sample, or else all of them along a new first axis.
TensorView partOf(const Batch& batch, std::optional<std::size_t> sample) {
    const TensorListView& view = batch.view;
    if (sample) {
        require(*sample < view.size(), "there is no sample {}: the batch has {}", *sample, view.size());
        return view[*sample];
    }
    require(view.shape().isUniform(), "the batch's samples differ in shape, so take them one at a time");
    std::vector<std::int64_t> extents{static_cast<std::int64_t>(view.size())};
    for (int axis = 0; axis < view.shape().rank(); ++axis) extents.push_back(view.shape()[0][axis]);
    return {batch.buffer.data(), view.type(), TensorShape{extents}};
}

/// An object with __dlpack__, which keeps the batch alive.
nb::ndarray<nb::array_api> lend(const Held<Batch>& batch, std::optional<std::size_t> sample) {
    DLManagedTensor* const managed = toLegacyDLPack(partOf(*batch, sample), batch->store->context->getDeviceId());
    const std::unique_ptr<DLManagedTensor, void (*)(DLManagedTensor*)> description{managed, managed->deleter};
    const DLTensor& tensor = managed->dl_tensor;
    const std::vector<std::size_t> shape(tensor.shape, tensor.shape + tensor.ndim);
    return {tensor.data,
            shape.size(),
            shape.data(),
            nb::find(batch),
            nullptr,
            std::bit_cast<nb::dlpack::dtype>(tensor.dtype),
            tensor.device.device_type,
            tensor.device.device_id};
}

nb::bytearray download(const Held<Batch>& batch, std::optional<std::size_t> sample) {
    const TensorView view = partOf(*batch, sample);
    nb::bytearray bytes{nullptr, view.bytes()};
    const std::span to{static_cast<std::byte*>(bytes.data()), bytes.size()};
    withoutGil([&] {
        const std::lock_guard lock{batch->store->mutex};
        batch->store->context->download(to, view.data);
    });
    return bytes;
}

}  // namespace

TensorView viewOf(const nb::ndarray<nb::ro>& array, DeviceId expected) {
    const DLTensor tensor{.data = const_cast<void*>(array.data()),
                          .device = {static_cast<DLDeviceType>(array.device_type()), array.device_id()},
                          .ndim = static_cast<std::int32_t>(array.ndim()),
                          .dtype = std::bit_cast<DLDataType>(array.dtype()),
                          .shape = const_cast<std::int64_t*>(array.shape_ptr()),
                          .strides = const_cast<std::int64_t*>(array.stride_ptr())};
    return fromDLPack(DLManagedTensor{tensor}, expected);
}

Feed::Feed(const nb::tuple& given, const PipelineOptions& options)
    : input(textOf(given[0])), arrays(nb::cast<decltype(arrays)>(given[1])) {
    require(!arrays.empty(), "the batch for '{}' has no samples", input);
    onGpu = arrays.front().device_type() == kDLCUDA;
    const DeviceId device = onGpu ? options.device : DeviceId::cpu();
    const auto [data, type, shape] = viewOf(arrays.front(), device);
    if (nb::cast<bool>(given[2])) {
        require(shape.rank() > 0 && shape[0] <= options.batchSize,
                "the batch for '{}' has the shape {}; its first axis must have up to {} samples", input,
                toString(shape), options.batchSize);
        const TensorShape sample{shape.extents().subspan(1)};
        batch = {data, type, TensorListShape::uniform(shape[0], sample), textOf(given[3])};
        return;
    }
    std::vector<void*> addresses;
    std::vector<TensorShape> shapes;
    for (const auto& array : arrays) {
        const TensorView view = viewOf(array, device);
        require(view.type == type, "the batch for '{}' mixes {} and {}", input, toString(type), toString(view.type));
        addresses.push_back(view.data);
        shapes.push_back(view.shape);
    }
    batch = {addresses, type, shapes, textOf(given[3])};
}

void bindBatches(nb::module_& module) {
    module.attr("DLPACK_CPU") = int{kDLCPU};
    module.attr("DLPACK_CUDA") = int{kDLCUDA};

    using Self = const Held<Batch>&;
    const auto shapeOf = [](Self self, std::optional<std::size_t> sample) {
        const TensorShape shape = partOf(*self, sample).shape;
        return std::vector(shape.extents().begin(), shape.extents().end());
    };
    nb::class_<Held<Batch>>(module, "Batch")
        .def("shape", shapeOf, "sample"_a.none())
        .def("lend", lend, "sample"_a.none())
        .def("download", download, "sample"_a.none())
        .def_prop_ro("size", [](Self self) { return self->view.size(); })
        .def_prop_ro("type", [](Self self) { return toString(self->view.type()); })
        .def_prop_ro("layout", [](Self self) { return self->view.layout(); })
        .def_prop_ro("device", [](Self self) { return toString(self->store->context->getDeviceId()); });
}

}  // namespace keel::python
