module;

#include <algorithm>
#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

module Keel.Test;

namespace keel::test {
namespace {

template <class T>
void store(std::vector<std::byte>& bytes, T value) {
    const auto raw = std::as_bytes(std::span{&value, 1});
    bytes.insert(bytes.end(), raw.begin(), raw.end());
}

template <class T>
T load(const std::byte* bytes) {
    T value{};
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

std::uint16_t toBrainFloat(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return static_cast<std::uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

}  // namespace

std::unique_ptr<IExecutionContext> contextOn(DeviceId device) {
    if (const std::string why = listDevices().whyNoGpu; device.type == DeviceType::Cuda && !why.empty()) {
        if (std::getenv("KEEL_REQUIRE_GPU") != nullptr) FAIL("a GPU is required, but " << why);
        SKIP("this needs a GPU, but " << why);
    }
    return makeContext(device);
}

std::vector<std::byte> encode(DType type, std::span<const double> values) {
    std::vector<std::byte> bytes;
    bytes.reserve(values.size() * sizeOf(type));
    for (const double value : values) {
        if (type == DType::F32) store(bytes, static_cast<float>(value));
        if (type == DType::I32) store(bytes, static_cast<std::int32_t>(value));
        if (type == DType::F16) store(bytes, static_cast<_Float16>(value));
        if (type == DType::BF16) store(bytes, toBrainFloat(static_cast<float>(value)));
    }
    return bytes;
}

std::vector<double> decode(DType type, std::span<const std::byte> bytes) {
    std::vector<double> values(bytes.size() / sizeOf(type));
    for (std::size_t i = 0; i < values.size(); ++i) {
        const std::byte* const at = &bytes[i * sizeOf(type)];
        if (type == DType::F32) values[i] = load<float>(at);
        if (type == DType::F16) values[i] = load<_Float16>(at);
        if (type == DType::BF16) values[i] = std::bit_cast<float>(std::uint32_t{load<std::uint16_t>(at)} << 16);
    }
    return values;
}

std::vector<double> download(IExecutionContext& context, const TensorView& tensor) {
    std::vector<std::byte> bytes(tensor.bytes());
    context.download(bytes, tensor.data);
    return decode(tensor.type, bytes);
}

HostWeights::HostWeights(const WeightSource& original) {
    for (const std::string& name : original.names()) {
        Tensor& tensor = tensors_[name] = {original.describe(name)};
        tensor.bytes.resize(tensor.stored.shape.elements() * sizeOf(tensor.stored.type));
        original.read(name, 0, tensor.bytes);
    }
}

void HostWeights::add(const std::string& name, DType type, const TensorShape& shape, std::span<const double> values) {
    tensors_[name] = {{type, shape}, encode(type, values)};
}

void HostWeights::rename(const std::string& name, const std::string& newName) {
    auto entry = tensors_.extract(name);
    entry.key() = newName;
    tensors_.insert(std::move(entry));
}

void HostWeights::remove(const std::string& name) {
    REQUIRE(tensors_.erase(name) == 1);
}

std::vector<std::string> HostWeights::names() const {
    std::vector<std::string> names;
    names.reserve(tensors_.size());
    for (const auto& [name, tensor] : tensors_) names.push_back(name);
    return names;
}

bool HostWeights::contains(std::string_view name) const {
    return tensors_.contains(std::string{name});
}

StoredTensor HostWeights::describe(std::string_view name) const {
    if (!contains(name)) throw std::runtime_error("there is no tensor '" + std::string{name} + "'");
    return tensors_.at(std::string{name}).stored;
}

void HostWeights::read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const {
    if (failsToRead) throw std::runtime_error("the disk failed");
    std::ranges::copy(std::span{tensors_.at(std::string{name}).bytes}.subspan(offset, bytes.size()), bytes.begin());
}

}  // namespace keel::test
