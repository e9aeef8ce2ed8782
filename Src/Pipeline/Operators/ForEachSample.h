#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <stdexcept>

#include "Pipeline/BatchOperator.h"

namespace keel::pipeline {

/// Returns body(), and turns its complaints about the data into a SampleError.
template <class Body>
decltype(auto) blameSample(std::size_t sample, const Body& body) {
    try {
        return body();
    } catch (const SampleError&) {
        throw;
    } catch (const std::runtime_error& error) {
        throw SampleError(sample, error.what());
    } catch (const std::invalid_argument& error) {
        throw SampleError(sample, error.what());
    }
}

/// Calls body(sample, thread) for the whole batch on the workspace's threads, and throws for the first that failed.
template <class Body>
void forEachSample(const Workspace& workspace, const Body& body) {
    std::mutex mutex;
    std::exception_ptr failure;
    std::size_t failed = SIZE_MAX;
    workspace.kernel.cpu.threads->forEach(static_cast<std::int64_t>(workspace.batchSize),
                                          [&](std::size_t sample, int thread) {
                                              try {
                                                  blameSample(sample, [&] { body(sample, thread); });
                                              } catch (...) {
                                                  const std::scoped_lock lock{mutex};
                                                  if (sample > failed) return;
                                                  failed = sample;
                                                  failure = std::current_exception();
                                              }
                                          });
    if (failure) std::rethrow_exception(failure);
}

}  // namespace keel::pipeline
