#include "Formats/TextSettings.h"

#include <algorithm>

#include "Formats/TokenizerFolder/FolderFiles.h"
#include "Formats/TokenizerFolder/TokenizerClass.h"

namespace keel::formats {

TextSettings TextSettings::read(const std::filesystem::path& folder) {
    const FolderFiles files{folder, "truncation"};  // The vocabulary follows it.
    const JsonValue inputs = files.config.optional("model_input_names");
    const auto isSegments = [](const JsonValue& name) { return name.text() == "token_type_ids"; };
    const bool fileTruncatesStart = files.tokenizer.optional("truncation")["direction"].text("") == "Left";
    return {
        .sendsSegments = inputs.exists() ? std::ranges::any_of(inputs.elements(), isSegments)
                                         : TokenizerClass::of(files).sendsSegments,
        .truncatesStart = files.config.optional("truncation_side").text(fileTruncatesStart ? "left" : "") == "left"};
}

bool marksWords(const std::filesystem::path& folder) {
    const FolderFiles files{folder};
    const TokenizerClass& kind = TokenizerClass::of(files);
    return kind.isGeneric() ? files.tokenizer["model"]["continuing_subword_prefix"].isTruthy()
                            : kind.source == TokenizerClass::Source::VocabLines;
}

}  // namespace keel::formats
