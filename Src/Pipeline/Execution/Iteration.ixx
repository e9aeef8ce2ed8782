/// What one batch carries through the stages.
module;

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "Pipeline/Execution/Batch.h"
#include "Pipeline/Execution/Program.h"
#include "Pipeline/Execution/Streams.h"

module Keel.Pipeline:Iteration;

import Keel.Compute;

namespace keel::pipeline {

/// A batch that the caller has fed, and the buffer for a copy of it.
struct FedBatch {
    Batch batch;
    Buffer buffer;
    bool isRepeated = false;  ///< Whether it may serve more than one batch.
    std::optional<StreamMark> arrived;
    std::vector<StreamMark> users;  ///< Enqueued work that may still touch the buffer.

    /// An input that repeats its last batch would gather users without end, so those that have finished are dropped.
    void addUser(const StreamMark& user) {
        dropFinishedUsers();
        users.push_back(user);
    }
    void dropFinishedUsers() {
        std::erase_if(users, [](const StreamMark& user) { return user.isPassed(); });
    }
};

/// The executor's lock guards it, except while a stage runs it.
struct Iteration {
    std::uint64_t number = 0;
    std::uint64_t firstSample = 0;
    std::uint64_t seed = 0;
    std::size_t batchSize = 0;  ///< Zero until it has its inputs.
    Places places;              ///< All of them.

    std::vector<Batch> batches;                              ///< For each of the program's values.
    std::map<std::size_t, std::shared_ptr<FedBatch>> feeds;  ///< By value.
    std::map<std::string, std::string> states;               ///< Of the operators, after this batch.
    std::exception_ptr failure;

    std::size_t stagesRun = 0;
    std::optional<StreamMark> done;                  ///< The end of the device stage's work.
    std::array<std::vector<StreamMark>, 2> readers;  ///< The caller's work on each stage's outputs.
    std::vector<Buffer> ownBuffers;                  ///< Taken out of their rings, because the caller held on to them.
    bool isReleased = false;

    std::vector<StreamMark>& readersOf(StageKind stage) { return readers[static_cast<int>(stage)]; }

    /// Keeps the first failure, unless the GPU turns out to be lost, which may be its cause and ends more than a batch.
    template <class Work>
    void attempt(const Work& work) noexcept {
        try {
            work();
        } catch (const FatalDeviceError&) {
            failure = std::current_exception();
        } catch (...) {
            if (!failure) failure = std::current_exception();
        }
    }
};

}  // namespace keel::pipeline
