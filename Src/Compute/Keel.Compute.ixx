/// What every other part of Keel speaks in: tensors, devices, memory and the execution context.
module;

#include "Compute/Errors.h"
#include "Compute/KernelContext.h"
#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"

export module Keel.Compute;

export import :IExecutionContext;
export import :Device;
export import :ExclusiveUse;
export import :Memory;
export import :RandomGenerator;
export import :ScratchPool;
export import :Scratchpads;
export import :TensorList;
export import :WeightSource;

// nvcc cannot import modules, so what kernels need is declared in plain headers.
export namespace keel {
using keel::Activation;
using keel::bufferAlignment;
using keel::CpuContext;
using keel::DType;
using keel::FatalDeviceError;
using keel::GpuContext;
using keel::isFloating;
using keel::KernelContext;
using keel::MemoryKind;
using keel::NormKind;
using keel::Pooling;
using keel::Quantization;
using keel::Rotary;
using keel::RotaryScaling;
using keel::Sampling;
using keel::Scratchpad;
using keel::sizeOf;
using keel::TensorListShape;
using keel::TensorListView;
using keel::TensorShape;
using keel::TensorView;
using keel::ThreadPool;
using keel::TokenLogProb;
using keel::toString;
}  // namespace keel
