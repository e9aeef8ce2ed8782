/// Part of keel.h: data pipelines, and the graphs that describe them.
#ifndef KEEL_C_PIPELINES_H
#define KEEL_C_PIPELINES_H

#include "common.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Dense samples of one type and rank, in memory that the struct does not own.
typedef struct KeelBatch {
    size_t size;
    KeelType type;
    KeelPlace place;
    size_t samples;
    size_t rank;
    const int64_t* shapes;          ///< `rank` extents for each sample in turn.
    const char* layout;             ///< A letter for each axis, such as "HWC". Null or empty is none.
    const void* data;               ///< The samples back to back, or null if they do not lie so.
    const void* const* sampleData;  ///< Each sample's address. A feed that gives these needs no `data`.
    size_t bytes;                   ///< Of all the samples. A feed ignores it.
} KeelBatch;

// Graphs

/// What a pipeline does. Types and arguments are checked when a pipeline is made from it.
typedef struct KeelGraph KeelGraph;

typedef int32_t KeelMode;
enum { KEEL_DEFAULT_MODE = 0, KEEL_ASYNC = 1, KEEL_SYNC = 2 };

/// The defaults of a parsed graph are the settings that it was serialized with.
typedef struct KeelPipelineOptions {
    size_t size;
    const char* device;  ///< "cuda:N", by default "cuda:0". It is touched only if something is placed on the GPU.
    KeelStream stream;   ///< For the pipeline's own work, and must outlive it and its outputs. By default, its own.
    int32_t batchSize;   ///< The most samples in a batch. By default 1.
    int32_t threads;     ///< By default one for each core.
    KeelMode mode;       ///< By default the pipeline has threads of its own. KEEL_SYNC works within the calls.
    int32_t depth;       ///< How many batches of output there are buffers for. By default 2.
    int32_t hostDepth;   ///< How many batches the host stage may run ahead, in a queue of its own.
    int32_t hasSeed;     ///< By default each pipeline has a new seed.
    uint64_t seed;
    size_t deviceBytesCap;  ///< Hard limits on what the pipeline allocates. By default there are none.
    size_t hostBytesCap;
} KeelPipelineOptions;

KEEL_API KeelStatus keelGraphCreate(KeelGraph** graph);
/// Reads what keelGraphSerialize() or NVIDIA DALI has written.
KEEL_API KeelStatus keelGraphParse(const void* bytes, size_t size, KeelGraph** graph);
/// The format has no place for the stream, the caps or plugins.
KEEL_API KeelStatus keelGraphSerialize(const KeelGraph* graph, const KeelPipelineOptions* options, void** bytes,
                                       size_t* size);
KEEL_API void keelGraphDestroy(KeelGraph* graph);

/// Lets this graph use the operator types of a shared library, which stays loaded.
KEEL_API KeelStatus keelGraphLoadPlugin(KeelGraph* graph, const char* path);

/// Adds an operator that reads these edges of earlier ones. One output is the edge NAME, and several are NAME[0],
/// NAME[1] and so on. `backend` is "cpu", "gpu" or "mixed", or null for the GPU if an input is there.
///
/// An operator of the type "ExternalSource" is an input, which the caller feeds.
KEEL_API KeelStatus keelGraphAddOperator(KeelGraph* graph, const char* name, const char* type, const char* backend,
                                         const char* const* inputs, size_t inputCount, size_t outputCount);

// Each of these sets an argument of the operator `name`. A single value is a list of one, and a flag is 0 or 1.

KEEL_API KeelStatus keelGraphSetIntegers(KeelGraph* graph, const char* name, const char* argument,
                                         const int64_t* values, size_t count);
KEEL_API KeelStatus keelGraphSetReals(KeelGraph* graph, const char* name, const char* argument, const float* values,
                                      size_t count);
KEEL_API KeelStatus keelGraphSetTexts(KeelGraph* graph, const char* name, const char* argument,
                                      const char* const* values, size_t count);
/// Each sample takes its own value from an earlier operator's edge.
KEEL_API KeelStatus keelGraphSetEdge(KeelGraph* graph, const char* name, const char* argument, const char* edge);

/// The edge is copied to `place` if it is not there.
KEEL_API KeelStatus keelGraphAddOutput(KeelGraph* graph, const char* edge, KeelPlace place);

// Pipelines

typedef struct KeelPipeline KeelPipeline;
/// One batch's outputs. They stay valid until they are released, on any thread, even after their pipeline has gone.
typedef struct KeelOutputs KeelOutputs;

typedef struct KeelPipelineInfo {
    size_t size;
    size_t batchSize;
    size_t prefetchCount;  ///< How many batches keelPipelinePrefetch() schedules.
    size_t inputs;
    size_t outputs;
    size_t operators;    ///< With the copies that Keel adds between the host and the GPU.
    size_t deviceBytes;  ///< What the pipeline holds now.
    size_t hostBytes;
} KeelPipelineInfo;

/// An input or an output, as the graph declares it. Its texts last as long as the pipeline.
typedef struct KeelPort {
    size_t size;
    const char* name;
    KeelType type;  ///< KEEL_ANY_TYPE if it is undeclared.
    KeelPlace place;
    int64_t rank;        ///< -1 if it is undeclared.
    const char* layout;  ///< Empty if it is undeclared.
} KeelPort;

