// Text generation. Usage: sample-c-generate [MODEL]

#include <keel.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "Check.h"

static int32_t print(void* file, int32_t id, const char* text, size_t size) {
    (void)id;
    return fwrite(text, 1, size, file) == size && fflush(file) == 0;
}

int main(int argc, char** argv) {
    const char* const folder = argc > 1 ? argv[1] : "Models/keel-tiny";
    const char* const text = "It was a fine morning";

    KeelTokenizer* tokenizer;
    KeelModel* model;
    check(keelTokenizerLoad(folder, &tokenizer));
    check(keelModelLoad(folder, NULL, NULL, &model));

    int32_t* prompt;
    size_t promptCount;
    check(keelTokenizerEncode(tokenizer, text, strlen(text), 0, &prompt, &promptCount));

    KeelGenerateOptions options = KEEL_INIT(KeelGenerateOptions);
    options.onToken = print;
    options.user = stdout;
    options.tokenizer = tokenizer;
    int32_t* ids;
    size_t count;
    printf("%s", text);
    check(keelModelGenerate(model, prompt, promptCount, 24, &options, &ids, &count, NULL));

    KeelFootprint footprint = KEEL_INIT(KeelFootprint);
    check(keelModelFootprint(folder, "h100", NULL, &footprint));
    printf("\n%zu tokens. On an H100 the model takes %zu bytes.\n", count, footprint.total);

    keelFree(ids);
    keelFree(prompt);
    keelModelDestroy(model);
    keelTokenizerDestroy(tokenizer);
    return EXIT_SUCCESS;
}
