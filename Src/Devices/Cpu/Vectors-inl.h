// Vectors of fp32, and memory of any floating type read and written through them. Included once for each target.
#if defined(KEEL_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_VECTORS_INL_H
#undef KEEL_VECTORS_INL_H
#else
#define KEEL_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "Compute/Tensor.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
inline constexpr Floats floats;
inline constexpr int lanes = hn::MaxLanes(floats);
inline constexpr bool emulatesFloat16 = HWY_TARGET > HWY_AVX2 && (HWY_TARGET & HWY_ALL_NEON) == 0;

HWY_INLINE Vector splat(float value) {
    return hn::Set(floats, value);
}

template <class T>
HWY_INLINE Vector loadVector(const T* from) {
    if constexpr (std::is_same_v<T, float>) {
        return hn::LoadU(floats, from);
    } else {
        const Vector values = hn::PromoteTo(floats, hn::LoadU(hn::Rebind<T, Floats>{}, from));
        if constexpr (std::is_same_v<T, hwy::float16_t> && emulatesFloat16) {
            // Highway's emulation reads infinity and NaN as one more exponent of finite numbers.
            return hn::Or(values, hn::IfThenElseZero(hn::Abs(values) >= splat(0x1p16F), hn::Inf(floats)));
        }
        return values;
    }
}

template <class T>
HWY_INLINE void storeVector(Vector values, T* to) {
    if constexpr (std::is_same_v<T, float>) {
        hn::StoreU(values, floats, to);
    } else {
        const hn::Rebind<T, Floats> narrow;
        hn::StoreU(hn::DemoteTo(narrow, values), narrow, to);
    }
}

/// Elements whose floating type is known only at run time. The branch on it is predictable, and far cheaper than
/// compiling every kernel for every type.
template <class Void>
struct Elements {
    Void* data;
    DType type;

    explicit operator bool() const { return data != nullptr; }

    /// Null stays null, so that an absent tensor can be sliced like the rest.
    Elements operator+(std::int64_t offset) const {
        return {data ? as<std::byte>() + offset * static_cast<std::int64_t>(elementBytes()) : nullptr, type};
    }

    /// Calls `use` with a pointer of the elements' own type.
    template <class Use>
    HWY_INLINE auto visit(const Use& use) const {
        if (type == DType::F32) return use(as<float>());
        if (type == DType::BF16) return use(as<hwy::bfloat16_t>());
        return use(as<hwy::float16_t>());
    }

    /// Reads `count` elements. The other lanes are zero.
    HWY_INLINE Vector load(std::int64_t index, int count = lanes) const {
        if (HWY_UNLIKELY(count < lanes)) return loadPart(*this + index, count);
        return visit([index](const auto* from) { return loadVector(from + index); });
    }

    /// Rounds and writes the first `count` lanes.
    HWY_INLINE void store(Vector values, std::int64_t index, int count = lanes) const {
        if (HWY_UNLIKELY(count < lanes)) return storePart(values, *this + index, count);
        visit([&](auto* to) { storeVector(values, to + index); });
    }

    float operator[](std::int64_t index) const { return hn::GetLane(load(index, 1)); }

    std::size_t elementBytes() const { return type == DType::F32 ? 4 : 2; }

    template <class T>
    auto* as() const {
        return static_cast<std::conditional_t<std::is_const_v<Void>, const T, T>*>(data);
    }

private:
    static HWY_NOINLINE Vector loadPart(Elements from, int count) {
        HWY_ALIGN std::byte whole[sizeof(Vector)] = {};
        std::memcpy(whole, from.data, count * from.elementBytes());
        return Elements{whole, from.type}.load(0);
    }

    static HWY_NOINLINE void storePart(Vector values, Elements to, int count) {
        HWY_ALIGN std::byte whole[sizeof(Vector)];
        Elements{whole, to.type}.store(values, 0);
        std::memcpy(to.data, whole, count * to.elementBytes());
    }
};

using Source = Elements<const void>;
using Destination = Elements<void>;

/// Calls body(index, count) for each vector of `width` elements. Only the last may count fewer than `lanes`.
template <class Body>
HWY_INLINE void forVectors(std::int64_t width, const Body& body) {
    for (std::int64_t index = 0; index < width; index += lanes) {
        body(index, static_cast<int>(HWY_MIN(width - index, lanes)));
    }
}

inline void copyElements(Source from, Destination to, std::int64_t width) {
    forVectors(width, [&](std::int64_t i, int count) { to.store(from.load(i, count), i, count); });
}

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
