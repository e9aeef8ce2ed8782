/// The newer C API of NVIDIA DALI 1.53, over Keel's pipelines. Link with -lkeel_dali.
///
/// Nothing throws. A failed call returns a negative result, and leaves a message for its thread.
#ifndef KEEL_DALI_DALI_H
#define KEEL_DALI_DALI_H

#ifdef KEEL_DALI_C_API_H
#error "dali/c_api.h and dali/dali.h use the same names, so a source file can include only one."
#endif

#include <stddef.h>
#include <stdint.h>

#include "dali/core/dali_data_type.h"

#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#else
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
#endif

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// Results, and the process.

typedef enum {
    DALI_SUCCESS = 0,
    DALI_NO_DATA = 1,  ///< No failure, but there is nothing to give.
    DALI_NOT_READY = 2,

    DALI_ERROR = INT32_MIN,
    DALI_ERROR_INVALID_HANDLE,
    DALI_ERROR_INVALID_ARGUMENT,
    DALI_ERROR_INVALID_TYPE,
    DALI_ERROR_INVALID_OPERATION,  ///< Also a pipeline that cannot be built, and a batch that failed.
    DALI_ERROR_OUT_OF_RANGE,
    DALI_ERROR_INVALID_KEY,
    DALI_ERROR_SYSTEM,
    DALI_ERROR_PATH_NOT_FOUND,
    DALI_ERROR_IO_ERROR,
    DALI_ERROR_TIMEOUT,
    DALI_ERROR_OUT_OF_MEMORY = DALI_ERROR + 0x100,
    DALI_ERROR_INTERNAL = DALI_ERROR + 0x200,
    DALI_ERROR_UNLOADING,
    DALI_ERROR_CUDA_ERROR = DALI_ERROR + 0x10000,
    DALI_ERROR_FORCE_INT32 = INT32_MAX,
} daliResult_t;

/// This thread's latest failure. A call that succeeds leaves it alone.
daliResult_t daliGetLastError(void);
const char* daliGetLastErrorMessage(void);
void daliClearLastError(void);
const char* daliGetErrorName(daliResult_t result);
const char* daliGetErrorDescription(daliResult_t result);

/// Keel needs neither.
daliResult_t daliInit(void);
daliResult_t daliShutdown(void);

// Memory belongs to each pipeline, so these only try an allocation. The older API has the plain names.

daliResult_t daliPreallocateDeviceMemory2(size_t bytes, int device);
daliResult_t daliPreallocatePinnedMemory2(size_t bytes);
daliResult_t daliReleaseUnusedMemory2(void);

static inline daliResult_t daliPreallocateDeviceMemory(size_t bytes, int device) {
    return daliPreallocateDeviceMemory2(bytes, device);
}
static inline daliResult_t daliPreallocatePinnedMemory(size_t bytes) {
    return daliPreallocatePinnedMemory2(bytes);
}
static inline daliResult_t daliReleaseUnusedMemory(void) {
    return daliReleaseUnusedMemory2();
}

// Tensor lists, and tensors. Each is made with one reference, and ends with its last. Pointers into one last until it
// changes. Where a stream is passed by address, null means none.

typedef struct DaliTensorList* daliTensorList_h;
typedef struct DaliTensor* daliTensor_h;

typedef enum { DALI_STORAGE_CPU = 0, DALI_STORAGE_GPU = 1, DALI_STORAGE_FORCE_INT32 = INT32_MAX } daliStorageDevice_t;

typedef struct {
    daliStorageDevice_t device_type;
    int device_id;  ///< Counts only for memory that is on a GPU or pinned.
    daliBool pinned;
} daliBufferPlacement_t;

typedef struct {
    int ndim;
    const int64_t* shape;
    daliDataType_t dtype;
    const char* layout;  ///< A letter for each axis, or null.
    void* data;
} daliTensorDesc_t;

