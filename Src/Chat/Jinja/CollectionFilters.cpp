#include <algorithm>
#include <charconv>
#include <cstdint>
#include <utility>

#include "Chat/Jinja/Access.h"
#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Library.h"
#include "Chat/Jinja/Operators.h"
#include "Chat/Jinja/Printing.h"
#include "Chat/Jinja/Sorting.h"
#include "Chat/Jinja/Strings.h"

namespace keel::jinja {
namespace {

Value generator(Values items) {
    return {std::move(items), SequenceKind::Generator};
}

/// Follows a path such as "function.name" or "calls.0". With no path, it is the item itself.
Value follow(Value item, const Argument& path, const Argument& fallback = {}) {
    if (!path.isGiven()) return item;
    const Text dot{"."};
    for (Value key : path->asText() != nullptr ? split(path->text(), &dot) : Values{*path}) {
        if (const Text* const text = key.asText()) {
            std::uint32_t index = 0;
            const char* const end = text->view().data() + text->size();
            const auto [reached, error] = std::from_chars(end - text->size(), end, index);
            if (error == std::errc{} && reached == end) key = index;
        }
        item = itemOf(item, key);
        if (item.is<Undefined>() && fallback.isGiven()) item = *fallback;
    }
    return item;
}

Value folded(const Value& key, const Argument& isCaseSensitive) {
    return key.asText() != nullptr && !isCaseSensitive.isTrue() ? changeCase(key.text(), Case::Lower) : key;
}

Value sort(const Value& subject, const Arguments& arguments) {
    const auto [descends, isCaseSensitive, attribute] = arguments.bind("reverse", "case_sensitive", "attribute");
    const Text comma{","};
    const Values paths =
        attribute.orElse({}).asText() != nullptr ? split(attribute->text(), &comma) : Values{attribute.orElse(None{})};
    return sortedBy(itemsOf(subject), descends.isTrue(), [&](const Value& item) {
        Values keys;
        for (const Value& path : paths) keys.push_back(folded(follow(item, {.value = &path}), isCaseSensitive));
        return Value{std::move(keys)};
    });
}

Value sortDict(const Value& subject, const Arguments& arguments) {
    const auto [isCaseSensitive, by, descends] = arguments.bind("case_sensitive", "by", "reverse");
    const std::string_view part = by.value != nullptr ? by->text().view() : "key";
    if (part != "key" && part != "value") raise("'dictsort' sorts by key or by value");
    return sortedBy(pairsOf(subject.dict()), descends.isTrue(),
                    [&](const Value& pair) { return folded(itemOf(pair, part == "key" ? 0 : 1), isCaseSensitive); });
}

Value group(const Value& subject, const Arguments& arguments) {
    const auto [attribute, fallback, isCaseSensitive] = arguments.bind("attribute", "default", "case_sensitive");
    const auto keyOf = [&](const Value& item) { return folded(follow(item, attribute, fallback), isCaseSensitive); };
    const Values sorted = sortedBy(itemsOf(subject), false, keyOf);
    Values groups;
    for (auto first = sorted.begin(); first != sorted.end();) {
        const Value key = keyOf(*first);
        const auto last =
            std::find_if(first + 1, sorted.end(), [&](const Value& item) { return !areEqual(keyOf(item), key); });
        groups.emplace_back(Values{follow(*first, attribute, fallback), Values(first, last)}, SequenceKind::Tuple);
        first = last;
    }
    return groups;
}

Value unique(const Value& subject, const Arguments& arguments) {
    const auto [isCaseSensitive, attribute] = arguments.bind("case_sensitive", "attribute");
    Dict seen;
    Values kept;
    for (const Value& item : itemsOf(subject)) {
        seen.set(folded(follow(item, attribute), isCaseSensitive), None{});
        if (seen.size() > kept.size()) kept.push_back(item);
    }
    return generator(std::move(kept));
}

template <Operator Beats>
Value extreme(const Value& subject, const Arguments& arguments) {
    const auto [isCaseSensitive, attribute] = arguments.bind("case_sensitive", "attribute");
    std::optional<Dict::Entry> best;
    for (const Value& item : itemsOf(subject)) {
        Value key = folded(follow(item, attribute), isCaseSensitive);
        if (!best || operate(Beats, key, best->first).isTrue()) best.emplace(std::move(key), item);
    }
    return best ? best->second : Value{};
}

Value sum(const Value& subject, const Arguments& arguments) {
    const auto [attribute, start] = arguments.bind("attribute", "start");
    Value total = start.orElse(0);
    for (const Value& item : itemsOf(subject)) total = operate(Operator::Add, total, follow(item, attribute));
    return total;
}

Value joined(const Value& subject, const Arguments& arguments) {
    const auto [separator, attribute] = arguments.bind("d", "attribute");
    Values items = itemsOf(subject);
    for (Value& item : items) item = str(follow(item, attribute));
    return join(items, str(separator.orElse({})));
}

Value map(const Value& subject, const Arguments& arguments) {
    Values items = subject.isTrue() ? itemsOf(subject) : Values{};
    if (items.empty()) return generator({});
    if (arguments.positional.empty()) {
        const auto [attribute, fallback] = arguments.bind("attribute", "default");
        for (Value& item : items) item = follow(item, {.value = &*attribute}, fallback);
    } else {
        const Budget::Level level;
        const Builtin filter = filterCalled(arguments.positional[0].text().view());
        const Arguments rest = arguments.after(1);
        for (Value& item : items) item = filter(item, rest);
    }
    return generator(std::move(items));
}

template <bool Keeps, bool ByAttribute>
Value selected(const Value& subject, const Arguments& arguments) {
    Values items = subject.isTrue() ? itemsOf(subject) : Values{};
    if (items.empty()) return generator({});
    const Values& given = arguments.positional;
    if (ByAttribute && given.empty()) raise("the attribute to test is missing");
    const Argument path{.value = ByAttribute ? given.data() : nullptr};
    constexpr std::size_t testAt = ByAttribute ? 1 : 0;
    const Builtin test = given.size() > testAt ? testCalled(given[testAt].text().view()) : nullptr;
    const Arguments rest = arguments.after(testAt + 1);
    std::erase_if(items, [&](const Value& item) {
        const Value tested = follow(item, path);
        return (test != nullptr ? test(tested, rest) : tested).isTrue() != Keeps;
    });
    return generator(std::move(items));
}

Value batches(const Value& subject, const Arguments& arguments) {
    const auto [count, fill] = arguments.bind("linecount", "fill_with");
    Values all;
    Values batch;
    for (const Value& item : itemsOf(subject)) {
        if (std::ssize(batch) == count->integer()) all.emplace_back(std::exchange(batch, {}));
        batch.push_back(item);
    }
    while (!batch.empty() && fill.isGiven() && std::ssize(batch) < count->integer()) batch.push_back(*fill);
    if (!batch.empty()) all.emplace_back(std::move(batch));
    return generator(std::move(all));
}

Value slices(const Value& subject, const Arguments& arguments) {
    const auto [count, fill] = arguments.bind("slices", "fill_with");
    const Values items = itemsOf(subject);
    const std::int64_t parts = count->integer();
    if (parts == 0) raise("division by zero");
    Values all;
    auto next = items.begin();
    for (std::int64_t i = 0; i < parts; ++i) {
        const bool isLong = i < std::ssize(items) % parts;
        Values slice(next, next + std::ssize(items) / parts + (isLong ? 1 : 0));
        next += std::ssize(slice);
        if (!isLong && fill.isGiven()) slice.push_back(*fill);
        all.emplace_back(std::move(slice));
    }
    return generator(std::move(all));
}

Value first(const Value& subject) {
    const Sequence* const sequence = subject.asSequence();
    if (sequence == nullptr) return itemOf(subject.asText() != nullptr ? subject : Value{itemsOf(subject)}, 0);
    if (sequence->taken == sequence->items.size()) return {};
    return sequence->items[sequence->kind == SequenceKind::Generator ? sequence->taken++ : 0];
}

Value last(const Value& subject) {
    if (subject.isA(SequenceKind::Generator)) raise("a generator has no last item");
    return itemOf(subject.asText() != nullptr || subject.isA(SequenceKind::List) ? subject : Value{itemsOf(subject)},
                  -1);
}

Value reversed(const Value& subject) {
    if (subject.asText() != nullptr) return sliceOf(subject, None{}, None{}, -1);
    Values items = itemsOf(subject);
    std::ranges::reverse(items);
    return subject.isA(SequenceKind::Generator) ? Value{std::move(items)} : generator(std::move(items));
}

Value pairs(const Value& subject) {
    return generator(subject.is<Undefined>() ? Values{} : pairsOf(subject.dict()));
}

Value orDefault(const Value& subject, const Arguments& arguments) {
    const auto [fallback, ifFalse] = arguments.bind("default_value", "boolean");
    return subject.is<Undefined>() || (ifFalse.isTrue() && !subject.isTrue()) ? fallback.orElse(Text{}) : subject;
}

Value attribute(const Value& subject, const Arguments& arguments) {
    const auto [name] = arguments.bind("name");
    return findAttribute(subject, name->text()).value_or(Undefined{name->text()});
}

constexpr NamedBuiltin filters[] = {
    {"attr", attribute},
    {"batch", batches},
    {"count", plain<lengthOf>},
    {"d", orDefault},
    {"default", orDefault},
    {"dictsort", sortDict},
    {"first", plain<first>},
    {"groupby", group},
    {"items", plain<pairs>},
    {"join", joined},
    {"last", plain<last>},
    {"length", plain<lengthOf>},
    {"list", plain<itemsOf>},
    {"map", map},
    {"max", extreme<Operator::Greater>},
    {"min", extreme<Operator::Less>},
    {"reject", selected<false, false>},
    {"rejectattr", selected<false, true>},
    {"reverse", plain<reversed>},
    {"select", selected<true, false>},
    {"selectattr", selected<true, true>},
    {"slice", slices},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

Builtin findCollectionFilter(std::string_view name) noexcept {
    return findIn(filters, name);
}

}  // namespace keel::jinja
