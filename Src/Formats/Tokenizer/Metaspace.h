#pragma once

#include <cstdint>
#include <string>

#include "Formats/JsonValue.h"

namespace keel::formats {

/// How SentencePiece's vocabularies write a space: the settings that the pre-tokenizer and the decoder share.
struct Metaspace {
    /// Which stretches of text between added tokens get a marker in front.
    enum class Prefix : std::uint8_t { Always, First, Never };

    static Metaspace read(const JsonValue& json);

    std::string marker;
    Prefix prefix = Prefix::Always;
};

}  // namespace keel::formats
