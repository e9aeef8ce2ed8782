#include "Server/Metrics.h"

#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "Common/Format.h"

namespace keel::server {
namespace {

struct ModelMetric {
    const char* name;
    const char* type;
    const char* help;
    std::int64_t ModelStats::* value;
};

constexpr std::array modelMetrics{
    ModelMetric{"keel_requests_waiting", "gauge", "Requests in the queue.", &ModelStats::waiting},
    ModelMetric{"keel_requests_running", "gauge", "Requests that the model is answering.", &ModelStats::running},
    ModelMetric{"keel_prompt_tokens_total", "counter", "Tokens of input.", &ModelStats::promptTokens},
    ModelMetric{"keel_cached_tokens_total", "counter", "Tokens of input that were cached.", &ModelStats::cachedTokens},
    ModelMetric{"keel_generated_tokens_total", "counter", "Tokens of output.", &ModelStats::generatedTokens},
    ModelMetric{"keel_planned_bytes", "gauge", "The model's footprint.", &ModelStats::plannedBytes},
    ModelMetric{"keel_allocated_bytes", "gauge", "What the model holds of its device.", &ModelStats::allocatedBytes}};

std::string label(std::string_view name, std::string_view value) {
    std::string escaped;
    for (const char character : value) {
        if (character == '"' || character == '\\' || character == '\n') escaped += '\\';
        escaped += character == '\n' ? 'n' : character;
    }
    return formatted(R"({}="{}")", name, escaped);
}

/// Writes one metric after another.
class Page {
public:
    void start(const char* name, const char* type, const char* help) {
        name_ = name;
        text += formatted("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
    }

    void add(const std::string& labels, std::int64_t value) {
        text += formatted("{}{{{}}} {}\n", name_, labels, value);
    }

    void add(const std::string& labels, const Histogram& histogram) {
        std::int64_t count = 0;
        for (std::size_t i = 0; i < histogram.counts.size(); ++i) {
            const std::string bound = i < Histogram::bounds.size() ? formatted("{}", Histogram::bounds[i]) : "+Inf";
            count += histogram.counts[i];
            text += formatted("{}_bucket{{{},{}}} {}\n", name_, labels, label("le", bound), count);
        }
        text += formatted("{0}_sum{{{1}}} {2}\n{0}_count{{{1}}} {3}\n", name_, labels, histogram.sum, count);
    }

    std::string text;

private:
    std::string_view name_;
};

}  // namespace

void Metrics::count(std::string_view route, int status, double seconds) {
    const std::lock_guard lock{mutex_};
    Requests& requests = byRoute_[route];
    ++requests.byStatus[status];
    requests.seconds.add(seconds);
}

std::string Metrics::report(const Models& models) const {
    Page page;
    std::vector<std::pair<std::string, ModelStats>> byModel;
    for (const auto& model : models) byModel.emplace_back(label("model", model->name.id), model->stats());
    for (const ModelMetric& metric : modelMetrics) {
        page.start(metric.name, metric.type, metric.help);
        for (const auto& [model, stats] : byModel) page.add(model, stats.*metric.value);
    }
    page.start("keel_time_to_first_token_seconds", "histogram", "From joining the queue to the first token.");
    for (const auto& [model, stats] : byModel) {
        if (stats.secondsToFirstToken) page.add(model, *stats.secondsToFirstToken);
    }

    const std::lock_guard lock{mutex_};
    page.start("keel_requests_total", "counter", "Requests that have ended. Status 499 means that the client left.");
    for (const auto& [route, requests] : byRoute_) {
        for (const auto& [status, count] : requests.byStatus)
            page.add(label("route", route) + ',' + label("status", std::to_string(status)), count);
    }
    page.start("keel_request_duration_seconds", "histogram", "From a request's headers to the end of its answer.");
    for (const auto& [route, requests] : byRoute_) page.add(label("route", route), requests.seconds);
    return std::move(page.text);
}

}  // namespace keel::server
