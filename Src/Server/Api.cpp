#include "Server/Api.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <exception>
#include <memory>
#include <new>
#include <optional>
#include <stdexcept>
#include <utility>

#include "Common/Require.h"
#include "Server/JsonText.h"

namespace keel::server {
namespace {

constexpr std::string_view oneModel = "/v1/models/";
constexpr std::string_view noRoute = "other";

const char* typeOfError(int status) {
    switch (status) {
        case 401: return "authentication_error";
        case 403: return "permission_error";
        case 429: return "rate_limit_error";
        default: return status < 500 ? "invalid_request_error" : "server_error";
    }
}

Answer answerWith(const HttpError& error) {
    Answer answer{
        .body = formatted(R"({{"error":{{"message":{},"type":"{}","param":null,"code":{}}}}})", quote(error.what()),
                          typeOfError(error.status), error.code != nullptr ? quote(error.code) : "null"),
        .status = error.status};
    if (error.status == 401) answer.headers.emplace_back("WWW-Authenticate", "Bearer");
    if (error.status == 429) answer.headers.emplace_back("Retry-After", "1");
    return answer;
}

/// A browser asks this before a page's request, and without its key.
Answer allowFromPages(std::string_view method) {
    return {.status = 204,
            .headers = {{"Access-Control-Allow-Methods", std::string{method}},
                        {"Access-Control-Allow-Headers", "Authorization, Content-Type, *"},
                        {"Access-Control-Max-Age", "600"}}};
}

const char* verbOf(Task task) {
    switch (task) {
        case Task::Score: return "score text";
        case Task::Tokenize: return "tokenize text";
        case Task::Embed: return "make embeddings";
        case Task::Rerank: return "rerank";
        case Task::Classify: return "classify";
        default: return "generate text";
    }
}

}  // namespace

struct Api::Route {
    std::string_view method;
    std::string_view path;
    Answer (Api::*answer)(Call&);
    bool needsKey = true;
};

/// Counts a request once it has ended, however that comes about.
class Api::Tally {
public:
    Tally(Metrics& metrics, std::string_view itsRoute) : route(itsRoute), metrics_(metrics) {}
    ~Tally() try {
        metrics_.count(route, status, std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count());
    } catch (const std::exception&) {
        return;  // Out of memory, so it goes uncounted.
    }

