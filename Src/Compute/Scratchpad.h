#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <utility>

#include "Arithmetic.h"
#include "MemoryKind.h"
#include "Tensor.h"
#include "TensorListView.h"

namespace keel {

/// Temporary memory for a kernel. All of it is released together when the scratchpad ends, and work already enqueued
/// can go on using it. Nothing is initialised, and no destructors are run.
///
/// Zero bytes gives null. A size that overflows throws std::length_error, and an alignment that is not a power of
/// two throws std::invalid_argument.
class Scratchpad {
    template <class Range>
    using ElementOf = std::ranges::range_value_t<Range>;

public:
    Scratchpad(const Scratchpad&) = delete;
    Scratchpad& operator=(const Scratchpad&) = delete;

    void* allocate(MemoryKind kind, std::size_t bytes, std::size_t alignment) {
        if (bytes > largestRequest || alignment > largestRequest || alignment == 0 ||
            (alignment & (alignment - 1)) != 0) {
            refuse(bytes, 1, alignment);
        }
        return bytes == 0 ? nullptr : allocateBytes(kind, bytes, alignment);
    }

    /// An alignment below the type's own is raised to it.
    template <MemoryKind Kind, class T>
    T* allocate(std::size_t count, std::size_t alignment = alignof(T)) {
        const bool isWeak = alignment != 0 && alignof(T) % alignment == 0;
        return static_cast<T*>(allocate(Kind, bytesOf<T>(count), isWeak ? alignof(T) : alignment));
    }

    template <class T>
    T* allocateGpu(std::size_t count, std::size_t alignment = alignof(T)) {
        return allocate<MemoryKind::Device, T>(count, alignment);
    }
    template <class T>
    T* allocateHost(std::size_t count, std::size_t alignment = alignof(T)) {
        return allocate<MemoryKind::Host, T>(count, alignment);
    }
    template <class T>
    T* allocatePinned(std::size_t count, std::size_t alignment = alignof(T)) {
        return allocate<MemoryKind::Pinned, T>(count, alignment);
    }
    template <class T>
    T* allocateManaged(std::size_t count, std::size_t alignment = alignof(T)) {
        return allocate<MemoryKind::Managed, T>(count, alignment);
    }

    template <MemoryKind Kind>
    TensorView allocTensor(DType type, const TensorShape& shape) {
        return {allocate(Kind, shape.elements() * sizeOf(type), bufferAlignment), type, shape};
    }
    /// One allocation, with the samples back to back.
    template <MemoryKind Kind>
    TensorListView allocTensorList(DType type, const TensorListShape& shape) {
        return {allocate(Kind, shape.elements() * sizeOf(type), bufferAlignment), type, shape};
    }

    // Copies of any collection. The original may change or go as soon as the call returns.

    template <std::ranges::forward_range Range>
    ElementOf<Range>* toHost(const Range& range) {
        return copyTo<MemoryKind::Host>(range);
    }
    template <std::ranges::forward_range Range>
    ElementOf<Range>* toPinned(const Range& range) {
        return copyTo<MemoryKind::Pinned>(range);
    }
    template <std::ranges::forward_range Range>
    ElementOf<Range>* toManaged(const Range& range) {
        return copyTo<MemoryKind::Managed>(range);
    }
    /// The copy is enqueued on the scratchpad's stream.
    template <std::ranges::forward_range Range>
    ElementOf<Range>* toGpu(const Range& range) {
        return std::get<0>(toContiguousGpu(range));
    }

    /// Several collections in one allocation, in order, each aligned for its type.
    template <std::ranges::forward_range... Ranges>
    std::tuple<ElementOf<Ranges>*...> toContiguousHost(const Ranges&... ranges) {
        const Packed<Ranges...> packed{ranges...};
        return packed.fill(allocate(MemoryKind::Host, packed.bytes, packed.alignment), ranges...);
    }
    /// The same on the device, in one copy.
    template <std::ranges::forward_range... Ranges>
    std::tuple<ElementOf<Ranges>*...> toContiguousGpu(const Ranges&... ranges) {
        const Packed<Ranges...> packed{ranges...};
        void* const staged = allocate(stagingKind_, packed.bytes, packed.alignment);
        void* const onDevice = allocate(MemoryKind::Device, packed.bytes, packed.alignment);
        packed.fill(staged, ranges...);
        if (packed.bytes > 0) send(onDevice, staged, packed.bytes);
        return packed.pointersInto(onDevice);
    }

protected:
    /// Data bound for the device is gathered in memory of this kind.
    explicit Scratchpad(MemoryKind stagingKind) noexcept : stagingKind_(stagingKind) {}
    /// Not virtual, because a pointer to a scratchpad never owns it.
    ~Scratchpad() = default;

private:
    static constexpr std::size_t largestRequest = std::size_t{1} << 60;

    /// Never asked for zero bytes or a bad alignment.
    virtual void* allocateBytes(MemoryKind kind, std::size_t bytes, std::size_t alignment) = 0;
    /// Enqueues a copy from the scratchpad's staging memory to its device memory.
    virtual void send(void* to, const void* staged, std::size_t bytes) = 0;

    [[noreturn]] static void refuse(std::size_t count, std::size_t elementBytes, std::size_t alignment);

    template <class T>
    static std::size_t bytesOf(std::size_t count) {
        if (count > largestRequest / sizeof(T)) refuse(count, sizeof(T), alignof(T));
        return count * sizeof(T);
    }

    template <MemoryKind Kind, class Range>
    ElementOf<Range>* copyTo(const Range& range) {
        static_assert(std::is_trivially_destructible_v<ElementOf<Range>>, "a scratchpad runs no destructors");
        auto* const copy = allocate<Kind, ElementOf<Range>>(std::ranges::distance(range));
        constructAt(copy, range);
        return copy;
    }

    template <class T, class Range>
    static void constructAt(T* to, const Range& range) {
        for (const auto& element : range) std::construct_at(to++, element);
    }

    /// Where each of several collections lies in one block.
    template <class... Ranges>
    struct Packed {
        static_assert((std::is_trivially_copyable_v<ElementOf<Ranges>> && ...), "packed elements are copied as bytes");

        std::size_t bytes = 0;
        std::size_t alignment = 1;
        std::array<std::size_t, sizeof...(Ranges)> offsets;

        explicit Packed(const Ranges&... ranges)
            : offsets{append<ElementOf<Ranges>>(std::ranges::distance(ranges))...} {}

        template <class T>
        std::size_t append(std::size_t count) {
            const std::size_t offset = roundUp(bytes, alignof(T));
            bytes = bytesOf<std::byte>(offset + bytesOf<T>(count));
            if (alignof(T) > alignment) alignment = alignof(T);
            return offset;
        }

        std::tuple<ElementOf<Ranges>*...> pointersInto(void* block) const {
            const auto pointersAt = [start = static_cast<std::byte*>(block)](auto... offset) {
                return std::tuple{reinterpret_cast<ElementOf<Ranges>*>(start + offset)...};
            };
            return std::apply(pointersAt, offsets);
        }

        std::tuple<ElementOf<Ranges>*...> fill(void* block, const Ranges&... ranges) const {
            const auto pointers = pointersInto(block);
            std::apply([&](auto*... to) { (constructAt(to, ranges), ...); }, pointers);
            return pointers;
        }
    };

    MemoryKind stagingKind_;
};

}  // namespace keel
