#include "Chat/Jinja/Budget.h"

#include "Chat/Jinja/Error.h"

namespace keel::jinja {
namespace {

thread_local Budget* current = nullptr;

constexpr std::size_t allocatorOverhead = 16;

[[noreturn]] void exceed(std::int64_t limit, const char* unit) {
    throw LimitError{formatted("it goes past the limit of {} {}", limit, unit)};
}

}  // namespace

Budget::Budget(std::int64_t steps) noexcept : outer_(std::exchange(current, this)), maxSteps_(steps) {}

Budget::~Budget() {
    current = outer_;
}

void Budget::spend(std::size_t steps) {
    Budget* const budget = current;
    if (budget == nullptr) return;
    if (std::cmp_greater(steps, budget->maxSteps_ - budget->steps_)) exceed(budget->maxSteps_, "steps");
    budget->steps_ += static_cast<std::int64_t>(steps);
}

void Budget::take(std::size_t bytes) {
    if (current == nullptr) return;
    if (std::cmp_greater(bytes, maxMemoryBytes - current->bytes_)) exceed(maxMemoryBytes >> 20, "MiB of memory");
    spend(2 + bytes / 32);
    current->bytes_ += static_cast<std::int64_t>(bytes + allocatorOverhead);
}

void Budget::giveBack(std::size_t bytes) noexcept {
    if (current != nullptr) current->bytes_ -= static_cast<std::int64_t>(bytes + allocatorOverhead);
}

Budget::Level::Level() {
    if (current == nullptr) return;
    spend();
    if (current->depth_ == maxRunDepth) exceed(maxRunDepth, "levels of recursion");
    ++current->depth_;
}

Budget::Level::~Level() {
    if (current != nullptr) --current->depth_;
}

}  // namespace keel::jinja
