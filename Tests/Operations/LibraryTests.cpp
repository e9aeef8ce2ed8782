// What Keel leaves to cuBLASLt, and what it must not.

#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Devices/Cuda/CublasLtFaults.h"
#include "Devices/Cuda/ToolkitLibrary.h"
#include "Kernels/Linear/Linear.h"
#include "Operations/Reference.h"
#include "Support/Checks.h"

import Keel.Test.Trial;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

TEST_CASE("The faults in cuBLAS's release notes are recognised", "[operations][library]") {
    CublasLtChoice choice{.algorithm = 66, .splits = 12, .inputs = 12 * 1344, .architecture = 90, .version = 130100};
    choice.hasLargeClusters = true;
    CHECK_FALSE(isKnownFaulty(choice));
    SECTION("an uneven split into whole stages") {
        choice.inputs += 8;
        CHECK(isKnownFaulty(choice));
        choice.splits = 11;
    }
    SECTION("a B200 before CUDA 13.2") {
        choice.architecture = 100;
        CHECK(isKnownFaulty(choice));
        choice.version = 130300;
    }
    SECTION("large clusters under a limit of MPS") {
        choice.hasMpsLimit = true;
        CHECK(isKnownFaulty(choice));
        choice.hasLargeClusters = false;
    }
    SECTION("another algorithm") {
        choice = {.algorithm = 23, .splits = 12, .inputs = 12 * 1344 + 8, .architecture = 100, .version = 120800};
    }
    CHECK_FALSE(isKnownFaulty(choice));
}

// On an H100, cuBLASLt 13.1 would split these 10 and 9 ways, with 8 inputs left over.
TEST_CASE("A library of the toolkit that is absent or too old is named", "[operations][library]") {
    CHECK_REFUSED(ToolkitLibrary("cuAbsent", "libcuabsent.so", "/"), std::runtime_error, "this needs cuAbsent");
    CHECK_REFUSED(ToolkitLibrary("cuOld", "libm.so.6", "/").find("cuNew"), std::runtime_error,
                  "the installed cuOld is too old: it lacks cuNew");
}

TEST_CASE("A long product counts its last inputs", "[operations][library][cuda]") {
    const auto context = contextOn(Cuda::id);
    const auto [rows, inputs] = GENERATE(std::pair{16, 10 * 1600 + 8}, std::pair{128, 9 * 1792 + 8});
    CAPTURE(rows, inputs);
    Trial trial{*context, DType::F16};
    const Operand x = trial.input(rows, inputs);
    trial.expect(linear(x.value, "fc", {.features = 56, .bias = false}),
                 product(x.exact, trial.matrix("fc.weight", 56, inputs, 1 / std::sqrt(inputs))),
                 Rounded::LongTruncatedSum);
    trial.run();
}

TEST_CASE("FP8 prefill has a kernel of its own where cuBLASLt has no scales for rows", "[operations][library]") {
    kernels::LinearProblem problem{DType::BF16, DType::BF16, 2048, 4096, 4096};
    problem.quantization = Quantization::Fp8;
    problem.architecture = 90;
    CHECK(kernels::cudaPathFor(problem) == kernels::LinearPath::ScaledFp8);
    problem.hasScaledFp8 = false;
    CHECK(kernels::cudaPathFor(problem) == kernels::LinearPath::Swapped);
}
