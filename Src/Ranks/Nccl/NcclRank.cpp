module;

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "Devices/Cuda/CudaQueue.h"
#include "Devices/Cuda/Runtime.h"
#include "Ranks/Nccl/NcclComm.h"
#include "Ranks/Nccl/SideStream.h"
#include "Ranks/Nccl/Watchdog.h"
#include "Ranks/Roster.h"
#include "Ranks/Transfer.h"

module Keel.Ranks;

import Keel.Compute;
import Keel.Cuda;
import :Member;

namespace keel {
namespace {

std::size_t freeDeviceBytes() {
    std::size_t free = 0;
    std::size_t total = 0;
    checkCuda(cudaMemGetInfo(&free, &total), "reading the free memory");
    return free;
}

/// Enqueues collectives. Its subclasses differ in how they pass messages.
class NcclRank : public Member {
public:
    /// The device must be current.
    NcclRank(IExecutionContext& context, int index, const std::shared_ptr<Roster>& roster, NcclComm comm)
        : Member(index, roster),
          context_(dynamic_cast<CudaExecutionContext&>(context)),
          device_(context.getDeviceId().index),
          side_(device_),
          comm_(std::move(comm)),
          watchdog_(device_, comm_, *roster, index) {}

    // Asking for the stream also keeps Keel's next kernel from overlapping what is enqueued on it.

    void run(const Transfer& transfer, IExecutionContext& /*context*/) final {
        side_.drain(context_.getStream());  // A communicator runs one collective at a time.
        enqueue(transfer, context_.getStream());
    }

    void start(const Transfer& transfer, IExecutionContext& /*context*/) final {
        enqueue(transfer, side_.fork(context_.getStream()));
        side_.mark(transfer.to);
    }

    void finish(const void* result) final { side_.join(context_.getStream(), result); }

    std::unique_ptr<detail::Recording> record(
        const std::function<std::unique_ptr<detail::Recording>()>& capture) final {
        side_.reset();
        captured_ = 0;
        std::unique_ptr<detail::Recording> recording = capture();
        side_.reset();
        if (!recording || captured_ == 0) return recording;
        return std::make_unique<WatchedRecording>(*this, std::move(recording), captured_);
    }

    std::size_t ncclBytes() const noexcept final { return bytes_; }

    /// NCCL connects the ranks anew for each algorithm, when it first picks that one. This has it do so now, so that
    /// its memory is taken before a model's, and can be measured.
    void warmUp(std::size_t freeBefore) {
        const std::span<std::byte> memory = workspace();
        const auto ranks = static_cast<std::size_t>(rank().count);
        for (std::size_t bytes = memory.size() / ranks / 256 * 256; bytes >= 256; bytes = bytes / 16 / 256 * 256) {
            const auto elements = static_cast<std::int64_t>(bytes / sizeof(float));
            std::byte* const part = memory.data() + rank().index * bytes;
            run({Collective::AllReduce, DType::F32, elements * rank().count, memory.data(), memory.data()}, context_);
            run({Collective::ReduceScatter, DType::F32, elements, memory.data(), part}, context_);
            run({Collective::AllGather, DType::F32, elements, part, memory.data()}, context_);
        }
        context_.synchronize();
        requireWholeGroup();
        bytes_ = freeBefore - std::min(freeBefore, freeDeviceBytes());
    }

protected:
    /// Work on the context's stream may use it as it likes, since nothing is kept there.
    std::span<std::byte> workspace() const {
        return {static_cast<std::byte*>(context_.getCublasLtWorkspace()), context_.getCublasLtWorkspaceSize()};
    }

    CudaExecutionContext& context_;
    int device_;
    SideStream side_;
    NcclComm comm_;
    Watchdog watchdog_;

private:
    class WatchedRecording final : public detail::Recording {
    public:
        WatchedRecording(NcclRank& rank, std::unique_ptr<Recording> recording, std::uint64_t collectives)
            : rank_(rank), recording_(std::move(recording)), collectives_(collectives) {}

        void replay() override {
            const DeviceScope scope{rank_.device_};
            rank_.roster()->requireWhole();
            rank_.watchdog_.expect(collectives_);
            recording_->replay();
            rank_.watchdog_.markEnd(rank_.context_.getStream());
        }

    private:
        NcclRank& rank_;
        std::unique_ptr<Recording> recording_;
        std::uint64_t collectives_;
    };

    void enqueue(const Transfer& transfer, cudaStream_t stream) {
        const DeviceScope scope{device_};
        if (context_.isCapturing()) {
            ++captured_;
            return watchdog_.call(transfer, stream);
        }
        watchdog_.expect(1);
        watchdog_.call(transfer, stream);
        watchdog_.markEnd(stream);
    }

    std::uint64_t captured_ = 0;
    std::size_t bytes_ = 0;
};

/// Its messages go between threads or over MPI.
class HostedRank final : public NcclRank {
public:
    HostedRank(IExecutionContext& context, const std::shared_ptr<Member>& host, NcclComm comm)
        : NcclRank(context, host->rank().index, host->roster(), std::move(comm)), host_(host) {}
    ~HostedRank() override { watchdog_.stop(); }  // Or it would take the end of the host for a failure.

