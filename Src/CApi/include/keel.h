/// Keel's C API: data pipelines, language models, chat and encoders. It is C11, and valid C++. Link with -lkeel_c.
///
/// These rules hold throughout:
/// - A function that can fail returns a status, and keelLastError() gives the cause. None throws, prints or exits.
/// - A pointer may be null only where a comment says so, or if it is an array whose count is zero.
/// - A struct starts with its size, so that later releases can add to it: declare it with KEEL_INIT. Zero is the
///   default of every other field, and null options are all defaults.
/// - Arguments are copied, unless a comment says otherwise. Text is UTF-8, and ends with a zero if it has no size.
/// - An array or a text that comes back through a pointer to a pointer is the caller's, to pass to keelFree(). A text
///   ends with a zero that its size leaves out. After a failure such a result is null, as is a new handle.
/// - One thread at a time may use a handle, unless a comment says otherwise. A call that overlaps another on a model
///   or a pipeline is KEEL_INVALID_STATE. Destroying a null handle does nothing.
#ifndef KEEL_H
#define KEEL_H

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
};

/// The library's release, such as "0.1.0".
KEEL_API const char* keelVersion(void);
/// The cause of this thread's latest failure, which lasts until its next. Empty if there has been none.
KEEL_API const char* keelLastError(void);
/// Null does nothing.
KEEL_API void keelFree(void* result);

// Batches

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

// Tokenizers. A `folder`, here and for models, is a Hugging Face folder or a name in the Hugging Face cache.

/// Any number of threads may use one at once.
typedef struct KeelTokenizer KeelTokenizer;

typedef uint32_t KeelFlags;
enum {
    KEEL_NO_SPECIAL_TOKENS = 1,  ///< Encoding adds nothing around the text, such as a beginning-of-text token.
    KEEL_PLAIN_TEXT = 2,         ///< Encoding reads "<|endoftext|>" and its like as ordinary text.
    KEEL_KEEP_SPECIAL = 4,       ///< Decoding spells special tokens out.
    KEEL_TRUNCATE = 8,    ///< An encoder cuts a text that is longer than its context, which is otherwise an error.
    KEEL_LOGITS = 16,     ///< A classifier gives logits in place of probabilities.
    KEEL_CONTINUES = 32,  ///< The ids to decode follow other text, so the first keeps its leading space.
};

/// A token, and the bytes of the text that it came from. One that was added around the text has 0, 0 and -1.
typedef struct KeelPlacedToken {
    int32_t id;
    size_t begin;
    size_t end;
    int64_t word;  ///< Counts the text's words, as the tokenizer cuts them.
} KeelPlacedToken;

KEEL_API KeelStatus keelTokenizerLoad(const char* folder, KeelTokenizer** tokenizer);
KEEL_API void keelTokenizerDestroy(KeelTokenizer* tokenizer);
KEEL_API KeelStatus keelTokenizerEncode(const KeelTokenizer* tokenizer, const char* text, size_t size, KeelFlags flags,
                                        int32_t** ids, size_t* count);
/// The same tokens, each with its place in the text.
KEEL_API KeelStatus keelTokenizerEncodeWithOffsets(const KeelTokenizer* tokenizer, const char* text, size_t size,
                                                   KeelFlags flags, KeelPlacedToken** tokens, size_t* count);
KEEL_API KeelStatus keelTokenizerDecode(const KeelTokenizer* tokenizer, const int32_t* ids, size_t count,
                                        KeelFlags flags, char** text, size_t* size);

// Models

typedef struct KeelModel KeelModel;

