#include "Chat/Jinja/Access.h"

#include <algorithm>
#include <cstdint>

#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Library.h"
#include "Chat/Jinja/Strings.h"

namespace keel::jinja {
namespace {

const Values* asIndexable(const Value& value) noexcept {
    const Sequence* const sequence = value.asSequence();
    return sequence != nullptr && sequence->isIndexable() ? &sequence->items : nullptr;
}

std::optional<Value> findItem(const Value& value, const Value& key) {
    if (const Dict* const dict = value.asDict()) {
        const Value* const found = dict->find(key);
        return found != nullptr ? std::optional{*found} : std::nullopt;
    }
    const auto index = key.asInteger();
    if (!index) return std::nullopt;
    if (const Values* const items = asIndexable(value)) {
        const std::int64_t position = *index < 0 ? *index + std::ssize(*items) : *index;
        if (position >= 0 && position < std::ssize(*items)) return (*items)[static_cast<std::size_t>(position)];
    } else if (const Text* const text = value.asText()) {
        const std::size_t start = offsetOfCharacter(text->view(), *index);
        const Text character = text->substr(start, offsetOfCharacter(text->view().substr(start), 1));
        const bool isBeforeStart = *index < 0 && offsetOfCharacter(text->view(), *index + 1) == 0 && *index != -1;
        if (!character.empty() && !isBeforeStart) return likeString(value, character);
    }
    return std::nullopt;
}

Values sliceOf(const Values& items, const Value& start, const Value& stop, std::int64_t step) {
    const std::int64_t size = std::ssize(items);
    const std::int64_t lowest = step > 0 ? 0 : -1;
    const std::int64_t highest = size + lowest;
    const auto position = [&](const Value& bound, std::int64_t fallback) {
        if (bound.is<None>()) return fallback;
        return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), lowest, highest);
    };
    const std::int64_t end = position(stop, step > 0 ? highest : lowest);
    step = std::clamp(step, -size - 1, size + 1);
    Values slice;
    for (std::int64_t i = position(start, step > 0 ? lowest : highest); step > 0 ? i < end : i > end; i += step) {
        slice.push_back(items[static_cast<std::size_t>(i)]);
    }
    return slice;
}

Text sliceOf(const Text& text, const Value& start, const Value& stop, std::int64_t step) {
    if (step != 1) return join(sliceOf(charactersOf(text), start, stop, step), {});
    const std::size_t begin = start.is<None>() ? 0 : offsetOfCharacter(text.view(), start.integer());
    const std::size_t end = stop.is<None>() ? text.size() : offsetOfCharacter(text.view(), stop.integer());
    return text.substr(begin, std::max(begin, end) - begin);
}

}  // namespace

std::optional<Value> findAttribute(const Value& value, const Text& name) {
    value.requireDefined();
    if (Object* const object = value.asObject()) return object->attribute(name.view());
    return findMethod(value, name);
}

Value attributeOf(const Value& value, const Text& name) {
    if (auto found = findAttribute(value, name)) return *std::move(found);
    const Value* const item = value.asDict() != nullptr ? value.asDict()->find(name.view()) : nullptr;
    return item != nullptr ? *item : Undefined{name};
}

Value itemOf(const Value& value, const Value& key) {
    value.requireDefined();
    if (auto found = findItem(value, key)) return *std::move(found);
    const Text* const name = key.asText();
    return name != nullptr ? findAttribute(value, *name).value_or(Undefined{*name}) : Undefined{};
}

Value sliceOf(const Value& value, const Value& start, const Value& stop, const Value& step) {
    value.requireDefined();
    const std::int64_t stride = step.is<None>() ? 1 : step.integer();
    if (stride == 0) raise("a slice's step is zero");
    if (const Text* const text = value.asText()) return likeString(value, sliceOf(*text, start, stop, stride));
    const Values* const items = asIndexable(value);
    if (items == nullptr) raise("{} cannot be sliced", value.typeName());
    return {sliceOf(*items, start, stop, stride), value.asSequence()->kind};
}

bool isIterable(const Value& value) noexcept {
    return value.asSequence() != nullptr || value.asDict() != nullptr || value.asText() != nullptr ||
           value.is<Undefined>();
}

Values itemsOf(const Value& value) {
    if (!isIterable(value)) raise("{} is not iterable", value.typeName());
    if (const Text* const text = value.asText()) return charactersOf(*text);
    if (const Sequence* const sequence = value.asSequence()) {
        if (sequence->kind != SequenceKind::Generator) return sequence->items;
        const auto taken = static_cast<std::ptrdiff_t>(std::exchange(sequence->taken, sequence->items.size()));
        return {sequence->items.begin() + taken, sequence->items.end()};
    }
    Values keys;
    if (const Dict* const dict = value.asDict()) {
        for (const auto& [key, item] : *dict) keys.push_back(key);
    }
    return keys;
}

Values pairsOf(const Dict& dict) {
    Values pairs;
    for (const auto& [key, value] : dict) pairs.emplace_back(Values{key, value}, SequenceKind::Tuple);
    return pairs;
}

std::size_t lengthOf(const Value& value) {
    if (!isIterable(value) || value.isA(SequenceKind::Generator)) raise("{} has no length", value.typeName());
    if (const Text* const text = value.asText()) return countCharacters(text->view());
    if (const Dict* const dict = value.asDict()) return dict->size();
    return value.asSequence() != nullptr ? value.asSequence()->items.size() : 0;
}

bool contains(const Value& container, const Value& item) {
    if (!isIterable(container)) raise("'in' does not work on {}", container.typeName());
    if (const Text* const text = container.asText()) return findFirst(text->view(), item.text().view()) != nowhere;
    if (const Dict* const dict = container.asDict()) {
        requireHashable(item);
        return dict->find(item) != nullptr;
    }
    const Sequence* const sequence = container.asSequence();
    if (sequence == nullptr) return false;
    for (std::size_t i = sequence->taken; i < sequence->items.size(); ++i) {
        if (sequence->kind == SequenceKind::Generator) ++sequence->taken;
        if (areEqual(sequence->items[i], item)) return true;
    }
    return false;
}

Value likeString(const Value& model, Text text) {
    return model.is<Markup>() ? Value{Markup{std::move(text)}} : Value{std::move(text)};
}

}  // namespace keel::jinja
