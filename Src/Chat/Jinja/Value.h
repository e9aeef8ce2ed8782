/// Python's values, as far as a template can tell them apart.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <variant>

#include "Chat/Jinja/Budget.h"
#include "Chat/Jinja/Text.h"

namespace keel::jinja {

struct Arguments;
struct Sequence;
class Dict;
class Object;
class Value;
using Values = Vector<Value>;

/// What a missing variable, attribute or item gives. It is empty and false, and most other uses of it are errors.
struct Undefined {
    Text name;
    bool isForbidden = false;  ///< It names a method that would change its object.
};
struct None {};
/// An integer from JSON that needs more than 64 bits. It can be printed and compared.
struct HugeInteger {
    Text digits;
};
/// What `safe` and `escape` give. Adding a plain string to it escapes that string.
struct Markup {
    Text text;
};

enum class SequenceKind : std::uint8_t { List, Tuple, Range, Keys, DictValues, Items, Generator };

/// Cheap to copy. Only an Object can change.
class Value {
public:
    Value() = default;
    template <class T>
        requires std::same_as<T, Undefined> || std::same_as<T, None> || std::same_as<T, bool> ||
                 std::same_as<T, double> || std::same_as<T, HugeInteger> || std::same_as<T, Text> ||
                 std::same_as<T, Markup>
    Value(T value) noexcept : data_(std::move(value)) {}
    template <std::integral T>
        requires(!std::same_as<T, bool>)
    Value(T value) noexcept : data_(static_cast<std::int64_t>(value)) {}
    Value(Values items, SequenceKind kind = SequenceKind::List);
    Value(Dict dict);
    template <std::derived_from<Object> T>
    Value(std::shared_ptr<T> object) noexcept : data_(std::shared_ptr<Object>{std::move(object)}) {}

    template <class T>
    const T* as() const noexcept {
        return std::get_if<T>(&data_);
    }
    template <class T>
    bool is() const noexcept {
        return as<T>() != nullptr;
    }

    // Each of these is empty for a value of another type. As in Python, Markup is a string and a bool is an integer.

    const Text* asText() const noexcept { return is<Markup>() ? &as<Markup>()->text : as<Text>(); }
    std::optional<std::int64_t> asInteger() const noexcept;
    std::optional<double> asNumber() const;
    const Sequence* asSequence() const noexcept { return pointee<const Sequence>(); }
    const Dict* asDict() const noexcept { return pointee<const Dict>(); }
    Object* asObject() const noexcept { return pointee<Object>(); }

    // These raise instead.

    const Text& text() const;
    std::int64_t integer() const;
    double number() const;
    const Dict& dict() const;
    void requireDefined() const;

    bool isTrue() const;
    bool isA(SequenceKind kind) const noexcept;
    std::string_view typeName() const noexcept;
    /// How many containers deep it goes. The limit on that keeps its destructor within the stack.
    int depth() const noexcept;

private:
    template <class T>
    T* pointee() const noexcept {
        const auto* const pointer = as<std::shared_ptr<T>>();
        return pointer != nullptr ? pointer->get() : nullptr;
    }
    [[noreturn]] void expected(std::string_view type) const;

    std::variant<Undefined, None, bool, std::int64_t, double, HugeInteger, Text, Markup,
                 std::shared_ptr<const Sequence>, std::shared_ptr<const Dict>, std::shared_ptr<Object>>
        data_;
};

/// The depth of a container with something this deep in it. Throws past the limit.
int depthAround(int inner);

/// Raises unless it can be a dict's key.
void requireHashable(const Value& key);

struct Sequence {
    bool isIndexable() const noexcept { return kind <= SequenceKind::Range; }

    Values items;
    SequenceKind kind = SequenceKind::List;
    int depth = 1;
    mutable std::size_t taken = 0;  ///< A generator gives each item only once.
};

/// Keeps its keys in the order in which they were first set.
class Dict {
public:
    using Entry = std::pair<Value, Value>;

    const Value* find(const Value& key) const;
    const Value* find(std::string_view key) const;
    void set(Value key, Value value);
    void set(std::string_view ownKey, Value value);

    std::size_t size() const noexcept { return entries_.size(); }
    auto begin() const noexcept { return entries_.begin(); }
    auto end() const noexcept { return entries_.end(); }
    int depth() const noexcept { return depth_; }

private:
    using Position = std::pair<const std::string_view, std::size_t>;

    Vector<Entry> entries_;
    std::map<std::string_view, std::size_t, std::less<>, Metered<Position>> index_;  ///< Of a large dict's strings.
    std::size_t indexed_ = 0;
    int depth_ = 1;
};

/// A function, a macro, a namespace, a loop and their like.
class Object {
public:
    explicit Object(int depth = 1) noexcept : depth_(depth) {}
    Object(const Object&) = delete;
    Object& operator=(const Object&) = delete;
    virtual ~Object() = default;

    virtual std::string_view typeName() const noexcept = 0;
    virtual std::optional<Value> attribute(std::string_view name);
    virtual bool isCallable() const noexcept { return false; }
    virtual Value call(const Arguments& arguments);
    /// Python's repr.
    virtual Text describe();

    int depth() const noexcept { return depth_; }

private:
    int depth_;
};

/// Python's == and <.
bool areEqual(const Value& left, const Value& right);
bool isLess(const Value& left, const Value& right);

}  // namespace keel::jinja
