// Fits a line to four points.

#include <keel.h>
#include <stdio.h>
#include <stdlib.h>

#include "Check.h"

static KeelStatus buildLoss(KeelNetworkGraph* graph, int32_t training, KeelValue* loss, void* user) {
    (void)training;
    (void)user;
    KeelValue both[2];
    check(keelNetworkGraphAddInput(graph, "x", KEEL_FP32, (int64_t[]){4, 1}, 2, &both[0]));
    check(keelNetworkGraphAddInput(graph, "y", KEEL_FP32, (int64_t[]){4, 1}, 2, &both[1]));
    check(keelNetworkGraphAddOperation(graph, "linear", "line", both, 1, "{\"features\": 1}", both, 1));
    check(keelNetworkGraphAddOutput(graph, "guess", both[0]));
    return keelNetworkGraphAddOperation(graph, "squared_error", NULL, both, 2, NULL, loss, 1);
}

int main(void) {
    const float x[4] = {-1, 0, 1, 2};
    const float y[4] = {1, 3, 5, 7};

    KeelTraining training = KEEL_INIT(KeelTraining);
    training.build = buildLoss;
    training.options = "{\"optimizer\": \"sgd\", \"learning_rate\": 0.1}";
    KeelTrainer* trainer;
    check(keelTrainerCreate(&training, &trainer));
    check(keelTrainerWrite(trainer, "x", x, sizeof x));
    check(keelTrainerWrite(trainer, "y", y, sizeof y));
    for (int step = 0; step < 100; ++step) check(keelTrainerStep(trainer, NULL));

    float guess[4];
    check(keelTrainerRead(trainer, "guess", guess, sizeof guess));
    printf("intercept %.2f, slope %.2f\n", guess[1], guess[2] - guess[1]);

    keelTrainerDestroy(trainer);
    return EXIT_SUCCESS;
}
