#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <stdexcept>
#include <thread>
#include <type_traits>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

static_assert(!std::is_move_constructible_v<CpuExecutionContext> && !std::is_copy_assignable_v<IExecutionContext>);
static_assert(IExecutionContext::getLoadStagingLimitBytes() == 256 << 20);

TEMPLATE_TEST_CASE("Scratch grows until it is reserved", "[context]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::size_t base = context->getMemoryUse().deviceBytes;
    CHECK(context->getDeviceId() == TestType::id);
    CHECK(base == context->getSpec().workspaceBytes);

    context->getDeviceScratchBuffer(100);
    const void* const grown = context->getDeviceScratchBuffer(5000);
    CHECK(context->getDeviceScratchBuffer(10) == grown);
    CHECK(context->getMemoryUse().deviceBytes == base + 5000);

    context->reserveScratch(1001);
    CHECK(context->getMemoryUse().deviceBytes == base + 1001);
    CHECK(context->getDeviceScratchBuffer(1001) != nullptr);
    CHECK_REFUSED(context->getDeviceScratchBuffer(1002), std::logic_error,
                  "1002 bytes of scratch were requested, but 1001");

    context->reserveScratch(0);
    CHECK(context->getMemoryUse().deviceBytes == base);
    CHECK_THROWS_AS(context->getDeviceScratchBuffer(1), std::logic_error);
}

TEMPLATE_TEST_CASE("Staging buffers grow, and load staging is given back", "[context]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::size_t base = context->getMemoryUse().deviceBytes;

    const void* const pinned = context->getPinnedStagingBuffer(4096);
    CHECK(context->getPinnedStagingBuffer(16) == pinned);
    CHECK(context->getMemoryUse().pinnedBytes == 4096);

    context->releaseLoadStaging();
    context->reserveScratch(0);
    context->getLoadStagingBuffer(100);
    context->getLoadStagingBuffer(300);
    CHECK(context->getMemoryUse().peakDeviceBytes == base + 300);
    CHECK_THROWS_AS(context->getLoadStagingBuffer(IExecutionContext::getLoadStagingLimitBytes() + 1),
                    std::invalid_argument);
    context->releaseLoadStaging();
    CHECK(context->getMemoryUse().deviceBytes == base);
}

TEMPLATE_TEST_CASE("A failed allocation gives both sizes and leaves the context usable", "[context]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::size_t tooMuch = 2 * context->getSpec().memoryBytes;
    try {
        context->reserveScratch(tooMuch);
        FAIL("the allocation succeeded");
    } catch (const OutOfMemory& error) {
        CHECK(error.wantedBytes() == tooMuch);
        CHECK(error.freeBytes() <= context->getSpec().memoryBytes);
    }
    CHECK(context->getMemoryUse().deviceBytes == context->getSpec().workspaceBytes);

    const TensorView tensor{context->getDeviceScratchBuffer(4), DType::F32, {1}};
    context->fillUniform(tensor, 7, 7);
    CHECK(download(*context, tensor).front() == 7);
    const Request request{.prompt = {1, 2}, .maxTokens = 3, .stopIds = std::vector<std::int32_t>{}};
    CHECK(Generator{*context, sourcePath("Tests/Data/Models/llama")}.generate(request).ids.size() == 3);
}

TEMPLATE_TEST_CASE("An upload is ordered, and its source can be reused at once", "[context]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    context->getPinnedStagingBuffer(256 << 10);  // Smaller than the upload, so that the ring wraps.
    std::vector<int> values(524'291);
    std::vector<int> received(values.size());
    const Buffer buffer = context->allocate(values.size() * sizeof(int));
    for (int round = 0; round < 200; ++round) {
        std::iota(values.begin(), values.end(), round);
        context->upload(buffer.data(), std::as_bytes(std::span{values}));
        std::ranges::fill(values, -1);
        context->download(std::as_writable_bytes(std::span{received}), buffer.data());
        std::iota(values.begin(), values.end(), round);
        REQUIRE((received == values));
    }
}

TEMPLATE_TEST_CASE("Random fills stay in their tensor, and repeat from a seed", "[context]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const DType type = GENERATE(DType::F32, DType::BF16, DType::F16);
    const int count = GENERATE(1, 3, 1001);
    const Buffer buffer = context->allocate(8192);
    const TensorView whole{buffer.data(), type, {count + 2}};
    const TensorView middle{buffer.data() + sizeOf(type), type, {count}};
    const auto draw = [&](std::uint64_t seed) {
        context->fillBytes(buffer.data(), 0, buffer.size());
        context->seed(seed);
        context->fillNormal(middle, 10, 1);
        return download(*context, whole);
    };

    const std::vector<double> first = draw(5);
    CHECK(first.front() == 0);
    CHECK(first.back() == 0);
    CHECK(std::ranges::count(first, 0.0) == 2);
    CHECK(draw(5) == first);
    if (count > 1) CHECK(draw(6) != first);
}

TEMPLATE_TEST_CASE("Random fills have the right moments, from any thread", "[context]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    constexpr int count = 9'000'001;  // More than passes through a workspace at once.
    const Buffer buffer = context->allocate(count * sizeof(float));
    const TensorView tensor{buffer.data(), DType::F32, {count}};
    const auto checkMoments = [&](double mean, double deviation) {
        const std::vector<double> values = download(*context, tensor);
        const double found = std::reduce(values.begin(), values.end()) / count;
        const double square = std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / count;
        CHECK(std::abs(found - mean) < 2e-3 * deviation);
        CHECK(std::abs(std::sqrt(square - found * found) - deviation) < 2e-3 * deviation);
        return std::ranges::minmax(values);
    };

    std::jthread{[&] { context->fillNormal(tensor, -1, 2); }}.join();
    checkMoments(-1, 2);
    std::jthread{[&] { context->fillUniform(tensor, 2, 5); }}.join();
    const auto [lowest, highest] = checkMoments(3.5, std::sqrt(0.75));
    CHECK(lowest >= 2);
    CHECK(highest <= 5);
    CHECK_THROWS_AS(context->fillUniform({buffer.data(), DType::I32, {1}}, 0, 1), std::invalid_argument);
}

TEMPLATE_TEST_CASE("A context's fills start from the library's seed", "[context]", Cpu, Cuda) {
    const auto drawWith = [](std::uint64_t seed) {
        const auto context = contextOn(TestType::id);
        RandomGenerator::setSeed(seed);
        const TensorView tensor{context->getDeviceScratchBuffer(32), DType::F32, {8}};
        context->fillUniform(tensor, 0, 1);
        return download(*context, tensor);
    };
    const std::vector<double> first = drawWith(11);
    CHECK(drawWith(11) == first);
    CHECK(drawWith(0) != first);
}
