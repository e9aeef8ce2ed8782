#include <cstddef>
#include <cstring>

#include "Compute/QuantizedMatrix.h"
#include "Compute/ThreadPool.h"
#include "Kernels/Gather/Gather.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Gather/GatherCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// A row of the table is padded to whole vectors.
Vector loadInt8(const GatherProblem& problem, std::int64_t row, std::int64_t column) {
    const QuantizedMatrix layout{Quantization::Int8, problem.tableRows, problem.width};
    const auto* const codes = static_cast<const std::int8_t*>(problem.table) + row * layout.rowBytes() + column;
    const auto steps = hn::PromoteTo(hn::RebindToSigned<Floats>{}, hn::LoadU(hn::Rebind<std::int8_t, Floats>{}, codes));
    return hn::ConvertTo(floats, steps) * splat(layout.scales<float>(problem.table)[row]);
}

void gather(ThreadPool& threads, const GatherProblem& problem) {
    const std::int64_t width = problem.width;
    HWY_ALIGN float storage[lanes];
    const Destination rounded{storage, problem.type};
    rounded.store(splat(problem.scale), 0);
    const Vector scale = rounded.load(0);

    threads.forRows(problem.rows, width, [&](std::int64_t row) {
        const std::int64_t id = problem.ids[row] - problem.firstId;
        const bool known = id >= 0 && id < problem.tableRows;
        const Source entry = Source{known && !problem.isInt8 ? problem.table : nullptr, problem.type} + id * width;
        const Source addend = Source{problem.addend, problem.type} + row * width;
        const Destination y = Destination{problem.y, problem.type} + row * width;
        forVectors(width, [&](std::int64_t i, int count) {
            Vector values = entry ? entry.load(i, count) : known ? loadInt8(problem, id, i) : splat(0);
            values *= scale;
            if (addend) values += addend.load(i, count);
            y.store(values, i, count);
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const GatherProblem& problem) {
    KEEL_DISPATCH(gather)(threads, problem);
}
#endif
