/// Each family's reading of config.json. A missing key takes the value that transformers gives the family.
module;

#include <filesystem>

#include "Formats/Support/Json.h"

module Keel.Formats:Families;

import :ModelConfig;

namespace keel::formats {

ModelConfig readLlama(const Json& json);
ModelConfig readGpt2(const Json& json);
ModelConfig readMistral(const Json& json);
ModelConfig readQwen2(const Json& json);
ModelConfig readQwen3(const Json& json);
ModelConfig readGemma3(const Json& json);
ModelConfig readBert(const Json& json);
ModelConfig readVit(const Json& json);

/// From the files that sentence-transformers and the tokenizer keep beside config.json, all of which may be absent.
SentenceConfig readSentenceConfig(const std::filesystem::path& folder, bool isClassifier);

}  // namespace keel::formats