    const std::string_view route;
    int status = clientHasGone;

private:
    Metrics& metrics_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

Api::Api(Models models, Guard guard, std::function<void(std::string_view)> log)
    : models_(std::move(models)), guard_(std::move(guard)), startTime_(unixSeconds()), log_(std::move(log)) {}

template <Task task>
Answer Api::run(Call& call) {
    Fields request{call.readBody()};
    Model& model = modelFor(task, request);
    return model.answer(task, std::move(request), call);
}

const Api::Route* Api::findRoute(std::string_view path) {
    static constexpr std::array routes{Route{"POST", "/v1/chat/completions", &Api::run<Task::Chat>},
                                       Route{"POST", "/v1/completions", &Api::run<Task::Complete>},
                                       Route{"POST", "/v1/score", &Api::run<Task::Score>},
                                       Route{"POST", "/v1/tokenize", &Api::run<Task::Tokenize>},
                                       Route{"POST", "/v1/embeddings", &Api::run<Task::Embed>},
                                       Route{"POST", "/v1/rerank", &Api::run<Task::Rerank>},
                                       Route{"POST", "/v1/classify", &Api::run<Task::Classify>},
                                       Route{"GET", "/v1/models", &Api::listModels},
                                       Route{"GET", "/v1/models/{id}", &Api::showModel},
                                       Route{"GET", "/metrics", &Api::metrics},
                                       Route{"GET", "/health", &Api::health, false}};
    const auto found = std::ranges::find(routes, path.starts_with(oneModel) ? "/v1/models/{id}" : path, &Route::path);
    return found == routes.end() ? nullptr : &*found;
}

Answer Api::answer(Call& call) {
    const Route* const route = findRoute(call.path());
    const auto tally = std::make_shared<Tally>(metrics_, route != nullptr ? route->path : noRoute);
    Headers headers;
    Answer answer;
    try {
        answer = dispatch(route, call, headers);
    } catch (const std::exception&) {
        answer = answerWith(currentError(tally->route));
    }
    answer.headers.insert(answer.headers.end(), headers.begin(), headers.end());
    if (!answer.stream) {
        tally->status = answer.status;
        return answer;
    }
    answer.stream = [this, tally, stream = std::move(answer.stream)](const Send& send) {
        try {
            stream(send);
            tally->status = 200;
        } catch (const std::exception&) {
            const Answer failure = answerWith(currentError(tally->route));
            tally->status = failure.status;
            send(formatted("data: {}\n\n", failure.body));
        }
    };
    return answer;
}

Answer Api::reject(const HttpError& error) {
    metrics_.count(noRoute, error.status, 0);
    return answerWith(error);
}

Answer Api::dispatch(const Route* route, Call& call, Headers& headers) {
    guard_.checkHost(call);
    headers = guard_.checkOrigin(call);
    if (route == nullptr) throw HttpError(404, formatted("there is nothing at {}", call.path()), "unknown_url");
    if (call.method() == "OPTIONS") return allowFromPages(route->method);
    if (route->needsKey) guard_.checkKey(call);
    if ((call.method() == "HEAD" ? "GET" : call.method()) != route->method) {
        headers.emplace_back("Allow", route->method);
        throw HttpError(405, formatted("{} takes {}, not {}", route->path, route->method, call.method()));
    }
    return (this->*route->answer)(call);
}

HttpError Api::currentError(std::string_view route) try { throw; } catch (const HttpError& error) {
    return error;
} catch (const std::invalid_argument& error) {
    return {400, error.what()};
} catch (const std::bad_alloc&) {
    return {503, "the server is out of memory"};
} catch (const std::exception& error) {
    // Only a device's failure is sure to quote nothing of the request.
    const std::lock_guard lock{logMutex_};
    log_(formatted("a request to {} failed: {}", route, isBroken() ? error.what() : "its answer says why"));
    return {500, error.what()};
}

Answer Api::listModels(Call&) {
    const std::string list = listOf(models_, [&](const auto& model) { return describe(*model); });
    return {formatted(R"({{"object":"list","data":[{}]}})", list)};
}

Answer Api::showModel(Call& call) {
    return {describe(modelNamed(call.path().substr(oneModel.size())))};
}

Answer Api::health(Call&) {
    if (isBroken()) throw HttpError(503, "the device has failed, and the server must be restarted");
    return {R"({"status":"ok"})"};
}

Answer Api::metrics(Call&) {
    return {metrics_.report(models_), "text/plain; version=0.0.4; charset=utf-8"};
}

Model& Api::modelNamed(std::string_view name) const {
    for (const auto member : {&ModelName::id, &ModelName::given}) {
        for (const auto& model : models_) {
            if (model->name.*member == name) return *model;
        }
    }
    const std::string known = listOf(models_, [](const auto& model) { return " '" + model->name.id + "'"; });
    throw HttpError(404, formatted("there is no model '{}'; this server has{}", name.substr(0, 256), known),
                    "model_not_found");
}

Model& Api::modelFor(Task task, const Fields& request) const {
    if (const std::string name = request.text("model").value_or(""); !name.empty()) {
        Model& model = modelNamed(name);
        require(model.does(task), "the model '{}' cannot {}", name, verbOf(task));
        return model;
    }
    const auto suits = [task](const auto& model) { return model->does(task); };
    const auto count = std::ranges::count_if(models_, suits);
    if (count == 0)
        throw HttpError(404, formatted("this server has no model that can {}", verbOf(task)), "model_not_found");
    require(count == 1, "'model' is missing, and this server has {} that can {}", count, verbOf(task));
    return **std::ranges::find_if(models_, suits);
}

std::string Api::describe(const Model& model) const {
    const std::string omitted = listOf(model.name.omitted, [](const std::string& part) { return quote(part); });
    return formatted(R"({{"id":{},"object":"model","created":{},"owned_by":"keel","max_model_len":{}{}}})",
                     quote(model.name.id), startTime_, model.contextTokens(),
                     omitted.empty() ? "" : formatted(R"(,"omitted":[{}])", omitted));
}

bool Api::isBroken() const {
    return std::ranges::any_of(models_, [](const auto& model) { return model->stats().isBroken; });
}

}  // namespace keel::server
