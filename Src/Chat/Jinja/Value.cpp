#include "Chat/Jinja/Value.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <string>

#include "Chat/Jinja/Error.h"
#include "Formats/Support/File.h"

namespace keel::jinja {
namespace {

constexpr std::size_t mostUnindexed = 16;

bool areSame(std::string_view left, std::string_view right) {
    if (left.size() != right.size()) return false;
    Budget::spendOnBytes(left.size());
    return left == right;
}

bool areEqual(const Dict& left, const Dict& right) {
    return left.size() == right.size() && std::ranges::all_of(left, [&](const Dict::Entry& entry) {
               const Value* const other = right.find(entry.first);
               return other != nullptr && areEqual(entry.second, *other);
           });
}

bool areEqual(const Sequence& left, const Sequence& right) {
    if (left.kind != right.kind || left.items.size() != right.items.size()) return false;
    const auto equal = [](const Value& a, const Value& b) { return areEqual(a, b); };
    if (left.isIndexable()) return std::ranges::equal(left.items, right.items, equal);
    if (left.kind == SequenceKind::Keys || left.kind == SequenceKind::Items) {
        return std::ranges::is_permutation(left.items, right.items, equal);
    }
    return &left == &right;
}

}  // namespace

void requireHashable(const Value& key) {
    const Budget::Level level;
    if (key.asDict() != nullptr || key.isA(SequenceKind::List)) raise("a {} cannot be a key", key.typeName());
    if (key.isA(SequenceKind::Tuple)) std::ranges::for_each(key.asSequence()->items, requireHashable);
}

int depthAround(int inner) {
    if (inner >= maxValueDepth)
        throw LimitError{formatted("it goes past the limit of {} nested values", maxValueDepth)};
    return inner + 1;
}

Value::Value(Values items, SequenceKind kind) {
    int inner = 0;
    for (const Value& item : items) inner = std::max(inner, item.depth());
    data_ = std::shared_ptr<const Sequence>{make<Sequence>(Sequence{std::move(items), kind, depthAround(inner)})};
}

Value::Value(Dict dict) : data_(std::shared_ptr<const Dict>{make<Dict>(std::move(dict))}) {}

std::optional<std::int64_t> Value::asInteger() const noexcept {
    if (is<std::int64_t>()) return *as<std::int64_t>();
    if (is<bool>()) return *as<bool>() ? 1 : 0;
    return std::nullopt;
}

std::optional<double> Value::asNumber() const {
    if (is<double>()) return *as<double>();
    if (const auto integer = asInteger()) return static_cast<double>(*integer);
    if (!is<HugeInteger>()) return std::nullopt;
    const std::string_view digits = as<HugeInteger>()->digits.view();
    Budget::spendOnCharacters(digits.size());
    double number = digits.starts_with('-') ? -HUGE_VAL : HUGE_VAL;
    std::from_chars(digits.data(), digits.data() + digits.size(), number);
    return number;
}

void Value::expected(std::string_view type) const {
    requireDefined();
    raise("expected {}; found {}", type, typeName());
}

const Text& Value::text() const {
    if (asText() == nullptr) expected("a string");
    return *asText();
}

std::int64_t Value::integer() const {
    if (is<HugeInteger>()) lacks("integers of more than 64 bits");
    const auto integer = asInteger();
    if (!integer) expected("an integer");
    return *integer;
}

double Value::number() const {
    const auto number = asNumber();
    if (!number) expected("a number");
    return *number;
}

const Dict& Value::dict() const {
    if (asDict() == nullptr) expected("a mapping");
    return *asDict();
}

void Value::requireDefined() const {
    const auto* const undefined = as<Undefined>();
    if (undefined == nullptr) return;
    const std::string name = undefined->name.empty() ? "a value" : formats::quote(undefined->name.view());
    if (undefined->isForbidden) raise("{} would change its object, which a template may not do", name);
    raise("{} is undefined", name);
}

bool Value::isTrue() const {
    if (is<bool>()) return *as<bool>();
    if (const Text* const text = asText()) return !text->empty();
    if (const Sequence* const list = asSequence()) return list->kind == SequenceKind::Generator || !list->items.empty();
    if (const Dict* const dict = asDict()) return dict->size() > 0;
    if (const auto number = asNumber()) return *number != 0;
    return asObject() != nullptr;
}

bool Value::isA(SequenceKind kind) const noexcept {
    return asSequence() != nullptr && asSequence()->kind == kind;
}

std::string_view Value::typeName() const noexcept {
    static constexpr std::array sequences{"list",        "tuple",      "range",    "dict_keys",
                                          "dict_values", "dict_items", "generator"};
    static constexpr std::array others{"Undefined", "None", "bool", "int", "float", "int", "str", "Markup"};
    if (const Sequence* const sequence = asSequence()) return sequences[static_cast<std::size_t>(sequence->kind)];
    if (asDict() != nullptr) return "dict";
    return asObject() != nullptr ? asObject()->typeName() : others[data_.index()];
}

int Value::depth() const noexcept {
    if (const Sequence* const sequence = asSequence()) return sequence->depth;
    if (const Dict* const dict = asDict()) return dict->depth();
    return asObject() != nullptr ? asObject()->depth() : 0;
}

const Value* Dict::find(std::string_view key) const {
    if (size() > mostUnindexed) {
        Budget::spend(std::bit_width(size()) * (1 + key.size() / 64));
        const auto found = index_.find(key);
        return found != index_.end() ? &entries_[found->second].second : nullptr;
    }
    for (const auto& [known, value] : entries_) {
        if (const Text* const text = known.asText(); text != nullptr && areSame(text->view(), key)) return &value;
    }
    return nullptr;
}

const Value* Dict::find(const Value& key) const {
    if (const Text* const text = key.asText()) return find(text->view());
    for (const auto& [known, value] : entries_) {
        if (areEqual(known, key)) return &value;
    }
    return nullptr;
}

void Dict::set(Value key, Value value) {
    requireHashable(key);
    depth_ = std::max(depth_, depthAround(std::max(key.depth(), value.depth())));
    if (const Value* const known = find(key)) {
        *const_cast<Value*>(known) = std::move(value);
        return;
    }
    entries_.emplace_back(std::move(key), std::move(value));
    for (; size() > mostUnindexed && indexed_ < size(); ++indexed_) {
        if (const Text* const text = entries_[indexed_].first.asText()) index_.emplace(text->view(), indexed_);
    }
}

void Dict::set(std::string_view ownKey, Value value) {
    set(Text{ownKey}, std::move(value));
}

std::optional<Value> Object::attribute(std::string_view) {
    return std::nullopt;
}

Value Object::call(const Arguments&) {
    raise("a {} cannot be called", typeName());
}

Text Object::describe() {
    return Text{formatted("<{}>", typeName())};
}

bool areEqual(const Value& left, const Value& right) {
    const Budget::Level level;
    if (const Text *a = left.asText(), *b = right.asText(); a || b) return a && b && areSame(a->view(), b->view());
    if (const auto a = left.asInteger(), b = right.asInteger(); a && b) return *a == *b;
    if (const auto *a = left.as<HugeInteger>(), *b = right.as<HugeInteger>(); a && b) {
        return areSame(a->digits.view(), b->digits.view());
    }
    if (const auto a = left.asNumber(), b = right.asNumber(); a && b) return *a == *b;
    if (const Sequence *a = left.asSequence(), *b = right.asSequence(); a && b) return a == b || areEqual(*a, *b);
    if (const Dict *a = left.asDict(), *b = right.asDict(); a && b) return a == b || areEqual(*a, *b);
    if (left.asObject() != nullptr) return left.asObject() == right.asObject();
    return (left.is<None>() && right.is<None>()) || (left.is<Undefined>() && right.is<Undefined>());
}

bool isLess(const Value& left, const Value& right) {
    const Budget::Level level;
    if (const auto a = left.asInteger(), b = right.asInteger(); a && b) return *a < *b;
    if (const auto a = left.asNumber(), b = right.asNumber(); a && b) return *a < *b;
    if (const Text *a = left.asText(), *b = right.asText(); a && b) {
        Budget::spendOnBytes(std::min(a->size(), b->size()));
        return a->view() < b->view();
    }
    const Sequence *a = left.asSequence(), *b = right.asSequence();
    if (a && b && a->kind == b->kind && a->kind <= SequenceKind::Tuple) {
        for (std::size_t i = 0; i < a->items.size() && i < b->items.size(); ++i) {
            if (!areEqual(a->items[i], b->items[i])) return isLess(a->items[i], b->items[i]);
        }
        return a->items.size() < b->items.size();
    }
    left.requireDefined();
    right.requireDefined();
    raise("{} and {} have no order", left.typeName(), right.typeName());
}

}  // namespace keel::jinja
