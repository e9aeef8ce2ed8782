// A program for DALI's newer C API, which decodes files and survives one that is no image. It builds against either
// library, and prints the same.

#include <dali/dali.h>
#include <stdio.h>
#include <stdlib.h>

#define FOLDER "Tests/Data/Dali/"

static const daliBufferPlacement_t host = {.device_type = DALI_STORAGE_CPU};

static void check(daliResult_t result) {
    if (result == DALI_SUCCESS) return;
    fprintf(stderr, "%s: %s\n", daliGetErrorName(result), daliGetLastErrorMessage());
    exit(EXIT_FAILURE);
}

// The bytes last until the next call.
static char* readFile(const char* path, int64_t* size) {
    static char bytes[1 << 16];
    FILE* const file = fopen(path, "rb");
    if (file == NULL) {
        perror(path);
        exit(EXIT_FAILURE);
    }
    *size = (int64_t)fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    return bytes;
}

static daliPipeline_h makeDecoder(void) {
    int64_t size = 0;
    const char* const bytes = readFile(FOLDER "decode_rgb/pipeline.pb", &size);
    daliPipelineParams_t params = {0};
    DALI_SET_PARAM(params, max_batch_size, 1);
    daliPipeline_h pipeline = NULL;
    check(daliPipelineDeserialize(&pipeline, bytes, (size_t)size, &params));
    check(daliPipelineBuild(pipeline));
    return pipeline;
}

static daliResult_t decode(daliPipeline_h pipeline, const char* path, daliTensorList_h* image) {
    int64_t size = 0;
    char* const bytes = readFile(path, &size);
    daliTensorList_h file = NULL;
    check(daliTensorListCreate(&file, host));
    check(daliTensorListAttachBuffer(file, 1, 1, &size, DALI_UINT8, NULL, bytes, NULL, (daliDeleter_t){0}));
    check(daliPipelineFeedInput(pipeline, "encoded", file, NULL, DALI_FEED_INPUT_FORCE_COPY, NULL));
    check(daliTensorListDecRef(file, NULL));
    check(daliPipelineRun(pipeline));

    daliPipelineOutputs_h outputs = NULL;
    const daliResult_t result = daliPipelinePopOutputs(pipeline, &outputs);
    if (result != DALI_SUCCESS) return result;
    check(daliPipelineOutputsGet(outputs, image, 0));
    return daliPipelineOutputsDestroy(outputs);
}

static void printImage(daliTensorList_h image) {
    daliTensorDesc_t pixels;
    size_t size = 0;
    check(daliTensorListGetTensorDesc(image, &pixels, 0));
    check(daliTensorListGetByteSize(image, &size));
    long sum = 0;
    for (size_t i = 0; i < size; ++i) sum += ((const uint8_t*)pixels.data)[i];
    printf("%d x %d, %s, sum %ld\n", (int)pixels.shape[0], (int)pixels.shape[1], pixels.layout, sum);
}

int main(void) {
    const char* const paths[] = {FOLDER "file_reader/data/ant/a.jpg", FOLDER "decode_rgb/case.json",
                                 FOLDER "file_reader/data/ant/b.png"};
    daliPipeline_h pipeline = makeDecoder();
    for (size_t i = 0; i < sizeof paths / sizeof *paths; ++i) {
        daliTensorList_h image = NULL;
        const daliResult_t result = decode(pipeline, paths[i], &image);
        if (result == DALI_SUCCESS) {
            printImage(image);
            check(daliTensorListDecRef(image, NULL));
        } else {
            printf("%s\n", daliGetErrorName(result));
            // Keel's pipeline could go on, but DALI's cannot.
            check(daliPipelineDestroy(pipeline));
            pipeline = makeDecoder();
        }
    }
    check(daliPipelineDestroy(pipeline));
    return EXIT_SUCCESS;
}
