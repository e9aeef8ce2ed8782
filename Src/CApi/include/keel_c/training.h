/// Part of keel.h: training a graph of your own.
#ifndef KEEL_C_TRAINING_H
#define KEEL_C_TRAINING_H

#include "common.h"
#include "networks.h"

#ifdef __cplusplus
extern "C" {
#endif

/// A loss and an optimizer on their device, with all their memory allocated.
typedef struct KeelTrainer KeelTrainer;

/// Builds a model in the graph, which lasts only for the call, and gives its loss: one floating number. With the option
/// "validates" it is called a second time, with `training` zero. Any status but KEEL_OK fails the caller's call.
typedef KeelStatus (*KeelLossBuilder)(KeelNetworkGraph* graph, int32_t training, KeelValue* loss, void* user);

typedef struct KeelTraining {
    size_t size;
    KeelLossBuilder build;
    void* user;
    const char* options;  ///< A JSON object of those that the manual lists, or null.
    const char* target;   ///< As for keelNetworkGraphCreate(), and so is `threads`.
    int64_t threads;
    const char* weights;     ///< A safetensors file or a folder that has one, or null to start from scratch.
    const char* checkpoint;  ///< Null, or a file from keelTrainerSave() to resume. Give the same weights and seed too.
    /// Makes this process one rank of several, which all make the same calls with inputs of their own.
    const KeelGroupOptions* group;
} KeelTraining;

/// The first four add up to the total.
typedef struct KeelTrainingFootprint {
    size_t size;
    size_t weights;
    size_t gradients;
    size_t optimizer;    ///< Its moments, and the fp32 masters of bf16 weights.
    size_t activations;  ///< All else.
    size_t total;
    size_t peak;         ///< With what is held only during the load.
    int64_t fits;        ///< Whether the peak and the driver's share are within the target's memory.
    int64_t parameters;  ///< How many numbers are trained.
} KeelTrainingFootprint;

typedef struct KeelStepResult {
    size_t size;
    double loss;          ///< The sum over the step's micro-batches, and the mean over ranks.
    double gradientNorm;  ///< Before clipping.
    double learningRate;
    int64_t skipped;  ///< The loss or a gradient was not finite, so nothing changed.
} KeelStepResult;

/// It needs no GPU, and reads neither the weights nor the checkpoint.
KEEL_API KeelStatus keelTrainingFootprint(const KeelTraining* training, KeelTrainingFootprint* footprint);
/// That of each of so many ranks.
KEEL_API KeelStatus keelTrainingRankFootprint(const KeelTraining* training, int32_t ranks,
                                              KeelTrainingFootprint* footprint);
KEEL_API KeelStatus keelTrainerCreate(const KeelTraining* training, KeelTrainer** trainer);
KEEL_API void keelTrainerDestroy(KeelTrainer* trainer);

// These are as for a network.

KEEL_API KeelStatus keelTrainerWrite(KeelTrainer* trainer, const char* name, const void* data, size_t size);
KEEL_API KeelStatus keelTrainerWriteFromDevice(KeelTrainer* trainer, const char* name, const void* data, size_t size,
                                               KeelStream stream);
/// An output of the latest micro-batch or validation.
KEEL_API KeelStatus keelTrainerRead(KeelTrainer* trainer, const char* name, void* data, size_t size);

/// Runs a micro-batch that is not its step's last. It needs the option "accumulates".
KEEL_API KeelStatus keelTrainerAccumulate(KeelTrainer* trainer);
/// Runs the last micro-batch, or the only one, and the update. On a GPU it does not wait. `learningRate` is null, or
/// takes the place of the schedule's.
KEEL_API KeelStatus keelTrainerStep(KeelTrainer* trainer, const double* learningRate);
/// How many steps there have been, those of a resumed run included.
KEEL_API KeelStatus keelTrainerGetSteps(const KeelTrainer* trainer, int64_t* steps);
/// Waits for one of the latest 16 steps, counted from zero, and for no later one.
KEEL_API KeelStatus keelTrainerGetResult(KeelTrainer* trainer, int64_t step, KeelStepResult* result);
/// Gives the loss of the present inputs, and changes nothing. It needs the option "validates".
KEEL_API KeelStatus keelTrainerValidate(KeelTrainer* trainer, double* loss);

// These files appear whole or not at all.

/// Writes a checkpoint, between two steps. The notes are bytes of the caller's own, such as a position in the data.
KEEL_API KeelStatus keelTrainerSave(const KeelTrainer* trainer, const char* path, const void* notes, size_t size);
/// Writes a safetensors file that keelNetworkLoad() takes, or only the weights that training changes.
KEEL_API KeelStatus keelTrainerSaveWeights(const KeelTrainer* trainer, const char* path, int32_t trainedOnly);

/// The notes of the checkpoint that it resumed. Otherwise they are empty.
KEEL_API KeelStatus keelTrainerGetNotes(const KeelTrainer* trainer, void** notes, size_t* size);

#ifdef __cplusplus
}
#endif

#endif
