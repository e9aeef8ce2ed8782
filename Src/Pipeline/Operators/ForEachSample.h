#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "Pipeline/BatchOperator.h"
#include "Pipeline/Failures.h"

namespace keel::pipeline {

/// Returns body(), and turns its complaints about the data into a SampleError.
template <class Body>
decltype(auto) blameSample(std::size_t sample, const Body& body) {
    try {
        return body();
    } catch (const SampleError&) {
        throw;
    } catch (const std::runtime_error& error) {
        if (isDeviceFailure(error)) throw;
        throw SampleError(sample, error.what());
    } catch (const std::invalid_argument& error) {
        throw SampleError(sample, error.what());
    }
}

/// Calls body(sample, thread) for the whole batch on the workspace's threads, and throws for the first that failed.
template <class Body>
void forEachSample(const Workspace& workspace, const Body& body) {
    const auto blamed = [&](std::size_t sample, int thread) { blameSample(sample, [&] { body(sample, thread); }); };
    workspace.kernel.cpu.threads->forEach(static_cast<std::int64_t>(workspace.batchSize), blamed);
}

}  // namespace keel::pipeline
