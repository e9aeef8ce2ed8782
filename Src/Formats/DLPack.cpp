module;

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "Compute/Tensor.h"

module Keel.Formats;

import Keel.Compute;

namespace keel {
namespace {

using Axes = std::array<std::int64_t, TensorShape::maxRank>;

[[noreturn]] void refuse(const std::string& problem) {
    throw std::invalid_argument("the DLPack tensor " + problem);
}

DLDataTypeCode codeOf(DType type) {
    switch (type) {
        case DType::BF16: return kDLBfloat;
        case DType::F16:
        case DType::F32:
        case DType::F64: return kDLFloat;
        case DType::U8:
        case DType::U16:
        case DType::U32:
        case DType::U64: return kDLUInt;
        case DType::Bool: return kDLBool;
        default: return kDLInt;
    }
}

DLDataType encode(DType type) {
    return {static_cast<std::uint8_t>(codeOf(type)), static_cast<std::uint8_t>(8 * sizeOf(type)), 1};
}

std::string nameOf(DLDataType type) {
    constexpr auto names = std::to_array<std::string_view>({"int", "uint", "fp", "handle", "bf", "complex", "bool"});
    const std::string bits = std::to_string(type.bits);
    if (type.code < names.size()) return std::string{names[type.code]} + bits;
    return "code " + std::to_string(type.code) + " of " + bits + " bits";
}

DType decode(DLDataType given) {
    if (given.lanes != 1) refuse("has " + std::to_string(given.lanes) + " lanes in an element; expected 1");
    std::string known;
    for (const DType type : everyDType) {
        if (const DLDataType own = encode(type); own.code == given.code && own.bits == given.bits) return type;
        known.append(known.empty() ? "" : ", ").append(toString(type));
    }
    refuse("is of type " + nameOf(given) + ", which Keel does not support; it has " + known);
}

void checkDevice(DLDevice given, DeviceId expected) {
    if (given.device_type == kDLCUDAHost || given.device_type == kDLCUDAManaged) return;
    if (given.device_type != kDLCPU && given.device_type != kDLCUDA) {
        refuse("is on a device of type " + std::to_string(given.device_type) + "; expected " + toString(expected));
    }
    const DeviceId device = given.device_type == kDLCPU ? DeviceId::cpu() : DeviceId::cuda(given.device_id);
    if (device != expected) refuse("is on " + toString(device) + "; expected " + toString(expected));
}

TensorShape shapeOf(const DLTensor& tensor) {
    if (tensor.ndim < 0 || tensor.ndim > TensorShape::maxRank) {
        refuse("has " + std::to_string(tensor.ndim) + " axes; expected 0 to " + std::to_string(TensorShape::maxRank));
    }
    if (tensor.ndim > 0 && tensor.shape == nullptr) refuse("has axes but no shape");
    return TensorShape{std::span<const std::int64_t>{tensor.shape, static_cast<std::size_t>(tensor.ndim)}};
}

Axes denseStrides(const TensorShape& shape) {
    Axes strides{};
    std::int64_t stride = 1;
    for (int axis = shape.rank(); axis-- > 0;) {
        strides[axis] = stride;
        stride *= std::max<std::int64_t>(shape[axis], 1);
    }
    return strides;
}

void checkStrides(const std::int64_t* strides, const TensorShape& shape) {
    const Axes dense = denseStrides(shape);
    for (int axis = 0; axis < shape.rank(); ++axis) {
        // A stride that is never taken can be anything, and producers differ on it.
        if (shape[axis] == 1 || strides[axis] == dense[axis]) continue;
        refuse("of shape " + toString(shape) + " has stride " + std::to_string(strides[axis]) + " on axis " +
               std::to_string(axis) + "; expected " + std::to_string(dense[axis]) + ", so make it contiguous");
    }
}

TensorView borrow(const DLTensor& tensor, DeviceId expected) {
    checkDevice(tensor.device, expected);
    TensorView view{nullptr, decode(tensor.dtype), shapeOf(tensor)};
    if (view.shape.elements() == 0) return view;
    if (tensor.strides != nullptr) checkStrides(tensor.strides, view.shape);
    if (tensor.data == nullptr) refuse("of shape " + toString(view.shape) + " has no data");
    view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
    // On a GPU a misaligned access would poison the whole process's context.
    if (reinterpret_cast<std::uintptr_t>(view.data) % sizeOf(view.type) != 0) {
        refuse("is not aligned to its " + std::to_string(sizeOf(view.type)) + "-byte elements");
    }
    return view;
}

template <class Managed>
Managed* lend(const TensorView& view, DeviceId device) {
    struct Description {
        Managed managed;
        Axes shape;
        Axes strides;
    };
    auto* const description = new Description{.strides = denseStrides(view.shape)};
    std::ranges::copy(view.shape.extents(), description->shape.begin());

    Managed& managed = description->managed;
    managed.dl_tensor = {.data = view.shape.elements() == 0 ? nullptr : view.data,
                         .device = {device.type == DeviceType::Cuda ? kDLCUDA : kDLCPU, device.index},
                         .ndim = view.shape.rank(),
                         .dtype = encode(view.type),
                         .shape = description->shape.data(),
                         .strides = description->strides.data()};
    managed.manager_ctx = description;
    managed.deleter = [](Managed* self) { delete static_cast<Description*>(self->manager_ctx); };
    return &managed;
}

}  // namespace

TensorView fromDLPack(const DLManagedTensorVersioned& tensor, DeviceId expected) {
    if (const auto [major, minor] = tensor.version; major != DLPACK_MAJOR_VERSION) {
        refuse("is of version " + std::to_string(major) + "." + std::to_string(minor) + "; expected major version " +
               std::to_string(DLPACK_MAJOR_VERSION));
    }
    return borrow(tensor.dl_tensor, expected);
}

TensorView fromDLPack(const DLManagedTensor& tensor, DeviceId expected) {
    return borrow(tensor.dl_tensor, expected);
}

DLManagedTensorVersioned* toDLPack(const TensorView& view, DeviceId device) {
    auto* const tensor = lend<DLManagedTensorVersioned>(view, device);
    tensor->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    return tensor;
}

DLManagedTensor* toLegacyDLPack(const TensorView& view, DeviceId device) {
    return lend<DLManagedTensor>(view, device);
}

}  // namespace keel
