/// Data for the tests of fine-tuning.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "Support/Files.h"

namespace keel::test {

inline std::filesystem::path tinyModel() {
    return sourcePath("Models/keel-tiny");
}

inline constexpr const char* turnsTemplate =
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}";

/// Lines of several lengths, each with an answer of its own.
inline std::string sums(int count) {
    std::string lines;
    for (int i = 0; i < count; ++i) {
        lines += R"({"prompt": "Twice )" + std::to_string(i * i) + R"( is", "completion": " )" +
                 std::to_string(2 * i * i) + "\"}\n";
    }
    return lines;
}

inline constexpr const char* labelled = R"({"text": "a boat", "label": "water"}
{"text": "the red car", "text_pair": "on a road", "label": "land"}
{"text": "kite", "label": "air"}
{"text": "two boats sail", "label": "water"}
)";

/// The bytes of each file, by its name.
inline std::map<std::string, std::string> contentsOf(const std::filesystem::path& folder) {
    std::map<std::string, std::string> files;
    for (const auto& entry : std::filesystem::directory_iterator{folder}) {
        if (entry.is_regular_file()) files[entry.path().filename()] = readFile(entry);
    }
    return files;
}

}  // namespace keel::test
