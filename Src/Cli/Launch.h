/// Commands that mpirun or srun has started in several processes.
#pragma once

#include <functional>

#include "Cli/Arguments.h"

namespace keel::cli {

/// Whether this process is one of several, and not the first, which speaks for them all.
bool isLaterRank();
/// A launcher ends every process once one fails, so one that has nothing to say gives the first a moment.
void letFirstRankReport();

/// Runs a command that uses a device. Under a launcher it joins the other ranks first, and a failure ends them all.
/// The later ranks then only follow the first one's language model, unless the command trains.
void runOnRanks(const Arguments& arguments, const std::function<void(const Arguments&)>& command);
/// Runs a command that needs no device, which the later ranks leave to the first.
void runOnFirstRank(const Arguments& arguments, const std::function<void(const Arguments&)>& command);

}  // namespace keel::cli
