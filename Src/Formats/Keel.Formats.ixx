/// The files of a Hugging Face model folder, and DLPack tensors. A file that is missing, damaged or asks for something
/// Keel does not do is a std::runtime_error that names the file and the cause.
module;

#include "Formats/JsonValue.h"
#include "Formats/SentenceConfig.h"

export module Keel.Formats;

export import :DLPack;
export import :GenerationConfig;
export import :ModelFiles;
export import :ModelFolder;
export import :SafeTensors;
export import :TextFile;
export import :Tokenizer;

export namespace keel {
using keel::DenseModule;
using keel::JsonValue;
using keel::SentenceConfig;
}  // namespace keel
