/// Optimizers, and the Trainer that runs a loss's graph with one.
export module Keel.Training;

export import Keel.Operations;
export import Keel.Ranks;

export import :Optimizer;
export import :Trainer;
export import :TrainingCheckpoint;
