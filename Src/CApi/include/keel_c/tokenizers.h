/// Part of keel.h: tokenizers. A `folder` is a Hugging Face folder, or a name in the Hugging Face cache.
#ifndef KEEL_C_TOKENIZERS_H
#define KEEL_C_TOKENIZERS_H

#include "common.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Any number of threads may use one at once.
typedef struct KeelTokenizer KeelTokenizer;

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

#ifdef __cplusplus
}
#endif

#endif
