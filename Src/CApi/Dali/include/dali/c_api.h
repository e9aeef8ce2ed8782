/// The older C API of NVIDIA DALI 1.53, over Keel's pipelines. Link with -lkeel_dali.
///
/// A call that fails throws std::runtime_error, as in DALI, and that ends a plain C program. dali.h gives statuses.
#ifndef KEEL_DALI_C_API_H
#define KEEL_DALI_C_API_H

#ifdef KEEL_DALI_DALI_H
#error "dali/c_api.h and dali/dali.h use the same names, so a source file can include only one."
#endif

#include <inttypes.h>
#include <stddef.h>

#include "dali/core/dali_data_type.h"

#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#else
typedef struct CUstream_st* cudaStream_t;
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct DALIPipeline* daliPipelineHandle;
typedef daliDataType_t dali_data_type_t;
typedef enum { CPU = 0, GPU = 1 } device_type_t;
typedef enum { DALI_BACKEND_CPU = 0, DALI_BACKEND_GPU = 1, DALI_BACKEND_MIXED = 2 } dali_backend_t;

typedef enum {
    DALI_EXEC_IS_PIPELINED = 1,
    DALI_EXEC_IS_ASYNC = 2,
    DALI_EXEC_IS_SEPARATED = 4,
    DALI_EXEC_IS_DYNAMIC = 8,

    DALI_EXEC_SIMPLE = 0,
    DALI_EXEC_ASYNC_PIPELINED = DALI_EXEC_IS_PIPELINED | DALI_EXEC_IS_ASYNC,
    DALI_EXEC_DYNAMIC = DALI_EXEC_ASYNC_PIPELINED | DALI_EXEC_IS_DYNAMIC,
} dali_exec_flags_t;

/// The flags of feeds and copies.
enum {
    DALI_ext_default = 0,
    DALI_ext_force_sync = 1,      ///< Waits for the copy.
    DALI_ext_pinned = 2,          ///< A hint, which Keel does not need.
    DALI_use_copy_kernel = 4,     ///< Likewise.
    DALI_ext_force_copy = 8,      ///< Overrides the input's `no_copy`.
    DALI_ext_force_no_copy = 16,  ///< Likewise. The memory must last until that batch's outputs are released.
};

typedef struct {
    int64_t epoch_size;
    int64_t epoch_size_padded;
    int number_of_shards;
    int shard_id;
    int pad_last_batch;
    int stick_to_shard;
} daliReaderMetadata;

/// Each array has a number of bytes for each of the operator's outputs.
typedef struct {
    char* operator_name;
    size_t out_num;
    size_t* real_size;      ///< Of the largest batch.
    size_t* max_real_size;  ///< Of the largest sample.
    size_t* reserved;       ///< In all the output's buffers.
    size_t* max_reserved;   ///< Samples have no buffers of their own, so this is the largest sample too.
} daliExecutorMetadata;

typedef struct daliExternalContextField {
    char* data;
    size_t size;
} daliExternalContextField;

/// The caller's own data, which a checkpoint carries.
typedef struct {
    daliExternalContextField pipeline_data;
    daliExternalContextField iterator_data;
} daliExternalContextCheckpoint;

#pragma GCC visibility push(default)

// The process

/// Keel needs no setting up, so this has nothing to do.
void daliInitialize(void);
void* daliAlloc(size_t bytes);
void daliFree(void* memory);

/// Keel has no pool that outlives a pipeline, so there is nothing to release.
void daliReleaseUnusedMemory(void);
/// These only try the allocation, and give 0 if it fits or -1 if not. A negative device is the current one.
int daliPreallocateDeviceMemory(size_t bytes, int device_id);
int daliPreallocatePinnedMemory(size_t bytes);

/// Adds the operators of a Keel plugin, for the pipelines that are created afterwards.
void daliLoadLibrary(const char* path);
/// Loads each libdali_*.so in the folder and those below it.
void daliLoadPluginDirectory(const char* folder);
/// Loads the files and folders that colons separate in DALI_PRELOAD_PLUGINS, or else plugin/ beside this library.
void daliLoadDefaultPlugins(void);