/// Frees attached memory once nothing refers to it. Any member may be null. A call that fails does not use it.
typedef struct {
    void* deleter_ctx;
    void (*destroy_context)(void* context);
    /// Work on the stream, if there is one, may still be using the data.
    void (*delete_buffer)(void* context, void* data, const cudaStream_t* stream);
} daliDeleter_t;

typedef enum {
    DALI_COPY_DEFAULT = 0,
    DALI_COPY_USE_KERNEL = 1,  ///< A hint, which Keel does not need.
    DALI_COPY_SYNC = 2,        ///< Waits for the copy.
} daliCopyFlags_t;

daliResult_t daliTensorListCreate(daliTensorList_h* list, daliBufferPlacement_t placement);
/// The count may be null.
daliResult_t daliTensorListIncRef(daliTensorList_h list, int* count);
daliResult_t daliTensorListDecRef(daliTensorList_h list, int* count);
daliResult_t daliTensorListRefCount(daliTensorList_h list, int* count);

// In these three, `shapes` has each sample's extents in turn. A null layout keeps the present one, if that fits.

daliResult_t daliTensorListResize(daliTensorList_h list, int samples, int rank, const int64_t* shapes,
                                  daliDataType_t type, const char* layout);
/// Without offsets, in bytes, the samples lie back to back.
daliResult_t daliTensorListAttachBuffer(daliTensorList_h list, int samples, int rank, const int64_t* shapes,
                                        daliDataType_t type, const char* layout, void* data, const ptrdiff_t* offsets,
                                        daliDeleter_t deleter);
/// A rank of -1, DALI_NO_TYPE and a null layout stand for the first sample's. The deleters may be null.
daliResult_t daliTensorListAttachSamples(daliTensorList_h list, int samples, int rank, daliDataType_t type,
                                         const char* layout, const daliTensorDesc_t* descriptions,
                                         const daliDeleter_t* deleters);

daliResult_t daliTensorListGetBufferPlacement(daliTensorList_h list, daliBufferPlacement_t* placement);
/// Any of the three may be null.
daliResult_t daliTensorListGetShape(daliTensorList_h list, int* samples, int* rank, const int64_t** shapes);
daliResult_t daliTensorListGetByteSize(daliTensorList_h list, size_t* bytes);
daliResult_t daliTensorListGetDType(daliTensorList_h list, daliDataType_t* type);
daliResult_t daliTensorListGetLayout(daliTensorList_h list, const char** layout);
daliResult_t daliTensorListSetLayout(daliTensorList_h list, const char* layout);
/// Where a sample came from, such as a file's path, or null.
daliResult_t daliTensorListGetSourceInfo(daliTensorList_h list, const char** source, int sample);
daliResult_t daliTensorListSetSourceInfo(daliTensorList_h list, int sample, const char* source);
daliResult_t daliTensorListGetTensorDesc(daliTensorList_h list, daliTensorDesc_t* description, int sample);

/// The stream in whose order the data is used. With `synchronize`, it waits for the one before; with none, the host
/// does.
daliResult_t daliTensorListSetStream(daliTensorList_h list, const cudaStream_t* stream, daliBool synchronize);
daliResult_t daliTensorListGetStream(daliTensorList_h list, cudaStream_t* stream);
/// Feeds and copies wait for this event, which the caller records.
daliResult_t daliTensorListGetReadyEvent(daliTensorList_h list, cudaEvent_t* event);
daliResult_t daliTensorListGetOrCreateReadyEvent(daliTensorList_h list, cudaEvent_t* event);

/// A new tensor that shares the data, which must be samples of one shape that lie back to back.
daliResult_t daliTensorListViewAsTensor(daliTensorList_h list, daliTensor_h* tensor);
/// Writes the samples back to back, on this stream or else the list's. With neither, it waits for the copy.
daliResult_t daliTensorListCopyOut(daliTensorList_h list, void* to, daliBufferPlacement_t placement,
                                   const cudaStream_t* stream, daliCopyFlags_t flags);

