/// Choosing a device at run time, in builds with and without CUDA.
module;

#include <memory>
#include <string>
#include <vector>

export module Keel.Devices;

export import Keel.Compute;
export import Keel.Cpu;
#if KEEL_HAS_CUDA
export import Keel.Cuda;
#endif

export namespace keel {

struct DeviceList {
    std::vector<DeviceId> devices;  ///< The GPUs, and then the CPU.
    std::string whyNoGpu;           ///< Empty if there is one.
};

DeviceList listDevices();

// In all three, `cpuThreads` counts only if the device is the CPU. Zero means one for each core.

/// Throws std::runtime_error, giving the reason, if the device is absent.
DeviceSpec describeDevice(DeviceId device, int cpuThreads = 0);

/// Throws std::runtime_error, giving the reason, if the device cannot be used.
std::unique_ptr<IExecutionContext> makeContext(DeviceId device, int cpuThreads = 0);

/// A context on the first GPU if that can be used. Otherwise one on the CPU, with the reason left in `whyNoGpu`.
/// A GPU that is full or lost is an OutOfMemory or a FatalDeviceError, not a reason to go on slowly.
std::unique_ptr<IExecutionContext> makeBestContext(std::string* whyNoGpu = nullptr, int cpuThreads = 0);

}  // namespace keel
