#pragma once

#include <cstdint>
#include <optional>

#include "Compute/Tensor.h"
#include "Kernels/Queues.h"
#include "Kernels/Walk.h"

namespace keel::kernels {

/// Copies a strided view of one tensor to a strided view of another, bit for bit.
struct CopyProblem {
    DType type = DType::F32;
    Walk<2> walk;  ///< Through `from` and `to`, from an origin of zero.
    const void* from = nullptr;
    void* to = nullptr;
};

void launch(const CudaQueue& queue, const CopyProblem& problem);
void launch(ThreadPool& threads, const CopyProblem& problem);

/// A copy's walk in the widest units that it can move: neighbouring elements, up to 16 aligned bytes.
struct CopyUnits {
    int bytes;
    Walk<2> walk;

    explicit CopyUnits(const CopyProblem& problem);

    /// Calls `body.template operator()<Unit>()`, with a type of their size.
    template <class Body>
    void withType(const Body& body) const {
        switch (bytes) {
            case 1: return body.template operator()<std::uint8_t>();
            case 2: return body.template operator()<std::uint16_t>();
            case 4: return body.template operator()<std::uint32_t>();
            case 8: return body.template operator()<std::uint64_t>();
            default: return body.template operator()<Widest>();
        }
    }

    struct alignas(16) Widest {
        std::uint32_t words[4];
    };
};

/// A copy of 16-bit or 32-bit units that reads along one axis and writes along another. It goes in square tiles, so
/// that both take whole cache lines.
struct Transposition {
    static constexpr int side = 64;

    /// A step for each tile. Besides its offsets in `from` and `to`, it has its first row and its first column.
    Walk<4> tiles;
    std::int64_t rows;        ///< Neighbours in `from`.
    std::int64_t columns;     ///< Neighbours in `to`.
    std::int64_t fromStride;  ///< Between columns.
    std::int64_t toStride;    ///< Between rows.

    static std::optional<Transposition> of(const CopyUnits& units);
};

}  // namespace keel::kernels
