#include "Pipeline/Failures.h"

#include <stdexcept>
#include <string>
#include <utility>

import Keel.Compute;

namespace keel::pipeline {
namespace {

class RewordedOutOfMemory final : public OutOfMemory {
public:
    RewordedOutOfMemory(const OutOfMemory& cause, std::string message)
        : OutOfMemory(cause), message_(std::move(message)) {}

    const char* what() const noexcept override { return message_.c_str(); }

private:
    std::string message_;
};

}  // namespace

bool isDeviceFailure(const std::exception& error) noexcept {
    return dynamic_cast<const OutOfMemory*>(&error) != nullptr ||
           dynamic_cast<const FatalDeviceError*>(&error) != nullptr;
}

void rethrowAt(const std::string& place) {
    const auto placed = [&](const std::exception& error) { return place + ": " + error.what(); };
    try {
        throw;
    } catch (const OutOfMemory& error) {
        throw RewordedOutOfMemory(error, placed(error));
    } catch (const FatalDeviceError& error) {
        throw FatalDeviceError(placed(error));
    } catch (const std::invalid_argument& error) {
        throw std::invalid_argument(placed(error));
    } catch (const std::runtime_error& error) {
        throw std::runtime_error(placed(error));
    }
}

void throwOutOfMemory(int gpu, const std::string& message) {
    throw RewordedOutOfMemory({DeviceId::cuda(gpu), MemoryKind::Device, 0, 0}, message);
}

}  // namespace keel::pipeline
