#pragma once

#include <system_error>
#include <utility>

namespace keel {

/// Adds a thread to a list of them. The system's own error would not say what it had refused.
template <class Threads, class Work>
void startThread(Threads& threads, Work work) try {
    threads.emplace_back(std::move(work));
} catch (const std::system_error& error) {
    throw std::system_error(error.code(), "cannot start a thread");
}

}  // namespace keel
