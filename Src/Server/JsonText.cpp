#include "Server/JsonText.h"

#include <chrono>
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

std::string newId(std::string_view prefix) {
    thread_local std::random_device random;
    return formatted("{}-{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

std::int64_t unixSeconds() {
    return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now());
}

}  // namespace keel::server
