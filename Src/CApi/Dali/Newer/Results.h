/// How failures become results. Include it after every standard header.
#pragma once

#include <dali/dali.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "CApi/Dali/TracedPipeline.h"

namespace keel::capi {

/// A failure whose result no standard exception stands for.
class DaliError : public std::runtime_error {
public:
    DaliError(daliResult_t result, const std::string& message) : std::runtime_error{message}, result_(result) {}

    daliResult_t result() const noexcept { return result_; }

private:
    daliResult_t result_;
};

/// Records the exception that is being handled as this thread's last error.
daliResult_t recordFailure() noexcept;

/// The work may return a result of its own.
template <class Work>
daliResult_t attempt(const Work& work) noexcept try {
    if constexpr (std::is_void_v<std::invoke_result_t<Work>>) {
        work();
        return DALI_SUCCESS;
    } else {
        return work();
    }
} catch (...) {
    return recordFailure();
}

template <class Object>
Object& objectOf(Object* handle) {
    if (handle == nullptr) throw DaliError{DALI_ERROR_INVALID_HANDLE, "the handle is null"};
    return *handle;
}

/// DALI counts a bad pipeline or checkpoint as an invalid operation, and not as a bad argument.
template <class Work>
decltype(auto) asOperation(const Work& work) try {
    return work();
} catch (const std::invalid_argument& error) {
    throw DaliError{DALI_ERROR_INVALID_OPERATION, error.what()};
}

inline const char* nullIfEmpty(const std::string& text) noexcept {
    return text.empty() ? nullptr : text.c_str();
}

}  // namespace keel::capi
