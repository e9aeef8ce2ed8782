#pragma once

#include <exception>
#include <string>

namespace keel::pipeline {

/// OutOfMemory and FatalDeviceError, for which no data is to blame. Callers act on their types, so nothing may turn
/// them into another.
bool isDeviceFailure(const std::exception& error) noexcept;

/// Throws the exception that is being handled again, as "PLACE: MESSAGE". A device's failure keeps its type, and any
/// other std::invalid_argument or std::runtime_error stays one. The rest pass unchanged.
[[noreturn]] void rethrowAt(const std::string& place);

}  // namespace keel::pipeline
