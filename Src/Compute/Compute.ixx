/// What every other part of Keel speaks in: tensors, devices, memory and the execution context.
module;

#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"

export module Keel.Compute;

export import :Context;
export import :Device;
export import :Memory;
export import :RandomGenerator;
export import :WeightSource;

// nvcc cannot import modules, so what kernels need is declared in plain headers.
export namespace keel {
using keel::Activation;
using keel::Conversion;
using keel::DType;
using keel::isFloating;
using keel::NormKind;
using keel::Rotary;
using keel::RotaryScaling;
using keel::Sampling;
using keel::sizeOf;
using keel::TensorShape;
using keel::TensorView;
using keel::toString;
}  // namespace keel
