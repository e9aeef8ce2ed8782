// Results, and the calls that belong to no handle.

#include <algorithm>
#include <array>
#include <cstdio>
#include <exception>
#include <new>
#include <stdexcept>
#include <system_error>

#include "CApi/Dali/Newer/Results.h"

using namespace keel;
using namespace keel::capi;

namespace {

struct Wording {
    daliResult_t result;
    const char* name;
    const char* description;
};

constexpr std::array wordings{
    Wording{DALI_SUCCESS, "DALI_SUCCESS", "The call succeeded."},
    Wording{DALI_NO_DATA, "DALI_NO_DATA", "The call succeeded, and had nothing to give."},
    Wording{DALI_NOT_READY, "DALI_NOT_READY", "The object is not ready yet."},
    Wording{DALI_ERROR, "DALI_ERROR", "The call failed."},
    Wording{DALI_ERROR_INVALID_HANDLE, "DALI_ERROR_INVALID_HANDLE", "A handle is not valid."},
    Wording{DALI_ERROR_INVALID_ARGUMENT, "DALI_ERROR_INVALID_ARGUMENT", "An argument is not valid."},
    Wording{DALI_ERROR_INVALID_TYPE, "DALI_ERROR_INVALID_TYPE", "A type is not valid."},
    Wording{DALI_ERROR_INVALID_OPERATION, "DALI_ERROR_INVALID_OPERATION", "The operation could not be done."},
    Wording{DALI_ERROR_OUT_OF_RANGE, "DALI_ERROR_OUT_OF_RANGE", "An index is out of range."},
    Wording{DALI_ERROR_INVALID_KEY, "DALI_ERROR_INVALID_KEY", "Nothing has that name."},
    Wording{DALI_ERROR_SYSTEM, "DALI_ERROR_SYSTEM", "The operating system reported a failure."},
    Wording{DALI_ERROR_PATH_NOT_FOUND, "DALI_ERROR_PATH_NOT_FOUND", "A path does not exist."},
    Wording{DALI_ERROR_IO_ERROR, "DALI_ERROR_IO_ERROR", "Reading or writing failed."},
    Wording{DALI_ERROR_TIMEOUT, "DALI_ERROR_TIMEOUT", "The time ran out."},
    Wording{DALI_ERROR_OUT_OF_MEMORY, "DALI_ERROR_OUT_OF_MEMORY", "The memory ran out."},
    Wording{DALI_ERROR_INTERNAL, "DALI_ERROR_INTERNAL", "The library or a plugin has a fault."},
    Wording{DALI_ERROR_UNLOADING, "DALI_ERROR_UNLOADING", "The library has shut down."},
    Wording{DALI_ERROR_CUDA_ERROR, "DALI_ERROR_CUDA_ERROR", "A CUDA call failed."},
};

Wording wordingOf(daliResult_t result) {
    const auto found = std::ranges::find(wordings, result, &Wording::result);
    return found != wordings.end() ? *found : Wording{result, "<invalid>", "<invalid>"};
}

thread_local daliResult_t lastResult = DALI_SUCCESS;
// Of a fixed size, so that a lack of memory can be reported too.
thread_local std::array<char, 8192> lastMessage;

daliResult_t record(daliResult_t result, const char* message) noexcept {
    std::snprintf(lastMessage.data(), lastMessage.size(), "%s", message);
    return lastResult = result;
}

}  // namespace

daliResult_t keel::capi::recordFailure() noexcept try { throw; } catch (const DaliError& error) {
    return record(error.result(), error.what());
} catch (const FatalDeviceError& error) {
    return record(DALI_ERROR_CUDA_ERROR, error.what());
} catch (const OutOfMemory& error) {
    return record(DALI_ERROR_OUT_OF_MEMORY, error.what());
} catch (const std::bad_alloc&) {
    return record(DALI_ERROR_OUT_OF_MEMORY, "the host is out of memory");
} catch (const std::invalid_argument& error) {
    return record(DALI_ERROR_INVALID_ARGUMENT, error.what());
} catch (const std::out_of_range& error) {
    return record(DALI_ERROR_OUT_OF_RANGE, error.what());
} catch (const std::system_error& error) {
    return record(DALI_ERROR_SYSTEM, error.what());
} catch (const std::exception& error) {
    return record(DALI_ERROR_INVALID_OPERATION, error.what());
} catch (...) {
    return record(DALI_ERROR_INTERNAL, "a plugin threw an exception of an unknown type");
}

daliResult_t daliGetLastError() {
    return lastResult;
}

const char* daliGetLastErrorMessage() {
    return lastMessage.data();
}

void daliClearLastError() {
    record(DALI_SUCCESS, "");
}

const char* daliGetErrorName(daliResult_t result) {
    return wordingOf(result).name;
}

const char* daliGetErrorDescription(daliResult_t result) {
    return wordingOf(result).description;
}

daliResult_t daliInit() {
    return DALI_SUCCESS;
}

daliResult_t daliShutdown() {
    return DALI_SUCCESS;
}

daliResult_t daliPreallocateDeviceMemory2(size_t bytes, int device) {
    return attempt([&] { tryAllocation(bytes, MemoryKind::Device, device); });
}

daliResult_t daliPreallocatePinnedMemory2(size_t bytes) {
    return attempt([&] { tryAllocation(bytes, MemoryKind::Pinned, -1); });
}

daliResult_t daliReleaseUnusedMemory2() {
    return DALI_SUCCESS;
}
