#include <catch2/catch_test_macros.hpp>
#include <filesystem>
#include <string_view>

#include "Devices/Cpu/Machine.h"
#include "Support/Files.h"

using namespace keel;

namespace {

/// The system files of a machine with 8,192,000 bytes, half of them available.
struct FakeSystem {
    test::TemporaryFolder root;
    Machine machine{root.path()};

    FakeSystem() { write("proc/meminfo", "MemTotal:    8000 kB\nMemFree:     1000 kB\nMemAvailable:    4000 kB\n"); }

    void write(const std::filesystem::path& file, std::string_view text) const {
        std::filesystem::create_directories(root / file.parent_path());
        test::writeFile(root / file, text);
    }
};

}  // namespace

TEST_CASE_METHOD(FakeSystem, "A control group with no limits leaves the whole machine", "[cpu]") {
    const int cores = machine.usableCores();
    write("proc/cpuinfo", "processor\t: 0\nmodel\t\t: 2\nmodel name\t: Example 9000\n");
    write("proc/self/cgroup", "3:cpu,cpuacct:/\n0::/\n");
    write("sys/fs/cgroup/cpu.max", "max 100000\n");
    write("sys/fs/cgroup/memory.max", "max\n");
    write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");

    CHECK(machine.processorName() == "Example 9000");
    CHECK(machine.usableCores() == cores);
    CHECK(machine.totalMemory() == 8'192'000);
    CHECK(machine.freeMemory() == 4'096'000);
}

TEST_CASE_METHOD(FakeSystem, "The limits of a version 2 control group apply to those inside it", "[cpu]") {
    write("proc/self/cgroup", "0::/outer/inner\n");
    write("sys/fs/cgroup/outer/inner/memory.max", "max\n");
    write("sys/fs/cgroup/outer/cpu.max", "50000 100000\n");
    write("sys/fs/cgroup/outer/memory.max", "1000000\n");
    write("sys/fs/cgroup/outer/memory.current", "900000\n");
    write("sys/fs/cgroup/outer/memory.stat", "anon 600000\ninactive_file 200000\nactive_file 100000\n");

    CHECK(machine.usableCores() == 1);
    CHECK(machine.totalMemory() == 1'000'000);
    CHECK(machine.freeMemory() == 400'000);
}

TEST_CASE_METHOD(FakeSystem, "A version 1 container finds its limits at the root of the mount", "[cpu]") {
    write("proc/self/cgroup", "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/\n");
    write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "150000\n");
    write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    write("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000000\n");
    write("sys/fs/cgroup/memory/memory.usage_in_bytes", "500000\n");
    write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 70000\ntotal_active_file 30000\n");

    CHECK(machine.usableCores() == 1);
    CHECK(machine.totalMemory() == 2'000'000);
    CHECK(machine.freeMemory() == 1'600'000);
}
