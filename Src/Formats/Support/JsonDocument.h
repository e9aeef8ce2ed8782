#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

namespace keel::formats {

/// JSON that is as large as a file makes it.
struct JsonDocument {
    ~JsonDocument() { clearFromLeaves(root); }

    /// nlohmann's destructor first copies a container's members into a list. For a huge container that is a huge
    /// allocation, and its failure would end the process.
    static void clearFromLeaves(nlohmann::json& value) noexcept {
        if (!value.is_structured()) return;
        for (nlohmann::json& member : value) clearFromLeaves(member);
        value.clear();
    }

    std::filesystem::path origin;
    nlohmann::json root;
};

}  // namespace keel::formats
