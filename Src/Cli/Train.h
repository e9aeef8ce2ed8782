/// What training shares with its footprint. Include it after every standard header.
#pragma once

#include <string>

#include "Cli/Commands.h"
#include "Cli/Launch.h"
#include "Cli/Running.h"

import Keel.FineTuning;

namespace keel::cli {

FineTuningOptions trainingOptionsOf(const Arguments& arguments, const DeviceSpec& target);

Json sizesOf(const FineTuningPlan& plan);
std::string describe(const FineTuningPlan& plan);

/// Plans or starts a run. It gives each bad line a message of its own, and explains a budget as it was given.
template <class Work>
auto withTrainingOptions(const Arguments& arguments, const DeviceSpec& target, const Work& work) {
    try {
        return work(trainingOptionsOf(arguments, target));
    } catch (const OverBudget& error) {
        const Budget budget{arguments, target};
        throw OverBudget{budget.whole, error.smallestBytes(), budget.describeHeadroom()};
    } catch (const DataError& error) {
        for (const std::string& problem : error.problems()) printMessage("keel: " + problem);
        if (isLaterRank()) letFirstRankReport();
        throw ReportedFailure{};
    }
}

}  // namespace keel::cli
