/// Training the models of Hugging Face folders on users' data.
export module Keel.FineTuning;

export import Keel.Models;
export import Keel.Training;

export import :FineTuner;
export import :ModelTrainer;
export import :TrainingData;
