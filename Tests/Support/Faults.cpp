#include "Support/Faults.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <filesystem>
#include <new>
#include <string>
#include <system_error>

#include "Support/Syncs.h"

namespace keel::test {
namespace {

// Relaxed, so that counting orders no threads and hides no race from the sanitizer.
constexpr auto relaxed = std::memory_order_relaxed;
std::atomic<unsigned> armed{0};
std::atomic<bool> lasting{false};
std::atomic<std::int64_t> callsLeft{0};
std::atomic<unsigned> struck{0};
std::atomic<std::int64_t> live{0};
std::atomic<std::size_t> heapBytes{0};

unsigned bitOf(Fault kind) {
    return 1U << static_cast<unsigned>(kind);
}

}  // namespace

FaultAt::FaultAt(std::int64_t call, bool lasts, std::optional<Fault> only) noexcept {
    callsLeft = call;
    lasting = lasts;
    struck = 0;
    armed = only ? bitOf(*only) : bitOf(Fault::New) - 1;
}

FaultAt::~FaultAt() {
    armed = 0;
}

bool FaultAt::hasStruck(Fault kind) const noexcept {
    return (struck & bitOf(kind)) != 0;
}

bool FaultAt::hasStruck() const noexcept {
    return struck != 0;
}

std::int64_t FaultAt::callsBeforeStriking() const noexcept {
    return callsLeft;
}

bool strikes(Fault kind) noexcept {
    if ((armed.load(relaxed) & bitOf(kind)) == 0) return false;
    const std::int64_t left = callsLeft.fetch_sub(1, relaxed);
    if (left > 0 || (left < 0 && !lasting.load(relaxed))) return false;
    struck.fetch_or(bitOf(kind), relaxed);
    return true;
}

void countLive(int change) noexcept {
    live.fetch_add(change, relaxed);
}

std::int64_t liveResources() {
    std::int64_t files = 0;
    for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
        std::error_code gone;
        files += is_regular_file(entry.path(), gone) ? 1 : 0;  // The driver keeps devices and pipes of its own.
    }
    return live + files;
}

std::size_t heapBytesRequested() noexcept {
    return heapBytes;
}

}  // namespace keel::test

using keel::test::countLive;
using keel::test::Fault;
using keel::test::strikes;

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker chooses these names.
extern "C" {
int __real_open(const char* path, int flags, ...);
decltype(read) __real_read;
decltype(pread) __real_pread;

int __wrap_open(const char* path, int flags, ...) {
    std::va_list rest;
    va_start(rest, flags);
    const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return strikes(Fault::Handle) ? (errno = EMFILE, -1) : __real_open(path, flags, mode);
}
ssize_t __wrap_read(int file, void* to, std::size_t bytes) {
    return strikes(Fault::Read) ? (errno = EIO, -1) : __real_read(file, to, bytes);
}
ssize_t __wrap_pread(int file, void* to, std::size_t bytes, off_t offset) {
    return strikes(Fault::Read) ? (errno = EIO, -1) : __real_pread(file, to, bytes, offset);
}
// No test cuts the power, and a sweep would wait for the disk thousands of times.
int __wrap_fsync(int file) {
    if (keel::test::onSync) keel::test::onSync(std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file)));
    return 0;
}

#if !KEEL_IS_SANITIZED
// A program's own malloc replaces the C library's in every library that it loads.
void* __libc_malloc(std::size_t);
void* malloc(std::size_t size) noexcept {
    return strikes(Fault::Malloc) ? (errno = ENOMEM, nullptr) : __libc_malloc(size);
}
#endif

// The ordinary operator new.
void* __real__Znwm(std::size_t);
void* __wrap__Znwm(std::size_t bytes) {
    if (strikes(Fault::New) || (bytes >= keel::test::largeNewBytes && strikes(Fault::LargeNew))) throw std::bad_alloc{};
    keel::test::heapBytes.fetch_add(bytes, keel::test::relaxed);
    return __real__Znwm(bytes);
}

// The aligned operator new that does not throw, which gives Keel's host blocks.
void* __real__ZnwmSt11align_val_tRKSt9nothrow_t(std::size_t, std::align_val_t, const std::nothrow_t&);
void* __wrap__ZnwmSt11align_val_tRKSt9nothrow_t(std::size_t bytes, std::align_val_t alignment,
                                                const std::nothrow_t& tag) {
    void* const data =
        strikes(Fault::Allocation) ? nullptr : __real__ZnwmSt11align_val_tRKSt9nothrow_t(bytes, alignment, tag);
    countLive(data != nullptr ? 1 : 0);
    return data;
}

// The aligned operator delete without a size. Containers use the one with a size.
void __real__ZdlPvSt11align_val_t(void*, std::align_val_t);
void __wrap__ZdlPvSt11align_val_t(void* data, std::align_val_t alignment) {
    countLive(data != nullptr ? -1 : 0);
    __real__ZdlPvSt11align_val_t(data, alignment);
}

// What starts a std::thread. Its second argument is a unique_ptr, passed by address.
#define KEEL_START_THREAD(prefix) \
    prefix##_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE
void KEEL_START_THREAD(__real_)(void*, void*, void (*)());
void KEEL_START_THREAD(__wrap_)(void* thread, void* state, void (*depend)()) {
    if (strikes(Fault::Handle)) throw std::system_error(EAGAIN, std::generic_category());
    KEEL_START_THREAD(__real_)(thread, state, depend);
}
#undef KEEL_START_THREAD
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
