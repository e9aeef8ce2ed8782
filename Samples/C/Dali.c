// A program for DALI's C API, which runs a pipeline that DALI serialized. It builds against either library.

#include <dali/c_api.h>
#include <dali/operators.h>
#include <stdio.h>
#include <stdlib.h>

static const char path[] = "Tests/Data/Dali/source_cast/pipeline.pb";
enum { batchSize = 2, noGpu = -1, bytesOutput = 2 };

static void feed(daliPipelineHandle* pipeline) {
    const uint8_t pixels[] = {255, 0, 0, 0, 0, 255};
    const int64_t imageShapes[] = {1, 1, 3, 1, 1, 3};
    daliSetExternalInput(pipeline, "images", CPU, pixels, DALI_UINT8, imageShapes, 3, "HWC", DALI_ext_default);

    const float values[] = {0.5F, -4, 300, 2.5F, 128};
    const int64_t lengths[] = {3, 2};
    daliSetExternalInput(pipeline, "values", CPU, values, DALI_FLOAT, lengths, 1, NULL, DALI_ext_default);
}

int main(void) {
    static char bytes[1 << 16];
    FILE* const file = fopen(path, "rb");
    if (file == NULL) {
        perror(path);
        return EXIT_FAILURE;
    }
    const int length = (int)fread(bytes, 1, sizeof bytes, file);
    fclose(file);

    daliInitialize();
    daliInitOperators();
    daliPipelineHandle pipeline;
    daliCreatePipeline3(&pipeline, bytes, length, batchSize, 2, noGpu, DALI_EXEC_ASYNC_PIPELINED, 2, 2, 2, 0);
    for (int i = daliInputFeedCount(&pipeline, "values"); i > 0; --i) feed(&pipeline);
    daliPrefetch(&pipeline);

    // This output is the values, rounded and saturated to bytes.
    daliShareOutput(&pipeline);
    uint8_t* const cast = daliAlloc(daliTensorSize(&pipeline, bytesOutput));
    daliOutputCopy(&pipeline, cast, bytesOutput, CPU, 0, DALI_ext_force_sync);
    const uint8_t* next = cast;
    for (int sample = 0; sample < batchSize; ++sample) {
        int64_t* const shape = daliShapeAtSample(&pipeline, bytesOutput, sample);
        printf("sample %d:", sample);
        for (int64_t i = 0; i < shape[0]; ++i) printf(" %d", *next++);
        printf("\n");
        daliFree(shape);
    }
    daliFree(cast);
    daliOutputRelease(&pipeline);
    daliDeletePipeline(&pipeline);
    return EXIT_SUCCESS;
}
