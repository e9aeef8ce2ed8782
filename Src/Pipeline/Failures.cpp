#include "Pipeline/Failures.h"

#include <stdexcept>
#include <string>

#include "Compute/OverCap.h"

import Keel.Compute;

namespace keel::pipeline {

bool isDeviceFailure(const std::exception& error) noexcept {
    return dynamic_cast<const OutOfMemory*>(&error) != nullptr ||
           dynamic_cast<const FatalDeviceError*>(&error) != nullptr;
}

void rethrowAt(const std::string& place) {
    const auto placed = [&](const std::exception& error) { return place + ": " + error.what(); };
    try {
        throw;
    } catch (const OutOfMemory& error) {
        if (const OverCap* const cap = capBehind(error))
            throwOverCap(OutOfMemory{placed(error), error.wantedBytes(), error.freeBytes()}, *cap);
        throw OutOfMemory(placed(error), error.wantedBytes(), error.freeBytes());
    } catch (const FatalDeviceError& error) {
        throw FatalDeviceError(placed(error));
    } catch (const std::invalid_argument& error) {
        throw std::invalid_argument(placed(error));
    } catch (const std::runtime_error& error) {
        throw std::runtime_error(placed(error));
    }
}

}  // namespace keel::pipeline
