// The histogram as a plugin, for pipelines to load.

#include <Keel/Kernel.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "Histogram.h"

namespace {

std::unique_ptr<keel::BatchOperator> makeHistogram(const keel::OperatorSetup& setup) {
    const std::int64_t bins = setup.integer("bins", 256);
    if (bins < 1 || bins > 256) keel::OperatorSetup::refuse("bins", "must be from 1 to 256");
    return std::make_unique<Histogram>(static_cast<int>(bins));
}

std::vector<keel::OperatorType> operatorTypes() {
    return {{.name = "Histogram", .make = makeHistogram, .parameters = {{"bins", keel::Parameter::Integer}}}};
}

}  // namespace

KEEL_PLUGIN(operatorTypes)
