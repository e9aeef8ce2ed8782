#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace keel {

/// What Linux lets this process use, container limits included.
class Machine {
public:
    /// Reads proc/ and sys/ under this folder.
    explicit Machine(std::filesystem::path root = "/");

    std::string processorName() const;
    /// The cores in the affinity mask, or fewer if the CPU quota cannot keep that many busy. At least one.
    int usableCores() const;
    std::size_t totalMemory() const;
    /// What can be taken now without swapping or being killed. File cache counts, since it gives way.
    std::size_t freeMemory() const;

private:
    /// The folders of the cgroups, v1 or v2, that limit this resource: the process's and all above.
    std::vector<std::filesystem::path> controlGroups(std::string_view controller) const;

    std::filesystem::path root_;
};

}  // namespace keel
