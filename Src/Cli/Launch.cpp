#include "Cli/Launch.h"

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "Cli/Commands.h"

#include "Cli/Running.h"

namespace keel::cli {
namespace {

std::weak_ptr<IExecutionContext> launchedContext;
unsigned secondsToDrain = 0;

std::unique_ptr<IExecutionContext> join(const Arguments& arguments) {
    GroupOptions options{.cpuThreads = arguments.threads};
    if (arguments.rankTimeout) options.timeout = std::chrono::seconds{*arguments.rankTimeout};
    return joinRanks(arguments.device == "auto" ? "" : arguments.device, options);
}

/// A launcher passes Ctrl-C to every rank, and the first still needs the others to answer the requests that it has.
void outlastServer(const Arguments& arguments) {
    const auto usual = std::chrono::ceil<std::chrono::seconds>(GroupOptions{}.timeout);
    secondsToDrain = static_cast<unsigned>(arguments.rankTimeout.value_or(usual.count()));
    for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { alarm(secondsToDrain); });
}

void follow(const Arguments& arguments, IExecutionContext& context) {
    const bool serves = arguments.command == Command::Serve;
    if (serves) outlastServer(arguments);
    std::optional<ModelFiles> files;
    try {
        files = filesOf(arguments, serves ? arguments.models.front() : arguments.model);
    } catch (const std::exception&) {
        communicatorOf(context).awaitAnnouncement();  // Until the first rank is listening for failures.
        throw;
    }
    Generator::follow(context, *files);
}

/// The first rank hears of every failure. The second speaks for it if it has died or stalled.
bool reports(Rank rank, const std::exception& error) {
    const auto* const other = dynamic_cast<const RankFailed*>(&error);
    return rank.isFirst() || (rank.index == 1 && other != nullptr && other->rank() <= 0 && !other->hasAborted());
}

}  // namespace

bool isLaterRank() {
    return !launchedRank().value_or(Rank{}).isFirst();
}

void letFirstRankReport() {
    std::this_thread::sleep_for(std::chrono::seconds{1});
}

void runOnRanks(const Arguments& arguments, const std::function<void(const Arguments&)>& command) {
    const std::optional<Rank> rank = launchedRank();
    if (!rank) return command(arguments);
    // It outlives the command, so that the others can be told why that failed.
    const std::shared_ptr<IExecutionContext> context = join(arguments);
    launchedContext = context;
    setSilent(!rank->isFirst());
    try {
        rank->isFirst() || arguments.command == Command::Train ? command(arguments) : follow(arguments, *context);
    } catch (const ReportedFailure&) {
        throw;
    } catch (const std::exception& error) {
        setSilent(!reports(*rank, error));
        printFailure(error);
        communicatorOf(*context).abort(error.what());
        throw ReportedFailure{};
    }
}

void runOnFirstRank(const Arguments& arguments, const std::function<void(const Arguments&)>& command) {
    if (!isLaterRank()) command(arguments);
}

ChosenDevice::ChosenDevice(const Arguments& arguments) : context(launchedContext.lock()) {
    if (!context)
        context = arguments.device == "auto" ? makeBestContext(&whyNoGpu, arguments.threads) : join(arguments);
}

}  // namespace keel::cli
