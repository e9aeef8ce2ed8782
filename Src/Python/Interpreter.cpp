#include "Python/Interpreter.h"

#include <nanobind/nanobind.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <map>
#include <stdexcept>
#include <thread>
#include <utility>

namespace keel::python {
namespace {

using Clock = std::chrono::steady_clock;
using Objects = std::map<std::uint64_t, std::shared_ptr<void>, std::greater<>>;

std::atomic<int> threadsInKeel = 0;
std::atomic<bool> isExiting = false;

thread_local PyThreadState* savedState = nullptr;
thread_local Clock::time_point nextCheck;

// The GIL guards these two.
Objects* heldObjects = new Objects;
std::uint64_t lastNumber = 0;

void releaseGil() noexcept {
    ++threadsInKeel;
    nextCheck = Clock::now() + pollInterval / 2;
    savedState = PyEval_SaveThread();
}

void retakeGil() noexcept {
    --threadsInKeel;
    try {
        PyEval_RestoreThread(std::exchange(savedState, nullptr));
    } catch (...) {
        // At exit, Python ends a daemon thread by unwinding it, which would abort the process on reaching C++.
        while (true) pause();
    }
}

/// Daemon threads keep their objects alive past Python's end. Keel must not still be running when its statics go.
void finish() {
    isExiting = true;
    while (threadsInKeel > 0) std::this_thread::sleep_for(std::chrono::milliseconds{1});
    while (!heldObjects->empty()) heldObjects->erase(heldObjects->begin());
}

void forgetParent() {
    threadsInKeel = 0;
    heldObjects = new Objects;
}

}  // namespace

void watchInterpreter() {
    if (Py_AtExit(finish) != 0 || pthread_atfork(nullptr, nullptr, forgetParent) != 0)
        throw std::runtime_error("cannot register Keel's handlers for exit and fork");
}

ReleasedGil::ReleasedGil() noexcept {
    releaseGil();
}

ReleasedGil::~ReleasedGil() {
    retakeGil();
}

RetakenGil::RetakenGil() noexcept {
    retakeGil();
}

RetakenGil::~RetakenGil() {
    releaseGil();
}

void checkInterrupts() {
    if (isExiting) throw std::runtime_error("Python is exiting");
    // Taking the GIL from a busy thread costs milliseconds, so it is done seldom, and only where handlers run.
    if (savedState == nullptr || Clock::now() < nextCheck) return;
    nextCheck = Clock::now() + pollInterval / 2;
    if (syscall(SYS_gettid) != getpid()) return;

    const RetakenGil retaken;
    if (PyErr_CheckSignals() != 0) throw nanobind::python_error{};
}

Tenure::Tenure(std::shared_ptr<void> object) : number_(++lastNumber) {
    heldObjects->emplace(number_, std::move(object));
}

Tenure::Tenure(Tenure&& other) noexcept : number_(std::exchange(other.number_, 0)) {}

Tenure::~Tenure() {
    if (auto entry = heldObjects->extract(number_)) withoutGil([&] { entry.mapped().reset(); });
}

}  // namespace keel::python
