module;

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

module Keel.Devices;

namespace keel {
namespace {

#if KEEL_HAS_CUDA
int countGpus() {
    return CudaExecutionContext::countDevices();
}

DeviceSpec describeGpu(DeviceId device) {
    return CudaExecutionContext::describe(device);
}

std::unique_ptr<IExecutionContext> makeGpuContext(DeviceId device) {
    return std::make_unique<CudaExecutionContext>(device);
}
#else
[[noreturn]] void failWithoutCuda() {
    throw std::runtime_error("this build of Keel has no CUDA");
}

int countGpus() {
    failWithoutCuda();
}

DeviceSpec describeGpu(DeviceId /*device*/) {
    failWithoutCuda();
}

std::unique_ptr<IExecutionContext> makeGpuContext(DeviceId /*device*/) {
    failWithoutCuda();
}
#endif

}  // namespace

DeviceList listDevices() {
    DeviceList list;
    try {
        for (int index = 0, count = countGpus(); index < count; ++index) list.devices.push_back(DeviceId::cuda(index));
    } catch (const std::runtime_error& error) {
        list.whyNoGpu = error.what();
    }
    list.devices.push_back(DeviceId::cpu());
    return list;
}

DeviceSpec describeDevice(DeviceId device, int cpuThreads) {
    return device.type == DeviceType::Cpu ? CpuExecutionContext::describe(cpuThreads) : describeGpu(device);
}

std::unique_ptr<IExecutionContext> makeContext(DeviceId device, int cpuThreads) {
    if (device.type == DeviceType::Cpu) return std::make_unique<CpuExecutionContext>(device, cpuThreads);
    return makeGpuContext(device);
}

std::unique_ptr<IExecutionContext> makeBestContext(std::string* whyNoGpu, int cpuThreads) {
    try {
        return makeContext(DeviceId::cuda(0));
    } catch (const FatalDeviceError&) {
        throw;
    } catch (const OutOfMemory&) {
        throw;
    } catch (const std::runtime_error& error) {
        if (whyNoGpu != nullptr) *whyNoGpu = error.what();
        return makeContext(DeviceId::cpu(), cpuThreads);
    }
}

}  // namespace keel
