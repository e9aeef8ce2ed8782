/// For views that rearrange stored tensors, and are read in pieces by several threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>

namespace keel::formats {

/// Fills `bytes`, which start `offset` bytes into some rows, with calls of `fill(first, whole rows)`.
void readByRows(std::size_t offset, std::span<std::byte> bytes, std::size_t rowBytes,
                const std::function<void(std::int64_t first, std::span<std::byte> rows)>& fill);

/// Keeps the last few matrices that were read. Each piece of a transpose needs a little of every stored row, and
/// reading those one by one would take far longer than the data does.
class SharedReads {
public:
    using Read = std::function<void(std::size_t offset, std::span<std::byte> bytes)>;

    /// The bytes that `key` stands for. Threads that want the same ones share the work of reading them. Only those
    /// from `begin` to `end` are sure to be there.
    std::shared_ptr<const std::byte> get(const std::string& key, std::size_t size, const Read& read,
                                         std::size_t begin = 0, std::size_t end = SIZE_MAX);

private:
    struct Entry;

    std::shared_ptr<Entry> entryFor(const std::string& key, std::size_t size);

    std::mutex mutex_;
    std::deque<std::shared_ptr<Entry>> recent_;
    std::size_t keptBytes_ = 0;
};

}  // namespace keel::formats
