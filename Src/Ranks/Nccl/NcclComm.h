#pragma once

#include <array>
#include <functional>
#include <future>
#include <optional>
#include <string>
#include <utility>

#include "Ranks/Transfer.h"

struct CUstream_st;
struct ncclComm;

namespace keel {

/// An NCCL communicator of Keel's own. The library is loaded at first use, and its errors are std::runtime_error.
///
/// Making one and ending one both wait for other ranks, with no timeout. So they run on threads that can be left
/// behind.
class NcclComm {
public:
    struct Id {
        std::array<char, 128> bytes{};
    };
    /// Is called now and then during a wait, and may give it up by throwing.
    using Check = std::function<void()>;

    /// One rank makes it, and sends it to the others.
    static Id makeId();
    /// Of an application's communicator. Throws std::invalid_argument if that is for another device.
    static std::pair<int, int> rankAndCountOf(ncclComm* lent, int device);

    NcclComm(int device, const Id& id, int rank, int count, const Check& check);
    /// A duplicate of an application's, since to abort a communicator is to destroy it.
    NcclComm(int device, ncclComm* lent, const Check& check);
    NcclComm(NcclComm&& other) noexcept;
    ~NcclComm();

    /// The device must be current.
    void enqueue(const Transfer& transfer, CUstream_st* stream);
    /// What has gone wrong in the background, such as a lost connection.
    std::optional<std::string> trouble() const;
    /// Makes its kernels and calls return, with garbage. No other member may be called afterwards.
    void abort() noexcept;

private:
    void end(int (*how)(ncclComm*)) noexcept;

    int device_;
    ncclComm* comm_;
    std::future<void> ended_;
};

}  // namespace keel
