#include "Formats/Tokenizer/Tokens.h"

#include <algorithm>

#include "Formats/Support/Utf8.h"
#include "Formats/Tokenizer/Unicode.h"

namespace keel::formats {
namespace {

bool spellsSpace(Utf8Character character) {
    return character.code == U'Ġ' || isSpace(character.code);
}

}  // namespace

void Tokens::restartWord() {
    ids.resize(firstOfWord_);
    places.resize(std::min(places.size(), firstOfWord_));
}

void Tokens::place(std::size_t begin, std::size_t end, std::string_view spelling) {
    Place& place = places.emplace_back(Place{{word_.origins[begin].begin, word_.origins[end - 1].end}, words_ - 1});
    for (auto rest = spelling; !rest.empty() && spellsSpace(firstCharacter(rest)); ++place.leadingSpaces) {
        rest.remove_prefix(firstCharacter(rest).length);
    }
    for (auto rest = spelling; !rest.empty() && spellsSpace(lastCharacter(rest)); ++place.trailingSpaces) {
        rest.remove_suffix(lastCharacter(rest).length);
    }
}

}  // namespace keel::formats
