// Ranks that mpiexec starts. It runs this same program, in which the hidden cases are then one rank each.

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"
#include "Support/Programs.h"

import Keel.Test.Collectives;

using namespace keel;
using namespace keel::test;
using namespace std::chrono_literals;
using Catch::Matchers::ContainsSubstring;

namespace {

std::string device() {
    const char* const chosen = std::getenv("KEEL_TEST_RANK_DEVICE");
    return chosen != nullptr ? chosen : "cpu";
}

/// Joining must fit in it too.
std::chrono::seconds briefTimeout() {
    return device() == "cpu" ? 2s : 5s;
}

Rank launched() {
    const auto rank = launchedRank();
    if (!rank) SKIP("this case is one rank of a job");
    return *rank;
}

/// A group apart from the one under test, which keeps the processes in step whatever befalls that. It lasts until exit.
Communicator& steady() {
    static const auto context = joinRanks("cpu", {.cpuThreads = 1});
    return communicatorOf(*context);
}

template <class Plain>
Plain valueOf(int rank, Plain own) {
    std::memcpy(&own, steady().exchange(std::as_bytes(std::span{&own, 1}))[rank].data(), sizeof own);
    return own;
}

/// NCCL lets ranks share a GPU if they seem to be on different machines.
void shareOneGpu() {
    if (listDevices().devices.size() > static_cast<std::size_t>(launched().count)) return;
    setenv("NCCL_HOSTID", std::to_string(launched().index).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
}

std::unique_ptr<IExecutionContext> join(const GroupOptions& options = {}) {
    shareOneGpu();
    steady().exchange({});
    return joinRanks(device(), options);
}

/// Freezes one of the job's processes, on this machine, for its life.
class Frozen {
public:
    explicit Frozen(pid_t process) : process_(process) { kill(process_, SIGSTOP); }
    ~Frozen() { kill(process_, SIGCONT); }

private:
    pid_t process_;
};

void checkCollectives(IExecutionContext& context) {
    for (const CollectiveCase shape : {CollectiveCase{DType::F32, 1},
                                       {DType::BF16, 1024},
                                       {DType::F32, 300'007},
                                       {DType::F16, 9001, Placement::Guarded, false}}) {
        CAPTURE(toString(shape.type), shape.width);
        CHECK(faultsOfCollectives(context, shape) == "");
    }
    CHECK(faultsOfMessages(context) == "");
}

/// Calls a function of a library, as an application that is linked to it would.
template <class... Arguments>
void call(const char* library, const char* function, Arguments... arguments) {
    void* const loaded = dlopen(library, RTLD_NOW);
    REQUIRE(loaded != nullptr);
    REQUIRE(reinterpret_cast<int (*)(Arguments...)>(dlsym(loaded, function))(arguments...) == 0);
}

constexpr const char* nccl = "libnccl.so.2";

const char* mpi() {
    return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr ? "libmpi.so.40" : "libmpi.so.12";
}

void initializeMpi(int threadLevel) {
    launched();
    int provided = 0;
    call(mpi(), "MPI_Init_thread", static_cast<int*>(nullptr), static_cast<char***>(nullptr), threadLevel, &provided);
}

void sum(Network& network) {
    network.run();
    network.read<float>("y");
}

/// Runs some of the hidden cases on two ranks.
void checkLaunched(const std::string& cases, const std::string& device) {
    const Outcome outcome =
        runProgram("/usr/bin/env",
                   {"OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
                    "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe", "KEEL_TEST_RANK_DEVICE=" + device,
                    "mpiexec", "-n", "2", std::filesystem::read_symlink("/proc/self/exe"), cases, "--order", "decl"});
    if (outcome.status == 127) SKIP("there is no mpiexec");
    INFO(outcome.output << outcome.messages);
    CHECK(outcome.status == 0);
    CHECK(outcome.output.find("All tests passed") != outcome.output.rfind("All tests passed"));
}

}  // namespace

TEST_CASE("A launched rank's collectives match float64", "[.launched]") {
    const auto context = join();
    CHECK(context->getSpec().rank == launched());
    CHECK(communicatorOf(*context).ownedRanks().empty());
    checkCollectives(*context);
}

// It needs the GPUs to itself, so it runs only when named.
TEST_CASE("NCCL takes no more memory than its share", "[.nccl-memory]") {
    const auto context = join();
    std::cout << "NCCL took " << formatBytes(measuredNcclBytes(*context)) << '\n';
    CHECK(measuredNcclBytes(*context) > 0);
    // Ranks that share a GPU each count what all have taken.
    CHECK(measuredNcclBytes(*context) <= launched().count * ncclShare(context->getSpec()));
}

TEST_CASE("A launched rank joins through an application's NCCL", "[.lent-nccl]") {
    shareOneGpu();
    const auto [rank, ranks] = launched();
    const DeviceId gpu = DeviceId::cuda(rank % (static_cast<int>(listDevices().devices.size()) - 1));
    auto context = makeContext(gpu);
    std::array<char, 128> id{};
    if (rank == 0) call(nccl, "ncclGetUniqueId", &id);
    void* comm = nullptr;
    context->enqueue("join", [&] { call(nccl, "ncclCommInitRank", &comm, ranks, valueOf(0, id), rank); });
    joinNccl(*context, comm);
    CHECK(context->getSpec().rank == launched());
    checkCollectives(*context);

    context = makeContext(gpu);
    steady().exchange({});
    joinNccl(*context, comm, {.timeout = 5s});
    {
        Network network{*context, planOfSum(context->getSpec())};
        if (rank == 0) CHECK_REFUSED(sum(network), RankFailed, "rank 1 cannot be reached");
        steady().exchange({});
    }
    context.reset();
    call(nccl, "ncclCommDestroy", comm);  // Keel has aborted only its duplicate.
}

TEST_CASE("A launched rank takes what the first announced before it left", "[.launched]") {
    const auto context = join();
    if (launched().isFirst()) return communicatorOf(*context).announce(std::vector<std::byte>(200'000));
    CHECK(communicatorOf(*context).awaitAnnouncement().size() == 200'000);
    CHECK_THROWS_WITH(communicatorOf(*context).awaitAnnouncement(),
                      ContainsSubstring("rank 0 (on ") && ContainsSubstring("has left the group"));
}

TEST_CASE("A launched rank learns why another failed", "[.launched]") {
    const auto context = join();
    Network network{*context, planOfSum(context->getSpec())};
    steady().exchange({});
    const auto work = [&](IExecutionContext&) {
        if (launched().index == 1) {
            std::this_thread::sleep_for(100ms);
            throw std::runtime_error{"a bad file"};
        }
        const auto fence = context->makeFence();
        network.run();
        fence->place();
        fence->wait();
    };
    CHECK_THROWS_WITH(forEachRank(*context, work), ContainsSubstring("a bad file"));
    CHECK_THROWS_WITH(network.read<float>("y"), ContainsSubstring("rank 1 (on "));
}

TEST_CASE("A launched rank names one that is alive but late", "[.launched]") {
    const auto context = join({.timeout = briefTimeout()});
    Network network{*context, planOfSum(context->getSpec())};
    sum(network);
    if (launched().index != 1) {
        CHECK_THROWS_WITH(sum(network),
                          ContainsSubstring("rank 1 (on ") && ContainsSubstring("kept the others waiting"));
    }
    steady().exchange({});
}

TEST_CASE("An idle launched rank notices that the first has stopped", "[.launched]") {
    const auto context = join({.timeout = briefTimeout()});
    const pid_t first = valueOf(0, getpid());
    if (launched().index == 1) {
        const Frozen frozen{first};
        CHECK_THROWS_WITH(communicatorOf(*context).awaitAnnouncement(),
                          ContainsSubstring("rank 0 (on ") && ContainsSubstring("no sign of life"));
    }
    steady().exchange({});
}

TEST_CASE("An application that initializes MPI also finalizes it, even under a live group", "[.own-mpi]") {
    initializeMpi(3);
    const auto context = joinRanks("cpu");
    Network network{*context, planOfSum(context->getSpec(), 1)};
    network.write("x", std::vector{2.0F});
    network.run();
    CHECK(network.read<float>("y")[0] == 2.0F * static_cast<float>(launched().count));
    call(mpi(), "MPI_Finalize");
    CHECK_REFUSED(network.run(), RankFailed, "MPI has been finalized");
    CHECK_REFUSED(joinRanks("cpu"), std::invalid_argument, "MPI has been finalized");
}

TEST_CASE("An application's MPI must allow threads", "[.unthreaded-mpi]") {
    initializeMpi(0);
    CHECK_REFUSED(joinRanks("cpu"), std::invalid_argument, "MPI_THREAD_MULTIPLE");
    call(mpi(), "MPI_Finalize");
}

TEST_CASE("Two CPU ranks work under mpiexec", "[mpi]") {
    checkLaunched(GENERATE("[launched]", "[own-mpi]", "[unthreaded-mpi]"), "cpu");
}

TEST_CASE("Two GPU ranks work under mpiexec", "[mpi]") {
    contextOn(Cuda::id);
    if (dlopen(nccl, RTLD_LAZY) == nullptr) SKIP("NCCL is not installed");
    checkLaunched("[launched],[lent-nccl]", "cuda");
}

TEST_CASE("A program on one device, or with CPU threads for ranks, loads neither MPI nor NCCL", "[mpi]") {
    const std::string devices = GENERATE("cpu", "cpu,cpu");
    const Outcome outcome = runProgram(
        "/usr/bin/env",
        {"LD_DEBUG=files", std::filesystem::read_symlink("/proc/self/exe").replace_filename("keel"), "generate",
         sourcePath("Models/keel-tiny"), "--prompt", "Once", "--max-tokens", "2", "--device", devices});
    CHECK(outcome.status == 0);
    CHECK_THAT(outcome.messages,
               ContainsSubstring("libc.so") && !ContainsSubstring("libmpi") && !ContainsSubstring("libnccl"));
}
