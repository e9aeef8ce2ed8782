module;

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Compute/Tensor.h"

export module Keel.Compute:WeightSource;

export namespace keel {

/// What the bytes of a uint8 tensor stand for. Keel computes in no float of eight bits, so those are not types.
enum class ByteFormat : std::uint8_t { Integer, E4M3, E8M0 };

struct StoredTensor {
    DType type = DType::F32;
    TensorShape shape;
    ByteFormat byteFormat = ByteFormat::Integer;
};

/// Named, dense, row-major tensors that a network's weights are read from.
class WeightSource {
public:
    virtual ~WeightSource() = default;

    /// Where the tensors come from, for messages: a path, say.
    virtual std::string origin() const = 0;
    virtual std::vector<std::string> names() const = 0;
    virtual bool contains(std::string_view name) const = 0;
    /// Throws std::runtime_error, naming the tensor, if it is absent or of a type that Keel has no DType for.
    virtual StoredTensor describe(std::string_view name) const = 0;
    /// Fills `bytes` from the tensor's data, starting `offset` bytes in.
    virtual void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const = 0;
    /// Whether a load may call read() from several threads. If not, it reads on the caller's.
    virtual bool allowsParallelReads() const noexcept { return true; }
};

}  // namespace keel
