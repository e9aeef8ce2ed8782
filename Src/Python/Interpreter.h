/// Living beside Python's threads, signals and exit.
///
/// Two rules keep this free of deadlocks. Keel's threads never take the GIL, and own no Python object. A Python thread
/// never waits for Keel while it has the GIL.
#pragma once

#include <Python.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <utility>

namespace keel::python {

/// How long a wait may go without a call to checkInterrupts().
inline constexpr std::chrono::milliseconds pollInterval{50};

/// Call it once, on import.
void watchInterpreter();

/// Lets other Python threads run while it lives. The process does not exit meanwhile.
class ReleasedGil {
public:
    ReleasedGil() noexcept;
    ReleasedGil(const ReleasedGil&) = delete;
    ReleasedGil& operator=(const ReleasedGil&) = delete;
    ~ReleasedGil();
};

/// Takes the GIL back for a while, on a thread that has released it.
class RetakenGil {
public:
    RetakenGil() noexcept;
    RetakenGil(const RetakenGil&) = delete;
    RetakenGil& operator=(const RetakenGil&) = delete;
    ~RetakenGil();
};

template <class Work>
auto withoutGil(const Work& work) {
    const ReleasedGil released;
    return work();
}

/// For long work without the GIL, which may call it as often as it likes. On the main thread it runs Python's signal
/// handlers, and throws what they raise. On any other it throws once the process is exiting.
void checkInterrupts();

/// The part of Held that is the same for every type.
class Tenure {
public:
    explicit Tenure(std::shared_ptr<void> object);
    Tenure(Tenure&& other) noexcept;
    ~Tenure();

private:
    std::uint64_t number_;
};

/// Owns something that has threads or a device's memory, for a Python object. It is destroyed without the GIL, and at
/// the latest when Python has finished, newest first. The child of a fork, which lacks its threads, never destroys it.
template <class T>
class Held {
public:
    explicit Held(std::shared_ptr<T> object) : object_(object.get()), tenure_(std::move(object)) {}

    T* operator->() const noexcept { return object_; }
    T& operator*() const noexcept { return *object_; }

private:
    T* object_;
    Tenure tenure_;
};

}  // namespace keel::python
