/// Part of keel.h: text and image encoders, which are loaded as models too.
///
/// Results have a row for each input, back to back, and `size` counts all their numbers. Texts have their sizes in
/// `sizes`, or end with a zero if that is null. A call that does not suit the model is KEEL_INVALID_ARGUMENT.
#ifndef KEEL_C_ENCODERS_H
#define KEEL_C_ENCODERS_H

#include "common.h"
#include "models.h"

#ifdef __cplusplus
extern "C" {
#endif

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

typedef struct KeelTextToken {
    KeelTextPlace place;  ///< From 0 to 0 for a token of the template or the prompt.
    int32_t id;
} KeelTextToken;

typedef struct KeelEntity {
    KeelTextPlace place;
    const char* label;  ///< Such as "PER". It lasts as long as the model.
    float score;
} KeelEntity;

/// keelModelEmbed(), with options.
KEEL_API KeelStatus keelModelEmbedTexts(KeelModel* model, const char* const* texts, const size_t* sizes, size_t count,
                                        const KeelTextOptions* options, float** vectors, size_t* size);
/// Gives a vector for each token of each text, and the tokens in the same order.
KEEL_API KeelStatus keelModelEmbedTokens(KeelModel* model, const char* const* texts, const size_t* sizes, size_t count,
                                         const KeelTextOptions* options, float** vectors, size_t* size,
                                         KeelTextToken** tokens, size_t* tokenCount);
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

#ifdef __cplusplus
}
#endif

#endif
