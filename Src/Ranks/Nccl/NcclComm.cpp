#include "Ranks/Nccl/NcclComm.h"

#include <dlfcn.h>

#include <chrono>
#include <climits>
#include <cstddef>
#include <stdexcept>
#include <string_view>
#include <thread>

#include "Common/Require.h"
#include "Devices/Cuda/LibraryError.h"
#include "Devices/Cuda/Runtime.h"
#include "Devices/Cuda/ToolkitLibrary.h"
#include "Ranks/Waiting.h"

// NCCL is no part of the CUDA toolkit, so Keel is built without its header. This much has been the same since 2.18.
namespace keel::nccl {

enum Result : int { Success = 0, InProgress = 7 };
enum Type : int { Uint8 = 1, Float16 = 6, Float32 = 7, Bfloat16 = 9 };
enum Operation : int { Sum = 0 };

/// A later NCCL goes by the size and the version, and gives its further fields their defaults.
struct Config {
    std::size_t size = sizeof(Config);
    unsigned magic = 0xcafebeef;
    unsigned version = 21800;
    int blocking = 1;
    int cgaClusterSize = INT_MIN;
    int minCTAs = INT_MIN;
    int maxCTAs = INT_MIN;
    const char* netName = nullptr;
    int splitShare = INT_MIN;
    int padding = INT_MIN;
};

int ncclGetUniqueId(NcclComm::Id* id);
int ncclCommInitRank(ncclComm** comm, int count, NcclComm::Id id, int rank);
int ncclCommSplit(ncclComm* comm, int colour, int key, ncclComm** part, Config* config);
int ncclCommDestroy(ncclComm* comm);
int ncclCommAbort(ncclComm* comm);
int ncclCommUserRank(ncclComm* comm, int* rank);
int ncclCommCount(ncclComm* comm, int* count);
int ncclCommCuDevice(ncclComm* comm, int* device);
int ncclCommGetAsyncError(ncclComm* comm, int* result);
const char* ncclGetErrorString(int result);
const char* ncclGetLastError(ncclComm* comm);
int ncclAllReduce(const void* from, void* to, std::size_t count, Type, Operation, ncclComm*, cudaStream_t);
int ncclReduceScatter(const void* from, void* to, std::size_t count, Type, Operation, ncclComm*, cudaStream_t);
int ncclAllGather(const void* from, void* to, std::size_t count, Type, ncclComm*, cudaStream_t);
int ncclBroadcast(const void* from, void* to, std::size_t count, Type, int root, ncclComm*, cudaStream_t);

}  // namespace keel::nccl

