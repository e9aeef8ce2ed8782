/// Looking inside values.
#pragma once

#include <cstddef>
#include <optional>

#include "Chat/Jinja/Value.h"

namespace keel::jinja {

/// value.name, which prefers a method to an item.
Value attributeOf(const Value& value, const Text& name);
/// value[key], which prefers an item to a method.
Value itemOf(const Value& value, const Value& key);
/// Python's getattr, which never gives an item.
std::optional<Value> findAttribute(const Value& value, const Text& name);
/// value[start:stop:step], where a bound that is left out is None.
Value sliceOf(const Value& value, const Value& start, const Value& stop, const Value& step);

bool isIterable(const Value& value) noexcept;
/// What a loop over it would give. That uses a generator up.
Values itemsOf(const Value& value);
/// A dict's keys and values, as tuples.
Values pairsOf(const Dict& dict);
std::size_t lengthOf(const Value& value);
bool contains(const Value& container, const Value& item);

/// The text, as Markup if the model is.
Value likeString(const Value& model, Text text);

}  // namespace keel::jinja