// Creation. A negative batch size, number of threads or device keeps the stored one. If that leaves no device, what is
// placed on the GPU uses the current one. `cpu_depth` and `gpu_depth` replace `depth` when the queues are separated.

void daliCreatePipeline(daliPipelineHandle* handle, const char* bytes, int length, int max_batch_size, int num_threads,
                        int device_id, int separated, int depth, int cpu_depth, int gpu_depth, int memory_stats);
void daliCreatePipeline2(daliPipelineHandle* handle, const char* bytes, int length, int max_batch_size, int num_threads,
                         int device_id, int pipelined, int async, int separated, int depth, int cpu_depth,
                         int gpu_depth, int memory_stats);
void daliCreatePipeline3(daliPipelineHandle* handle, const char* bytes, int length, int max_batch_size, int num_threads,
                         int device_id, dali_exec_flags_t flags, int depth, int cpu_depth, int gpu_depth,
                         int memory_stats);
/// Takes every setting from the bytes.
void daliDeserializeDefault(daliPipelineHandle* handle, const char* bytes, int length);
/// 0 if the bytes are a pipeline, and 1 if not.
int daliIsDeserializable(const char* bytes, int length);
/// A null `handle` does nothing. Any later use of the pipeline is an error.
void daliDeletePipeline(daliPipelineHandle* handle);

// What a pipeline declares. These texts last until it is deleted.

int daliGetMaxBatchSize(daliPipelineHandle* handle);
int daliGetNumExternalInput(daliPipelineHandle* handle);
/// Inputs are in the order of their names.
const char* daliGetExternalInputName(daliPipelineHandle* handle, int input);
/// Empty if it is undeclared.
const char* daliGetExternalInputLayout(daliPipelineHandle* handle, const char* name);
dali_data_type_t daliGetExternalInputType(daliPipelineHandle* handle, const char* name);
/// -1 if it is undeclared.
int daliGetExternalInputNdim(daliPipelineHandle* handle, const char* name);
unsigned daliGetNumOutput(daliPipelineHandle* handle);
const char* daliGetOutputName(daliPipelineHandle* handle, int output);
device_type_t daliGetOutputDevice(daliPipelineHandle* handle, int output);
/// (size_t)-1 if it is undeclared.
size_t daliGetDeclaredOutputNdim(daliPipelineHandle* handle, int output);
dali_data_type_t daliGetDeclaredOutputDtype(daliPipelineHandle* handle, int output);
dali_backend_t daliGetOperatorBackend(daliPipelineHandle* handle, const char* name);
void daliGetReaderMetadata(daliPipelineHandle* handle, const char* name, daliReaderMetadata* metadata);

// Feeding. `shapes` has `sample_dim` extents for each sample, and a null layout is the declared one. The forms with no
// stream wait for the copy.

/// For the next feed only. Others have the maximum.
void daliSetExternalInputBatchSize(daliPipelineHandle* handle, const char* name, int batch_size);
/// For the next feed only. Errors name its samples by it.
void daliSetExternalInputDataId(daliPipelineHandle* handle, const char* name, const char* data_id);
/// How many feeds daliPrefetch() needs.
int daliInputFeedCount(daliPipelineHandle* handle, const char* name);
void daliSetExternalInput(daliPipelineHandle* handle, const char* name, device_type_t device, const void* data,
                          dali_data_type_t type, const int64_t* shapes, int sample_dim, const char* layout,
                          unsigned flags);
void daliSetExternalInputAsync(daliPipelineHandle* handle, const char* name, device_type_t device, const void* data,
                               dali_data_type_t type, const int64_t* shapes, int sample_dim, const char* layout,
                               cudaStream_t stream, unsigned flags);
void daliSetExternalInputTensors(daliPipelineHandle* handle, const char* name, device_type_t device,
                                 const void* const* samples, dali_data_type_t type, const int64_t* shapes,
                                 int64_t sample_dim, const char* layout, unsigned flags);
void daliSetExternalInputTensorsAsync(daliPipelineHandle* handle, const char* name, device_type_t device,
                                      const void* const* samples, dali_data_type_t type, const int64_t* shapes,
                                      int64_t sample_dim, const char* layout, cudaStream_t stream, unsigned flags);

// Running

