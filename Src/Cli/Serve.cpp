// The command that answers HTTP requests.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "Cli/Commands.h"
#include "Cli/Results.h"
#include "Common/Require.h"
#include "Server/Api.h"
#include "Server/Http/HttpServer.h"

#include "Cli/Running.h"
#include "Server/Loading.h"

namespace keel::cli {
namespace {

/// A model that is yet to be loaded.
struct Planned {
    bool generates() const { return config.generatesByDefault(); }
    bool takesImages() const { return !config.isDecoder() && !config.isTextEncoder(); }

    server::ModelName name;
    ModelFiles files;
    ModelConfig config;
    Footprint bytes;
    std::string description;
};

struct Plan {
    std::vector<Planned> models;
    ServiceOptions decoders;
    server::EncoderOptions encoders;

    /// Each has a context of its own, so they share nothing. But they load one at a time.
    Footprint combined() const {
        Footprint all;
        for (const Planned& model : models) {
            const Footprint before = std::exchange(all, combine(all, model.bytes));
            all.scratch = before.scratch + model.bytes.scratch;
            all.workspace = before.workspace + model.bytes.workspace;
            all.pinned = before.pinned + model.bytes.pinned;
        }
        return all;
    }
};

std::optional<std::string> apiKeyOf(const Arguments& arguments) {
    if (!arguments.apiKeyFile) {
        const char* const key = std::getenv("KEEL_API_KEY");
        return key != nullptr && *key != '\0' ? std::optional<std::string>{key} : std::nullopt;
    }
    std::string key = readTextFile(*arguments.apiKeyFile);
    key.erase(key.find_last_not_of(" \t\r\n") + 1);
    return key;
}

std::string idOf(const std::string& model) {
    if (std::error_code ignored; !std::filesystem::is_directory(model, ignored)) return model;
    return (std::filesystem::absolute(model) / "").lexically_normal().parent_path().filename().string();
}

std::vector<Planned> readModels(const Arguments& arguments) {
    require(!arguments.adapter || arguments.models.size() == 1,
            "--adapter is for one model; with several, name the adapter's own folder as a model");
    std::vector<Planned> models;
    for (const std::string& name : arguments.models) {
        const ModelFiles files = filesOf(arguments, name);
        const ModelConfig config = readModel(files);
        const std::string id = idOf(name);
        require(std::ranges::none_of(models, [&](const Planned& other) { return other.name.id == id; }),
                "two models would both be called '{}'; give one through a link with another name", id);
        models.push_back({{id, name, config.spec().omitted}, files, config});
    }
    return models;
}

void measure(Plan& plan, const DeviceSpec& target) {
    for (Planned& model : plan.models) {
        if (model.generates()) {
            const GeneratorOptions sizes = Generator::resolve(target, model.config, plan.decoders.generator);
            model.bytes = Generator::footprint(target, model.config, sizes);
            model.description = formatted("{} sequences of up to {} tokens, in a cache of {}", sizes.sequences,
                                          sizes.context.value(), sizes.cacheTokens.value());
        } else if (model.takesImages()) {
            const ImageClassifierOptions& options = plan.encoders.images;
            model.bytes = ImageClassifier::footprint(target, model.config, options);
            model.description = formatted("embeds{} images, {} at a time, with up to {} more to decode them",
                                          model.config.labels.empty() ? "" : " and classifies",
                                          ImageEncoder::resolve(target, model.config, options.model).batch.value(),
                                          formatBytes(model.bytes.images));
        } else {
            const TextEncoderOptions sizes = TextEncoder::resolve(target, model.config, plan.encoders.encoder);
            model.bytes = TextEncoder::footprint(target, model.config, sizes);
            const std::size_t labels = model.config.labels.size();
            model.description = formatted("{} texts of up to {} tokens",
                                          labels == 0   ? "embeds"
                                          : labels == 1 ? "reranks"
                                                        : "classifies",
                                          sizes.context.value());
        }
    }
}

/// Few sequences fill their context, so they can share a smaller cache. It is halved until it takes at most half of
/// the memory that the rest leaves, or has room for only one context. Snapshots shrink with it.
void shrinkCache(Plan& plan, const DeviceSpec& target) {
    GeneratorOptions& options = plan.decoders.generator;
    const std::optional<int> snapshots = options.snapshots;
    std::int64_t context = 0;
    for (const Planned& model : plan.models) {
        if (model.generates())
            context = std::max(context, Generator::resolve(target, model.config, options).context.value());
    }
    for (int contexts = options.sequences / 2; contexts > 0; contexts /= 2) {
        const Footprint all = plan.combined();
        if (all.peak() + all.state + driverShare(target) + ncclShare(target) <= target.memoryBytes) return;
        options.cacheTokens = contexts * context;
        options.snapshots = snapshots.value_or(contexts);
        measure(plan, target);
    }
}

Plan makePlan(const Arguments& arguments, const DeviceSpec& target) {
    const bool isGpu = target.type == DeviceType::Cuda;
    require(target.rank.isAlone() || arguments.models.size() == 1,
            "several ranks serve one language model: give any other model a server of its own");
    Plan plan{readModels(arguments), serviceOptionsOf(arguments)};
    plan.decoders.generator.sequences = arguments.sequences.value_or(isGpu ? 64 : 8);
    plan.encoders.queue = plan.decoders.queue;
    plan.decoders.warmsUp = plan.encoders.warmsUp = isGpu;
    // Sizes and formats that suit a language model would not suit a small encoder beside it.
    const bool hasDecoder = std::ranges::any_of(plan.models, [](const Planned& model) { return model.generates(); });
    if (!hasDecoder) plan.encoders.encoder = textOptionsOf(arguments);
    if (std::ranges::all_of(plan.models, &Planned::takesImages)) plan.encoders.images = imageOptionsOf(arguments);
    plan.encoders.encoder.replay = plan.encoders.images.model.replay = !arguments.noReplay;
    if (arguments.imageMemory) plan.encoders.images.imageMemory = *arguments.imageMemory;

    measure(plan, target);
    if (hasDecoder && !arguments.sequences && !arguments.cacheTokens) shrinkCache(plan, target);
    return plan;
}

/// Throws if the models cannot fit.
void announce(const Plan& plan, const ChosenDevice& device) {
    for (const Planned& model : plan.models)
        printMessage(formatted("{}: {}; {}", model.name.id, formatBytes(model.bytes.total()), model.description));
    const Footprint all = plan.combined();
    printMessage(formatted("footprint: {}, and {} at its peak, on {}", formatBytes(all.total()),
                           formatBytes(all.peak()), device.describe()));
    if (const DeviceSpec& target = device.context->getSpec(); !all.fits(target)) {
        throw std::runtime_error(formatted(
            "that needs {} more than the device has (see --sequences, --context, --cache-tokens and --weights)",
            formatBytes(all.peak() + driverShare(target) + ncclShare(target) - target.memoryBytes)));
    }
}

/// The first model takes the context that is given, since even an idle one holds a workspace.
server::Models load(Plan plan, std::shared_ptr<IExecutionContext> first, int threads) {
    const DeviceId device = first->getDeviceId();
    server::Models models;
    for (const Planned& model : plan.models) {
        models.push_back(withProgress([&](const LoadProgress& show) {
            plan.decoders.generator.onProgress = plan.encoders.encoder.onProgress = show;
            plan.encoders.images.model.onProgress = show;
            std::shared_ptr context = std::exchange(first, nullptr);
            if (!context) context = makeContext(device, threads);
            if (model.takesImages())
                return server::loadImageModel(model.name, std::move(context), model.files, plan.encoders);
            return model.generates() ? server::loadDecoder(model.name, std::move(context), model.files, plan.decoders)
                                     : server::loadEncoder(model.name, std::move(context), model.files, plan.encoders);
        }));
    }
    return models;
}

Json toJson(const Plan& plan, const ChosenDevice& device, const server::Listener& listener) {
    Json models = Json::array();
    for (const Planned& model : plan.models) {
        models.push_back({{"id", model.name.id}, {"plannedBytes", model.bytes.total()}});
        if (!model.name.omitted.empty()) models.back()["omitted"] = model.name.omitted;
    }
    return {{"url", listener.url()},
            {"port", listener.port()},
            {"device", device.name()},
            {"models", models},
            {"plannedBytes", plan.combined().total()},
            {"peakBytes", plan.combined().peak()}};
}

/// While it lives, SIGTERM and SIGINT stop the server instead of the process.
class StopOnSignals {
public:
    explicit StopOnSignals(server::HttpServer& http) {
        server_ = &http;
        handleWith([](int) { server_.load()->stop(); });
    }
    ~StopOnSignals() { handleWith(SIG_DFL); }

private:
    static void handleWith(void (*handler)(int)) {
        for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, handler);
    }

