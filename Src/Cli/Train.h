/// What training shares with its footprint. Include it after every standard header.
#pragma once

#include <string>

#include "Cli/Commands.h"
#include "Cli/Running.h"

import Keel.FineTuning;

namespace keel::cli {

FineTuningOptions trainingOptionsOf(const Arguments& arguments, const DeviceSpec& target);

Json sizesOf(const FineTuningPlan& plan);
std::string describe(const FineTuningPlan& plan);

/// Gives each line that the work finds bad a message of its own.
template <class Work>
auto namingBadLines(const Work& work) {
    try {
        return work();
    } catch (const DataError& error) {
        for (const std::string& problem : error.problems()) printMessage("keel: " + problem);
        throw ReportedFailure{};
    }
}

}  // namespace keel::cli
