module;

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Compute/PackedWeights.h"
#include "Compute/Shapes.h"
#include "Formats/Support/SharedReads.h"

module Keel.Models;

import Keel.Compute;
import :StackedExperts;

namespace keel {
namespace {

struct Ending {
    std::string_view ofPiece;
    std::string_view ofStack;
};

constexpr std::array<Ending, 6> endings{{{".gate_proj.weight", ".gate_up_proj"},
                                         {".up_proj.weight", ".gate_up_proj"},
                                         {".down_proj.weight", ".down_proj"},
                                         {".gate_proj.bias", ".gate_up_proj_bias"},
                                         {".up_proj.bias", ".gate_up_proj_bias"},
                                         {".down_proj.bias", ".down_proj_bias"}}};

struct Piece {
    std::string stack;
    std::int64_t expert = 0;
};

std::optional<Piece> pieceNamed(std::string_view name) {
    for (const auto& [ofPiece, ofStack] : endings) {
        if (!name.ends_with(ofPiece)) continue;
        name.remove_suffix(ofPiece.size());
        const std::size_t dot = name.rfind('.');
        const std::string_view number = name.substr(dot + 1);
        std::uint16_t expert = 0;
        std::from_chars(number.data(), number.data() + number.size(), expert);
        if (dot == std::string_view::npos || number != std::to_string(expert)) break;
        return Piece{formatted("{}{}", name.substr(0, dot), ofStack), expert};
    }
    return std::nullopt;
}

/// Row r of `to` is column columnOf(r) of `from`. A few rows at a time keep both sides in the cache.
template <class Element, class ColumnOf>
void copyColumns(const std::byte* from, std::int64_t height, std::int64_t width, std::span<std::byte> to,
                 const ColumnOf& columnOf) {
    constexpr std::int64_t side = 32;
    constexpr auto size = static_cast<std::int64_t>(sizeof(Element));
    const std::int64_t rows = std::ssize(to) / size / height;
    for (std::int64_t top = 0; top < height; top += side) {
        for (std::int64_t row = 0; row < rows; ++row) {
            const std::byte* const column = from + columnOf(row) * size;
            for (std::int64_t i = top; i < std::min(height, top + side); ++i)
                std::memcpy(&to[(row * height + i) * size], column + i * width * size, size);
        }
    }
}

}  // namespace

std::optional<std::string> stackOf(std::string_view name) {
    const std::optional<Piece> piece = pieceNamed(name);
    return piece ? std::optional{piece->stack} : std::nullopt;
}

std::vector<std::string> piecesOf(std::string_view stack, std::int64_t expert) {
    std::vector<std::string> pieces;
    for (const auto& [ofPiece, ofStack] : endings) {
        if (stack.ends_with(ofStack))
            pieces.push_back(formatted("{}.{}{}", stack.substr(0, stack.size() - ofStack.size()), expert, ofPiece));
    }
    return pieces;
}

StackedExperts::StackedExperts(std::unique_ptr<const RenamedWeights> stored, const CheckpointNames& naming,
                               const std::vector<std::string>& wanted)
    : stored_(std::move(stored)) {
    std::map<std::string, std::int64_t> counts;
    for (const std::string& name : stored_->names()) {
        if (const auto piece = pieceNamed(name))
            counts[piece->stack] = std::max(counts[piece->stack], piece->expert + 1);
    }
    for (const std::string& name : wanted) {
        if (piecesOf(name, 0).empty() || stacks_.contains(name)) continue;
        if (!stored_->contains(name)) {
            if (counts.contains(name)) addPieces(name, counts[name]);
        } else if (naming.interleavesExperts) {
            addInterleaved(name);
        }
    }
}

void StackedExperts::addPieces(const std::string& name, std::int64_t experts) {
    Stack stack{.experts = experts};
    const std::string first = piecesOf(name, 0).front();
    const TensorShape shape = stored_->describe(first).shape;
    const DType type = stored_->describe(first).type;
    const int rank = name.ends_with("_bias") ? 1 : 2;
    if (shape.rank() != rank || shape.elements() == 0) {
        throw std::runtime_error(formatted("{}: expected tensor '{}' to be a {}, found {}", origin(), storedName(first),
                                           rank == 1 ? "vector" : "matrix", toString(shape)));
    }
    for (std::int64_t expert = 0; expert < experts; ++expert) {
        for (std::string& piece : piecesOf(name, expert)) {
            if (const StoredTensor other = stored_->describe(piece); other.type != type || other.shape != shape) {
                throw std::runtime_error(formatted("{}: expected tensor '{}' to be {} {} like '{}', found {} {}",
                                                   origin(), storedName(piece), toString(type), toString(shape),
                                                   storedName(first), toString(other.type), toString(other.shape)));
            }
            stack.pieces.push_back(std::move(piece));
        }
    }
    stacks_.emplace(name, std::move(stack));
}

void StackedExperts::addInterleaved(const std::string& name) {
    const bool isBias = name.ends_with("_bias");
    const StoredTensor tensor = stored_->describe(name);
    // Any other is left for the load to refuse.
    if (!isFloating(tensor.type) || tensor.shape.rank() != (isBias ? 2 : 3) || tensor.shape.elements() == 0) return;
    // Quantized blocks run along the inputs, so those matrices are not transposed.
    const Stack stack{.experts = tensor.shape[0],
                      .isTransposed = !isBias && packedFormatOf(*stored_, name) == Quantization::None,
                      .alternates = piecesOf(name, 0).size() == 2};
    if (stack.isTransposed || stack.alternates) stacks_.emplace(name, stack);
}

std::vector<std::string> StackedExperts::sourcesOf(const std::string& name) const {
    const auto found = stacks_.find(name);
    return found == stacks_.end() || found->second.pieces.empty() ? std::vector{name} : found->second.pieces;
}

std::vector<std::string> StackedExperts::names() const {
    std::set<std::string> names;
    for (const std::string& name : stored_->names()) {
        const std::optional<std::string> stack = stackOf(name);
        names.insert(stack && stacks_.contains(*stack) && !stored_->contains(*stack) ? *stack : name);
    }
    return {names.begin(), names.end()};
}

bool StackedExperts::contains(std::string_view name) const {
    const auto [matrix, suffix] = splitSuffix(name);
    const auto found = stacks_.find(matrix);
    if (found == stacks_.end() || found->second.pieces.empty()) return stored_->contains(name);
    // Each expert would have an order of its own, so sections that have one cannot be stacked.
    return std::ranges::all_of(found->second.pieces, [&, &suffix = suffix](const std::string& piece) {
        return suffix.empty() || (stored_->contains(piece + suffix) && !stored_->contains(piece + orderSuffix));
    });
}

StoredTensor StackedExperts::describe(std::string_view name) const {
    const auto [matrix, suffix] = splitSuffix(name);
    const auto found = stacks_.find(matrix);
    if (found == stacks_.end()) return stored_->describe(name);
    const Stack& stack = found->second;
    if (stack.pieces.empty()) {
        const StoredTensor whole = stored_->describe(name);
        return stack.isTransposed ? StoredTensor{whole.type, {whole.shape[0], whole.shape[2], whole.shape[1]}} : whole;
    }
    const StoredTensor piece = stored_->describe(stack.pieces.front() + suffix);
    const std::int64_t rows = std::ssize(stack.pieces) / stack.experts * piece.shape[0];
    return {piece.type, piece.shape.rank() == 1 ? TensorShape{stack.experts, rows}
                                                : TensorShape{stack.experts, rows, piece.shape[1]}};
}

void StackedExperts::read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const {
    const auto [matrix, suffix] = splitSuffix(name);
    const auto found = stacks_.find(matrix);
    if (found == stacks_.end()) return stored_->read(name, offset, bytes);
    const Stack& stack = found->second;
    const StoredTensor whole = describe(name);
    const std::size_t wholeBytes = whole.shape.elements() * sizeOf(whole.type);
    if (offset > wholeBytes || bytes.size() > wholeBytes - offset)
        throw std::out_of_range(formatted("a read runs past the end of '{}'", name));

    const std::size_t pieceBytes = wholeBytes / (stack.pieces.empty() ? stack.experts : stack.pieces.size());
    while (!bytes.empty()) {
        const std::span<std::byte> taken = bytes.first(std::min(bytes.size(), pieceBytes - offset % pieceBytes));
        if (stack.pieces.empty()) {
            readInterleaved(stack, std::string{name}, offset, taken);
        } else {
            stored_->read(stack.pieces[offset / pieceBytes] + suffix, offset % pieceBytes, taken);
        }
        offset += taken.size();
        bytes = bytes.subspan(taken.size());
    }
}

/// The bytes lie within one expert.
void StackedExperts::readInterleaved(const Stack& stack, const std::string& name, std::size_t offset,
                                     std::span<std::byte> bytes) const {
    const StoredTensor whole = describe(name);
    const std::int64_t rows = whole.shape[1];
    const std::int64_t columns = whole.shape.rank() == 3 ? whole.shape[2] : 1;
    const std::size_t rowBytes = columns * sizeOf(whole.type);
    const std::size_t start = offset - offset % (rows * rowBytes);
    // One rank's gates, or its rows of up, lie in only a part of the expert.
    const std::size_t half = ceilDiv(rows, 2) * rowBytes;
    const std::size_t inHalf = (offset - start) % half;
    const bool isPart = !stack.isTransposed && inHalf + bytes.size() <= half;
    const std::shared_ptr<const std::byte> expert = experts_.get(
        formatted("{} from {}", name, start), rows * rowBytes,
        [&](std::size_t within, std::span<std::byte> to) { stored_->read(name, start + within, to); },
        isPart ? 2 * (inHalf - inHalf % rowBytes) : 0,
        isPart ? 2 * roundUp(inHalf + bytes.size(), rowBytes) : SIZE_MAX);

    formats::readByRows(offset - start, bytes, rowBytes, [&](std::int64_t first, std::span<std::byte> to) {
        const auto storedRowOf = [&, gates = ceilDiv(rows, 2)](std::int64_t index) {
            const std::int64_t row = first + index;
            return !stack.alternates ? row : row < gates ? 2 * row : 2 * (row - gates) + 1;
        };
        if (stack.isTransposed) {
            return whole.type == DType::F32 ? copyColumns<float>(expert.get(), columns, rows, to, storedRowOf)
                                            : copyColumns<std::uint16_t>(expert.get(), columns, rows, to, storedRowOf);
        }
        for (std::int64_t row = 0; row * rowBytes < to.size(); ++row)
            std::memcpy(&to[row * rowBytes], expert.get() + storedRowOf(row) * rowBytes, rowBytes);
    });
}

}  // namespace keel
