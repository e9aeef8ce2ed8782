#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace keel::jinja {

inline constexpr std::size_t maxSourceBytes = std::size_t{1} << 20;
inline constexpr std::size_t maxTextBytes = std::size_t{64} << 20;  // Of any string, and so of the output.
inline constexpr std::int64_t maxMemoryBytes = std::int64_t{512} << 20;
inline constexpr int maxSyntaxDepth = 200;
inline constexpr int maxValueDepth = 200;
inline constexpr int maxRunDepth = 1000;  // Of the statements, expressions and calls that are under way.

/// The time, memory and stack that this thread's template may use, for as long as this object lives. A step is about
/// the work of evaluating one expression. Going past a limit throws LimitError.
///
/// Values charge it through their allocator, so no operation can forget to pay for what it makes.
class Budget {
public:
    explicit Budget(std::int64_t steps) noexcept;
    Budget(const Budget&) = delete;
    Budget& operator=(const Budget&) = delete;
    ~Budget();

    // These do nothing on a thread that has no budget.

    static void spend(std::size_t steps = 1);
    /// For bytes that are copied or compared in bulk.
    static void spendOnBytes(std::size_t bytes) { spend(1 + bytes / 64); }
    /// For bytes that are looked at one by one.
    static void spendOnCharacters(std::size_t bytes) { spend(1 + bytes / 4); }
    static void take(std::size_t bytes);
    static void giveBack(std::size_t bytes) noexcept;

    /// One step, and one level of recursion.
    class Level {
    public:
        Level();
        Level(const Level&) = delete;
        Level& operator=(const Level&) = delete;
        ~Level();
    };

private:
    Budget* outer_;
    std::int64_t maxSteps_;
    std::int64_t steps_ = 0;
    std::int64_t bytes_ = 0;
    int depth_ = 0;
};

template <class T>
struct Metered {
    using value_type = T;

    Metered() = default;
    template <class Other>
    explicit Metered(const Metered<Other>&) noexcept {}

    T* allocate(std::size_t count) {
        Budget::take(count * sizeof(T));
        return std::allocator<T>{}.allocate(count);
    }
    void deallocate(T* memory, std::size_t count) noexcept {
        Budget::giveBack(count * sizeof(T));
        std::allocator<T>{}.deallocate(memory, count);
    }
    bool operator==(const Metered&) const = default;
};

template <class T>
using Vector = std::vector<T, Metered<T>>;

template <class T, class... Arguments>
std::shared_ptr<T> make(Arguments&&... arguments) {
    return std::allocate_shared<T>(Metered<T>{}, std::forward<Arguments>(arguments)...);
}

}  // namespace keel::jinja
