/// Makes the system refuse what Keel asks of it. The linker sends those calls through here.
#pragma once

#include <cstdint>

namespace keel::test {

enum class Fault : std::uint8_t { Allocation, Read, Handle };

/// While it lives, the call with this number fails, counting from zero over all threads and kinds.
class FaultAt {
public:
    /// A lasting fault fails every later call too.
    FaultAt(std::int64_t call, bool lasts) noexcept;
    FaultAt(const FaultAt&) = delete;
    FaultAt& operator=(const FaultAt&) = delete;
    ~FaultAt();

    bool hasStruck(Fault kind) const noexcept;
    bool hasStruck() const noexcept;
};

/// For a wrapper: whether this call is to fail.
bool strikes(Fault kind) noexcept;
/// For a wrapper: a block or a handle was made, or with -1 destroyed.
void countLive(int change) noexcept;
/// Blocks, handles and open files.
std::int64_t liveResources();

}  // namespace keel::test
