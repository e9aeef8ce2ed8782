#pragma once

#include <filesystem>

#include "Formats/JsonValue.h"

namespace keel::formats {

/// The tokenizer.json that transformers would make of a folder's vocab.txt and, where it has them, its
/// tokenizer_config.json, special_tokens_map.json and added_tokens.json.
JsonValue describeBertFiles(const std::filesystem::path& folder);

}  // namespace keel::formats
