// The functions that Jinja and transformers give every template.
#include <locale.h>

#include <chrono>
#include <cstdint>
#include <ctime>
#include <string>
#include <utility>

#include "Chat/Jinja/Access.h"
#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Library.h"
#include "Chat/Jinja/Printing.h"
#include "Chat/Jinja/Strings.h"

namespace keel::jinja {
namespace {

constexpr std::size_t maxRange = 100'000;  // As in Jinja's sandbox.
constexpr std::size_t maxMessageCharacters = 1000;
constexpr std::size_t maxTimeBytes = 1024;

class Cycler final : public Object, public std::enable_shared_from_this<Cycler> {
public:
    explicit Cycler(const Value& items) : Object(depthAround(items.depth())), items_(items) {}

    std::string_view typeName() const noexcept override { return "Cycler"; }
    std::optional<Value> attribute(std::string_view name) override {
        if (name == "current") return itemOf(items_, position_);
        if (name == "next") return bound(plain<next>, shared_from_this());
        if (name == "reset") return bound(plain<reset>, shared_from_this());
        return std::nullopt;
    }

private:
    static Value next(const Value& subject) {
        auto& self = static_cast<Cycler&>(*subject.asObject());
        return itemOf(self.items_, std::exchange(self.position_, (self.position_ + 1) % lengthOf(self.items_)));
    }
    static Value reset(const Value& subject) {
        static_cast<Cycler&>(*subject.asObject()).position_ = 0;
        return None{};
    }

    Value items_;
    std::size_t position_ = 0;
};

class Joiner final : public Object {
public:
    explicit Joiner(Text separator) : separator_(std::move(separator)) {}

    std::string_view typeName() const noexcept override { return "Joiner"; }
    bool isCallable() const noexcept override { return true; }
    Value call(const Arguments&) override { return std::exchange(isUsed_, true) ? separator_ : Text{}; }

private:
    Text separator_;
    bool isUsed_ = false;
};

Dict dictOf(const Arguments& arguments) {
    if (arguments.positional.size() > 1) raise("expected at most 1 argument; found {}", arguments.positional.size());
    Dict dict;
    for (const Value& source : arguments.positional) {
        source.requireDefined();
        for (const Value& entry : source.asDict() != nullptr ? pairsOf(source.dict()) : itemsOf(source)) {
            const Values pair = itemsOf(entry);
            if (pair.size() != 2) raise("expected a key and a value; found {} items", pair.size());
            dict.set(pair[0], pair[1]);
        }
    }
    for (const auto& [key, value] : arguments.named) dict.set(key, value);
    return dict;
}

Value makeDict(const Value&, const Arguments& arguments) {
    return dictOf(arguments);
}

Value makeNamespace(const Value&, const Arguments& arguments) {
    return make<Namespace>(dictOf(arguments));
}

Value makeCycler(const Value&, const Arguments& arguments) {
    if (arguments.positional.empty()) raise("a cycler needs at least one item");
    return make<Cycler>(Value{arguments.positional});
}

Value makeJoiner(const Value&, const Arguments& arguments) {
    const auto [separator] = arguments.bind("sep");
    return make<Joiner>(str(separator.orElse(Text{", "})));
}

Value makeRange(const Value&, const Arguments& arguments) {
    const auto [first, second, third] = arguments.bind("start", "stop", "step");
    const bool hasStart = second.value != nullptr;
    const std::int64_t stop = (hasStart ? second : first)->integer();
    const std::int64_t step = third.integerOr(1);
    if (step == 0) raise("a range's step is zero");
    Values items;
    for (std::int64_t i = hasStart ? first->integer() : 0; step > 0 ? i < stop : i > stop;) {
        if (items.size() == maxRange) throw LimitError{formatted("it goes past the limit of {} in a range", maxRange)};
        items.emplace_back(i);
        if (__builtin_add_overflow(i, step, &i)) break;
    }
    return {std::move(items), SequenceKind::Range};
}

Value raiseException(const Value&, const Arguments& arguments) {
    const auto [message] = arguments.bind("message");
    const Text text = str(*message);
    raise("{}", text.view().substr(0, offsetOfCharacter(text.view(), maxMessageCharacters)));
}

/// Like Python, it gives the local time, with English names and no zone. A subject stands in for the clock.
Value formatNow(const Value& stoppedAt, const Arguments& arguments) {
    const auto [format] = arguments.bind("format");
    Budget::spend(maxTimeBytes);
    using Clock = std::chrono::system_clock;
    const bool isStopped = !stoppedAt.is<Undefined>();
    const Clock::time_point now = isStopped ? Clock::time_point{} : Clock::now();
    const std::time_t seconds = isStopped ? stoppedAt.integer() : Clock::to_time_t(now);
    std::tm local{};
    (isStopped ? gmtime_r : localtime_r)(&seconds, &local);

    const std::string_view given = format->text().view();
    if (given.size() > maxTimeBytes) lacks("so long a format for a time");
    std::string pattern = " ";  // So that an empty result means that there was no room.
    for (std::size_t i = 0; i < given.size(); ++i) {
        const std::string_view code = given.substr(i, given[i] == '%' ? 2 : 1);
        i += code.size() - 1;
        if (code == "%f") {
            pattern += formatted("{:06}", now.time_since_epoch() / std::chrono::microseconds{1} % 1'000'000);
        } else if (code != "%z" && code != "%Z") {
            pattern += code;
        }
    }
    static const locale_t english = newlocale(LC_ALL_MASK, "C", nullptr);
    std::string time(4 * maxTimeBytes, '\0');
    time.resize(strftime_l(time.data(), time.size(), pattern.c_str(), &local, english));
    if (time.empty()) lacks("so long a format for a time");
    return Text{formats::repairUtf8(time.substr(1)), format->text().origin()};
}

Value makeFiller(const Value&, const Arguments&) {
    lacks("the function 'lipsum'");
}

constexpr NamedBuiltin globals[] = {
    {"cycler", makeCycler}, {"dict", makeDict},           {"joiner", makeJoiner},
    {"lipsum", makeFiller}, {"namespace", makeNamespace}, {"raise_exception", raiseException},
    {"range", makeRange},   {"strftime_now", formatNow},
};

void requirePublic(const Value& name) {
    if (name.asText() != nullptr && name.text().view().starts_with('_')) {
        raise("a namespace's attribute may not start with '_'");
    }
}

}  // namespace

std::optional<Value> findGlobal(std::string_view name) {
    const Builtin function = findIn(globals, name);
    return function != nullptr ? std::optional{bound(function)} : std::nullopt;
}

Value stoppedClock(std::int64_t localSeconds) {
    return bound(formatNow, Value{localSeconds});
}

Namespace::Namespace(Dict attributes) : Object(attributes.depth()), attributes_(std::move(attributes)) {
    for (const auto& [name, value] : attributes_) requirePublic(name);
}

std::optional<Value> Namespace::attribute(std::string_view name) {
    const Value* const found = attributes_.find(name);
    return found != nullptr ? std::optional{*found} : std::nullopt;
}

Text Namespace::describe() {
    return Text{"<Namespace "} + repr(attributes_) + Text{">"};
}

void Namespace::set(const Text& name, Value value) {
    requirePublic(name);
    attributes_.set(name, std::move(value));
}

}  // namespace keel::jinja
