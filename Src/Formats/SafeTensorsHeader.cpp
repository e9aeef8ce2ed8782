#include "Formats/SafeTensorsHeader.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>
#include <utility>

#include "Common/Format.h"
#include "Formats/Support/JsonDocument.h"
#include "Formats/Support/JsonFile.h"
#include "Formats/Support/Utf8.h"

namespace keel::formats {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian and is read as it is");

constexpr std::uint64_t lengthBytes = 8;
constexpr std::uint64_t dataAlignment = 8;
constexpr std::uint64_t maxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr std::int64_t maxCount = TensorShape::maxElements;

struct StoredType {
    std::string_view name;
    std::uint64_t bits;
    std::optional<DType> type;
};

// Types that Keel cannot hold are listed too, so that a file may carry them in tensors that nobody reads.
constexpr auto storedTypes = std::to_array<StoredType>({{"F32", 32, DType::F32},
                                                        {"BF16", 16, DType::BF16},
                                                        {"F16", 16, DType::F16},
                                                        {"I32", 32, DType::I32},
                                                        {"I64", 64, DType::I64},
                                                        {"U8", 8, DType::U8},
                                                        {"BOOL", 8, DType::Bool},
                                                        {"I8", 8, DType::I8},
                                                        {"U16", 16, DType::U16},
                                                        {"I16", 16, DType::I16},
                                                        {"U32", 32, DType::U32},
                                                        {"U64", 64, DType::U64},
                                                        {"F64", 64, DType::F64},
                                                        {"C64", 64},
                                                        {"F4", 4},
                                                        {"F6_E2M3", 6},
                                                        {"F6_E3M2", 6},
                                                        {e4m3TypeName, 8, DType::U8},
                                                        {"F8_E5M2", 8},
                                                        {e8m0TypeName, 8, DType::U8},
                                                        {"F8_E4M3FNUZ", 8},
                                                        {"F8_E5M2FNUZ", 8}});

std::string readBytes(const File& file, std::uint64_t offset, std::uint64_t count) {
    std::string bytes(count, '\0');
    file.readAt(offset, std::as_writable_bytes(std::span{bytes}));
    return bytes;
}

std::string describeExcess(std::uint64_t headerBytes) {
    return "its header would take " + std::to_string(headerBytes) + " bytes, and the limit is " +
           std::to_string(maxHeaderBytes);
}

[[noreturn]] void failCutOff(const File& file, std::uint64_t needed) {
    fail(file.path(), "is cut off: it has " + std::to_string(file.size()) + " bytes and needs " +
                          std::to_string(needed) + "; download it again");
}

std::uint64_t readHeaderLength(const File& file) {
    const std::string start = readBytes(file, 0, std::min<std::uint64_t>(file.size(), 64));
    std::uint64_t length = 0;
    if (start.size() >= lengthBytes) std::memcpy(&length, start.data(), lengthBytes);
    if (length > 0 && length <= maxHeaderBytes) {
        if (lengthBytes + length > file.size()) failCutOff(file, lengthBytes + length);
        return length;
    }

    requireRealFile(file.path(), start);
    if (start.starts_with("GGUF")) fail(file.path(), "is a GGUF file; Keel reads weights in the safetensors format");
    if (start.starts_with("PK\x03\x04") || start.starts_with("\x80\x02")) {
        fail(file.path(), "is a PyTorch pickle or zip archive; Keel reads weights in the safetensors format");
    }
    if (start.size() < lengthBytes) failCutOff(file, lengthBytes);
    if (length == 0) fail(file.path(), "starts with zeros, as an unfinished download can; download it again");
    fail(file.path(), "is not a safetensors file: " + describeExcess(length));
}

TensorEntry readEntry(std::string_view name, const JsonValue& entry, std::uint64_t dataStart) {
    const auto* const stored = std::ranges::find(storedTypes, entry["dtype"].text(), &StoredType::name);
    if (stored == storedTypes.end()) entry["dtype"].expected("a safetensors type");

    std::vector<std::int64_t> extents;
    std::int64_t elements = 1;
    for (const JsonValue& axis : entry["shape"].elements()) {
        const std::int64_t extent = extents.emplace_back(axis.integer(0, maxCount));
        if (extent > 0 && elements > maxCount / extent) entry["shape"].expected("at most 2^56 elements");
        elements *= extent;
    }
    const std::uint64_t bits = static_cast<std::uint64_t>(elements) * stored->bits;
    if (bits % 8 != 0) entry["shape"].expected("whole bytes of " + std::string{stored->name});

    const JsonValue range = entry["data_offsets"];
    const std::vector<JsonValue> offsets = range.elements();
    if (offsets.size() != 2) range.expected("a start and an end");
    const auto begin = static_cast<std::uint64_t>(offsets[0].integer(0, maxCount));
    const auto end = static_cast<std::uint64_t>(offsets[1].integer(0, maxCount));
    if (begin + bits / 8 != end) range.expected("the " + std::to_string(bits / 8) + " bytes of its shape and type");
    return {std::string{name}, stored->name, stored->type, std::move(extents), dataStart + begin, bits / 8};
}

}  // namespace