typedef struct KeelOperatorMemory {
    size_t size;
    const char* name;     ///< It lasts as long as the pipeline.
    size_t outputBytes;   ///< In the buffers of all its outputs.
    size_t lastingBytes;  ///< What it holds for itself.
    size_t scratchBytes;  ///< The most that it has borrowed from its stage's pool.
} KeelOperatorMemory;

typedef struct KeelReaderInfo {
    size_t size;
    int64_t samples;        ///< In all shards.
    int64_t paddedSamples;  ///< With the repeats that make the shards equal.
    int32_t shards;
    int32_t shard;
    int32_t padsLastBatch;
    int32_t sticksToShard;
} KeelReaderInfo;

/// Borrowed memory must stay valid and unchanged until that batch's outputs are released, and any stream
/// that was given for them has run. Memory that is not in the input's own place is always copied. By default the
/// input's `no_copy` argument decides.
typedef int32_t KeelOwnership;
enum { KEEL_DEFAULT_OWNERSHIP = 0, KEEL_COPY = 1, KEEL_BORROW = 2 };

typedef struct KeelFeedOptions {
    size_t size;
    KeelOwnership ownership;
    KeelStream stream;
    const char* origin;  ///< A label that errors and outputs give for these samples.
} KeelFeedOptions;

/// The pipeline does not need the graph afterwards.
KEEL_API KeelStatus keelPipelineCreate(const KeelGraph* graph, const KeelPipelineOptions* options,
                                       KeelPipeline** pipeline);
/// Drops the batches that have not begun, and waits for those that have.
KEEL_API void keelPipelineDestroy(KeelPipeline* pipeline);

KEEL_API KeelStatus keelPipelineGetInfo(const KeelPipeline* pipeline, KeelPipelineInfo* info);
/// Inputs are in the order of their names.
KEEL_API KeelStatus keelPipelineGetInput(const KeelPipeline* pipeline, size_t index, KeelPort* input);
KEEL_API KeelStatus keelPipelineGetOutput(const KeelPipeline* pipeline, size_t index, KeelPort* output);
KEEL_API KeelStatus keelPipelineGetOperatorMemory(const KeelPipeline* pipeline, size_t index,
                                                  KeelOperatorMemory* memory);
KEEL_API KeelStatus keelPipelineGetReader(const KeelPipeline* pipeline, const char* name, KeelReaderInfo* info);

/// Queues a batch for an input. With no layout it takes the declared one. Any thread may call this at any time.
KEEL_API KeelStatus keelPipelineFeed(KeelPipeline* pipeline, const char* input, const KeelBatch* batch,
                                     const KeelFeedOptions* options);
/// Schedules a batch, which takes the oldest of each input's. If their sizes differ it drops them, and fails.
KEEL_API KeelStatus keelPipelineRun(KeelPipeline* pipeline);
/// Schedules enough batches to fill the queues, or none if an input has too few.
KEEL_API KeelStatus keelPipelinePrefetch(KeelPipeline* pipeline);
/// Waits for the oldest scheduled batch. With a stream, that waits for the GPU in place of the host, and what is
/// enqueued on it before the outputs are released may go on using them.
///
/// It gives KEEL_INVALID_STATE if nothing is scheduled, or if the caller still holds the buffers that the batch needs.
KEEL_API KeelStatus keelPipelineNext(KeelPipeline* pipeline, KeelStream stream, KeelOutputs** outputs);

/// The state after the last batch that keelPipelineNext() gave, with some data of the caller's.
KEEL_API KeelStatus keelPipelineCheckpoint(const KeelPipeline* pipeline, const void* userData, size_t userSize,
                                           void** bytes, size_t* size);
/// Before the first run, goes on from a checkpoint. `userData` and `userSize` may both be null.
KEEL_API KeelStatus keelPipelineRestore(KeelPipeline* pipeline, const void* bytes, size_t size, void** userData,
                                        size_t* userSize);

/// All that the batch points to lasts until the outputs are released.
KEEL_API KeelStatus keelOutputsGet(const KeelOutputs* outputs, size_t index, KeelBatch* batch);
/// The file that a sample was read from, or the label that it was fed with. It may be empty.
KEEL_API KeelStatus keelOutputsGetOrigin(const KeelOutputs* outputs, size_t index, size_t sample, char** text,
                                         size_t* size);
/// Writes the samples back to back, to `capacity` bytes in `place`. The outputs may be released while a copy is still
/// enqueued.
KEEL_API KeelStatus keelOutputsCopy(const KeelOutputs* outputs, size_t index, void* to, size_t capacity,
                                    KeelPlace place, KeelStream stream);
/// Writes each of the `count` samples to its own address, and skips those that are null.
KEEL_API KeelStatus keelOutputsCopySamples(const KeelOutputs* outputs, size_t index, void* const* to, size_t count,
                                           KeelPlace place, KeelStream stream);
/// Gives the buffers back to the pipeline, and destroys the handle.
KEEL_API void keelOutputsRelease(KeelOutputs* outputs);

#ifdef __cplusplus
}
#endif

#endif
