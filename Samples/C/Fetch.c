// Creates a pipeline, prefetches, fetches and copies. Usage: sample-c-fetch [FOLDER OF CLASS FOLDERS]

#include <inttypes.h>
#include <keel.h>
#include <stdio.h>
#include <stdlib.h>

#include "Check.h"

enum { batchSize = 2 };

static KeelPipeline* createPipeline(const char* folder) {
    KeelGraph* graph;
    check(keelGraphCreate(&graph));
    check(keelGraphAddOperator(graph, "files", "readers__File", NULL, NULL, 0, 2));
    check(keelGraphSetTexts(graph, "files", "file_root", &folder, 1));
    check(keelGraphAddOperator(graph, "images", "decoders__Image", NULL, (const char*[]){"files[0]"}, 1, 1));
    check(keelGraphAddOperator(graph, "small", "Resize", NULL, (const char*[]){"images"}, 1, 1));
    check(keelGraphSetReals(graph, "small", "size", (float[]){16, 24}, 2));
    check(keelGraphAddOutput(graph, "small", KEEL_HOST));
    check(keelGraphAddOutput(graph, "files[1]", KEEL_HOST));

    KeelPipelineOptions options = KEEL_INIT(KeelPipelineOptions);
    options.batchSize = batchSize;
    options.hostBytesCap = 256 << 20;
    KeelPipeline* pipeline;
    check(keelPipelineCreate(graph, &options, &pipeline));
    keelGraphDestroy(graph);
    return pipeline;
}

int main(int argc, char** argv) {
    KeelPipeline* const pipeline = createPipeline(argc > 1 ? argv[1] : "Tests/Data/Dali/file_reader/data");
    check(keelPipelinePrefetch(pipeline));

    for (int step = 0; step < 3; ++step) {
        KeelOutputs* outputs;
        check(keelPipelineNext(pipeline, NULL, &outputs));

        // The images are read where they lie, and the labels are copied.
        KeelBatch images = KEEL_INIT(KeelBatch);
        int32_t labels[batchSize];
        check(keelOutputsGet(outputs, 0, &images));
        check(keelOutputsCopy(outputs, 1, labels, sizeof labels, KEEL_HOST, NULL));
        printf("batch %d: %zu images of %" PRId64 " x %" PRId64 " x %" PRId64 ", labels %d %d, first byte %d\n", step,
               images.samples, images.shapes[0], images.shapes[1], images.shapes[2], labels[0], labels[1],
               *(const uint8_t*)images.sampleData[0]);

        keelOutputsRelease(outputs);
        check(keelPipelineRun(pipeline));
    }
    keelPipelineDestroy(pipeline);
    return EXIT_SUCCESS;
}
