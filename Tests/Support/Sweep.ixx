module;

#include <functional>
#include <vector>

export module Keel.Test.Sweep;

export import Keel.Test;

export namespace keel::test {

/// Its numbers must be the same after any failure.
using Scenario = std::function<std::vector<double>(IExecutionContext&)>;

/// Runs a scenario with its first request to the system failing, then its second, and so on until none fails.
void sweep(DeviceId device, const Scenario& scenario);
/// Fails each large `new` in turn.
void sweepHeap(const Scenario& scenario, bool lasts);

}  // namespace keel::test
