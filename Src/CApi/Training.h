/// What trainers and fine-tuners share. Include it after every standard header.
#pragma once

#include "CApi/Boundary.h"

namespace keel::capi {

/// A struct that has the fields of a KeelTrainingFootprint, and perhaps more.
template <class Struct>
Struct withFootprint(const TrainingFootprint& bytes, const DeviceSpec& target, Struct fields = {}) {
    fields.weights = bytes.weights;
    fields.gradients = bytes.gradients;
    fields.optimizer = bytes.optimizer;
    fields.activations = bytes.activations;
    fields.total = bytes.whole.total();
    fields.peak = bytes.whole.peak();
    fields.fits = bytes.whole.fits(target) ? 1 : 0;
    fields.parameters = bytes.parameters;
    return fields;
}

}  // namespace keel::capi
