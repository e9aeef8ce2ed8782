#include <png.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <span>
#include <vector>

#include "Pipeline/Codecs/Codecs.h"
#include "Pipeline/Codecs/LongjmpGuard.h"
#include "Pipeline/Codecs/Pixels.h"

namespace keel::image {
namespace {

constexpr std::int64_t bestDeflateRatio = 1032;

class PngReader {
public:
    explicit PngReader(Bytes file) : unread_(file) {
        png_ =
            png_create_read_struct_2(PNG_LIBPNG_VER_STRING, nullptr, nullptr, onWarning, &guard_, onAllocate, nullptr);
        info_ = png_create_info_struct(png_);
        if (info_ == nullptr) {
            png_destroy_read_struct(&png_, nullptr, nullptr);
            throw std::bad_alloc();
        }
        png_set_error_fn(png_, &guard_, onError, onWarning);
        png_set_read_fn(png_, &unread_, onRead);
    }
    PngReader(const PngReader&) = delete;
    PngReader& operator=(const PngReader&) = delete;
    ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

    Header readHeader() {
        const Bytes file = unread_;
        guard_.run([&] {
            // Text and profiles can inflate to any size, and do not change the pixels.
            static constexpr png_byte skipped[] = "iCCP\0iTXt\0tEXt\0zTXt";
            png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, skipped, 4);
            png_read_info(png_, info_);
        });
        const int type = png_get_color_type(png_, info_);
        const Header header{png_get_image_height(png_, info_), png_get_image_width(png_, info_),
                            type == PNG_COLOR_TYPE_RGBA ? PixelFormat::Rgba
                            : hasColour()               ? PixelFormat::Rgb
                                                        : PixelFormat::Grey,
                            png_get_bit_depth(png_, info_) > 8};
        const auto rowBytes = static_cast<std::int64_t>(png_get_rowbytes(png_, info_));
        checkSize(header, file, header.height * rowBytes / bestDeflateRatio);
        return header;
    }

    void readPixels(const Header& header, const DecodeOptions& options, std::uint8_t* pixels) {
        const std::int64_t rowBytes = header.width * channelsOf(options.format);
        // libpng's own blending and grey follow the file's gamma, which Pillow ignores.
        if (!options.asPillow || !(hasTransparency() || (hasColour() && options.format == PixelFormat::Grey))) {
            return readRows(header, options.format,
                            [&](std::int64_t y, bool) { png_read_row(png_, pixels + y * rowBytes, nullptr); });
        }
        const std::int64_t heldRows = png_get_interlace_type(png_, info_) == PNG_INTERLACE_NONE ? 1 : header.height;
        const auto reservation = reserve(options, heldRows * header.width * sizeof(Rgba));
        std::vector<Rgba> held(heldRows * header.width);
        readRows(header, PixelFormat::Rgba, [&](std::int64_t y, bool isLastPass) {
            const std::span row = std::span{held}.subspan(y % heldRows * header.width, header.width);
            png_read_row(png_, reinterpret_cast<png_bytep>(row.data()), nullptr);
            if (isLastPass) convert(row, options, pixels + y * rowBytes);
        });
    }

private:
    /// The last row brings the checksums of the pixels. What follows cannot change them, so it may even be missing.
    template <class ReadRow>
    void readRows(const Header& header, PixelFormat format, const ReadRow& readRow) {
        guard_.run([&] {
            convertTo(format);
            const int passes = png_set_interlace_handling(png_);
            png_read_update_info(png_, info_);
            // Otherwise a wrong checksum after the last row is only a warning.
            png_set_benign_errors(png_, 0);
            for (int pass = 1; pass <= passes; ++pass) {
                for (std::int64_t y = 0; y < header.height; ++y) readRow(y, pass == passes);
            }
        });
    }

    [[noreturn]] static void onError(png_structp png, png_const_charp message) {
        static_cast<LongjmpGuard*>(png_get_error_ptr(png))->fail(message);
    }

    static void onWarning(png_structp /*png*/, png_const_charp /*message*/) {}

    static void* onAllocate(png_structp png, png_alloc_size_t bytes) {
        void* const data = std::malloc(bytes);
        if (data == nullptr) static_cast<LongjmpGuard*>(png_get_mem_ptr(png))->noteLackOfMemory();
        return data;
    }

    static void onRead(png_structp png, png_bytep to, std::size_t count) {
        Bytes& unread = *static_cast<Bytes*>(png_get_io_ptr(png));
        if (count > unread.size()) png_error(png, "the file ends early");
        std::ranges::copy(unread.first(count), to);
        unread = unread.subspan(count);
    }

    bool hasColour() const { return (png_get_color_type(png_, info_) & PNG_COLOR_MASK_COLOR) != 0; }
    bool hasTransparency() const {
        return (png_get_color_type(png_, info_) & PNG_COLOR_MASK_ALPHA) != 0 ||
               png_get_valid(png_, info_, PNG_INFO_tRNS) != 0;
    }

    void convertTo(PixelFormat format) {
        png_set_expand(png_);
        png_set_strip_16(png_);
        if (format != PixelFormat::Rgba) png_set_strip_alpha(png_);
        if (format == PixelFormat::Rgba && !hasTransparency()) png_set_add_alpha(png_, 255, PNG_FILLER_AFTER);
        if (format == PixelFormat::Bgr) png_set_bgr(png_);
        if (format != PixelFormat::Grey && !hasColour()) png_set_gray_to_rgb(png_);
        if (format == PixelFormat::Grey && hasColour()) png_set_rgb_to_gray(png_, PNG_ERROR_ACTION_NONE, 0.299, 0.587);
    }

    LongjmpGuard guard_{"PNG"};
    Bytes unread_;
    png_structp png_ = nullptr;
    png_infop info_ = nullptr;
};

}  // namespace

Header readPngHeader(Bytes file) {
    return PngReader{file}.readHeader();
}

void decodePng(Bytes file, const DecodeOptions& options, std::uint8_t* pixels) {
    PngReader reader{file};
    reader.readPixels(reader.readHeader(), options, pixels);
}

}  // namespace keel::image