typedef struct KeelModelOptions {
    size_t size;
    /// "fp32", "bf16", "fp16", "fp8", "int4", "int4-g64" or "int4-g32". By default, the folder's type.
    const char* weights;
    int64_t context;  ///< The most tokens in a sequence. By default the folder's, up to 4,096 for a language model.
    /// How many sequences a language model's cache holds, or how many images or full-length texts an encoder's pass
    /// does.
    int32_t sequences;
    int32_t chunk;  ///< The most tokens in one pass. It overrides `sequences` for a text encoder.
    /// The most bytes that an image model takes to read, decode and prepare images: on the host, and as many again on a
    /// GPU. Large pictures go fewer at a time. By default 1 GiB, which holds a photograph of 100 megapixels.
    size_t imageMemory;
    const char* adapter;  ///< The folder of a LoRA adapter to merge in. By default, any that is in the model's folder.
    int32_t threads;      ///< How many compute, if the device is the CPU. By default one for each core.

    // The rest is for language models.

    const char* cache;  ///< "fp8" about halves the KV cache. By default it has the type that the model computes in.
    /// The folder of a small model with the same tokenizer, to guess tokens. By default guesses repeat the text.
    const char* draft;
    int32_t speculativeTokens;  ///< The most to guess in a pass, up to 15. By default none, or 7 with a draft model.
    int32_t noPrefixSharing;    ///< Unless this is set, a prompt reuses the cache of any earlier one that starts alike.
} KeelModelOptions;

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
    int64_t fits;       ///< Whether the peak and the driver's share are within that.
} KeelFootprint;

/// Receives each new token, and returns 0 to end the sequence. The text lasts until it returns: it is the whole
/// characters that the token completes, with any that were held back if it is the last, or empty with no tokenizer. It
/// may not use the model. If it destroys the model, the call ends with KEEL_INVALID_STATE.
typedef int32_t (*KeelTokenCallback)(void* user, int32_t id, const char* text, size_t size);

typedef struct KeelGenerateOptions {
    size_t size;
    float temperature;  ///< Zero is greedy.
    int32_t topK;       ///< Draws among this many of the likeliest tokens. By default, all.
    float topP;         ///< Of those, among the fewest whose probability reaches this. By default, all.
    uint64_t seed;
    const int32_t* stopIds;  ///< Null is the model's own.
    size_t stopIdCount;
    KeelTokenCallback onToken;
    void* user;
    const KeelTokenizer* tokenizer;  ///< Gives `onToken` its text.
    double repetitionPenalty;        ///< Above one, discourages tokens that the text already has. By default, none.
    const char* scope;  ///< Prefixes are shared only between calls with the same scope. By default it is empty.
} KeelGenerateOptions;

typedef int32_t KeelStopReason;
enum {
    KEEL_STOP_TOKEN = 0,
    KEEL_STOP_MAX_TOKENS = 1,
    KEEL_STOP_CONTEXT_FULL = 2,
    KEEL_STOP_CALLBACK = 3,
    KEEL_STOP_CANCELLED = 4,  ///< This and the rest come only from a service.
    KEEL_STOP_STRING = 5,
    KEEL_STOP_NOTHING_ALLOWED = 6,  ///< The format, the mask and the bans left no token.
};

/// The memory that a model would take on a `target` that need not be here: a card such as "h100" or "24GiB", or
/// "cpu". It needs only the folder's configuration.
KEEL_API KeelStatus keelModelFootprint(const char* folder, const char* target, const KeelModelOptions* options,
                                       KeelFootprint* footprint);
/// Allocates all the model's memory. `device` is "cpu" or "cuda:N", or null for the first GPU if that can be used and
/// otherwise the CPU.
KEEL_API KeelStatus keelModelLoad(const char* folder, const char* device, const KeelModelOptions* options,
                                  KeelModel** model);
KEEL_API void keelModelDestroy(KeelModel* model);

/// Gives up to `maxTokens` new tokens, with the stop token if there was one. `reason` may be null.
KEEL_API KeelStatus keelModelGenerate(KeelModel* model, const int32_t* prompt, size_t promptCount, size_t maxTokens,
                                      const KeelGenerateOptions* options, int32_t** ids, size_t* count,
                                      KeelStopReason* reason);
/// Gives the log-probability of each token after the first. More ids than the context holds are read in windows of
/// that length, half a context apart.
KEEL_API KeelStatus keelModelScore(KeelModel* model, const int32_t* ids, size_t idCount, float** logProbs,
                                   size_t* count);

// A service: a language model with its tokenizer and chat template, which batches the queries of all its callers.

