/// transformers' two conversions of a tokenizer.model. A BPE file has no merges: any two pieces that make a third
/// merge.
#pragma once

#include <map>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/AddedTokens.h"
#include "Formats/Tokenizer/Vocabulary.h"
#include "Formats/TokenizerFolder/SentencePieceFile.h"

namespace keel::formats {

/// For a class with rules of its own. In BPE every piece merges, in the order of the ids.
ModelTables tablesOf(const SentencePieceFile& file);

/// A whole tokenizer.json for the generic class, which follows the file's settings and scores. A token in `numbered`
/// renames the piece with its id. With `legacy`, text that follows an added token also gets a space in front.
JsonValue describe(SentencePieceFile file, const std::map<TokenId, AddedToken>& numbered, bool legacy);

}  // namespace keel::formats
