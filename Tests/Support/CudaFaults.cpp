// CUDA's handles, for Faults.h. Its memory goes through the ledgers of CudaContextTests.cpp.

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <curand.h>

#include "Support/Faults.h"

namespace {

/// Every one of these libraries has zero for success.
template <class Status, class Create>
Status created(Status refusal, const Create& create) {
    const Status status = keel::test::strikes(keel::test::Fault::Handle) ? refusal : create();
    keel::test::countLive(status == Status{} ? 1 : 0);
    return status;
}

}  // namespace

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
KEEL_WRAP_HANDLE(curandGenerator_t, CURAND_STATUS_ALLOCATION_FAILED, curandCreateGenerator,
                 (curandGenerator_t * made, curandRngType_t kind), (made, kind), curandDestroyGenerator)
}
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses)