/// Any number of threads may use one at once.
typedef struct KeelService KeelService;
/// A reply on its way. It may outlive its service. One thread may cancel it while another waits for it.
typedef struct KeelReply KeelReply;

/// Clears the bit of each token that may not come after those generated: token t is bit t % 32 of word t / 32. It runs
/// on the service's thread, and must not wait for the service. It returns 0 to fail the query.
typedef int32_t (*KeelMaskCallback)(void* user, const int32_t* generated, size_t count, uint32_t* allowed,
                                    size_t words);

typedef struct KeelServiceOptions {
    size_t size;
    size_t queue;                ///< How many queries may wait, beyond the model's `sequences`. By default 1,024.
    const char* chatTemplate;    ///< Jinja, in place of the folder's.
    int64_t noGenerationConfig;  ///< Set it to ignore the folder's decoding settings.
} KeelServiceOptions;

typedef struct KeelQueryOptions {
    size_t size;
    KeelMaskCallback mask;
    void* user;  ///< It must last until the reply is complete or destroyed.
} KeelQueryOptions;

typedef struct KeelToolCall {
    const char* id;
    const char* name;
    const char* arguments;  ///< A JSON object.
} KeelToolCall;

typedef struct KeelLogProb {
    int32_t id;
    float logProb;
} KeelLogProb;

/// Some or all of a reply. What it points to lasts until the next part is taken, or the reply is destroyed.
typedef struct KeelReplyPart {
    size_t size;
    const char* text;
    size_t textSize;
    const char* reasoning;
    size_t reasoningSize;
    const KeelToolCall* toolCalls;
    size_t toolCallCount;
    const int32_t* ids;
    size_t idCount;
    /// If the query asked for them, a row for each id: its own, and then the likeliest tokens'. Those that are lacking
    /// have the id -1.
    const KeelLogProb* logProbs;
    size_t logProbsPerId;
    int32_t isComplete;  ///< Whether no more will come. Only then are the rest set.
    KeelStopReason stopReason;
    size_t promptTokens;
    size_t cachedTokens;  ///< Of the prompt's: those that were in the cache already.
    uint64_t seed;
} KeelReplyPart;

/// Allocates what keelModelFootprint() states. `device` is as for a model, and either options may be null.
KEEL_API KeelStatus keelServiceLoad(const char* folder, const char* device, const KeelModelOptions* modelOptions,
                                    const KeelServiceOptions* options, KeelService** service);
/// Cancels the replies that are not complete. No other call on the service may be under way.
KEEL_API void keelServiceDestroy(KeelService* service);
/// Queues the JSON body of one of OpenAI's requests: a chat's, with `messages`, or a completion's, with `prompt`.
KEEL_API KeelStatus keelServiceSubmit(KeelService* service, const char* request, const KeelQueryOptions* options,
                                      KeelReply** reply);

/// Gives all that is new since the last call. It waits for some, or for the end, up to this many milliseconds unless
/// that is negative.
KEEL_API KeelStatus keelReplyNext(KeelReply* reply, int64_t milliseconds, KeelReplyPart* part);
/// Waits for the end, and gives the whole reply.
KEEL_API KeelStatus keelReplyWait(KeelReply* reply, KeelReplyPart* whole);
/// The reply soon ends, with what it has so far. Null does nothing.
KEEL_API void keelReplyCancel(KeelReply* reply);
/// Cancels it too. Once this returns, its mask is not called again.
KEEL_API void keelReplyDestroy(KeelReply* reply);

// Encoders, which are loaded as models too. Results have a row for each input, back to back, and `size` counts all
// their numbers. Texts have their sizes in `sizes`, or end with a zero if that is null. A call that does not suit the
// model is KEEL_INVALID_ARGUMENT.

/// Gives a vector for each text, pooled as the folder says.
KEEL_API KeelStatus keelModelEmbed(KeelModel* model, const char* const* texts, const size_t* sizes, size_t count,
                                   KeelFlags flags, float** vectors, size_t* size);

