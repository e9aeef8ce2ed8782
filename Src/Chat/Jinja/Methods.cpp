// The methods of dicts, lists and tuples.
#include <algorithm>
#include <array>
#include <string_view>

#include "Chat/Jinja/Access.h"
#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Library.h"

namespace keel::jinja {
namespace {

Value copy(const Value& subject) {
    return subject;
}

Value get(const Value& subject, const Arguments& arguments) {
    const auto [key, fallback] = arguments.bind("key", "default");
    requireHashable(*key);
    const Value* const found = subject.dict().find(*key);
    return found != nullptr ? *found : fallback.orElse(None{});
}

Value keys(const Value& subject) {
    return {itemsOf(subject), SequenceKind::Keys};
}

Value values(const Value& subject) {
    Values all;
    for (const auto& [key, value] : subject.dict()) all.push_back(value);
    return {std::move(all), SequenceKind::DictValues};
}

Value items(const Value& subject) {
    return {pairsOf(subject.dict()), SequenceKind::Items};
}

Value count(const Value& subject, const Arguments& arguments) {
    const auto [wanted] = arguments.bind("value");
    return std::ranges::count_if(subject.asSequence()->items,
                                 [&](const Value& item) { return areEqual(item, *wanted); });
}

Value indexOf(const Value& subject, const Arguments& arguments) {
    const auto [wanted] = arguments.bind("value");
    const Values& all = subject.asSequence()->items;
    const auto found = std::ranges::find_if(all, [&](const Value& item) { return areEqual(item, *wanted); });
    if (found == all.end()) raise("the item is not in the {}", subject.typeName());
    return found - all.begin();
}

constexpr NamedBuiltin dictMethods[] = {
    {"copy", plain<copy>}, {"get", get}, {"items", plain<items>}, {"keys", plain<keys>}, {"values", plain<values>},
};
constexpr NamedBuiltin listMethods[] = {{"copy", plain<copy>}, {"count", count}, {"index", indexOf}};

constexpr auto dictChangers = std::to_array<std::string_view>({"clear", "pop", "popitem", "setdefault", "update"});
constexpr auto listChangers =
    std::to_array<std::string_view>({"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"});
constexpr auto lackingOfStrings =
    std::to_array<std::string_view>({"encode", "expandtabs", "isidentifier", "maketrans", "translate"});

Value lacking(const Value& name, const Arguments&) {
    lacks(formatted("the method '{}'", name.text().view()));
}

}  // namespace

std::optional<Value> findMethod(const Value& subject, const Text& name) {
    const std::string_view wanted = name.view();
    Builtin method = nullptr;
    if (subject.asText() != nullptr) {
        if (std::ranges::count(lackingOfStrings, wanted) > 0) return bound(lacking, name);
        method = findStringMethod(wanted);
    } else if (subject.asDict() != nullptr) {
        if (std::ranges::count(dictChangers, wanted) > 0) return Undefined{name, true};
        method = findIn(dictMethods, wanted);
    } else if (subject.isA(SequenceKind::Tuple) && (wanted == "grouper" || wanted == "list")) {
        return itemOf(subject, wanted == "list" ? 1 : 0);  // The pairs that `groupby` gives have names.
    } else if (subject.asSequence() != nullptr && subject.asSequence()->isIndexable()) {
        if (std::ranges::count(listChangers, wanted) > 0) return Undefined{name, true};
        method = findIn(listMethods, wanted);
    }
    return method != nullptr ? std::optional{bound(method, subject)} : std::nullopt;
}

}  // namespace keel::jinja
