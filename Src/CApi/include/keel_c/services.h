/// Part of keel.h: a service, which is a language model with its tokenizer and chat template, and batches the queries
/// of all its callers.
#ifndef KEEL_C_SERVICES_H
#define KEEL_C_SERVICES_H

#include "common.h"
#include "models.h"

#ifdef __cplusplus
extern "C" {
#endif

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
/// As keelModelRankMemory().
KEEL_API KeelStatus keelServiceRankMemory(KeelService* service, int32_t rank, KeelRankMemory* memory);
/// Queues the JSON body of one of OpenAI's requests: a chat's, with `messages`, or a completion's, with `prompt`.
KEEL_API KeelStatus keelServiceSubmit(KeelService* service, const char* request, const KeelQueryOptions* options,
                                      KeelReply** reply);
/// As keelModelScoreWithStride(). It waits, and its windows take turns with the queries.
KEEL_API KeelStatus keelServiceScore(KeelService* service, const int32_t* ids, size_t idCount, int64_t stride,
                                     float** logProbs, size_t* count);

/// Gives all that is new since the last call. It waits for some, or for the end, up to this many milliseconds unless
/// that is negative.
KEEL_API KeelStatus keelReplyNext(KeelReply* reply, int64_t milliseconds, KeelReplyPart* part);
/// Waits for the end, and gives the whole reply.
KEEL_API KeelStatus keelReplyWait(KeelReply* reply, KeelReplyPart* whole);
/// The reply soon ends, with what it has so far. Null does nothing.
KEEL_API void keelReplyCancel(KeelReply* reply);
/// Cancels it too. Once this returns, its mask is not called again.
KEEL_API void keelReplyDestroy(KeelReply* reply);

#ifdef __cplusplus
}
#endif

#endif
