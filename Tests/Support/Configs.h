#pragma once

#include <string>
#include <string_view>

#include "Formats/Editing.h"
#include "Support/Files.h"

namespace keel::test {

/// The config.json of one of the tiny models, with a merge patch applied.
inline std::string patchedConfig(const std::string& model, std::string_view patch) {
    return patchJson(readFile(sourcePath("Tests/Data/Models/" + model + "/config.json")), patch);
}

}  // namespace keel::test
