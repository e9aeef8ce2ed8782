#pragma once

#include <exception>

#include "Cli/Arguments.h"

namespace keel::cli {

/// Throws if the input is bad or the work fails.
void runCommand(const Arguments& arguments);

/// The command has said what failed, and only its exit status is left to give.
struct ReportedFailure : std::exception {
    explicit ReportedFailure(int exitStatus = 1) noexcept : status(exitStatus) {}

    int status;
};

// The commands that plan or run a model.

void footprint(const Arguments& arguments);
void generate(const Arguments& arguments);
void chat(const Arguments& arguments);
void serve(const Arguments& arguments);
void score(const Arguments& arguments);
void embed(const Arguments& arguments);
void classify(const Arguments& arguments);
void rerank(const Arguments& arguments);
void quantize(const Arguments& arguments);
void train(const Arguments& arguments);

}  // namespace keel::cli
