#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "Server/Histogram.h"
#include "Server/Model.h"

namespace keel::server {

/// Any thread may call any member.
class Metrics {
public:
    /// `route` must be one of a few constants, and never a client's text.
    void count(std::string_view route, int status, double seconds);
    /// In Prometheus's text format.
    std::string report(const Models& models) const;

private:
    struct Requests {
        std::map<int, std::int64_t> byStatus;
        Histogram seconds;
    };

    mutable std::mutex mutex_;
    std::map<std::string_view, Requests> byRoute_;
};

}  // namespace keel::server
