/// Training the models of Hugging Face folders on users' data.
export module Keel.FineTuning;

export import Keel.Training;
