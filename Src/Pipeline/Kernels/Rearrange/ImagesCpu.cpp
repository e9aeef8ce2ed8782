#include <hwy/cache_control.h>

#include <algorithm>
#include <type_traits>

#include "Pipeline/Kernels/Rearrange/Parts.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Pipeline/Kernels/Rearrange/ImagesCpu.cpp"
#include "Devices/Cpu/Targets.h"
// The targets come before any other header of Highway's.
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

static_assert(lanes <= ImageWindow::narrowest);

template <class To>
using BitsOf = hn::Rebind<hwy::MakeUnsigned<To>, Floats>;

template <class To>
HWY_INLINE hn::Vec<BitsOf<To>> narrowed(Vector values) {
    if constexpr (std::is_same_v<To, hwy::float16_t>) {
        values = hn::Or(values, hn::BitCast(floats, hn::Set(BitsOf<float>{}, 1)));
    }
    if constexpr (std::is_same_v<To, float>) {
        return hn::BitCast(BitsOf<To>{}, values);
    } else {
        return hn::BitCast(BitsOf<To>{}, hn::DemoteTo(hn::Rebind<To, Floats>{}, values));
    }
}

template <class To>
void writeRows(const ImageWindow image, std::int64_t firstRow, std::int64_t endRow) {
    constexpr hn::Rebind<std::uint8_t, Floats> bytes;
    constexpr BitsOf<To> bits;
    using Bits = hn::TFromD<BitsOf<To>>;

    const bool isMirrored = image.pixelStride < 0;
    const std::int64_t plane = std::int64_t{image.height} * image.width;
    const auto fill = hn::Set(bits, static_cast<Bits>(image.channels.back().fill));
    const auto convert = [&](hn::Vec<decltype(bytes)> colour, const Channel& channel) HWY_ATTR {
        const Vector values = hn::ConvertTo(floats, hn::PromoteTo(hn::RebindToSigned<Floats>{}, colour));
        const Vector ordered = isMirrored ? hn::Reverse(floats, values) : values;
        return narrowed<To>((ordered - splat(channel.mean)) * splat(channel.scale));
    };

    for (std::int64_t row = firstRow; row < endRow; ++row) {
        const std::uint8_t* const from = image.from + row * image.rowStride;
        const std::int64_t rowsAhead = std::min<std::int64_t>(4, endRow - 1 - row) * image.rowStride;
        for (std::int64_t next = 0; next < image.width; next += lanes) {
            // The last vector of a row overlaps the one before it.
            const std::int64_t column = std::min<std::int64_t>(next, image.width - lanes);
            // The hardware prefetcher misses short rows that are read backwards.
            hwy::Prefetch(from + rowsAhead + column * image.pixelStride);
            hn::Vec<decltype(bytes)> first, second, third;
            hn::LoadInterleaved3(bytes, from + (isMirrored ? column + lanes - 1 : column) * image.pixelStride, first,
                                 second, third);
            const auto red = convert(first, image.channels[0]);
            const auto green = convert(second, image.channels[1]);
            const auto blue = convert(third, image.channels[2]);

            const std::int64_t pixel = row * image.width + column;
            Bits* const to = static_cast<Bits*>(image.to) + (image.isPlanar ? pixel : pixel * image.depth);
            if (image.isPlanar) {
                hn::StoreU(red, bits, to);
                hn::StoreU(green, bits, to + plane);
                hn::StoreU(blue, bits, to + 2 * plane);
                if (image.depth > ImageWindow::colours) hn::StoreU(fill, bits, to + 3 * plane);
            } else if (image.depth > ImageWindow::colours) {
                hn::StoreInterleaved4(red, green, blue, fill, bits, to);
            } else {
                hn::StoreInterleaved3(red, green, blue, bits, to);
            }
        }
    }
}

void writeImages(ThreadPool& threads, DType to, std::span<const ImageWindow> images) {
    if (images.empty()) return;
    const auto write = to == DType::F32   ? writeRows<float>
                       : to == DType::F16 ? writeRows<hwy::float16_t>
                                          : writeRows<hwy::bfloat16_t>;
    const std::int64_t bands = ceilDiv<std::int64_t>(threads.size(), std::ssize(images));
    threads.forEach(std::ssize(images) * bands, [&](std::int64_t task, int) {
        const ImageWindow& image = images[task / bands];
        const std::int64_t band = task % bands;
        write(image, image.height * band / bands, image.height * (band + 1) / bands);
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, DType to, std::span<const ImageWindow> images) {
    KEEL_DISPATCH(writeImages)(threads, to, images);
}
#endif
