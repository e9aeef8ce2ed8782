/// What the folder of a LoRA adapter may hold.
#pragma once

#include <algorithm>
#include <filesystem>
#include <initializer_list>

#include "Formats/Support/File.h"

namespace keel::formats {

inline bool hasAny(const std::filesystem::path& folder, std::initializer_list<const char*> names) {
    return std::ranges::any_of(names, [&](const char* name) { return isListed(folder / name); });
}

inline bool hasAdapter(const std::filesystem::path& folder) {
    return hasAny(folder, {"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"});
}

inline bool hasTokenizer(const std::filesystem::path& folder) {
    return hasAny(folder, {"tokenizer.json", "tokenizer.model", "sentencepiece.bpe.model", "spiece.model", "vocab.json",
                           "vocab.txt"});
}

}  // namespace keel::formats