// The same for one tensor.

daliResult_t daliTensorCreate(daliTensor_h* tensor, daliBufferPlacement_t placement);
daliResult_t daliTensorIncRef(daliTensor_h tensor, int* count);
daliResult_t daliTensorDecRef(daliTensor_h tensor, int* count);
daliResult_t daliTensorRefCount(daliTensor_h tensor, int* count);
daliResult_t daliTensorResize(daliTensor_h tensor, int rank, const int64_t* shape, daliDataType_t type,
                              const char* layout);
daliResult_t daliTensorAttachBuffer(daliTensor_h tensor, int rank, const int64_t* shape, daliDataType_t type,
                                    const char* layout, void* data, daliDeleter_t deleter);
daliResult_t daliTensorGetBufferPlacement(daliTensor_h tensor, daliBufferPlacement_t* placement);
daliResult_t daliTensorGetShape(daliTensor_h tensor, int* rank, const int64_t** shape);
daliResult_t daliTensorGetByteSize(daliTensor_h tensor, size_t* bytes);
daliResult_t daliTensorGetDType(daliTensor_h tensor, daliDataType_t* type);
daliResult_t daliTensorGetLayout(daliTensor_h tensor, const char** layout);
daliResult_t daliTensorSetLayout(daliTensor_h tensor, const char* layout);
daliResult_t daliTensorGetSourceInfo(daliTensor_h tensor, const char** source);
daliResult_t daliTensorSetSourceInfo(daliTensor_h tensor, const char* source);
daliResult_t daliTensorGetDesc(daliTensor_h tensor, daliTensorDesc_t* description);
daliResult_t daliTensorSetStream(daliTensor_h tensor, const cudaStream_t* stream, daliBool synchronize);
daliResult_t daliTensorGetStream(daliTensor_h tensor, cudaStream_t* stream);
daliResult_t daliTensorGetReadyEvent(daliTensor_h tensor, cudaEvent_t* event);
daliResult_t daliTensorGetOrCreateReadyEvent(daliTensor_h tensor, cudaEvent_t* event);
daliResult_t daliTensorCopyOut(daliTensor_h tensor, void* to, daliBufferPlacement_t placement,
                               const cudaStream_t* stream, daliCopyFlags_t flags);

// Pipelines. One thread at a time may use one, except that any may feed it.

typedef struct DaliPipelineHandle* daliPipeline_h;
typedef struct DaliOutputs* daliPipelineOutputs_h;

/// Only "async" and "separated" have an effect.
typedef enum {
    DALI_EXEC_IS_PIPELINED = 1,
    DALI_EXEC_IS_ASYNC = 2,
    DALI_EXEC_IS_SEPARATED = 4,
    DALI_EXEC_IS_DYNAMIC = 8,

    DALI_EXEC_SIMPLE = 0,
    DALI_EXEC_ASYNC_PIPELINED = DALI_EXEC_IS_PIPELINED | DALI_EXEC_IS_ASYNC,
    DALI_EXEC_DYNAMIC = DALI_EXEC_ASYNC_PIPELINED | DALI_EXEC_IS_DYNAMIC,
    DALI_EXEC_FORCE_INT32 = INT32_MAX,
} daliExecType_t;

/// Hints for DALI's executor, which Keel's does not need.
typedef enum {
    DALI_EXEC_FLAGS_SET_AFFINITY = 0x01,
    DALI_EXEC_FLAGS_CONCURRENCY_DEFAULT = 0,
    DALI_EXEC_FLAGS_CONCURRENCY_NONE = 0x02,
    DALI_EXEC_FLAGS_CONCURRENCY_BACKEND = 0x04,
    DALI_EXEC_FLAGS_CONCURRENCY_FULL = 0x06,
    DALI_EXEC_FLAGS_CONCURRENCY_MASK = 0x0e,
    DALI_EXEC_FLAGS_STREAM_POLICY_DEFAULT = 0,
    DALI_EXEC_FLAGS_STREAM_POLICY_SINGLE = 0x10,
    DALI_EXEC_FLAGS_STREAM_POLICY_PER_BACKEND = 0x20,
    DALI_EXEC_FLAGS_STREAM_POLICY_PER_OPERATOR = 0x30,
    DALI_EXEC_FLAGS_STREAM_POLICY_MASK = 0x70,
    DALI_EXEC_FLAGS_FORCE_INT32 = INT32_MAX,
} daliExecFlags_t;

