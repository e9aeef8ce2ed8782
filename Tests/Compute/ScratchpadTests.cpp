#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <list>
#include <numeric>
#include <span>
#include <stdexcept>
#include <vector>

#include "Support/Checks.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

template <class T>
std::vector<T> fetch(IExecutionContext& context, const T* data, std::size_t count) {
    std::vector<T> values(count);
    context.download(std::as_writable_bytes(std::span{values}), data);
    return values;
}

std::uintptr_t address(const void* pointer) {
    return reinterpret_cast<std::uintptr_t>(pointer);
}

}  // namespace

TEMPLATE_TEST_CASE("A scratchpad copies collections to each kind of memory", "[scratchpad]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    DynamicScratchpad scratchpad{*context};
    const std::list<int> list{1, 2, 3};
    const std::vector<int> same{1, 2, 3};
    CHECK(std::ranges::equal(std::span{scratchpad.toHost(list), 3}, same));
    CHECK(std::ranges::equal(std::span{scratchpad.toPinned(list), 3}, same));
    CHECK(std::ranges::equal(std::span{scratchpad.toManaged(list), 3}, same));
    CHECK(fetch(*context, scratchpad.toGpu(list), 3) == same);
    CHECK(fetch(*context, scratchpad.toManaged(list), 3) == same);
    CHECK(scratchpad.toGpu(std::vector<int>{}) == nullptr);

    const std::vector<char> letters{'a', 'b', 'c'};
    const std::vector<double> reals{0.5, 1.5};
    for (const bool onGpu : {false, true}) {
        const auto [a, none, b, c] = onGpu ? scratchpad.toContiguousGpu(letters, std::vector<char>{}, reals, list)
                                           : scratchpad.toContiguousHost(letters, std::vector<char>{}, reals, list);
        CHECK(address(b) == address(a) + 8);
        CHECK(address(c) == address(a) + 24);
        CHECK(address(b) % alignof(double) == 0);
        CHECK(fetch(*context, a, 3) == letters);
        CHECK(fetch(*context, b, 2) == reals);
        CHECK(fetch(*context, c, 3) == same);
    }
}

TEMPLATE_TEST_CASE("A scratchpad grows without moving what it has handed out", "[scratchpad]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    DynamicScratchpad scratchpad{*context};
    std::vector<const int*> copies;
    for (int size = 1; size < 3'000'000; size *= 3) copies.push_back(scratchpad.toGpu(std::vector(size, size)));
    for (int size = 1; const int* copy : copies) {
        CHECK((fetch(*context, copy, size) == std::vector(size, size)));
        size *= 3;
    }
    CHECK(address(scratchpad.allocateGpu<char>(1, 1 << 20)) % (1 << 20) == 0);

    const TensorView tensor = scratchpad.allocTensor<MemoryKind::Device>(DType::F32, {3, 2});
    context->fillUniform(tensor, 4, 4);
    CHECK(download(*context, tensor) == std::vector(6, 4.0));
    const TensorListView batch = scratchpad.allocTensorList<MemoryKind::Pinned>(DType::I32, {{2, 3}, {0, 1}, {1, 1}});
    CHECK(batch[2].as<int>() == batch[0].as<int>() + 6);
}

TEST_CASE("A scratchpad refuses bad counts and alignments, and allocates nothing for nothing", "[scratchpad]") {
    CpuExecutionContext context;
    DynamicScratchpad scratchpad{context};
    constexpr std::size_t largest = std::numeric_limits<std::size_t>::max();
    CHECK_THROWS_AS(scratchpad.allocateGpu<double>(largest / 8 + 2), std::length_error);
    CHECK_THROWS_AS(scratchpad.allocate(MemoryKind::Host, largest, 1), std::length_error);
    CHECK_REFUSED(scratchpad.allocatePinned<int>(1, 3), std::invalid_argument, "power of two, found 3");
    CHECK_THROWS_AS(scratchpad.allocateManaged<int>(1, 0), std::invalid_argument);
    CHECK(scratchpad.allocateHost<int>(0) == nullptr);
    CHECK(context.getMemoryUse().allocations == 1);

    CHECK_THROWS_AS(scratchpad.allocateHost<char>(std::size_t{1} << 59), OutOfMemory);
    scratchpad.allocateHost<char>(1);
    CHECK(address(scratchpad.allocateHost<double>(1, 2)) % alignof(double) == 0);
}

TEMPLATE_TEST_CASE("A reserved scratchpad stays within the context's scratch", "[scratchpad]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    context->reserveScratch(400'016);
    const std::size_t allocations = context->getMemoryUse().allocations;
    ReservedScratchpad scratchpad{*context};
    std::vector<int> values(100'000);
    std::iota(values.begin(), values.end(), 0);

    CHECK(scratchpad.allocateGpu<char>(1) == context->getDeviceScratchBuffer(1));
    CHECK((fetch(*context, scratchpad.toGpu(values), values.size()) == values));
    CHECK(scratchpad.usedBytes() == 400'004);
    CHECK_REFUSED(scratchpad.allocateGpu<char>(13), std::logic_error,
                  "13 bytes of scratch were requested after 400004");
    CHECK(scratchpad.allocateGpu<char>(12) != nullptr);
    CHECK_THROWS_AS(scratchpad.allocatePinned<char>(1), std::logic_error);
    CHECK_THROWS_AS(context->reserveScratch(0), std::logic_error);
    CHECK(context->getMemoryUse().allocations == allocations);
}

TEST_CASE("Ragged batches know their shapes, and own memory that only grows", "[batch]") {
    CHECK_REFUSED((TensorListShape{{1, 2}, {3}}), std::invalid_argument, "[1, 2] and [3]");
    CHECK(TensorListShape::uniform(3, {2, 2}).isUniform());
    CHECK_THROWS_AS(TensorListShape::uniform(3, {std::int64_t{1} << 55}), std::invalid_argument);

    CpuExecutionContext context;
    TensorList list{context, MemoryKind::Host};
    list.resize(DType::F16, {{2, 3}, {0, 9}, {4, 1}}, "HW");
    CHECK(list.shape().elements() == 10);
    CHECK_FALSE(list.shape().isUniform());
    CHECK(list.layout() == "HW");
    CHECK(list[2].data == static_cast<char*>(list.data()) + 12);
    CHECK(list.view().isContiguous());
    CHECK_FALSE(TensorListView({list[2].data, list[0].data}, DType::F16, {{4, 1}, {2, 3}}).isContiguous());
    CHECK_REFUSED(list.resize(DType::U8, {{1, 1}}, "HWC"), std::invalid_argument, "'HWC'");
    CHECK(list.size() == 3);

    list.resize(DType::U8, {TensorShape{5}});
    CHECK(context.getMemoryUse().hostBytes == 20);
    list = TensorList{context};
    CHECK(context.getMemoryUse().hostBytes == 0);
}

TEST_CASE("Large requests that creep upwards share a block", "[scratchpad]") {
    const auto context = contextOn(Cpu::id);
    for (std::size_t mebibytes = 65; mebibytes <= 80; ++mebibytes)
        DynamicScratchpad{*context}.allocateHost<char>(mebibytes << 20);
    CHECK(context->getScratchPool()->getUse(MemoryKind::Host).heldBytes == 80 << 20);
}
