#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "Chat/Jinja/Arguments.h"
#include "Chat/Jinja/Value.h"

namespace keel::jinja {

/// The variable `loop`. As in Jinja, an item meets the loop's condition no sooner than it is needed.
class Loop final : public Object, public std::enable_shared_from_this<Loop> {
public:
    using Condition = std::function<bool(const Value& item)>;
    using Recursion = std::function<Text(const Value& items)>;

    /// `items` is a list. Either function may be empty. `level` counts a recursive loop's calls.
    Loop(const Value& items, Condition condition, Recursion recursion, int level);

    /// Moves on to the next item, and returns it.
    std::optional<Value> next();
    /// Lets go of all that refers to the running loop, since a template can keep this object for longer.
    void finish() noexcept;

    std::string_view typeName() const noexcept override { return "LoopContext"; }
    std::optional<Value> attribute(std::string_view name) override;
    bool isCallable() const noexcept override { return true; }
    Value call(const Arguments& arguments) override;

private:
    /// Whether at least this many items meet the condition.
    bool has(std::size_t count);
    const Value& at(std::size_t index) const;
    std::size_t length();
    static Value cycle(const Value& subject, const Arguments& arguments);
    static Value changed(const Value& subject, const Arguments& arguments);

    Value items_;
    Condition condition_;
    Recursion recursion_;
    int level_;
    bool isFiltered_;
    std::size_t tested_ = 0;
    Vector<std::size_t> accepted_;  ///< If there is a condition, the positions of the items that have met it.
    std::size_t index_ = 0;         ///< From 1.
    Value lastSeen_;                ///< By changed().
    bool isFinished_ = false;
};

}  // namespace keel::jinja