typedef struct KeelTextOptions {
    size_t size;
    int64_t truncate;        ///< Set it to cut a text that is longer than the context, which is otherwise an error.
    const char* prompt;      ///< Put ahead of each text. By default, the folder's default.
    const char* promptName;  ///< Or else one of the folder's own, such as "query".
    int64_t dimensions;  ///< Keeps only this many of a text's vector's first numbers. By default, as the folder says.
    int64_t unitLength;  ///< Set it to scale that vector to a length of one.
} KeelTextOptions;

/// A part of one of a call's texts, in bytes.
typedef struct KeelTextPlace {
    size_t text;  ///< Its index.
    size_t begin;
    size_t end;
} KeelTextPlace;

typedef struct KeelEntity {
    KeelTextPlace place;
    const char* label;  ///< Such as "PER". It lasts as long as the model.
    float score;
} KeelEntity;

/// keelModelEmbed(), with options.
KEEL_API KeelStatus keelModelEmbedTexts(KeelModel* model, const char* const* texts, const size_t* sizes, size_t count,
                                        const KeelTextOptions* options, float** vectors, size_t* size);
/// Gives a vector and a place for each token of each text. A token of the template or the prompt is from 0 to 0.
KEEL_API KeelStatus keelModelEmbedTokens(KeelModel* model, const char* const* texts, const size_t* sizes, size_t count,
                                         const KeelTextOptions* options, float** vectors, size_t* size,
                                         KeelTextPlace** places, size_t* tokenCount);
/// Gives all that a token classifier finds, in order. `aggregation` is "first", "average", "max" or "none", or "simple"
/// if it is null, as in transformers.
KEEL_API KeelStatus keelModelFindEntities(KeelModel* model, const char* const* texts, const size_t* sizes, size_t count,
                                          const KeelTextOptions* options, const char* aggregation,
                                          KeelEntity** entities, size_t* entityCount);

/// How many labels the model tells apart. Zero if it is no classifier, or null.
KEEL_API size_t keelModelGetLabelCount(const KeelModel* model);
/// The name lasts as long as the model, and is not the caller's to free.
KEEL_API KeelStatus keelModelGetLabel(const KeelModel* model, size_t index, const char** name);

/// These give the probability of each label, or the values of a regression. With `seconds` each input is a pair of
/// texts; otherwise it is null. A reranker takes pairs of a query and a passage, and its one logit is the score.
KEEL_API KeelStatus keelModelClassifyTexts(KeelModel* model, const char* const* texts, const size_t* sizes,
                                           const char* const* seconds, const size_t* secondSizes, size_t count,
                                           KeelFlags flags, float** results, size_t* size);
/// From the paths of JPEG, PNG, WebP, BMP, GIF or TIFF files. One that cannot be read is KEEL_BATCH_FAILED, and one
/// that is too large for `imageMemory` is KEEL_OUT_OF_MEMORY.
KEEL_API KeelStatus keelModelClassifyFiles(KeelModel* model, const char* const* paths, size_t count, KeelFlags flags,
                                           float** results, size_t* size);
/// From the bytes of such files.
KEEL_API KeelStatus keelModelClassifyImages(KeelModel* model, const void* const* images, const size_t* sizes,
                                            size_t count, KeelFlags flags, float** results, size_t* size);

/// Receives one image's row of results, or else null and an error that names the file. Both last until it returns. It
/// returns 0 to end the call, and may not use the model.
typedef int32_t (*KeelImageCallback)(void* user, size_t index, const float* results, size_t size, const char* error);
/// Gives every file's results or error in order, as they come. A file that cannot be read does not fail the call.
/// `user` may be null.
KEEL_API KeelStatus keelModelClassifyEachFile(KeelModel* model, const char* const* paths, size_t count, KeelFlags flags,
                                              KeelImageCallback onResult, void* user);

/// The same three for a vector of each image, from any image model. They take no flags yet.
KEEL_API KeelStatus keelModelEmbedFiles(KeelModel* model, const char* const* paths, size_t count, KeelFlags flags,
                                        float** vectors, size_t* size);
KEEL_API KeelStatus keelModelEmbedImages(KeelModel* model, const void* const* images, const size_t* sizes, size_t count,
                                         KeelFlags flags, float** vectors, size_t* size);
