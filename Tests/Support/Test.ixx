module;

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Test;

export import Keel;

export namespace keel::test {

/// The arguments of a TEMPLATE_TEST_CASE that runs on each device.
struct Cpu {
    static constexpr DeviceId id = DeviceId::cpu();
};
struct Cuda {
    static constexpr DeviceId id = DeviceId::cuda(0);
};

/// Skips the test if the device is absent, or fails it if KEEL_REQUIRE_GPU is set.
std::unique_ptr<IExecutionContext> contextOn(DeviceId device);

/// Values in the bytes of a floating type, rounded to nearest, and back.
std::vector<std::byte> encode(DType type, std::span<const double> values);
std::vector<double> decode(DType type, std::span<const std::byte> bytes);

/// Waits, and brings a floating tensor to the host.
std::vector<double> download(IExecutionContext& context, const TensorView& tensor);

/// Weights held in memory.
class HostWeights final : public WeightSource {
public:
    HostWeights() = default;
    explicit HostWeights(const WeightSource& original);

    void add(const std::string& name, DType type, const TensorShape& shape, std::span<const double> values);
    void rename(const std::string& name, const std::string& newName);
    void remove(const std::string& name);

    std::string origin() const override { return "memory"; }
    std::vector<std::string> names() const override;
    bool contains(std::string_view name) const override;
    StoredTensor describe(std::string_view name) const override;
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override;

    bool failsToRead = false;

private:
    struct Tensor {
        StoredTensor stored;
        std::vector<std::byte> bytes;
    };
    std::map<std::string, Tensor> tensors_;
};

}  // namespace keel::test
