#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "Support/Checks.h"
#include "Support/Faults.h"

import Keel.Test;
import Keel.Test.HeldContext;

using namespace keel;
using namespace keel::test;

namespace {

constexpr std::int64_t columns = 1021;
constexpr std::int64_t manyRows = 4500;  // More than a block of staging in fp32, and several turns of the ring.

/// Two fp32 matrices, "a" and "b", of small integers that tell their places apart.
class Counted final : public WeightSource {
public:
    explicit Counted(std::int64_t rows) : rows_(rows) {}

    static float valueAt(std::string_view name, std::size_t index) {
        return static_cast<float>((index + name[0]) % 251);
    }

    std::string origin() const override { return "counting"; }
    std::vector<std::string> names() const override { return {"a", "b"}; }
    bool contains(std::string_view /*name*/) const override { return true; }
    StoredTensor describe(std::string_view /*name*/) const override { return {DType::F32, {rows_, columns}}; }
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        if (std::this_thread::get_id() != owner_) readElsewhere = true;
        if (name == "b" && offset + bytes.size() > damagedFrom) throw std::runtime_error("the disk failed");
        for (std::size_t i = 0; i < bytes.size(); i += sizeof(float)) {
            const float value = valueAt(name, (offset + i) / sizeof(float));
            std::memcpy(&bytes[i], &value, sizeof value);
        }
    }

    bool allowsParallelReads() const noexcept override { return isParallel; }

    Plan planFor(const IExecutionContext& context, DType type = DType::F32) const {
        Graph graph{context.getSpec()};
        for (const std::string& name : names()) graph.weight(name, type, {rows_, columns});
        return Plan{graph};
    }

    void checkLoaded(const Network& network) const {
        for (const std::string& name : names()) {
            const std::vector<double> values = download(network.context(), network.view(name));
            std::size_t wrong = 0;
            for (std::size_t i = 0; i < values.size(); ++i) wrong += values[i] != valueAt(name, i);
            CHECK(wrong == 0);
        }
    }

    bool isParallel = true;
    std::size_t damagedFrom = SIZE_MAX;
    mutable std::atomic<bool> readElsewhere{false};

private:
    std::int64_t rows_;
    std::thread::id owner_ = std::this_thread::get_id();
};

}  // namespace

TEST_CASE("A load refills no pinned slot that the queue has yet to copy", "[loading]") {
    HeldContext context;
    const std::int64_t rows = GENERATE(std::int64_t{200}, manyRows);
    const Counted source{rows};
    const Plan plan = source.planFor(context);
    const Network network{context, plan, source};
    source.checkLoaded(network);
    CHECK(source.readElsewhere == (rows == manyRows));
    CHECK(context.getMemoryUse().pinnedBytes == plan.footprint().pinned);
}

TEMPLATE_TEST_CASE("Reading ahead overwrites no block that is still to be fitted", "[loading]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Counted source{manyRows};
    const std::thread::id caller = std::this_thread::get_id();
    int reports = 0;
    const auto onProgress = [&](std::size_t, std::size_t) { reports += std::this_thread::get_id() == caller; };
    const Plan plan = source.planFor(*context, GENERATE(DType::F32, DType::BF16));
    source.checkLoaded(Network{*context, plan, source, {.onProgress = onProgress}});
    CHECK(reports == 2);
}

TEMPLATE_TEST_CASE("A source that allows no parallel reads is read on the caller's thread", "[loading]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    Counted source{manyRows};
    source.isParallel = false;
    const Network first{*context, source.planFor(*context), source};
    CHECK_FALSE(source.readElsewhere);

    const std::unique_ptr<WeightSource> stored = first.storedWeights();
    CHECK_FALSE(stored->allowsParallelReads());
    source.checkLoaded(Network{*context, source.planFor(*context, DType::BF16), *stored});
}

TEST_CASE("A load that fails midway says why, and leaves the context as it was", "[loading]") {
    const std::unique_ptr<IExecutionContext> context =
        GENERATE(true, false) ? std::unique_ptr<IExecutionContext>{std::make_unique<HeldContext>()}
                              : std::make_unique<CpuExecutionContext>(DeviceId::cpu(), 3);
    const std::size_t before = context->getMemoryUse().deviceBytes;
    Counted source{manyRows};
    const Plan plan = source.planFor(*context);

    const NetworkOptions cancelling{
        .onProgress = [](std::size_t, std::size_t) { throw std::range_error("cancelled"); }};
    CHECK_REFUSED((Network{*context, plan, source, cancelling}), std::range_error, "cancelled");
    source.damagedFrom = 5'000'000;
    CHECK_REFUSED((Network{*context, plan, source}), std::runtime_error, "the disk failed");
    CHECK(context->getMemoryUse().deviceBytes == before);

    source.damagedFrom = SIZE_MAX;
    source.checkLoaded(Network{*context, plan, source});
}

TEST_CASE("A load that cannot start a reader says so, and leaves none running", "[loading][sweep]") {
    CpuExecutionContext context{DeviceId::cpu(), 3};
    const Counted source{manyRows};
    const Plan plan = source.planFor(context);
    const std::size_t before = context.getMemoryUse().deviceBytes;
    for (int reader = 0; reader < 3; ++reader) {
        const FaultAt fault{reader, false, Fault::Handle};
        CHECK_REFUSED((Network{context, plan, source}), std::runtime_error, "cannot start a thread");
    }
    CHECK(context.getMemoryUse().deviceBytes == before);
    source.checkLoaded(Network{context, plan, source});
}

TEST_CASE("The pinned ring stays small however large the weights are", "[loading]") {
    Graph graph{DeviceSpec::named("h100")};
    graph.weight("w", DType::BF16, {1 << 20, 1 << 14});
    CHECK(Plan{graph}.footprint().pinned <= 128 << 20);
}
