#include "Ranks/Mpi/Comm.h"

#include <climits>
#include <stdexcept>

#include "Common/Require.h"
#include "Ranks/Mpi/Session.h"
#include "Ranks/Waiting.h"

namespace keel::mpi {
namespace {

int countOf(std::size_t bytes) {
    require(bytes <= INT_MAX, "a message between ranks can have at most {} bytes, not {}", INT_MAX, bytes);
    return static_cast<int>(bytes);
}

std::byte* secondHalfOf(const Bytes& staging) {
    return staging->data() + staging->size() / 2;
}

}  // namespace

Request& Request::operator=(Request&& other) noexcept {
    std::swap(handle_, other.handle_);
    std::swap(memory_, other.memory_);
    return *this;
}

Request::~Request() {
    if (memory_) abandon(std::move(memory_));
}

bool Request::isDone() {
    if (!memory_) return true;
    int isDone = 0;
    Status status{};
    check(KEEL_MPI(MPI_Test)(&handle_, &isDone, &status));
    if (isDone != 0) memory_.reset();
    return isDone != 0;
}

Comm::Comm(Handle original, std::chrono::milliseconds timeout) {
    const auto duplicate = std::make_shared<Handle>();
    Request request{duplicate};
    check(KEEL_MPI(MPI_Comm_idup)(original, duplicate.get(), &request.handle_));
    pollUntil([&] { return request.isDone(); },
              [&](auto since) {
                  if (std::chrono::steady_clock::now() - since < timeout) return;
                  throw std::runtime_error("not all ranks have joined the group within the timeout");
              });
    handle_ = *duplicate;
    check(KEEL_MPI(MPI_Comm_set_errhandler)(handle_, library().errorsReturn));
    check(KEEL_MPI(MPI_Comm_rank)(handle_, &rank_));
    check(KEEL_MPI(MPI_Comm_size)(handle_, &size_));
}

void Comm::close() noexcept {
    if (!hasAbandoned()) KEEL_MPI(MPI_Comm_free)(&handle_);
}

Request Comm::send(const Bytes& message, int to, int tag) const {
    const int count = countOf(message->size());
    Request request{message};
    check(KEEL_MPI(MPI_Isend)(message->data(), count, library().byte, to, tag, handle_, &request.handle_));
    return request;
}

Request Comm::receive(const Bytes& message, int from, int tag) const {
    const int count = countOf(message->size());
    Request request{message};
    check(KEEL_MPI(MPI_Irecv)(message->data(), count, library().byte, from, tag, handle_, &request.handle_));
    return request;
}

std::optional<std::size_t> Comm::probe(int from, int tag) const {
    int hasCome = 0;
    Status status{};
    check(KEEL_MPI(MPI_Iprobe)(from, tag, handle_, &hasCome, &status));
    if (hasCome == 0) return std::nullopt;
    int count = 0;
    check(KEEL_MPI(MPI_Get_count)(&status, library().byte, &count));
    return count;
}

Request Comm::allGather(const Bytes& staging, std::size_t bytesOfEach) const {
    const int count = countOf(bytesOfEach);
    Request request{staging};
    check(KEEL_MPI(MPI_Iallgather)(staging->data(), count, library().byte, secondHalfOf(staging), count, library().byte,
                                   handle_, &request.handle_));
    return request;
}

Request Comm::allToAll(const Bytes& staging, std::size_t bytesOfEach) const {
    const int count = countOf(bytesOfEach);
    Request request{staging};
    check(KEEL_MPI(MPI_Ialltoall)(staging->data(), count, library().byte, secondHalfOf(staging), count, library().byte,
                                  handle_, &request.handle_));
    return request;
}

Request Comm::broadcast(const Bytes& staging, std::size_t bytes, int root) const {
    const int count = countOf(bytes);
    Request request{staging};
    check(KEEL_MPI(MPI_Ibcast)(staging->data(), count, library().byte, root, handle_, &request.handle_));
    return request;
}

}  // namespace keel::mpi