typedef struct {
    int cpu;
    int gpu;
} daliPrefetchQueueSizes_t;

/// Start from zeros, and use DALI_SET_PARAM for each that is to replace the serialized one.
typedef struct {
    uint64_t max_batch_size_present : 1;
    uint64_t num_threads_present : 1;
    uint64_t device_id_present : 1;
    uint64_t seed_present : 1;
    uint64_t exec_type_present : 1;
    uint64_t exec_flags_present : 1;
    uint64_t prefetch_queue_depths_present : 1;
    uint64_t enable_checkpointing_present : 1;
    uint64_t enable_memory_stats_present : 1;
    uint64_t bytes_per_sample_hint_present : 1;
    uint64_t : 0;
    int max_batch_size;
    int num_threads;
    int device_id;
    int64_t seed;
    daliExecType_t exec_type;
    daliExecFlags_t exec_flags;
    daliPrefetchQueueSizes_t prefetch_queue_depths;
    daliBool enable_checkpointing;
    daliBool enable_memory_stats;
    size_t bytes_per_sample_hint;
} daliPipelineParams_t;

#define DALI_SET_PARAM(params, name, ...) ((void)((params).name = (__VA_ARGS__), (params).name##_present = 1))
#define DALI_GET_PARAM(params, name, ...) ((params).name##_present ? (params).name : (__VA_ARGS__))

/// What an input or an output declares.
typedef struct {
    const char* name;
    daliStorageDevice_t device;
    unsigned dtype_present : 1;
    unsigned ndim_present : 1;
    daliDataType_t dtype;
    int ndim;
    const char* layout;
} daliPipelineIODesc_t;

/// A feed is always copied, so the list is free to change once the copy has run.
typedef enum {
    DALI_FEED_INPUT_SYNC = 1,  ///< Waits for the copy.
    DALI_FEED_INPUT_FORCE_COPY = 2,
    DALI_FEED_INPUT_NO_COPY = 4,
    DALI_FEED_INPUT_COPY_MASK = 6,
    DALI_FEED_INPUT_USE_COPY_KERNEL = 8,
    DALI_FEED_INPUT_FORCE_INT32 = INT32_MAX,
} daliFeedInputFlags_t;

typedef struct {
    const char* operator_name;
    const char* trace;
    const char* value;
} daliOperatorTrace_t;

daliResult_t daliPipelineDeserialize(daliPipeline_h* pipeline, const void* bytes, size_t size,
                                     const daliPipelineParams_t* overrides);
/// A pipeline with no operators. This API cannot add any.
daliResult_t daliPipelineCreate(daliPipeline_h* pipeline, const daliPipelineParams_t* params);
/// Call it once, ahead of all below but the questions about outputs.
daliResult_t daliPipelineBuild(daliPipeline_h pipeline);
daliResult_t daliPipelineDestroy(daliPipeline_h pipeline);

daliResult_t daliPipelineGetInputCount(daliPipeline_h pipeline, int* count);
daliResult_t daliPipelineGetInputDescByIdx(daliPipeline_h pipeline, daliPipelineIODesc_t* description, int index);
daliResult_t daliPipelineGetInputDesc(daliPipeline_h pipeline, daliPipelineIODesc_t* description, const char* name);
daliResult_t daliPipelineGetOutputCount(daliPipeline_h pipeline, int* count);
daliResult_t daliPipelineGetOutputDesc(daliPipeline_h pipeline, daliPipelineIODesc_t* description, int index);

