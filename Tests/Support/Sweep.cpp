module;

#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "Support/Checks.h"
#include "Support/Faults.h"

module Keel.Test.Sweep;

import Keel.Test;

namespace keel::test {
namespace {

using Numbers = std::vector<double>;

bool namesTheCause(const FaultAt& fault, const std::runtime_error& error) {
    const auto says = [&](std::string_view words) {
        return std::string_view{error.what()}.find(words) != std::string_view::npos;
    };
    const bool isOutOfMemory = dynamic_cast<const OutOfMemory*>(&error) != nullptr;  // As CUDA's handles are refused.
    const bool isAboutHandle = says("Too many open files") || says("cannot start a thread") || isOutOfMemory;
    return (fault.hasStruck(Fault::Allocation) && isOutOfMemory) ||
           (fault.hasStruck(Fault::Read) && says("Input/output error") && says("/")) ||
           (fault.hasStruck(Fault::Handle) && isAboutHandle);
}

/// Returns whether the fault struck. Whatever Keel recovers from must leave the result as it is.
bool runWithFault(DeviceId device, const Scenario& scenario, const Numbers& expected, std::int64_t call, bool lasts) {
    std::unique_ptr<IExecutionContext> context;
    std::optional<FaultAt> fault{std::in_place, call, lasts};
    try {
        context = makeContext(device);
        const Numbers found = scenario(*context);
        CHECK(found == expected);
        return fault->hasStruck();
    } catch (const std::runtime_error& error) {
        CAPTURE(error.what());
        CHECK(namesTheCause(*fault, error));
    }
    fault.reset();
    if (!context) context = makeContext(device);
    CHECK(scenario(*context) == expected);
    return true;
}

}  // namespace

void sweepHeap(const Scenario& scenario, bool lasts) {
    const Numbers expected = scenario(*makeContext(Cpu::id));
    const std::int64_t resources = liveResources();
    const std::int64_t calls = [&] {
        const FaultAt never{INT64_MAX, false, Fault::LargeNew};
        scenario(*makeContext(Cpu::id));
        return INT64_MAX - never.callsBeforeStriking();
    }();
    REQUIRE(calls > 0);
    for (std::int64_t call = 0; call < calls; ++call) {
        CAPTURE(call, calls, lasts);
        std::unique_ptr<IExecutionContext> context;
        Numbers found;
        try {
            const FaultAt fault{call, lasts, Fault::LargeNew};
            context = makeContext(Cpu::id);
            found = scenario(*context);
        } catch (const std::bad_alloc&) {
            if (!context) context = makeContext(Cpu::id);
            found = scenario(*context);
        }
        CHECK(found == expected);
        context.reset();
        REQUIRE(liveResources() == resources);
    }
}

void sweep(DeviceId device, const Scenario& scenario) {
    const Numbers expected = scenario(*contextOn(device));
    REQUIRE_FALSE(expected.empty());
    const std::int64_t resources = liveResources();
    const bool lasts = GENERATE(false, true);
    if (device.type == DeviceType::Cpu) sweepHeap(scenario, lasts);
    for (std::int64_t call = 0;; ++call) {
        CAPTURE(call, lasts);
        const bool struck = runWithFault(device, scenario, expected, call, lasts);
        REQUIRE(liveResources() == resources);
        if (struck) continue;
        CHECK(call > 2);
        return;
    }
}

}  // namespace keel::test
