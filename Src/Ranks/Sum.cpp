#include "Ranks/Sum.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Ranks/Sum.cpp"
#include "Devices/Cpu/Targets.h"
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t elementsWorthSharing = 16384;

void sumRanks(ThreadPool& threads, const RankSum& sum) {
    threads.forRanges(sum.elements, elementsWorthSharing, [&sum](std::int64_t begin, std::int64_t end) {
        const DType type = sum.type;
        const std::int64_t from = sum.firstOfTerms + begin;
        const std::int64_t to = sum.firstOfResults + begin;
        forVectors(end - begin, [&](std::int64_t i, int count) {
            Vector total = Source{sum.terms.front(), type}.load(from + i, count);
            for (const void* const term : sum.terms.subspan(1)) {
                total = hn::Add(total, Source{term, type}.load(from + i, count));
            }
            for (void* const result : sum.results) Destination{result, type}.store(total, to + i, count);
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::cpu::sumRanks(ThreadPool& threads, const RankSum& sum) {
    KEEL_DISPATCH(sumRanks)(threads, sum);
}
#endif