    void requireWholeGroup() const override { host_->requireWholeGroup(); }
    void pass(const Transfer& transfer) override { host_->pass(transfer); }
    void send(std::span<const std::byte> announcement) override { host_->send(announcement); }
    Message receive() override { return host_->receive(); }

private:
    std::shared_ptr<Member> host_;
};

/// Its messages pass through the GPU, in order with its collectives.
class LentRank final : public NcclRank {
public:
    using NcclRank::NcclRank;

    void pass(const Transfer& transfer) override {
        const auto* const from = static_cast<const std::byte*>(transfer.from);
        auto* const to = static_cast<std::byte*>(transfer.to);
        if (transfer.collective == Collective::AllGather) return gatherPieces({from, transfer.bytes()}, to);
        if (transfer.root != rank().index) return receivePieces({to, transfer.bytes()}, transfer.root);
        sendPieces({from, transfer.bytes()});
        std::memcpy(to, from, transfer.bytes());
    }

    void send(std::span<const std::byte> announcement) override {
        Opening opening{announcement.size()};
        const std::size_t early = std::min(announcement.size(), opening.bytes.size());
        std::ranges::copy(announcement.first(early), opening.bytes.begin());
        sendPieces(std::as_bytes(std::span{&opening, 1}));
        sendPieces(announcement.subspan(early));
    }

    Message receive() override {
        Opening opening;
        context_.synchronize();
        watchdog_.isPatient = true;
        receivePieces(std::as_writable_bytes(std::span{&opening, 1}));
        watchdog_.isPatient = false;

        Message message{opening.bytes.begin(), opening.bytes.end()};
        message.resize(opening.size);
        receivePieces(std::span{message}.subspan(std::min(message.size(), opening.bytes.size())));
        return message;
    }

private:
    /// Most announcements fit in this, and so take one broadcast.
    struct Opening {
        std::uint64_t size = 0;
        std::array<std::byte, 4088> bytes{};
    };

    void gatherPieces(std::span<const std::byte> own, std::byte* all) {
        std::byte* const staging = workspace().data();
        const std::size_t piece = workspace().size() / rank().count;
        for (std::size_t offset = 0; offset < own.size(); offset += piece) {
            const std::size_t size = std::min(piece, own.size() - offset);
            std::byte* const part = staging + rank().index * size;
            context_.upload(part, own.subspan(offset, size));
            run({Collective::AllGather, DType::U8, static_cast<std::int64_t>(size), part, staging}, context_);
            for (int index = 0; index < rank().count; ++index) {
                context_.download({all + index * own.size() + offset, size}, staging + index * size);
            }
        }
    }

    void broadcastWorkspace(std::size_t size, int root) {
        std::byte* const staging = workspace().data();
        run({Collective::Broadcast, DType::U8, static_cast<std::int64_t>(size), staging, staging, root}, context_);
    }

    void sendPieces(std::span<const std::byte> bytes) {
        while (!bytes.empty()) {
            const std::size_t size = std::min(bytes.size(), workspace().size());
            context_.upload(workspace().data(), bytes.first(size));
            broadcastWorkspace(size, rank().index);
            bytes = bytes.subspan(size);
        }
    }

    void receivePieces(std::span<std::byte> bytes, int root = 0) {
        while (!bytes.empty()) {
            const std::size_t size = std::min(bytes.size(), workspace().size());
            broadcastWorkspace(size, root);
            context_.download(bytes.first(size), workspace().data());
            bytes = bytes.subspan(size);
        }
    }
};

NcclComm::Check checkOn(Roster& roster, int rank) {
    return [&roster, rank, step = roster.begin(rank), since = Roster::Clock::now()] {
        roster.checkWait(rank, step, since);
        roster.requireWhole();
    };
}

}  // namespace

std::unique_ptr<Member> makeNcclRank(IExecutionContext& context, const std::shared_ptr<Member>& host) {
    const int device = context.getDeviceId().index;
    const Rank rank = host->rank();
    std::unique_ptr<HostedRank> member;
    host->abortOnError([&] {
        const DeviceScope scope{device};
        const NcclComm::Id id = host->gather(rank.isFirst() ? NcclComm::makeId() : NcclComm::Id{}).front();

        const std::size_t freeBefore = freeDeviceBytes();
        member = std::make_unique<HostedRank>(
            context, host, NcclComm{device, id, rank.index, rank.count, checkOn(*host->roster(), rank.index)});
        member->warmUp(freeBefore);
    });
    return member;
}

std::unique_ptr<Member> makeNcclRank(IExecutionContext& context, void* lent, std::chrono::milliseconds timeout) {
    const int device = context.getDeviceId().index;
    const DeviceScope scope{device};
    auto* const comm = static_cast<ncclComm*>(lent);
    const auto [index, count] = NcclComm::rankAndCountOf(comm, device);
    const auto roster = std::make_shared<Roster>(count, timeout);
    // No news will come of the others, so none must seem to lag.
    for (int other = 0; other < count; ++other) roster->begin(other, other == index ? 0 : UINT64_MAX);

    const std::size_t freeBefore = freeDeviceBytes();
    auto member = std::make_unique<LentRank>(context, index, roster, NcclComm{device, comm, checkOn(*roster, index)});
    member->abortOnError([&] { member->warmUp(freeBefore); });
    return member;
}

}  // namespace keel