/// Schedules a batch, which takes one feed of each input.
void daliRun(daliPipelineHandle* handle);
/// Schedules enough batches to fill the queues.
void daliPrefetch(daliPipelineHandle* handle);
/// Older names for daliPrefetch(), which ignore the depths.
void daliPrefetchUniform(daliPipelineHandle* handle, int depth);
void daliPrefetchSeparate(daliPipelineHandle* handle, int cpu_depth, int gpu_depth);
/// Waits for the oldest scheduled batch, and makes it the current one.
void daliShareOutput(daliPipelineHandle* handle);
/// Ends the oldest share. The current batch can be copied until all have ended.
void daliOutputRelease(daliPipelineHandle* handle);
/// daliOutputRelease(), and then daliShareOutput().
void daliOutput(daliPipelineHandle* handle);

// The current batch

int64_t daliOutputHasUniformShape(daliPipelineHandle* handle, int output);
/// The number of samples, the first one's extents and a 0. Free it with daliFree().
int64_t* daliShapeAt(daliPipelineHandle* handle, int output);
/// The sample's extents and a 0. Free it with daliFree().
int64_t* daliShapeAtSample(daliPipelineHandle* handle, int output, int sample);
dali_data_type_t daliTypeAt(daliPipelineHandle* handle, int output);
size_t daliNumTensors(daliPipelineHandle* handle, int output);
size_t daliNumElements(daliPipelineHandle* handle, int output);
/// In bytes.
size_t daliTensorSize(daliPipelineHandle* handle, int output);
/// The rank of a sample.
size_t daliMaxDimTensors(daliPipelineHandle* handle, int output);

/// Writes the samples back to back. The outputs may be released while the copy is still enqueued.
void daliOutputCopy(daliPipelineHandle* handle, void* to, int output, device_type_t device, cudaStream_t stream,
                    unsigned flags);
/// Writes each sample to its own address, and skips those that are null.
void daliOutputCopySamples(daliPipelineHandle* handle, void** to, int output, device_type_t device, cudaStream_t stream,
                           unsigned flags);
/// Older names for daliOutputCopy().
void daliCopyTensorNTo(daliPipelineHandle* handle, void* to, int output, device_type_t device, cudaStream_t stream,
                       int non_blocking);
void daliCopyTensorListNTo(daliPipelineHandle* handle, void* to, int output, device_type_t device, cudaStream_t stream,
                           int non_blocking);

/// An input has the traces "depleted", which is "true" if no feed was left when the batch was scheduled, and
/// "next_output_data_id", if the feed that was next had an id.
int daliHasOperatorTrace(daliPipelineHandle* handle, const char* name, const char* trace);
/// Null if there is none. It lasts until the outputs are released.
const char* daliGetOperatorTrace(daliPipelineHandle* handle, const char* name, const char* trace);

// Memory and checkpoints

/// Gives no entries unless the pipeline was created with `memory_stats`.
void daliGetExecutorMetadata(daliPipelineHandle* handle, daliExecutorMetadata** metadata, size_t* count);
void daliFreeExecutorMetadata(daliExecutorMetadata* metadata, size_t count);

/// The pipeline must have been serialized with checkpointing on. Free `*bytes` with daliFree().
void daliGetSerializedCheckpoint(daliPipelineHandle* handle, const daliExternalContextCheckpoint* context, char** bytes,
                                 size_t* size);
/// Call it before the first run. `context` may be null.
void daliRestoreFromSerializedCheckpoint(daliPipelineHandle* handle, const char* bytes, size_t size,
                                         daliExternalContextCheckpoint* context);
/// Frees the fields that a restore has filled in.
void daliDestroyExternalContextCheckpoint(daliExternalContextCheckpoint* context);

#pragma GCC visibility pop

#ifdef __cplusplus
}

constexpr dali_exec_flags_t operator|(dali_exec_flags_t left, dali_exec_flags_t right) {
    return static_cast<dali_exec_flags_t>(static_cast<int>(left) | static_cast<int>(right));
}

constexpr dali_exec_flags_t operator&(dali_exec_flags_t left, dali_exec_flags_t right) {
    return static_cast<dali_exec_flags_t>(static_cast<int>(left) & static_cast<int>(right));
}
#endif

#endif
