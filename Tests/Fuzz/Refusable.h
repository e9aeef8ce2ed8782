#pragma once

#include <stdexcept>

namespace keel::test {

void refusable(const auto& work) try { work(); } catch (const std::runtime_error&) {  // A file's refusal.
} catch (const std::invalid_argument&) {                                              // An argument's.
}

}  // namespace keel::test
