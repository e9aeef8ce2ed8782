#include "Pipeline/Codecs/BaselineJpeg.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "Compute/Arithmetic.h"
#include "Pipeline/Codecs/Codecs.h"
#include "Pipeline/Codecs/JpegReader.h"

namespace keel::image {
namespace {

constexpr std::size_t mostBytes = 1 << 28;
constexpr int longestCode = 16;
constexpr int largestDcSymbol = 11;
constexpr int tablesOfAKind = 2;

/// Whether the codes fit their lengths and leave all ones unused, as the standard demands.
bool isValid(const JHUFF_TBL* table, int largestSymbol) {
    if (table == nullptr || std::ranges::max(table->huffval) > largestSymbol) return false;
    int used = 0;
    for (int length = 1; length <= longestCode; ++length) used += table->bits[length] << (longestCode - length);
    return used < 1 << longestCode;
}

bool isBaseline(const jpeg_decompress_struct& info) {
    if (info.progressive_mode || info.arith_code || info.data_precision != 8 || info.err->num_warnings > 0 ||
        info.Ss != 0 || info.Se != DCTSIZE2 - 1 || info.Ah != 0 || info.Al != 0 ||
        info.comps_in_scan != info.num_components ||
        (info.jpeg_color_space != JCS_YCbCr && info.jpeg_color_space != JCS_GRAYSCALE)) {
        return false;
    }
    for (int i = 0; i < info.num_components; ++i) {
        const jpeg_component_info& part = info.comp_info[i];
        const int mostBlocks = i == 0 && info.num_components > 1 ? 8 : 1;
        if (info.cur_comp_info[i] != &part || part.h_samp_factor * part.v_samp_factor > mostBlocks ||
            part.dc_tbl_no >= tablesOfAKind || !isValid(info.dc_huff_tbl_ptrs[part.dc_tbl_no], largestDcSymbol) ||
            part.ac_tbl_no >= tablesOfAKind || !isValid(info.ac_huff_tbl_ptrs[part.ac_tbl_no], UINT8_MAX) ||
            part.quant_tbl_no >= NUM_QUANT_TBLS || info.quant_tbl_ptrs[part.quant_tbl_no] == nullptr ||
            std::ranges::max(info.quant_tbl_ptrs[part.quant_tbl_no]->quantval) > UINT8_MAX) {
            return false;
        }
    }
    return true;
}

void copyTables(const jpeg_decompress_struct& info, std::uint8_t* to) {
    static constexpr JHUFF_TBL absent{};
    for (const JHUFF_TBL* table :
         {info.dc_huff_tbl_ptrs[0], info.dc_huff_tbl_ptrs[1], info.ac_huff_tbl_ptrs[0], info.ac_huff_tbl_ptrs[1]}) {
        if (table == nullptr) table = &absent;
        to = std::copy_n(table->bits + 1, longestCode, to);
        to = std::ranges::copy(table->huffval, to).out;
    }
}

/// Copies codes, without the zero stuffed after each 0xFF, up to a marker. Returns it, or zero if the file ends first.
int copyToMarker(Bytes& unread, std::uint8_t*& to) {
    for (;;) {
        const auto* const escape = static_cast<const std::uint8_t*>(std::memchr(unread.data(), 0xFF, unread.size()));
        if (escape == nullptr || escape == &unread.back()) return 0;
        to = std::copy(unread.data(), escape, to);
        unread = unread.subspan(escape + 2 - unread.data());
        if (escape[1] != 0) return escape[1];
        *to++ = 0xFF;
    }
}

}  // namespace

std::optional<BaselineJpeg> unpackBaselineJpeg(Bytes file, std::uint8_t* unpacked) {
    if (!isJpeg(file) || file.size() >= mostBytes) return std::nullopt;
    const JpegReader reader{file};
    const jpeg_decompress_struct& info = reader.info;
    if (!isBaseline(info)) return std::nullopt;

    BaselineJpeg jpeg{.hasChroma = info.num_components > 1,
                      .chromaAcross = info.max_h_samp_factor,
                      .chromaDown = info.max_v_samp_factor};
    for (const jpeg_component_info& part : std::span(info.comp_info, info.num_components)) {
        for (int block = 0; block < part.h_samp_factor * part.v_samp_factor; ++block, ++jpeg.blocksInUnit) {
            jpeg.dcChoices |= part.dc_tbl_no << jpeg.blocksInUnit;
            jpeg.acChoices |= part.ac_tbl_no << jpeg.blocksInUnit;
        }
    }
    copyTables(info, unpacked);

    std::uint8_t* const codes = unpacked + BaselineJpeg::tableBytes;
    std::uint8_t* end = codes;
    Bytes unread{info.src->next_input_byte, info.src->bytes_in_buffer};
    std::uint32_t unitsLeft =
        ceilDiv(info.image_width, DCTSIZE * jpeg.chromaAcross) * ceilDiv(info.image_height, DCTSIZE * jpeg.chromaDown);
    for (int restarts = 0; unitsLeft > 0; ++restarts) {
        const std::uint32_t units = info.restart_interval > 0 ? std::min(info.restart_interval, unitsLeft) : unitsLeft;
        unitsLeft -= units;
        if (copyToMarker(unread, end) != (unitsLeft > 0 ? JPEG_RST0 + restarts % 8 : JPEG_EOI)) return std::nullopt;
        jpeg.intervals.push_back({static_cast<std::uint32_t>(end - codes), units});
    }
    jpeg.bytes = file.first(file.size() - unread.size());
    return jpeg;
}

}  // namespace keel::image