    static inline std::atomic<server::HttpServer*> server_;
};

/// A group that has lost a rank can answer nothing more, so the server stops, even if no request has noticed.
void serveWhileWhole(server::HttpServer& http, const Communicator& group) {
    const std::jthread watcher{[&](const std::stop_token& stop) {
        try {
            for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds{100}))
                group.requireWholeGroup();
        } catch (const std::exception&) {
            http.stop();
        }
    }};
    http.run();
    group.requireWholeGroup();
}

}  // namespace

void serve(const Arguments& arguments) {
    std::signal(SIGPIPE, SIG_IGN);  // The reader of the log may leave too.
    const std::string address = server::resolveHost(arguments.host);
    server::Guard guard{
        {arguments.host, address, apiKeyOf(arguments), arguments.allowedOrigins, arguments.allowedHosts}};
    const server::Listener listener{address, arguments.port};

    const ChosenDevice device{arguments};
    const Plan plan = makePlan(arguments, device.context->getSpec());
    announce(plan, device);
    server::Models models = load(plan, device.context, arguments.threads);
    const bool isSplit = !device.context->getSpec().rank.isAlone();
    Json summary = toJson(plan, device, listener);
    if (isSplit) summary["ranks"] = cli::toJson(server::rankMemoryOf(*models.front()));
    server::Api api{std::move(models), std::move(guard), printMessage};

    server::HttpServer http{listener, api, std::chrono::seconds{arguments.clientTimeout}};
    const StopOnSignals signals{http};
    arguments.json ? printJson(summary) : printResult("listening on " + listener.url() + '\n');
    isSplit ? serveWhileWhole(http, communicatorOf(*device.context)) : http.run();
}

}  // namespace keel::cli