namespace keel {
namespace {

using namespace nccl;
using namespace std::chrono_literals;

constexpr const char* libraryFile = "libnccl.so.2";
/// How long to wait for a communicator to end, which may take until the other ranks on this machine end theirs.
constexpr auto patienceAtEnd = 5s;

const ToolkitLibrary& library() {
    static const ToolkitLibrary loaded{"NCCL", libraryFile, KEEL_NCCL_FOLDER,
                                       "is installed apart from the CUDA toolkit"};
    return loaded;
}

#define KEEL_NCCL(function) KEEL_FROM(library, function)

std::string describe(int result) {
    const std::string_view detail = KEEL_NCCL(ncclGetLastError)(nullptr);
    return formatted("{}{}{}", KEEL_NCCL(ncclGetErrorString)(result), detail.empty() ? "" : ": ", detail);
}

void check(int result, std::string_view action) {
    if (result == Success) return;
    const std::string cause = describe(result);
    const bool ranOut =
        cause.find("out of memory") != std::string::npos || cause.find("Failed to CUDA calloc") != std::string::npos;
    if (ranOut) throwOutOfMemory(formatted("NCCL ran out of memory while {}: {}", action, cause));
    throwLibraryError("NCCL", action, cause);
}

Type typeOf(DType type) {
    return type == DType::F32 ? Float32 : type == DType::BF16 ? Bfloat16 : Float16;
}

template <class Make>
ncclComm* makeDetached(int device, const NcclComm::Check& checkWait, const Make& make) {
    std::future<ncclComm*> made = runDetached([=] {
        const DeviceScope scope{device};
        ncclComm* comm = nullptr;
        check(make(&comm), "joining the ranks");
        return comm;
    });
    while (made.wait_for(10ms) == std::future_status::timeout) checkWait();
    return made.get();
}

int duplicate(ncclComm* lent, ncclComm** comm) {
    Config config;
    int result = KEEL_NCCL(ncclCommSplit)(lent, 0, 0, comm, &config);  // Equal keys keep the ranks' order.
    while (result == InProgress) {                                     // The application's is non-blocking.
        std::this_thread::sleep_for(1ms);
        check(KEEL_NCCL(ncclCommGetAsyncError)(lent, &result), "joining the ranks");
    }
    return result;
}

}  // namespace

NcclComm::Id NcclComm::makeId() {
    Id id;
    check(KEEL_NCCL(ncclGetUniqueId)(&id), "starting");
    return id;
}

std::pair<int, int> NcclComm::rankAndCountOf(ncclComm* lent, int device) {
    require(dlopen(libraryFile, RTLD_NOW | RTLD_NOLOAD) != nullptr,
            "a communicator was lent, but the application has not loaded {}", libraryFile);
    int itsDevice = 0;
    std::pair<int, int> place;
    check(KEEL_NCCL(ncclCommCuDevice)(lent, &itsDevice), "reading a lent communicator");
    check(KEEL_NCCL(ncclCommUserRank)(lent, &place.first), "reading a lent communicator");
    check(KEEL_NCCL(ncclCommCount)(lent, &place.second), "reading a lent communicator");
    require(itsDevice == device, "the communicator is on cuda:{}, and the context on cuda:{}", itsDevice, device);
    return place;
}

NcclComm::NcclComm(int device, const Id& id, int rank, int count, const Check& check)
    : device_(device), comm_(makeDetached(device, check, [=](ncclComm** comm) {
          return KEEL_NCCL(ncclCommInitRank)(comm, count, id, rank);
      })) {}

NcclComm::NcclComm(int device, ncclComm* lent, const Check& check)
    : device_(device), comm_(makeDetached(device, check, [=](ncclComm** comm) { return duplicate(lent, comm); })) {}

NcclComm::NcclComm(NcclComm&& other) noexcept
    : device_(other.device_), comm_(std::exchange(other.comm_, nullptr)), ended_(std::move(other.ended_)) {}

NcclComm::~NcclComm() {
    if (comm_ != nullptr && !ended_.valid()) end(KEEL_NCCL(ncclCommDestroy));
    if (ended_.valid() && !cudaIsUnloading()) ended_.wait_for(patienceAtEnd);
}

void NcclComm::enqueue(const Transfer& transfer, CUstream_st* stream) {
    const auto& [collective, type, elements, from, to, root] = transfer;
    int result = Success;
    switch (collective) {
        case Collective::AllReduce:
            result = KEEL_NCCL(ncclAllReduce)(from, to, elements, typeOf(type), Sum, comm_, stream);
            break;
        case Collective::ReduceScatter:
            result = KEEL_NCCL(ncclReduceScatter)(from, to, elements, typeOf(type), Sum, comm_, stream);
            break;
        case Collective::AllGather:
            result = KEEL_NCCL(ncclAllGather)(from, to, transfer.bytes(), Uint8, comm_, stream);
            break;
        case Collective::Broadcast:
            result = KEEL_NCCL(ncclBroadcast)(from, to, transfer.bytes(), Uint8, root, comm_, stream);
            break;
    }
    check(result, "starting a collective");
}

std::optional<std::string> NcclComm::trouble() const {
    int result = Success;
    KEEL_NCCL(ncclCommGetAsyncError)(comm_, &result);
    if (result == Success || result == InProgress) return std::nullopt;
    return "NCCL reports: " + describe(result);
}

// It stops the kernels at once, but returns only when every CUDA graph that holds one has been destroyed.
void NcclComm::abort() noexcept {
    end(KEEL_NCCL(ncclCommAbort));
}

void NcclComm::end(int (*how)(ncclComm*)) noexcept {
    const auto call = [how, device = device_, comm = comm_] { releaseOn(device, [=] { return how(comm); }); };
    try {
        ended_ = runDetached(call);
    } catch (const std::exception&) {  // With no thread to be had, waiting is better than kernels that never end.
        call();
        comm_ = nullptr;
    }
}

}  // namespace keel
