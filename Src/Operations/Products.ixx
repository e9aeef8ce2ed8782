/// What linear layers, their adapters, their gradients and the loss of a head share.
module;

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module Keel.Operations:Products;

import Keel.Graph;
import :Linear;
import :Loss;
import :Matmul;

namespace keel {

/// The address of an element. Null stays null.
inline void* elementAt(void* data, DType type, std::int64_t index) {
    return data != nullptr ? static_cast<std::byte*>(data) + index * sizeOf(type) : nullptr;
}

/// Some neighbouring columns of a value's rows.
struct Columns {
    Value of;
    std::int64_t first = 0;
    std::int64_t count = 0;
};

/// A layer's matrix, in pieces of whole rows that a general product can read. A quantized one is expanded into scratch
/// a piece at a time.
class MatrixPieces {
public:
    struct Piece {
        std::int64_t first = 0;
        std::int64_t rows = 0;
    };

    /// Each piece has a multiple of `grain` rows, except for one with those left over.
    MatrixPieces(NodeSetup& node, const Value& matrix, std::int64_t grain = 1);

    const std::vector<Piece>& all() const { return pieces_; }
    /// It lasts until the next one is fetched.
    void* fetch(const LaunchContext& at, const Piece& piece) const;
    /// For the sum of a product with each piece, which is rounded every time.
    DType sumType() const { return sumType_; }

private:
    WeightLayout layout_;
    Slot matrix_;
    Slot expanded_;
    std::vector<Piece> pieces_;
    DType sumType_;
};

/// Refuses an fp32 input to a quantized weight.
void requireQuantizedInput(std::string_view node, const Value& x, const Value& weight);

/// Refuses unless the divisor, if there is one, is one fp32 number.
void requireDivisor(std::string_view node, const LossOptions& options);

/// Whether x or any of the parameters that the product reads needs a gradient.
bool learnsThrough(const Value& x, const Value& weight, const MatmulOptions& options);

/// Applies the options' gate or activation, and then their residual, as nodes of their own.
Value finishProduct(const Value& sums, const MatmulOptions& options, std::string_view name);
/// Unlike `add`, it refuses to broadcast.
Value addResidual(const Value& y, const std::optional<Value>& residual, const std::string& name);

/// Gives the wanted operands their shares of y = x * weight^T + bias.
void addProductGradients(Backward& pass, const Value& dy, const Value& x, const Value& weight,
                         const std::optional<Value>& bias);

/// Gives a matrix its share of y = scale * x * matrix^T, if it is wanted.
void addMatrixGradient(Backward& pass, const Value& matrix, const Columns& dy, const Columns& x, float scale = 1);

struct LayerWeights {
    Value weight;
    std::optional<Value> bias;
};

/// As `linear` declares them, with no adapter.
LayerWeights declareLayer(const Value& x, std::string_view name, const LinearOptions& options);

/// From a slice of a stored layer's outputs, that of a matrix which has a row, or a column, of this length for each.
Slice sliceOfMatrix(std::string_view node, const Slice& outputs, std::int64_t length, bool isTransposed = false);

bool hasAdapter(const Graph& graph, const Projection& projection);

/// The addend, plus what the projections' adapters add to their outputs. It is nothing if there is neither.
std::optional<Value> addAdapters(const Value& x, const std::string& name, const std::vector<Projection>& projections,
                                 DType outputType, std::optional<Value> addend);

}  // namespace keel
