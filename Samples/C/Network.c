// A network of one's own: for each point, the nearest of three centres.

#include <keel.h>
#include <stdio.h>
#include <stdlib.h>

#include "Check.h"

int main(void) {
    const float centres[3][2] = {{0, 0}, {10, 0}, {0, 10}};
    const float points[2][2] = {{9, 2}, {1, 7}};

    KeelNetworkGraph* graph;
    KeelValue both[2];
    KeelValue x;
    check(keelNetworkGraphCreate(NULL, 0, &graph));
    check(keelNetworkGraphAddInput(graph, "points", KEEL_FP32, (int64_t[]){2, 1, 2}, 3, &both[0]));
    check(keelNetworkGraphAddConstant(graph, "c", KEEL_FP32, (int64_t[]){3, 2}, 2, centres, sizeof centres, &both[1]));
    check(keelNetworkGraphAddOperation(graph, "subtract", NULL, both, 2, NULL, &x, 1));
    check(keelNetworkGraphAddOperation(graph, "abs", NULL, &x, 1, NULL, &x, 1));
    check(keelNetworkGraphAddOperation(graph, "reduce_sum", NULL, &x, 1, "{\"axes\": -1}", &x, 1));
    check(keelNetworkGraphAddOperation(graph, "negate", NULL, &x, 1, NULL, &x, 1));
    check(keelNetworkGraphAddOperation(graph, "arg_max", NULL, &x, 1, NULL, &x, 1));
    check(keelNetworkGraphAddOutput(graph, "nearest", x));

    KeelNetwork* network;
    int32_t nearest[2];
    check(keelNetworkLoad(graph, NULL, &network));  // Or the path of a safetensors file.
    check(keelNetworkWrite(network, "points", points, sizeof points));
    check(keelNetworkRun(network));
    check(keelNetworkRead(network, "nearest", nearest, sizeof nearest));
    printf("nearest centres: %d and %d\n", nearest[0], nearest[1]);

    keelNetworkDestroy(network);
    keelNetworkGraphDestroy(graph);
    return EXIT_SUCCESS;
}