/// How many batches the input needs for daliPipelinePrefetch.
daliResult_t daliPipelineGetFeedCount(daliPipeline_h pipeline, int* count, const char* input);
/// The id may be null. Without a stream, the copy is on the list's.
daliResult_t daliPipelineFeedInput(daliPipeline_h pipeline, const char* input, daliTensorList_h list, const char* id,
                                   daliFeedInputFlags_t flags, const cudaStream_t* stream);
/// Schedules enough batches to fill the queues.
daliResult_t daliPipelinePrefetch(daliPipeline_h pipeline);
/// Schedules one.
daliResult_t daliPipelineRun(daliPipeline_h pipeline);

/// Waits for the oldest scheduled batch. If that failed the handle is null, and the next call gives the next batch.
daliResult_t daliPipelinePopOutputs(daliPipeline_h pipeline, daliPipelineOutputs_h* outputs);
/// The same, but the stream waits for the GPU in place of the host.
daliResult_t daliPipelinePopOutputsAsync(daliPipeline_h pipeline, daliPipelineOutputs_h* outputs, cudaStream_t stream);
/// Gives a new reference. The list may outlive the outputs and the pipeline.
daliResult_t daliPipelineOutputsGet(daliPipelineOutputs_h outputs, daliTensorList_h* list, int index);
daliResult_t daliPipelineOutputsGetTraces(daliPipelineOutputs_h outputs, const daliOperatorTrace_t** traces,
                                          int* count);
daliResult_t daliPipelineOutputsGetTrace(daliPipelineOutputs_h outputs, const char** value, const char* operatorName,
                                         const char* trace);
daliResult_t daliPipelineOutputsDestroy(daliPipelineOutputs_h outputs);

// Checkpoints. Pointers into one last as long as it does.

typedef struct DaliCheckpoint* daliCheckpoint_h;

typedef struct {
    const char* data;
    size_t size;
} daliCheckpointExternalBuffer_t;

/// The caller's own bytes.
typedef struct {
    daliCheckpointExternalBuffer_t pipeline_data;
    daliCheckpointExternalBuffer_t iterator_data;
} daliCheckpointExternalData_t;

/// The state after the last batch that was popped. The data may be null.
daliResult_t daliPipelineGetCheckpoint(daliPipeline_h pipeline, daliCheckpoint_h* checkpoint,
                                       const daliCheckpointExternalData_t* data);
/// Call it before any batch is scheduled.
daliResult_t daliPipelineRestoreCheckpoint(daliPipeline_h pipeline, daliCheckpoint_h checkpoint);
daliResult_t daliPipelineSerializeCheckpoint(daliPipeline_h pipeline, daliCheckpoint_h checkpoint, const char** bytes,
                                             size_t* size);
daliResult_t daliPipelineDeserializeCheckpoint(daliPipeline_h pipeline, daliCheckpoint_h* checkpoint, const char* bytes,
                                               size_t size);
daliResult_t daliCheckpointGetExternalData(daliCheckpoint_h checkpoint, daliCheckpointExternalData_t* data);
daliResult_t daliCheckpointDestroy(daliCheckpoint_h checkpoint);

#pragma GCC visibility pop
#ifdef __cplusplus
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type.
#define KEEL_DALI_FLAGS(Flags)                    \
    constexpr Flags operator|(Flags a, Flags b) { \
        return static_cast<Flags>(+a | +b);       \
    }                                             \
    constexpr Flags operator&(Flags a, Flags b) { \
        return static_cast<Flags>(+a & +b);       \
    }
KEEL_DALI_FLAGS(daliCopyFlags_t)
KEEL_DALI_FLAGS(daliExecFlags_t)
KEEL_DALI_FLAGS(daliExecType_t)
KEEL_DALI_FLAGS(daliFeedInputFlags_t)
#undef KEEL_DALI_FLAGS
// NOLINTEND(bugprone-macro-parentheses)
#endif

#endif
