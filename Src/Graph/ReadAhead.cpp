module;

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "Common/StartThread.h"
#include "Compute/Arithmetic.h"

module Keel.Graph;

import Keel.Compute;
import :ReadAhead;

namespace keel {
namespace {

using namespace std::chrono_literals;

// One thread copies 3 to 7 GB/s out of the page cache, so it takes this many to approach a PCIe 5 link.
constexpr std::size_t readerThreads = 16;
constexpr std::size_t largestPieceBytes = std::size_t{2} << 20;

/// Each reader fills one while another is on its way to the device.
constexpr std::size_t slots = 2 * readerThreads;
constexpr std::size_t bytesWorthThreads = std::size_t{8} << 20;

/// Polls, because waking a thread can take as long as copying a piece. A long wait, as for a disk, is mostly asleep.
template <class Condition>
void waitUntil(const Condition& holds) {
    const auto start = std::chrono::steady_clock::now();
    while (!holds()) {
        if (std::chrono::steady_clock::now() - start < 1ms) {
            std::this_thread::yield();
        } else {
            std::this_thread::sleep_for(100us);
        }
    }
}

}  // namespace

std::size_t ReadAhead::ringBytesFor(const DeviceSpec& target, std::size_t loadBytes) noexcept {
    if (target.type == DeviceType::Cpu) return 0;
    // Pinning a byte takes far longer than loading one.
    return std::min(roundUp(loadBytes / 32, slots * bufferAlignment), slots * largestPieceBytes);
}

ReadAhead::ReadAhead(IExecutionContext& context, std::size_t ringBytes)
    : context_(context), pieceBytes_(largestPieceBytes) {
    if (context.getDeviceId().type == DeviceType::Cpu) return;
    ring_ = static_cast<std::byte*>(context.getPinnedStagingBuffer(ringBytes));
    pieceBytes_ = std::min(pieceBytes_, ringBytes / slots / bufferAlignment * bufferAlignment);
    context.synchronize();  // Whoever had the staging last may have left a copy from it in the queue.
}

ReadAhead::~ReadAhead() = default;

void ReadAhead::upload(std::byte* to, std::size_t bytes, bool reused, const IExecutionContext::UploadSource& source) {
    const std::size_t first = pieces_.size();
    for (std::size_t offset = 0; offset < bytes; offset += pieceBytes_) {
        const std::size_t index = pieces_.size();
        Piece& piece = pieces_.emplace_back();
        piece.to = to + offset;
        piece.host = {ring_ != nullptr ? ring_ + index % slots * pieceBytes_ : piece.to,
                      std::min(pieceBytes_, bytes - offset)};
        if (ring_ != nullptr && index >= slots) piece.awaited = index - slots + 1;
        if (ring_ == nullptr && reused) piece.awaited = first;
        piece.source = std::bind_front(source, offset);
    }
    totalBytes_ += bytes;
}

void ReadAhead::then(std::function<void()> work) {
    if (pieces_.empty()) return work();
    pieces_.back().work.push_back(std::move(work));
}

void ReadAhead::run(bool inParallel) {
    // A GPU's queue keeps the caller's core busy.
    const std::size_t cores =
        ring_ == nullptr ? context_.getSpec().multiprocessors : std::max(std::thread::hardware_concurrency(), 4U) - 2;
    const std::size_t threads = inParallel ? std::min(readerThreads, cores) : 1;
    std::vector<std::jthread> readers;
    try {
        while (threads > 1 && totalBytes_ >= bytesWorthThreads && readers.size() < threads) {
            startThread(readers, [this] {
                while (!stopping_ && claimed_ < pieces_.size()) readNext();
            });
        }
        enqueueAll(!readers.empty());
    } catch (...) {
        stopping_ = true;
        throw;
    }
}

void ReadAhead::readNext() noexcept {
    const std::size_t index = claimed_++;
    if (index >= pieces_.size()) return;
    Piece& piece = pieces_[index];
    waitUntil([&] { return stopping_ || landed_ >= piece.awaited; });
    if (stopping_) return;
    try {
        piece.source(piece.host);
    } catch (...) {
        piece.failure = std::current_exception();
    }
    piece.isRead = true;
}

void ReadAhead::enqueueAll(bool hasReaders) {
    std::array<std::unique_ptr<Fence>, slots> fences;
    const auto landOldest = [&] {
        fences[landed_ % slots]->wait();
        ++landed_;
    };
    for (std::size_t index = 0; index < pieces_.size(); ++index) {
        const Piece& piece = pieces_[index];
        while (landed_ < piece.awaited || landed_ + slots <= index) landOldest();
        if (!hasReaders) readNext();
        // Feeding the queue comes first. Slots are handed back whenever there is nothing to feed it.
        while (!piece.isRead && landed_ < index) landOldest();
        waitUntil([&] { return piece.isRead.load(); });
        if (piece.failure) std::rethrow_exception(piece.failure);

        if (ring_ != nullptr) context_.copy(piece.to, piece.host.data(), piece.host.size());
        std::unique_ptr<Fence>& fence = fences[index % slots];
        if (!fence) fence = context_.makeFence();
        fence->place();
        for (const auto& work : piece.work) work();
    }
}

}  // namespace keel
