#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <ctime>
#include <fstream>

namespace keel::test {

/// Holds a scope to so much more address space, past which allocations fail, and to two seconds of CPU time.
class Caps {
public:
    explicit Caps(rlim_t mebibytes = 256) {
        rlim_t pages = 0;
        std::ifstream{"/proc/self/statm"} >> pages;
        getrlimit(RLIMIT_AS, &before_);
        const rlimit capped{std::min(pages * getpagesize() + (mebibytes << 20), before_.rlim_max), before_.rlim_max};
        REQUIRE(setrlimit(RLIMIT_AS, &capped) == 0);
    }
    Caps(const Caps&) = delete;
    Caps& operator=(const Caps&) = delete;

    ~Caps() {
        setrlimit(RLIMIT_AS, &before_);
        const double cpuSeconds = static_cast<double>(std::clock() - start_) / CLOCKS_PER_SEC;
        CHECK(cpuSeconds < 2);
    }

private:
    rlimit before_{};
    std::clock_t start_ = std::clock();
};

}  // namespace keel::test
