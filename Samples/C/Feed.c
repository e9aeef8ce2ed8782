// Feeds ragged batches to a pipeline that pads them.

#include <keel.h>
#include <stdio.h>
#include <stdlib.h>

#include "Check.h"

static KeelPipeline* createPipeline(void) {
    KeelGraph* graph;
    check(keelGraphCreate(&graph));
    check(keelGraphAddOperator(graph, "rows", "ExternalSource", NULL, NULL, 0, 1));
    check(keelGraphSetIntegers(graph, "rows", "dtype", (int64_t[]){KEEL_INT32}, 1));
    check(keelGraphSetIntegers(graph, "rows", "ndim", (int64_t[]){1}, 1));
    check(keelGraphAddOperator(graph, "padded", "Pad", NULL, (const char*[]){"rows"}, 1, 1));
    check(keelGraphAddOutput(graph, "padded", KEEL_HOST));

    KeelPipelineOptions options = KEEL_INIT(KeelPipelineOptions);
    options.batchSize = 4;
    KeelPipeline* pipeline;
    check(keelPipelineCreate(graph, &options, &pipeline));
    keelGraphDestroy(graph);
    return pipeline;
}

static void runAndPrint(KeelPipeline* pipeline) {
    KeelOutputs* outputs;
    KeelBatch padded = KEEL_INIT(KeelBatch);
    check(keelPipelineRun(pipeline));
    check(keelPipelineNext(pipeline, NULL, &outputs));
    check(keelOutputsGet(outputs, 0, &padded));
    for (size_t sample = 0; sample < padded.samples; ++sample) {
        const int32_t* const row = padded.sampleData[sample];
        for (int64_t i = 0; i < padded.shapes[sample]; ++i) printf("%d ", row[i]);
        printf("\n");
    }
    keelOutputsRelease(outputs);
}

int main(void) {
    KeelPipeline* const pipeline = createPipeline();

    // Two samples, back to back.
    KeelBatch batch = KEEL_INIT(KeelBatch);
    batch.type = KEEL_INT32;
    batch.rank = 1;
    batch.samples = 2;
    batch.shapes = (int64_t[]){3, 4};
    batch.data = (int32_t[]){1, 2, 3, 4, 5, 6, 7};
    check(keelPipelineFeed(pipeline, "rows", &batch, NULL));
    runAndPrint(pipeline);

    // A smaller batch, by the address of each sample, which the pipeline borrows.
    const int32_t row[] = {8, 9};
    batch.samples = 1;
    batch.shapes = (int64_t[]){2};
    batch.sampleData = (const void*[]){row};
    KeelFeedOptions options = KEEL_INIT(KeelFeedOptions);
    options.ownership = KEEL_BORROW;
    check(keelPipelineFeed(pipeline, "rows", &batch, &options));
    runAndPrint(pipeline);

    // A mistake is a status, and the pipeline is as it was.
    batch.rank = 0;
    if (keelPipelineFeed(pipeline, "rows", &batch, NULL) != KEEL_OK) printf("refused: %s\n", keelLastError());

    keelPipelineDestroy(pipeline);
    return EXIT_SUCCESS;
}
