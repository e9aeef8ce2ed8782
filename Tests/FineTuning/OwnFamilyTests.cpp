// The sample's family, which knows nothing of training.

#include "FineTuning/RecordedRun.h"

import Opt;

using namespace keel;
using namespace keel::test;

TEMPLATE_TEST_CASE("An application's own family follows PyTorch's losses, and PEFT's", "[training]", Cpu, Cuda) {
    RecordedRun run = RecordedRun::of("opt", GENERATE(false, true), {optFamily()});
    run.options.recomputedBlocks = 1;
    run.checkFollowed(*contextOn(TestType::id), 1e-3);
}
