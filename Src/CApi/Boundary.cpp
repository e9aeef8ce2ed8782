#include <array>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>
#include <stdexcept>

#include "CApi/Boundary.h"

namespace keel::capi {
namespace {

// Of a fixed size, so that a lack of memory can be reported too.
thread_local std::array<char, 8192> lastError;

KeelStatus report(KeelStatus status, const char* message) noexcept {
    std::snprintf(lastError.data(), lastError.size(), "%s", message);
    return status;
}

}  // namespace

KeelStatus reportFailure() noexcept {
    try {
        throw;
    } catch (const FatalDeviceError& error) {
        return report(KEEL_DEVICE_LOST, error.what());
    } catch (const RankFailed& error) {
        return report(KEEL_RANK_FAILED, error.what());
    } catch (const OutOfMemory& error) {
        return report(KEEL_OUT_OF_MEMORY, error.what());
    } catch (const std::bad_alloc&) {
        return report(KEEL_OUT_OF_MEMORY, "the host is out of memory");
    } catch (const QueueFull& error) {
        return report(KEEL_BUSY, error.what());
    } catch (const BatchError& error) {
        return report(KEEL_BATCH_FAILED, error.what());
    } catch (const std::invalid_argument& error) {
        return report(KEEL_INVALID_ARGUMENT, error.what());
    } catch (const std::out_of_range& error) {
        return report(KEEL_INVALID_ARGUMENT, error.what());
    } catch (const std::length_error& error) {
        return report(KEEL_INVALID_ARGUMENT, error.what());
    } catch (const std::logic_error& error) {
        return report(KEEL_INVALID_STATE, error.what());
    } catch (const std::exception& error) {
        return report(KEEL_FAILED, error.what());
    } catch (...) {
        return report(KEEL_FAILED, "a callback or a plugin threw an exception of an unknown type");
    }
}

std::size_t checkedSize(std::size_t size, std::string_view what) {
    constexpr std::size_t largest = 1024;
    if (size > sizeof size && size <= largest && size % sizeof size == 0) return size;
    throw std::invalid_argument(formatted("'{}' gives its size as {}: declare it with KEEL_INIT", what, size));
}

std::int32_t choiceOf(std::int32_t value, std::int32_t last, std::string_view what) {
    if (value >= 0 && value <= last) return value;
    throw std::invalid_argument(formatted("'{}' is {}; expected 0 to {}", what, value, last));
}

}  // namespace keel::capi

const char* keelVersion() {
    return KEEL_VERSION;
}

const char* keelLastError() {
    return keel::capi::lastError.data();
}

void keelFree(void* result) {
    std::free(result);
}
