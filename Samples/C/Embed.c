// Sentence embeddings. Usage: sample-c-embed [MODEL], such as sentence-transformers/all-MiniLM-L6-v2

#include <keel.h>
#include <stdio.h>
#include <stdlib.h>

#include "Check.h"

int main(int argc, char** argv) {
    enum { COUNT = 3 };
    const char* const texts[COUNT] = {"How do boats stay upright?", "A heavy keel stops a yacht from capsizing.",
                                      "The bakery opens at six."};
    KeelModel* model;
    check(keelModelLoad(argc > 1 ? argv[1] : "Tests/Data/Models/bert", NULL, NULL, &model));

    float* vectors;
    size_t size;
    check(keelModelEmbed(model, texts, NULL, COUNT, 0, &vectors, &size));
    const size_t width = size / COUNT;
    for (size_t text = 0; text < COUNT; ++text) {
        double similarity = 0;
        for (size_t i = 0; i < width; ++i) similarity += vectors[i] * vectors[text * width + i];
        printf("%.3f  %s\n", similarity, texts[text]);
    }

    keelFree(vectors);
    keelModelDestroy(model);
    return EXIT_SUCCESS;
}
