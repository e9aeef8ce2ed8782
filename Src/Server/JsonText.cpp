#include "Server/JsonText.h"

#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>

#include "Common/Format.h"

namespace keel::server {

std::string quote(std::string_view text) {
    return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void addEntry(std::string& list, std::string_view entry) {
    if (!list.empty()) list += ',';
    list += entry;
}

float finiteLogProb(float logProb) noexcept {
    return std::isfinite(logProb) ? logProb : -9999;
}

std::string modelAndUsage(std::string_view model, std::int64_t tokens) {
    return formatted(R"("model":{0},"usage":{{"prompt_tokens":{1},"total_tokens":{1}}})", quote(model), tokens);
}

std::string listAnswer(std::string_view object, std::size_t inputs,
                       const std::function<std::string(std::size_t)>& membersOf, std::string_view otherMembers) {
    std::string data;
    for (std::size_t index = 0; index < inputs; ++index)
        addEntry(data, formatted(R"({{"object":"{}","index":{},{}}})", object, index, membersOf(index)));
    return formatted(R"({{"object":"list","data":[{}],{}}})", data, otherMembers);
}

std::string newId(std::string_view prefix) {
    thread_local std::random_device random;
    return formatted("{}-{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

std::int64_t unixSeconds() {
    return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now());
}

}  // namespace keel::server
