module;

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "Compute/PackedWeights.h"
#include "Compute/QuantizedMatrix.h"
#include "Formats/Quantized/Scheme.h"
#include "Formats/Support/SharedReads.h"

module Keel.Quantized:StoredMatrix;

import Keel.Compute;

namespace keel::formats {

/// The names of the tensors that hold a matrix. Some need not be there.
struct MatrixTensors {
    static MatrixTensors of(const WeightSource& stored, const std::string& matrix, Packing packing);

    std::string codes;
    std::string scales;
    std::string zeros;
    std::string groups;  ///< The group of each column.
    std::string shape;
    std::string globalScale;
};

/// One quantized matrix, or a stack of them, read in one way whichever library packed it. Its functions throw
/// std::runtime_error, naming the tensor, if that is damaged.
class StoredMatrix {
public:
    /// Checks the tensors' types and shapes, which is quick enough to do for each read.
    StoredMatrix(const WeightSource& stored, const std::string& name, const MatrixEncoding& encoding,
                 SharedReads& transposed, const PackedWindow& window = {});

    const TensorShape& shape() const noexcept { return shape_; }
    /// Of the window's columns.
    QuantizedMatrix layout() const noexcept {
        return {encoding_.format, shape_.rows(), window_.columns > 0 ? window_.columns : shape_.width()};
    }
    std::int64_t groupSize() const noexcept { return encoding_.groupSize > 0 ? encoding_.groupSize : shape_.width(); }
    std::int64_t groups() const noexcept { return ceilDiv(shape_.width(), groupSize()); }

    /// Rows of layout().rowBytes(), with their codes in the plain order and zeros after them.
    void readCodes(std::int64_t first, std::span<std::byte> rows) const;
    /// One for each group of each of the rows. Likewise the next two.
    std::vector<float> scales(std::int64_t first, std::int64_t rows) const;
    std::vector<std::uint8_t> zeros(std::int64_t first, std::int64_t rows) const;
    /// The scales of FP4, as their bytes.
    std::vector<std::uint8_t> scaleCodes(std::int64_t first, std::int64_t rows) const;
    /// What NVFP4's scales are divided by. For the other formats it is one.
    float globalScale() const;
    /// The columns, group by group. It is empty unless the encoding is reordered.
    std::vector<std::int32_t> order() const;

    [[noreturn]] void fail(const std::string& tensor, const std::string& problem) const;

    const MatrixTensors tensors;

private:
    /// Some neighbouring outputs of a tensor that is stored input by input, or group by group.
    struct Outputs {
        std::shared_ptr<const std::byte> lines;
        std::int64_t first = 0;
        std::int64_t count = 0;
    };
    struct Range {
        std::int64_t first = 0;
        std::int64_t count = 0;
    };

    bool isTransposed() const noexcept;
    TensorShape readShape() const;
    void checkFp8Scales();
    void checkGroups() const;
    void expect(const std::string& tensor, bool hasItsType, const char* type, const TensorShape& shape) const;
    /// They include the wanted ones. In each of the stored `lines`, eight outputs take `bytesOfEight`.
    Outputs readOutputs(const std::string& tensor, Range wanted, Range lines, std::int64_t bytesOfEight) const;
    template <class Element>
    std::vector<Element> readElements(const std::string& tensor, std::int64_t first, std::int64_t count) const;
    std::vector<float> readFloats(const std::string& tensor, std::int64_t first, std::int64_t count) const;

    const WeightSource& stored_;
    MatrixEncoding encoding_;
    SharedReads& transposed_;
    TensorShape shape_;
    PackedWindow window_;
};

}  // namespace keel::formats
