module;

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "Formats/SafeTensorsHeader.h"
#include "Formats/Support/File.h"

module Keel.Formats;

import Keel.Compute;

namespace keel {
namespace {

using namespace formats;

constexpr std::size_t pieceBytes = std::size_t{8} << 20;

/// Wide types come first, which aligns every tensor in a format that allows no gaps.
std::vector<TensorEntry> layOut(const WeightSource& source) {
    std::vector<TensorEntry> entries;
    for (const std::string& name : source.names()) {
        const auto [type, shape, byteFormat] = source.describe(name);
        entries.push_back({.name = name,
                           .typeName = byteTypeNames[static_cast<std::size_t>(byteFormat)],
                           .type = type,
                           .extents = {shape.extents().begin(), shape.extents().end()},
                           .bytes = TensorView{nullptr, type, shape}.bytes()});
    }
    std::ranges::stable_sort(entries, std::greater{}, [](const TensorEntry& entry) { return sizeOf(*entry.type); });
    return entries;
}

}  // namespace

void SafeTensors::write(const std::filesystem::path& path, const WeightSource& source) {
    const std::vector<TensorEntry> entries = layOut(source);
    PendingFile file{path};
    writeSafeTensorsHeader(file, entries);

    std::vector<std::byte> buffer(pieceBytes);
    for (const TensorEntry& entry : entries) {
        for (std::size_t offset = 0; offset < entry.bytes; offset += pieceBytes) {
            const auto piece = std::span{buffer}.first(std::min<std::size_t>(pieceBytes, entry.bytes - offset));
            source.read(entry.name, offset, piece);
            file.append(piece);
        }
    }
    file.commit();
}

}  // namespace keel
