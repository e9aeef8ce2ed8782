#include <array>
#include <cstddef>
#include <vector>

#include "Kernels/Linear/Linear.h"
#include "Operations/Reference.h"
#include "Support/Checks.h"

import Keel.Kernels;
import Keel.Test;

using namespace keel;
using namespace keel::reference;
using namespace keel::test;

TEMPLATE_TEST_CASE("A linear layer runs with any operand moved by one element", "[operations]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    constexpr DType type = DType::BF16;
    const std::int64_t rows = GENERATE(1, 24);
    const auto small = [](std::int64_t r, std::int64_t c) { return static_cast<double>((r * 5 + c * c) % 3 - 1); };
    const std::array operands{tabulate(rows, 64, small), tabulate(40, 64, small), tabulate(1, 40, small),
                              Matrix{rows, 40}};
    const Matrix expected = product(operands[0], operands[1]) + operands[2];

    constexpr std::size_t room = 8192;
    const Buffer memory = context->allocate(operands.size() * room);
    for (int shifted = -1; shifted < std::ssize(operands); ++shifted) {  // Aligned first, so that its plan is cached.
        std::array<std::byte*, 4> at{};
        for (int i = 0; i < std::ssize(operands); ++i) {
            at[i] = memory.data() + i * room + (i == shifted ? sizeOf(type) : 0);
            context->upload(at[i], encode(type, operands[i].values));
        }
        context->enqueue("shifted", [&] {
            kernels::run(*context, kernels::LinearProblem{type, type, rows, 64, 40, Activation::None, at[0], at[1],
                                                          at[2], nullptr, at[3]});
        });
        CHECK(download(*context, {at[3], type, {rows, 40}}) == expected.values);
    }
}
