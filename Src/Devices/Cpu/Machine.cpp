#include "Devices/Cpu/Machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <optional>
#include <thread>
#include <utility>

namespace keel {
namespace {

using std::filesystem::path;

/// The rest of the first line that starts with `key`, less any separator. Empty if there is no such line or file.
std::string readValue(const path& file, std::string_view key = "") {
    std::ifstream stream{file};
    for (std::string line; std::getline(stream, line);) {
        if (line.starts_with(key)) return line.erase(0, line.find_first_not_of(" \t:", key.size()));
    }
    return {};
}

/// Gives nothing for "max" and "-1", which are how control groups spell no limit.
std::optional<std::size_t> parseNumber(std::string_view text) {
    std::size_t number = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc{}) return std::nullopt;
    return number;
}

std::optional<std::size_t> readNumber(const path& file, std::string_view key = "") {
    return parseNumber(readValue(file, key));
}

std::optional<std::size_t> quotaInCores(const path& group) {
    auto quota = readNumber(group / "cpu.cfs_quota_us");
    auto period = readNumber(group / "cpu.cfs_period_us");
    if (const std::string both = readValue(group / "cpu.max"); !both.empty()) {
        quota = parseNumber(both);
        period = parseNumber(both.substr(both.find(' ') + 1));
    }
    if (!quota || !period || *period == 0) return std::nullopt;
    return *quota / *period;
}

std::optional<std::size_t> memoryLimit(const path& group) {
    const auto limit = readNumber(group / "memory.max");
    return limit ? limit : readNumber(group / "memory.limit_in_bytes");
}

std::size_t memoryHeld(const path& group) {
    const auto current = readNumber(group / "memory.current");
    const std::size_t used = current ? *current : readNumber(group / "memory.usage_in_bytes").value_or(0);
    const std::string prefix = current ? "" : "total_";
    const std::size_t cache = readNumber(group / "memory.stat", prefix + "active_file ").value_or(0) +
                              readNumber(group / "memory.stat", prefix + "inactive_file ").value_or(0);
    return used - std::min(used, cache);
}

/// A line of meminfo in bytes, or all physical memory where that file is hidden.
std::size_t systemMemory(const path& root, std::string_view key) {
    const auto kibibytes = readNumber(root / "proc/meminfo", key);
    return kibibytes ? *kibibytes << 10 : static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

}  // namespace

Machine::Machine(path root) : root_(std::move(root)) {}

std::string Machine::processorName() const {
    const std::string name = readValue(root_ / "proc/cpuinfo", "model name");
    return name.empty() ? "CPU" : name;
}

int Machine::usableCores() const {
    cpu_set_t mask;
    std::size_t cores = std::thread::hardware_concurrency();
    if (sched_getaffinity(0, sizeof mask, &mask) == 0) cores = CPU_COUNT(&mask);
    for (const path& group : controlGroups("cpu")) cores = std::min(cores, quotaInCores(group).value_or(cores));
    return std::max(static_cast<int>(cores), 1);
}

std::size_t Machine::totalMemory() const {
    std::size_t bytes = systemMemory(root_, "MemTotal:");
    for (const path& group : controlGroups("memory")) bytes = std::min(bytes, memoryLimit(group).value_or(bytes));
    return bytes;
}

std::size_t Machine::freeMemory() const {
    std::size_t bytes = systemMemory(root_, "MemAvailable:");
    for (const path& group : controlGroups("memory")) {
        if (const auto limit = memoryLimit(group))
            bytes = std::min(bytes, *limit - std::min(*limit, memoryHeld(group)));
    }
    return bytes;
}

std::vector<path> Machine::controlGroups(std::string_view controller) const {
    std::vector<path> groups;
    std::ifstream stream{root_ / "proc/self/cgroup"};
    // Each line is id:controllers:path, and version 2 names no controllers.
    for (std::string id, controllers, name;
         std::getline(stream, id, ':') && std::getline(stream, controllers, ':') && std::getline(stream, name);) {
        path folder = root_ / "sys/fs/cgroup";
        if (!controllers.empty()) {
            if ((',' + controllers + ',').find(',' + std::string{controller} + ',') == std::string::npos) continue;
            folder /= controller;
        }
        groups.push_back(folder);
        for (const path& step : path{name}.relative_path()) groups.push_back(folder /= step);
    }
    return groups;
}

}  // namespace keel
