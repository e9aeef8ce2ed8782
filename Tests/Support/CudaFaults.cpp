// CUDA's handles, for Faults.h. Its memory goes through the ledgers of CudaContextTests.cpp.

#include <cublasLt.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <curand.h>

#include <atomic>
#include <string_view>
#include <utility>

#include "Support/Faults.h"

namespace {

/// Every one of these libraries has zero for success.
template <class Status, class Create>
Status created(Status refusal, const Create& create) {
    const Status status = keel::test::strikes(keel::test::Fault::Handle) ? refusal : create();
    keel::test::countLive(status == Status{} ? 1 : 0);
    return status;
}

void* createGreenStream = nullptr;

CUresult createGreenStreamOrFail(CUstream* made, CUgreenCtx context, unsigned flags, int priority) {
    const auto create = reinterpret_cast<decltype(&cuGreenCtxStreamCreate)>(createGreenStream);
    return created(CUDA_ERROR_OUT_OF_MEMORY, [&] { return create(made, context, flags, priority); });
}

void* createGreen = nullptr;
void* destroyGreen = nullptr;
std::atomic<int> greenMade = 0;
std::atomic<int> greenDestroyed = 0;

CUresult countCreatedGreen(CUgreenCtx* made, CUdevResourceDesc resources, CUdevice device, unsigned flags) {
    ++greenMade;
    return reinterpret_cast<decltype(&cuGreenCtxCreate)>(createGreen)(made, resources, device, flags);
}

CUresult countDestroyedGreen(CUgreenCtx context) {
    const CUresult status = reinterpret_cast<decltype(&cuGreenCtxDestroy)>(destroyGreen)(context);
    if (status == CUDA_SUCCESS) ++greenDestroyed;
    return status;
}

}  // namespace

keel::test::GreenContexts keel::test::greenContexts() noexcept {
    return {greenMade, greenMade - greenDestroyed};
}

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): the linker chooses these names.
#define KEEL_WRAP_HANDLE(Handle, refusal, create, parameters, arguments, destroy) \
    decltype(refusal) __real_##create parameters;                                 \
    decltype(destroy) __real_##destroy;                                           \
    decltype(refusal) __wrap_##create parameters {                                \
        return created(refusal, [&] { return __real_##create arguments; });       \
    }                                                                             \
    decltype(refusal) __wrap_##destroy(Handle handle) {                           \
        keel::test::countLive(-1);                                                \
        return __real_##destroy(handle);                                          \
    }

extern "C" {
KEEL_WRAP_HANDLE(cudaStream_t, cudaErrorMemoryAllocation, cudaStreamCreateWithFlags,
                 (cudaStream_t * made, unsigned flags), (made, flags), cudaStreamDestroy)
KEEL_WRAP_HANDLE(cudaEvent_t, cudaErrorMemoryAllocation, cudaEventCreateWithFlags, (cudaEvent_t * made, unsigned flags),
                 (made, flags), cudaEventDestroy)
KEEL_WRAP_HANDLE(cudaGraphExec_t, cudaErrorMemoryAllocation, cudaGraphInstantiate,
                 (cudaGraphExec_t * made, cudaGraph_t graph, unsigned long long flags), (made, graph, flags),
                 cudaGraphExecDestroy)
KEEL_WRAP_HANDLE(cublasLtHandle_t, CUBLAS_STATUS_ALLOC_FAILED, cublasLtCreate, (cublasLtHandle_t * made), (made),
                 cublasLtDestroy)
KEEL_WRAP_HANDLE(cublasLtMatmulDesc_t, CUBLAS_STATUS_ALLOC_FAILED, cublasLtMatmulDescCreate,
                 (cublasLtMatmulDesc_t * made, cublasComputeType_t sums, cudaDataType_t scales), (made, sums, scales),
                 cublasLtMatmulDescDestroy)
KEEL_WRAP_HANDLE(cublasLtMatrixLayout_t, CUBLAS_STATUS_ALLOC_FAILED, cublasLtMatrixLayoutCreate,
                 (cublasLtMatrixLayout_t * made, cudaDataType type, uint64_t rows, uint64_t columns, int64_t stride),
                 (made, type, rows, columns, stride), cublasLtMatrixLayoutDestroy)
KEEL_WRAP_HANDLE(cublasLtMatmulPreference_t, CUBLAS_STATUS_ALLOC_FAILED, cublasLtMatmulPreferenceCreate,
                 (cublasLtMatmulPreference_t * made), (made), cublasLtMatmulPreferenceDestroy)
KEEL_WRAP_HANDLE(curandGenerator_t, CURAND_STATUS_ALLOCATION_FAILED, curandCreateGenerator,
                 (curandGenerator_t * made, curandRngType_t kind), (made, kind), curandDestroyGenerator)

// A capture is live until it ends, and after that its graph is, if it has one.
KEEL_WRAP_HANDLE(cudaGraph_t, cudaErrorMemoryAllocation, cudaStreamBeginCapture,
                 (cudaStream_t stream, cudaStreamCaptureMode mode), (stream, mode), cudaGraphDestroy)
decltype(cudaStreamEndCapture) __real_cudaStreamEndCapture;
cudaError_t __wrap_cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    const cudaError_t status = __real_cudaStreamEndCapture(stream, graph);
    if (status != cudaSuccess) keel::test::countLive(-1);
    return status;
}

// ToolkitLibrary::find. This program is linked to the same two libraries, so the wrappers above can stand in.
void* __real__ZNK4keel14ToolkitLibrary4findEPKc(const void*, const char*);
void* __wrap__ZNK4keel14ToolkitLibrary4findEPKc(const void* library, const char* name) {
#define KEEL_DIVERT(create, destroy)                                                        \
    if (std::string_view{name} == #create) return reinterpret_cast<void*>(__wrap_##create); \
    if (std::string_view{name} == #destroy) return reinterpret_cast<void*>(__wrap_##destroy)
    KEEL_DIVERT(cublasLtCreate, cublasLtDestroy);
    KEEL_DIVERT(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy);
    KEEL_DIVERT(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy);
    KEEL_DIVERT(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
    KEEL_DIVERT(curandCreateGenerator, curandDestroyGenerator);
#undef KEEL_DIVERT
    return __real__ZNK4keel14ToolkitLibrary4findEPKc(library, name);
}

decltype(cudaGetDriverEntryPointByVersion) __real_cudaGetDriverEntryPointByVersion;
cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned version,
                                                    unsigned long long flags, cudaDriverEntryPointQueryResult* result) {
    const cudaError_t status = __real_cudaGetDriverEntryPointByVersion(name, found, version, flags, result);
    const auto divert = [&](std::string_view function, void*& real, auto* wrapper) {
        if (name == function) real = std::exchange(*found, reinterpret_cast<void*>(wrapper));
    };
    divert("cuGreenCtxStreamCreate", createGreenStream, createGreenStreamOrFail);
    divert("cuGreenCtxCreate", createGreen, countCreatedGreen);
    divert("cuGreenCtxDestroy", destroyGreen, countDestroyedGreen);
    return status;
}
}
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses)
