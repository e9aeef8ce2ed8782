module;

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <memory>
#include <new>

#include "Devices/Cuda/Runtime.h"

module Keel.Cuda;

import :Allocator;

namespace keel {
namespace {

constexpr std::align_val_t hostAlignment{bufferAlignment};

class CudaAllocator final : public detail::Allocator {
public:
    explicit CudaAllocator(DeviceId device) : device_(device) {}

private:
    void* acquire(MemoryKind kind, std::size_t bytes) override {
        const DeviceScope scope{device_.index};
        void* data = nullptr;
        const cudaError_t status = tryAcquire(kind, bytes, data);
        if (status == cudaErrorMemoryAllocation) {
            cudaGetLastError();
            throw OutOfMemory(device_, kind, bytes, freeBytes(kind));
        }
        checkCuda(status, "allocating");
        return data;
    }

    void release(MemoryKind kind, void* data, std::size_t /*bytes*/) noexcept override {
        if (kind == MemoryKind::Host) return ::operator delete(data, hostAlignment);
        releaseOn(device_.index, [&] { return kind == MemoryKind::Pinned ? cudaFreeHost(data) : cudaFree(data); });
    }

    static cudaError_t tryAcquire(MemoryKind kind, std::size_t bytes, void*& data) {
        switch (kind) {
            case MemoryKind::Device: return cudaMalloc(&data, bytes);
            case MemoryKind::Pinned: return cudaHostAlloc(&data, bytes, cudaHostAllocDefault);
            case MemoryKind::Managed: return cudaMallocManaged(&data, bytes, cudaMemAttachGlobal);
            case MemoryKind::Host: data = ::operator new(bytes, hostAlignment, std::nothrow);
        }
        return data != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
    }

    static std::size_t freeBytes(MemoryKind kind) {
        if (kind != MemoryKind::Device) return sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
        std::size_t free = 0;
        std::size_t total = 0;
        checkCuda(cudaMemGetInfo(&free, &total), "reading the free memory");
        return free;
    }

    DeviceId device_;
};

}  // namespace

std::shared_ptr<detail::Allocator> makeCudaAllocator(DeviceId device) {
    return std::make_shared<CudaAllocator>(device);
}

}  // namespace keel
