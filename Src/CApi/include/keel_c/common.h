/// Part of keel.h: statuses, and the types that several subjects share.
#ifndef KEEL_C_COMMON_H
#define KEEL_C_COMMON_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KEEL_API __attribute__((visibility("default")))

/// KeelPipelineOptions options = KEEL_INIT(KeelPipelineOptions);
#ifdef __cplusplus
#define KEEL_INIT(Struct)        \
    ([] {                        \
        Struct made{};           \
        made.size = sizeof made; \
        return made;             \
    }())
#else
#define KEEL_INIT(Struct) {.size = sizeof(Struct)}
#endif

typedef int32_t KeelStatus;
enum {
    KEEL_OK = 0,
    KEEL_INVALID_ARGUMENT = 1,
    KEEL_INVALID_STATE = 2,  ///< The call is out of turn, such as asking for a batch when none is scheduled.
    KEEL_OUT_OF_MEMORY = 3,  ///< The device or the host's heap is full, or a cap is too small.
    KEEL_BATCH_FAILED = 4,   ///< One batch is lost, and the pipeline goes on with the next.
    KEEL_FAILED = 5,         ///< Anything else, such as a file that cannot be read or a GPU that is absent.
    KEEL_DEVICE_LOST = 6,    ///< After a fatal CUDA error. The GPU cannot be used until the process restarts.
    KEEL_BUSY = 7,           ///< A service's queue is full. Try again later.
    KEEL_RANK_FAILED = 8,    ///< Another rank has failed, died or stalled. Destroy what was loaded on the group.
};

/// The library's release, such as "0.1.0".
KEEL_API const char* keelVersion(void);
/// The cause of this thread's latest failure, which lasts until its next. Empty if there has been none.
KEEL_API const char* keelLastError(void);
/// Null does nothing.
KEEL_API void keelFree(void* result);

/// These are also the values of an argument such as `dtype`.
typedef int32_t KeelType;
enum {
    KEEL_ANY_TYPE = -1,
    KEEL_UINT8 = 0,
    KEEL_UINT16 = 1,
    KEEL_UINT32 = 2,
    KEEL_UINT64 = 3,
    KEEL_INT8 = 4,
    KEEL_INT16 = 5,
    KEEL_INT32 = 6,
    KEEL_INT64 = 7,
    KEEL_FP16 = 8,
    KEEL_FP32 = 9,
    KEEL_FP64 = 10,
    KEEL_BOOL = 11,
    KEEL_BF16 = 1001,
};

typedef int32_t KeelPlace;
enum { KEEL_HOST = 0, KEEL_GPU = 1 };

/// A cudaStream_t. With one, a call enqueues its work on the GPU and returns, and the caller's memory must stay valid
/// until the stream has run it. With null the call waits. CUDA's stream 0 is cudaStreamLegacy.
typedef struct CUstream_st* KeelStream;

typedef uint32_t KeelFlags;
enum {
    KEEL_NO_SPECIAL_TOKENS = 1,  ///< Encoding adds nothing around the text, such as a beginning-of-text token.
    KEEL_PLAIN_TEXT = 2,         ///< Encoding reads "<|endoftext|>" and its like as ordinary text.
    KEEL_KEEP_SPECIAL = 4,       ///< Decoding spells special tokens out.
    KEEL_TRUNCATE = 8,    ///< An encoder cuts a text that is longer than its context, which is otherwise an error.
    KEEL_LOGITS = 16,     ///< A classifier gives logits in place of probabilities.
    KEEL_CONTINUES = 32,  ///< The ids to decode follow other text, so the first keeps its leading space.
};

/// The bytes that Keel will request, exactly. What the driver takes for itself comes on top.
typedef struct KeelFootprint {
    size_t size;
    size_t weights;
    size_t state;
    size_t activations;
    size_t scratch;
    size_t workspace;
    size_t total;       ///< Of those five.
    size_t peak;        ///< With `images`, and what is held only during the load.
    size_t pinned;      ///< Host memory, so no part of the totals.
    size_t images;      ///< An image model's bound for its images, of which it takes only what they need.
    size_t hostImages;  ///< The same for host memory beside a GPU, so no part of the totals.
    size_t driver;      ///< An estimate, on the safe side, of what the driver takes.
    size_t capacity;    ///< The target's memory.
    int64_t fits;       ///< Whether the peak and the driver's share are within that, with NCCL's.
    size_t nccl;        ///< For one GPU of several: an estimate, on the safe side, of what NCCL takes.
} KeelFootprint;

/// How several devices work together. Each is a rank. A list such as "cuda:0,cuda:1" makes ranks in this process, and
/// needs none of this. To join other processes, all set the same one of the last three fields.
typedef struct KeelGroupOptions {
    size_t size;
    int64_t timeout;  ///< The milliseconds that a rank may keep the others waiting. By default, two minutes.
    /// Set it to join the processes that mpirun or srun started, if it did. Those on a machine take the devices of the
    /// list in turn, and by default its GPUs.
    int64_t launched;
    void* ncclComm;       ///< The application's ncclComm_t.
    const void* mpiComm;  ///< The address of its MPI_Comm. MPI must have MPI_THREAD_MULTIPLE.
} KeelGroupOptions;

/// This process's place among those that mpirun or srun started, and otherwise rank 0 of 1.
KEEL_API KeelStatus keelLaunchedRank(int32_t* rank, int32_t* ranks);

#ifdef __cplusplus
}
#endif

#endif