KEEL_API KeelStatus keelModelEmbedEachFile(KeelModel* model, const char* const* paths, size_t count, KeelFlags flags,
                                           KeelImageCallback onResult, void* user);

// Networks of your own

/// Operations in order, at fixed shapes. A call that fails leaves it as it was.
typedef struct KeelNetworkGraph KeelNetworkGraph;
/// A graph on its device, with all its memory allocated.
typedef struct KeelNetwork KeelNetwork;
/// Stands for a tensor or a number in one graph. It is never zero.
typedef int32_t KeelValue;

typedef struct KeelValueInfo {
    size_t size;
    KeelType type;
    size_t rank;
    int64_t shape[8];
    size_t bytes;
} KeelValueInfo;

/// `target` is "cpu" or "cuda:N", or null for the first GPU if there is one. For a footprint alone it may be a card
/// that is not here, such as "h100". On the CPU, zero `threads` means one for each core.
KEEL_API KeelStatus keelNetworkGraphCreate(const char* target, int32_t threads, KeelNetworkGraph** graph);
KEEL_API void keelNetworkGraphDestroy(KeelNetworkGraph* graph);

/// Zeros until keelNetworkWrite() fills it, and kept between runs.
KEEL_API KeelStatus keelNetworkGraphAddInput(KeelNetworkGraph* graph, const char* name, KeelType type,
                                             const int64_t* shape, size_t rank, KeelValue* value);
/// The stored tensor of this name, converted as it loads. Layers declare their own.
KEEL_API KeelStatus keelNetworkGraphAddWeight(KeelNetworkGraph* graph, const char* name, KeelType type,
                                              const int64_t* shape, size_t rank, KeelValue* value);
KEEL_API KeelStatus keelNetworkGraphAddConstant(KeelNetworkGraph* graph, const char* name, KeelType type,
                                                const int64_t* shape, size_t rank, const void* data, size_t size,
                                                KeelValue* value);
/// An input for arithmetic, comparisons and "where".
KEEL_API KeelStatus keelNetworkGraphAddNumber(KeelNetworkGraph* graph, double number, KeelValue* value);
/// Adds one of the operations that the manual lists, such as "exp" or "convolution". A layer loads NAME.weight and
/// NAME.bias, and for the rest `name` may be null. `options` is a JSON object, or null. `outputs` may overlap `inputs`.
KEEL_API KeelStatus keelNetworkGraphAddOperation(KeelNetworkGraph* graph, const char* operation, const char* name,
                                                 const KeelValue* inputs, size_t inputCount, const char* options,
                                                 KeelValue* outputs, size_t outputCount);
/// Keeps an operation's result for keelNetworkRead().
KEEL_API KeelStatus keelNetworkGraphAddOutput(KeelNetworkGraph* graph, const char* name, KeelValue value);
KEEL_API KeelStatus keelNetworkGraphGetValue(const KeelNetworkGraph* graph, KeelValue value, KeelValueInfo* info);
/// It needs no GPU and no weights.
KEEL_API KeelStatus keelNetworkGraphFootprint(const KeelNetworkGraph* graph, KeelFootprint* footprint);

/// `weights` is a safetensors file or a folder that has one, or null if the graph has no weights. The network does not
/// need the graph afterwards.
KEEL_API KeelStatus keelNetworkLoad(const KeelNetworkGraph* graph, const char* weights, KeelNetwork** network);
KEEL_API void keelNetworkDestroy(KeelNetwork* network);
/// Copies all of an input's bytes from the host.
KEEL_API KeelStatus keelNetworkWrite(KeelNetwork* network, const char* name, const void* data, size_t size);
/// On a GPU it does not wait.
KEEL_API KeelStatus keelNetworkRun(KeelNetwork* network);
/// Waits for the runs so far, and copies all of a tensor's bytes to the host.
KEEL_API KeelStatus keelNetworkRead(KeelNetwork* network, const char* name, void* data, size_t size);

#ifdef __cplusplus
}
#endif

#endif
