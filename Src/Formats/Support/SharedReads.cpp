#include "Formats/Support/SharedReads.h"

#include <algorithm>
#include <vector>

#include "Compute/Arithmetic.h"

namespace keel::formats {
namespace {

constexpr std::size_t chunkBytes = std::size_t{256} << 10;
// Enough for each of a load's threads to be at another small matrix, or for all to be at two large ones.
constexpr std::size_t mostEntries = 48;
constexpr std::size_t mostBytes = std::size_t{256} << 20;

}  // namespace

void readByRows(std::size_t offset, std::span<std::byte> bytes, std::size_t rowBytes,
                const std::function<void(std::int64_t, std::span<std::byte>)>& fill) {
    while (!bytes.empty()) {
        const auto first = static_cast<std::int64_t>(offset / rowBytes);
        const std::size_t skipped = offset % rowBytes;
        std::size_t taken = bytes.size() / rowBytes * rowBytes;
        if (skipped == 0 && taken > 0) {
            fill(first, bytes.first(taken));
        } else {
            std::vector<std::byte> row(rowBytes);
            fill(first, row);
            taken = std::min(bytes.size(), rowBytes - skipped);
            std::ranges::copy(std::span{row}.subspan(skipped, taken), bytes.begin());
        }
        offset += taken;
        bytes = bytes.subspan(taken);
    }
}

struct SharedReads::Entry {
    struct Chunk {
        std::mutex mutex;
        bool isRead = false;
    };

    std::string key;
    std::size_t size = 0;
    std::unique_ptr<std::byte[]> bytes = std::make_unique_for_overwrite<std::byte[]>(size);
    std::vector<Chunk> chunks = std::vector<Chunk>(ceilDiv(size, chunkBytes));
};

std::shared_ptr<SharedReads::Entry> SharedReads::entryFor(const std::string& key, std::size_t size) {
    const std::scoped_lock lock{mutex_};
    if (const auto known = std::ranges::find(recent_, key, &Entry::key); known != recent_.end()) return *known;
    while (!recent_.empty() && (recent_.size() >= mostEntries || keptBytes_ + size > mostBytes)) {
        keptBytes_ -= recent_.front()->size;
        recent_.pop_front();
    }
    recent_.push_back(std::make_shared<Entry>(key, size));
    keptBytes_ += size;
    return recent_.back();
}

std::shared_ptr<const std::byte> SharedReads::get(const std::string& key, std::size_t size, const Read& read,
                                                  std::size_t begin, std::size_t end) {
    const std::shared_ptr<Entry> entry = entryFor(key, size);
    // First the chunks that nobody is reading, and then a wait for the others.
    for (const bool waits : {false, true}) {
        for (std::size_t offset = begin - begin % chunkBytes; offset < std::min(end, size); offset += chunkBytes) {
            Entry::Chunk& chunk = entry->chunks[offset / chunkBytes];
            const auto lock = waits ? std::unique_lock{chunk.mutex} : std::unique_lock{chunk.mutex, std::try_to_lock};
            if (!lock || chunk.isRead) continue;
            read(offset, {entry->bytes.get() + offset, std::min(chunkBytes, size - offset)});
            chunk.isRead = true;
        }
    }
    return {entry, entry->bytes.get()};
}

}  // namespace keel::formats