std::vector<TensorEntry> readSafeTensorsHeader(const File& file) {
    // aria2 gives a file its full size first, and keeps this beside it until the last part has come.
    if (const std::string progress = file.path().string() + ".aria2"; isListed(progress)) {
        fail(file.path(), "is an unfinished download, since " + progress + " exists; resume it");
    }
    const std::uint64_t length = readHeaderLength(file);
    const JsonValue header = parseJsonStrictly(readBytes(file, lengthBytes, length), file.path());

    std::uint64_t end = lengthBytes + length;
    std::vector<TensorEntry> entries;
    for (const auto& [name, entry] : header.members()) {
        if (name != "__metadata__") entries.push_back(readEntry(name, entry, end));
    }

    // An empty tensor may share its offset with the next one, so it has to sort first.
    std::ranges::sort(entries, {}, [](const TensorEntry& entry) { return std::pair{entry.offset, entry.bytes}; });
    for (const TensorEntry& entry : entries) {
        if (entry.offset < end) fail(file.path(), "tensor " + quote(entry.name) + " overlaps the one before it");
        if (entry.offset > end) fail(file.path(), "has a gap before tensor " + quote(entry.name));
        end += entry.bytes;
    }
    if (file.size() < end) failCutOff(file, end);
    if (file.size() > end) {
        fail(file.path(), "has " + std::to_string(file.size() - end) + " bytes after its last tensor");
    }
    return entries;
}

void writeSafeTensorsHeader(PendingFile& file, std::span<const TensorEntry> entries) {
    JsonDocument header{.root = {{"__metadata__", {{"format", "pt"}, {"keel_format", "1"}}}}};
    std::uint64_t offset = 0;
    for (const TensorEntry& entry : entries) {
        const auto failOnName = [&](const char* problem) {
            fail(file.path(), "cannot hold tensor " + quote(entry.name) + ": the name is " + problem);
        };
        if (findInvalidUtf8(entry.name)) failOnName("not UTF-8");
        if (header.root.contains(entry.name)) failOnName("taken");
        const std::string_view usualName = std::ranges::find(storedTypes, entry.type, &StoredType::type)->name;
        header.root[entry.name] = {{"data_offsets", {offset, offset + entry.bytes}},
                                   {"dtype", entry.typeName.empty() ? usualName : entry.typeName},
                                   {"shape", entry.extents}};
        offset += entry.bytes;
    }

    std::string text = header.root.dump();
    const std::uint64_t length = (text.size() + dataAlignment - 1) / dataAlignment * dataAlignment;
    if (length > maxHeaderBytes) fail(file.path(), "cannot be written: " + describeExcess(length));
    text.resize(length, ' ');
    file.append(std::as_bytes(std::span{&length, 1}));
    file.append(std::as_bytes(std::span{text}));
}

}  // namespace keel::formats
