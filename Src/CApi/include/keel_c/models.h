/// Part of keel.h: loading any model, and running a language model. A `folder` is as for a tokenizer.
#ifndef KEEL_C_MODELS_H
#define KEEL_C_MODELS_H

#include "common.h"
#include "tokenizers.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct KeelModel KeelModel;

typedef struct KeelModelOptions {
    size_t size;
    /// "fp32", "bf16", "fp16", "fp8", "int4", "int4-g64", "int4-g32", "fp8-block", "mxfp4" or "nvfp4". By default, the
    /// folder's type.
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
    /// With recurrent layers, the states that are kept for later prompts to start from. By default 8 more than
    /// `sequences`. For none, give -1.
    int64_t snapshots;
    const KeelGroupOptions* group;  ///< For a model that is split over several devices.
} KeelModelOptions;

/// The device memory of one rank, as it was once the model had loaded.
typedef struct KeelRankMemory {
    size_t size;
    size_t ranks;      ///< How many there are.
    size_t planned;    ///< The total of its footprint.
    size_t allocated;  ///< By Keel.
    size_t nccl;       ///< What NCCL took besides.
} KeelRankMemory;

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

/// The memory that a model would take on a `target` that need not be here: a card such as "h100" or "24GiB", or a
/// device. It needs only the folder's configuration.
KEEL_API KeelStatus keelModelFootprint(const char* folder, const char* target, const KeelModelOptions* options,
                                       KeelFootprint* footprint);
/// The same for one rank, when a language model is split over this many such targets. Their shares may differ.
KEEL_API KeelStatus keelModelRankFootprint(const char* folder, const char* target, const KeelModelOptions* options,
                                           int32_t rank, int32_t ranks, KeelFootprint* footprint);
/// The fewest such targets that a language model fits, or zero if 64 are too few.
KEEL_API KeelStatus keelModelFewestRanks(const char* folder, const char* target, const KeelModelOptions* options,
                                         int32_t* ranks);
/// Allocates all the model's memory. `device` is "cpu" or "cuda:N", or null for the first GPU if that can be used and
/// otherwise the CPU. A language model is split over a list, such as "cuda:0,cuda:1".
KEEL_API KeelStatus keelModelLoad(const char* folder, const char* device, const KeelModelOptions* options,
                                  KeelModel** model);
KEEL_API void keelModelDestroy(KeelModel* model);
/// For every process of a group but the first, which loads a model or a service. It runs this rank's share of that, and
/// returns once it is destroyed. Of the options it reads `adapter`, `threads` and `group`: the rest are the first's.
KEEL_API KeelStatus keelModelFollow(const char* folder, const char* device, const KeelModelOptions* options);
/// Of a language model. One that is not split has only rank 0.
KEEL_API KeelStatus keelModelRankMemory(KeelModel* model, int32_t rank, KeelRankMemory* memory);

/// Is told how many bytes are done, and returns 0 to stop.
typedef int32_t (*KeelProgressCallback)(void* user, size_t done, size_t total);

/// Writes a model in "fp8", "int4", "int4-g64" or "int4-g32" to the new folder `output`, which appears whole or not at
/// all. It needs no GPU. `onProgress` may be null. If it stops the work, the call ends with KEEL_FAILED.
KEEL_API KeelStatus keelModelQuantize(const char* folder, const char* weights, const char* output,
                                      KeelProgressCallback onProgress, void* user);

/// Gives up to `maxTokens` new tokens, with the stop token if there was one. `reason` may be null.
KEEL_API KeelStatus keelModelGenerate(KeelModel* model, const int32_t* prompt, size_t promptCount, size_t maxTokens,
                                      const KeelGenerateOptions* options, int32_t** ids, size_t* count,
                                      KeelStopReason* reason);
/// Gives the log-probability of each token after the first. More ids than the context holds are read in windows of
/// that length, half a context apart.
KEEL_API KeelStatus keelModelScore(KeelModel* model, const int32_t* ids, size_t idCount, float** logProbs,
                                   size_t* count);
/// The same with windows that start `stride` tokens apart, which must be less than the context. Zero is half of it.
KEEL_API KeelStatus keelModelScoreWithStride(KeelModel* model, const int32_t* ids, size_t idCount, int64_t stride,
                                             float** logProbs, size_t* count);

#ifdef __cplusplus
}
#endif

#endif
