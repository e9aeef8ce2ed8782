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
constexpr int longestCode = kernels::HuffmanCode::longest;
constexpr int largestDcSymbol = 11;
constexpr int tablesOfAKind = kernels::JpegTables::firstAc;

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

kernels::HuffmanCode canonicalCode(const JHUFF_TBL& table) {
    kernels::HuffmanCode code{};
    for (int length = 1, end = 0, symbols = 0; length <= longestCode; symbols += table.bits[length++]) {
        end += table.bits[length] << (longestCode - length);
        code.ends[length - 1] = static_cast<std::uint16_t>(end);
        code.shorter[length - 1] = static_cast<std::uint16_t>(symbols);
    }
    std::ranges::copy(table.huffval, code.symbols);
    return code;
}

/// Only those that the image uses have been checked, so the others stay empty.
kernels::JpegTables tablesOf(const jpeg_decompress_struct& info) {
    kernels::JpegTables tables{};
    for (const jpeg_component_info& part : std::span(info.comp_info, info.num_components)) {
        tables.codes[part.dc_tbl_no] = canonicalCode(*info.dc_huff_tbl_ptrs[part.dc_tbl_no]);
        tables.codes[tablesOfAKind + part.ac_tbl_no] = canonicalCode(*info.ac_huff_tbl_ptrs[part.ac_tbl_no]);
        std::ranges::copy(info.quant_tbl_ptrs[part.quant_tbl_no]->quantval, tables.quantizers[part.component_index]);
    }
    return tables;
}

kernels::JpegLayout layoutOf(const jpeg_decompress_struct& info) {
    kernels::JpegLayout layout{
        .height = static_cast<int>(info.image_height),
        .width = static_cast<int>(info.image_width),
        .unitsAcross = ceilDiv(static_cast<int>(info.image_width), DCTSIZE * info.max_h_samp_factor),
        .unitsDown = ceilDiv(static_cast<int>(info.image_height), DCTSIZE * info.max_v_samp_factor),
        .lumaAcross = info.max_h_samp_factor,
        .lumaDown = info.max_v_samp_factor,
        .components = info.num_components};
    layout.unitsInInterval = info.restart_interval > 0 ? info.restart_interval : layout.units();
    for (int component = 0; component < layout.components; ++component) {
        for (int block = layout.firstBlockOf(component); block < layout.firstBlockOf(component + 1); ++block) {
            layout.dcChoices |= info.comp_info[component].dc_tbl_no << block;
            layout.acChoices |= info.comp_info[component].ac_tbl_no << block;
        }
    }
    return layout;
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

std::optional<BaselineJpeg> unpackBaselineJpeg(Bytes file, kernels::JpegTables& tables, std::uint8_t* codes) {
    if (!isJpeg(file) || file.size() >= mostBytes) return std::nullopt;
    const JpegReader reader{file};
    const jpeg_decompress_struct& info = reader.info;
    if (!isBaseline(info)) return std::nullopt;

    BaselineJpeg jpeg{layoutOf(info)};
    // If colour has luma's codes, nothing tells a reader where it is in a unit, and the GPU's threads would take turns.
    const auto isUniform = [&](std::uint32_t choices) {
        return choices == 0 || choices + 1 == 1U << jpeg.layout.blocksInUnit();
    };
    if (jpeg.layout.components > 1 && isUniform(jpeg.layout.dcChoices) && isUniform(jpeg.layout.acChoices))
        return std::nullopt;
    tables = tablesOf(info);
    std::uint8_t* end = codes;
    Bytes unread{info.src->next_input_byte, info.src->bytes_in_buffer};
    const auto intervals = static_cast<int>(ceilDiv(jpeg.layout.units(), jpeg.layout.unitsInInterval));
    for (int interval = 0; interval < intervals; ++interval) {
        const std::uint8_t* const start = end;
        const int marker = interval + 1 < intervals ? JPEG_RST0 + interval % 8 : JPEG_EOI;
        if (copyToMarker(unread, end) != marker || end == start) return std::nullopt;
        jpeg.intervalEnds.push_back(static_cast<std::uint32_t>(end - codes));
    }
    return jpeg;
}

}  // namespace keel::image
