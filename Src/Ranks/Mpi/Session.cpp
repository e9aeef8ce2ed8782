#include "Ranks/Mpi/Session.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <future>
#include <mutex>
#include <set>
#include <stdexcept>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Ranks/Waiting.h"

namespace keel::mpi {
namespace {

/// Long enough for the first rank to report a failure, before another's exit makes the launcher end the job.
constexpr std::chrono::seconds exitAfterFailure{2};

struct Session {
    std::mutex startMutex;
    pid_t owner = 0;  ///< The process, if it was Keel that initialized MPI.
    std::promise<void> exiting;
    std::future<void> finalized;

    std::mutex speakersMutex;
    std::set<const std::function<void()>*> speakers;

    std::mutex abandonedMutex;
    std::vector<std::shared_ptr<const void>> abandoned;
    std::atomic<bool> hasAbandoned{false};
};

Session& session() {
    static Session& only = *new Session;  // A static object may hold a rank until exit.
    return only;
}

bool ask(int (*question)(int*)) {
    int answer = 0;
    check(question(&answer));
    return answer != 0;
}

void hearLastWords() {
    const std::scoped_lock lock{session().speakersMutex};
    for (const std::function<void()>* const speak : std::exchange(session().speakers, {})) (*speak)();
}

/// MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
void watchForFinalize() {
    const CopyAttribute onCopy = [](Handle, int, void*, void*, void*, int* isCopied) { return *isCopied = 0; };
    const DeleteAttribute onDelete = [](Handle, int, void*, void*) {
        hearLastWords();
        return 0;
    };
    int key = 0;
    check(KEEL_MPI(MPI_Comm_create_keyval)(onCopy, onDelete, &key, nullptr));
    check(KEEL_MPI(MPI_Comm_set_attr)(library().self, key, nullptr));
}

void finalizeAtExit() {
    if (getpid() != session().owner) return;
    hearLastWords();
    session().exiting.set_value();
    if (hasAbandoned()) {
        session().finalized.wait_for(exitAfterFailure);
    } else {
        session().finalized.wait();
    }
}

/// One thread must both initialize and finalize, and either call may wait for ever for a rank that is gone.
void initialize(std::chrono::milliseconds timeout) {
    const auto initialized = std::make_shared<std::promise<int>>();
    std::future<int> status = initialized->get_future();
    session().finalized = runDetached([initialized, start = KEEL_MPI(MPI_Init_thread)] {
        int provided = 0;
        initialized->set_value(start(nullptr, nullptr, threadMultiple, &provided));
        session().exiting.get_future().wait();
        if (!ask(KEEL_MPI(MPI_Finalized))) KEEL_MPI(MPI_Finalize)();
    });
    if (status.wait_for(timeout) == std::future_status::timeout) {
        throw std::runtime_error("MPI did not start within the timeout: a rank is missing, or cannot be reached");
    }
    check(status.get());
    session().owner = getpid();
    std::atexit(finalizeAtExit);
    check(KEEL_MPI(MPI_Comm_set_errhandler)(library().world, library().errorsReturn));
}

void requireUsable() {
    require(!ask(KEEL_MPI(MPI_Finalized)), "MPI has been finalized");
    int level = 0;
    check(KEEL_MPI(MPI_Query_thread)(&level));
    require(level == threadMultiple,
            "a thread watches over the other ranks, so MPI must be initialized with MPI_THREAD_MULTIPLE");
    [[maybe_unused]] static const bool isWatching = (watchForFinalize(), true);
}

}  // namespace

Handle startWorld(std::chrono::milliseconds timeout) {
    const std::scoped_lock lock{session().startMutex};
    if (session().finalized.valid() && session().owner == 0) throw std::runtime_error("MPI has failed to start");
    if (!ask(KEEL_MPI(MPI_Initialized))) initialize(timeout);
    requireUsable();
    return library().world;
}

Handle borrow(const void* mpiComm) {
    require(isLoaded() && ask(KEEL_MPI(MPI_Initialized)),
            "a communicator was lent, but no shared MPI library has been initialized");
    requireUsable();
    return library().handleAt(mpiComm);
}

void abandon(std::shared_ptr<const void> memory) noexcept {
    session().hasAbandoned = true;
    const std::scoped_lock lock{session().abandonedMutex};
    session().abandoned.push_back(std::move(memory));
}

bool hasAbandoned() noexcept {
    return session().hasAbandoned;
}

LastWords::LastWords(std::function<void()> speak) : speak_(std::move(speak)) {
    const std::scoped_lock lock{session().speakersMutex};
    session().speakers.insert(&speak_);
}

LastWords::~LastWords() {
    std::unique_lock lock{session().speakersMutex};
    if (session().speakers.erase(&speak_) == 0) return;
    lock.unlock();
    speak_();
}

}  // namespace keel::mpi
