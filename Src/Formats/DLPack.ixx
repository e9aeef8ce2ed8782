module;

#include "Formats/DLPackTypes.h"

export module Keel.Formats:DLPack;

import Keel.Compute;

// DLPack describes memory and no more: nothing here copies data, owns it, or orders work between streams.
export namespace keel {

/// Borrows a tensor's memory. The caller still calls the deleter, and must not write to a read-only tensor.
/// Pinned and managed CUDA memory suit any device. Throws std::invalid_argument, naming the cause, on another device,
/// an unknown major version, a type that has no DType, or strides that are not dense and row-major.
TensorView fromDLPack(const DLManagedTensorVersioned& tensor, DeviceId expected);
TensorView fromDLPack(const DLManagedTensor& tensor, DeviceId expected);

/// Describes memory on a device, which must outlive the result's use. The deleter frees only the description.
[[nodiscard]] DLManagedTensorVersioned* toDLPack(const TensorView& view, DeviceId device);
/// The same, for a consumer older than DLPack 1.0.
[[nodiscard]] DLManagedTensor* toLegacyDLPack(const TensorView& view, DeviceId device);

}  // namespace keel
