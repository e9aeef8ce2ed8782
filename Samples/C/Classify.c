// From an image file to its label. Usage: sample-c-classify [MODEL IMAGE], such as google/vit-base-patch16-224 cat.jpg

#include <keel.h>
#include <stdio.h>
#include <stdlib.h>

#include "Check.h"

int main(int argc, char** argv) {
    const char* const path = argc > 2 ? argv[2] : "Tests/Data/Vision/wide.jpg";
    KeelModel* model;
    check(keelModelLoad(argc > 2 ? argv[1] : "Tests/Data/Models/vit", NULL, NULL, &model));

    float* probabilities;
    size_t labels;
    check(keelModelClassifyFiles(model, &path, 1, 0, &probabilities, &labels));
    size_t best = 0;
    for (size_t label = 1; label < labels; ++label) {
        if (probabilities[label] > probabilities[best]) best = label;
    }
    const char* name;
    check(keelModelGetLabel(model, best, &name));
    printf("%s: %s, with probability %.3f\n", path, name, probabilities[best]);

    keelFree(probabilities);
    keelModelDestroy(model);
    return EXIT_SUCCESS;
}
