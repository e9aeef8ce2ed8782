#include <dlpack/dlpack.h>

#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Support/Checks.h"

import Keel.Compute;
import Keel.Formats;

namespace keel::test {
namespace {

using Axes = std::vector<std::int64_t>;

/// What another library would hand over: floats on the CPU.
struct Foreign {
    explicit Foreign(Axes extents = {2, 3}, Axes steps = {}) : shape(std::move(extents)), strides(std::move(steps)) {
        tensor = {.data = values.data(),
                  .device = {kDLCPU, 0},
                  .ndim = static_cast<int>(shape.size()),
                  .dtype = {kDLFloat, 32, 1},
                  .shape = shape.data(),
                  .strides = strides.empty() ? nullptr : strides.data()};
    }

    TensorView borrow(DeviceId device = DeviceId::cpu()) const { return fromDLPack(managed, device); }

    alignas(8) std::array<float, 16> values{};
    Axes shape;
    Axes strides;
    DLManagedTensorVersioned managed{.version = {1, 0}};
    DLTensor& tensor = managed.dl_tensor;
};

template <class Managed>
auto own(Managed* managed) {
    return std::unique_ptr<Managed, void (*)(Managed*)>{managed, managed->deleter};
}

TEST_CASE("A DLPack tensor is borrowed from its offset", "[formats][dlpack]") {
    Foreign foreign;
    foreign.tensor.byte_offset = 8;
    foreign.managed.version.minor = 99;
    foreign.managed.deleter = [](DLManagedTensorVersioned*) { FAIL("a borrower called the deleter"); };
    const DLManagedTensor legacy{.dl_tensor = foreign.tensor};

    for (const TensorView& view : {foreign.borrow(), fromDLPack(legacy, DeviceId::cpu())}) {
        CHECK(view.data == &foreign.values[2]);
        CHECK(view.type == DType::F32);
        CHECK(view.shape == TensorShape{2, 3});
    }
}

TEST_CASE("Only DLPack strides that are taken must be dense", "[formats][dlpack]") {
    CHECK(Foreign{{2, 3}, {3, 1}}.borrow().shape == TensorShape{2, 3});
    CHECK(Foreign{{1, 2, 1, 3, 1}, {0, 3, -7, 1, 99}}.borrow().shape == TensorShape{1, 2, 1, 3, 1});
    CHECK(Foreign{{2, 0}, {5, 5}}.borrow().shape == TensorShape{2, 0});
    CHECK(Foreign{Axes{}}.borrow().shape.rank() == 0);

    const auto [strides, words] = GENERATE(table<Axes, std::string>({
        {{1, 2}, "of shape [2, 3] has stride 1 on axis 0; expected 3"},
        {{4, 1}, "stride 4 on axis 0"},
        {{0, 1}, "stride 0 on axis 0"},
        {{3, -1}, "stride -1 on axis 1"},
    }));
    CHECK_REFUSED((Foreign{{2, 3}, strides}.borrow()), std::invalid_argument, words);
}

TEST_CASE("A DLPack tensor must be where the device can reach it", "[formats][dlpack]") {
    const auto borrow = [](DLDevice given, DeviceId expected) {
        Foreign foreign;
        foreign.tensor.device = given;
        return foreign.borrow(expected).data == foreign.values.data();
    };
    CHECK(borrow({kDLCUDA, 1}, DeviceId::cuda(1)));
    for (const DLDeviceType shared : {kDLCUDAHost, kDLCUDAManaged}) {
        CHECK(borrow({shared, 0}, DeviceId::cuda(1)));
        CHECK(borrow({shared, 0}, DeviceId::cpu()));
    }
    CHECK_REFUSED(borrow({kDLCUDA, 1}, DeviceId::cuda(0)), std::invalid_argument, "is on cuda:1; expected cuda:0");
    CHECK_REFUSED(borrow({kDLCUDA, 0}, DeviceId::cpu()), std::invalid_argument, "is on cuda:0; expected cpu");
    CHECK_REFUSED(borrow({kDLCPU, 0}, DeviceId::cuda(0)), std::invalid_argument, "is on cpu; expected cuda:0");
    CHECK_REFUSED(borrow({kDLROCM, 0}, DeviceId::cuda(0)), std::invalid_argument, "device of type 10");
}

TEST_CASE("A DLPack tensor that Keel cannot view is refused", "[formats][dlpack]") {
    const auto refused = [](const std::string& words, void (*spoil)(Foreign&)) {
        Foreign foreign;
        spoil(foreign);
        CHECK_REFUSED(foreign.borrow(), std::invalid_argument, words);
    };
    refused("version 2.1", [](Foreign& f) { f.managed.version = {2, 1}; });
    refused("4 lanes", [](Foreign& f) { f.tensor.dtype.lanes = 4; });
    refused("type fp128", [](Foreign& f) { f.tensor.dtype.bits = 128; });
    refused("type complex64", [](Foreign& f) { f.tensor.dtype = {kDLComplex, 64, 1}; });
    refused("type code 200 of 32 bits", [](Foreign& f) { f.tensor.dtype.code = 200; });
    refused("9 axes", [](Foreign& f) { f.tensor.ndim = 9; });
    refused("-1 axes", [](Foreign& f) { f.tensor.ndim = -1; });
    refused("no shape", [](Foreign& f) { f.tensor.shape = nullptr; });
    refused("negative extent", [](Foreign& f) { f.shape[0] = -2; });
    refused("no data", [](Foreign& f) { f.tensor.data = nullptr; });
    refused("not aligned", [](Foreign& f) { f.tensor.byte_offset = 2; });
}

TEST_CASE("A view is described in DLPack's terms", "[formats][dlpack]") {
    const auto [type, code, bits] = GENERATE(table<DType, int, int>({{DType::F32, kDLFloat, 32},
                                                                     {DType::BF16, kDLBfloat, 16},
                                                                     {DType::F16, kDLFloat, 16},
                                                                     {DType::I32, kDLInt, 32},
                                                                     {DType::I64, kDLInt, 64},
                                                                     {DType::F64, kDLFloat, 64},
                                                                     {DType::I8, kDLInt, 8},
                                                                     {DType::U16, kDLUInt, 16},
                                                                     {DType::Bool, kDLBool, 8},
                                                                     {DType::U8, kDLUInt, 8}}));
    std::array<std::int64_t, 24> memory{};
    const auto versioned = own(toDLPack({memory.data(), type, {2, 3, 4}}, DeviceId::cuda(3)));
    const auto legacy = own(toLegacyDLPack({memory.data(), type, {2, 3, 4}}, DeviceId::cuda(3)));

    CHECK(versioned->version.major == 1);
    CHECK(versioned->flags == 0);
    for (const DLTensor& tensor : {versioned->dl_tensor, legacy->dl_tensor}) {
        CHECK(tensor.data == memory.data());
        CHECK(tensor.byte_offset == 0);
        CHECK(tensor.device.device_type == kDLCUDA);
        CHECK(tensor.device.device_id == 3);
        CHECK(tensor.dtype.code == code);
        CHECK(tensor.dtype.bits == bits);
        CHECK(Axes(tensor.shape, tensor.shape + tensor.ndim) == Axes{2, 3, 4});
        CHECK(Axes(tensor.strides, tensor.strides + tensor.ndim) == Axes{12, 4, 1});
    }
    CHECK(fromDLPack(*versioned, DeviceId::cuda(3)).type == type);
}

TEST_CASE("Scalars and empty views pass through DLPack", "[formats][dlpack]") {
    float value = 0;
    const auto scalar = own(toDLPack({&value, DType::F32, {}}, DeviceId::cpu()));
    CHECK(scalar->dl_tensor.ndim == 0);
    CHECK(fromDLPack(*scalar, DeviceId::cpu()).data == &value);

    const auto empty = own(toDLPack({&value, DType::F32, {3, 0}}, DeviceId::cpu()));
    CHECK(empty->dl_tensor.data == nullptr);
    CHECK(fromDLPack(*empty, DeviceId::cpu()).shape == TensorShape{3, 0});
}

}  // namespace
}  // namespace keel::test
