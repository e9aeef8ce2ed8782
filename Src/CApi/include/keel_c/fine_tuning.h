/// Part of keel.h: fine-tuning a folder's language model or text classifier on a file, as `keel train` does.
#ifndef KEEL_C_FINE_TUNING_H
#define KEEL_C_FINE_TUNING_H

#include "common.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct KeelFineTuner KeelFineTuner;

typedef struct KeelFineTuningOptions {
    size_t size;
    /// "fp32" or "bf16", or with a LoRA also a quantized format, such as "fp8" or "int4". By default, the folder's
    /// type.
    const char* weights;
    int32_t threads;  ///< How many compute, if the device is the CPU. By default one for each core.

    int64_t context;    ///< The most tokens in an example. By default enough for the longest.
    int32_t sequences;  ///< Makes a pass hold this many examples of the full context.
    int64_t chunk;      ///< Or else the tokens in a pass. By default 2,048 on a GPU and 512 on a CPU.
    int32_t passes;     ///< How many make a step, on all ranks together. By default one for each rank.
    /// How many blocks run twice, to save memory. By default the fewest that fit, and if it is negative none.
    int32_t recomputedBlocks;
    size_t budget;  ///< Bytes of device memory, within which the fastest chunk and recomputation are chosen.

    int32_t loraRank;               ///< By default every weight is trained.
    float loraAlpha;                ///< By default twice the rank.
    const char* const* loraLayers;  ///< Such as "q_proj". By default, every linear layer of the blocks.
    size_t loraLayerCount;
    float dropout;  ///< Of a LoRA's input, or with no LoRA of each branch of a block.

    int64_t steps;         ///< Repeats the data as needed.
    int32_t epochs;        ///< Or else how often each example is seen: by default three times.
    double learningRate;   ///< By default 3e-4 for a LoRA, and otherwise 5e-5.
    const char* schedule;  ///< "constant", "cosine", or by default "linear".
    int64_t warmupSteps;   ///< By default a twentieth of all, or none at a constant rate. If it is negative, none.
    double weightDecay;
    double clipNorm;  ///< By default one. If it is negative, gradients are not clipped.
    uint64_t seed;

    const char* chatTemplate;   ///< Jinja, in place of the folder's.
    const char* const* labels;  ///< Gives the model a new head that picks one of these. By default the data decides.
    size_t labelCount;

    const char* validationFile;
    int64_t validateEvery;  ///< In steps. By default ten times in the run, the last at its end.
    int64_t saveEvery;      ///< Steps between checkpoints. By default one each ten minutes.
    int32_t resume;         ///< Set it to go on from the output's checkpoint, or to start if there is none.
    /// For ranks in several processes, which all make the same calls. Only the first writes.
    const KeelGroupOptions* group;
} KeelFineTuningOptions;

/// What a run would do.
typedef struct KeelFineTuningPlan {
    size_t size;
    size_t weights;
    size_t gradients;
    size_t optimizer;
    size_t activations;
    size_t total;        ///< Of those four, in bytes.
    size_t peak;         ///< With what is held only during the load.
    int64_t fits;        ///< Whether that and the driver's share are within the target's memory.
    int64_t parameters;  ///< How many numbers are trained.
    int64_t context;
    int64_t chunk;
    int64_t recomputedBlocks;
    int64_t steps;
    int64_t examples;
} KeelFineTuningPlan;

typedef struct KeelFineTuningStep {
    size_t size;
    int64_t tokens;  ///< That the model read, whether learnt or not.
    double learningRate;
    float loss;
    float gradientNorm;  ///< Before clipping.
    int32_t skipped;     ///< The loss or a gradient was not finite, so no weight changed.
    int32_t validated;
    float validationLoss;
} KeelFineTuningStep;

/// `folder` and `target` are as for keelModelFootprint(). `data` may be null, and then the steps and the examples are
/// zero.
KEEL_API KeelStatus keelFineTuningPlan(const char* folder, const char* data, const char* target,
                                       const KeelFineTuningOptions* options, KeelFineTuningPlan* plan);
/// The same on this many such targets. The bytes are those of each.
KEEL_API KeelStatus keelFineTuningRankPlan(const char* folder, const char* data, const char* target,
                                           const KeelFineTuningOptions* options, int32_t ranks,
                                           KeelFineTuningPlan* plan);
/// Reads all the data, and then allocates all the memory. Bad examples are KEEL_FAILED, and the error names their
/// lines. `output` is a new or empty folder, or that of the run to resume. `device` is as for keelModelLoad().
KEEL_API KeelStatus keelFineTunerCreate(const char* folder, const char* data, const char* output, const char* device,
                                        const KeelFineTuningOptions* options, KeelFineTuner** tuner);
/// It saves nothing.
KEEL_API void keelFineTunerDestroy(KeelFineTuner* tuner);

KEEL_API KeelStatus keelFineTunerGetPlan(const KeelFineTuner* tuner, KeelFineTuningPlan* plan);
/// How many steps have been taken, those before a resume included. Zero for null.
KEEL_API int64_t keelFineTunerGetStepCount(const KeelFineTuner* tuner);
/// One of those, from zero.
KEEL_API KeelStatus keelFineTunerGetStep(const KeelFineTuner* tuner, int64_t index, KeelFineTuningStep* step);
/// Words for the user if the loss has blown up and not come back, and otherwise an empty text.
KEEL_API KeelStatus keelFineTunerGetWarning(const KeelFineTuner* tuner, char** text, size_t* size);

/// Takes the next step and waits, and validates or saves a checkpoint if that is due. After the plan's last step it is
/// KEEL_INVALID_STATE. `step` may be null.
KEEL_API KeelStatus keelFineTunerStep(KeelFineTuner* tuner, KeelFineTuningStep* step);
/// Makes keelFineTunerIsStopping() true. Where ranks are processes, any of them may ask, and it takes one more step.
KEEL_API KeelStatus keelFineTunerRequestStop(KeelFineTuner* tuner);
/// Whether to save a checkpoint and end. All ranks agree on it, and a further step clears it. Zero for null.
KEEL_API int32_t keelFineTunerIsStopping(const KeelFineTuner* tuner);
/// Saves a checkpoint to resume from.
KEEL_API KeelStatus keelFineTunerCheckpoint(KeelFineTuner* tuner);
/// Writes the adapter or the model as it stands, and then a checkpoint.
KEEL_API KeelStatus keelFineTunerFinish(KeelFineTuner* tuner);

#ifdef __cplusplus
}
#endif

#endif
